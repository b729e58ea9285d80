"""Products of two 8-bit operands, forward and backward, on plain arrays.

Matrix units multiply codes, so a scale must be constant along the axes that a product sums over.
For `y = x @ w` that is one scale for each row of `x` and each column of `w`. The backward products
sum over just those rows and columns:

    x_grad[m, k] = sum over n of (g[m, n] * w_scale[n]) * w_code[k, n]
    w_grad[k, n] = sum over m of (g[m, n] * x_scale[m]) * x_code[m, k]

So the saved operand's scales move onto the cotangent `g`, which is then rounded along the new sum.
The forward pass's codes serve again as they are, and only `g` is rounded, at random and without
bias. Scales that vary along both axes cannot move, and such an operand is rounded again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from hijax.operations import Dot
from hijax.typing import Type
from hijax_qarray._codec import encoding, formats, noise
from hijax_qarray._codec.axes import in_groups, on_automatic_axes, replaced
from hijax_qarray._codec.decoding import Coded, Coding, per_element, wide_dtype
from hijax_qarray._codec.recipes import Recipe

Axes = tuple[int, ...]

MICROSCALED, _BLOCK = "mxfp8", 32
_FLOATS = {"fp8_e4m3": jnp.float8_e4m3fn, "fp8_e5m2": jnp.float8_e5m2}
# A sum of this many products of int8 codes fits in an int32.
MOST_TERMS = 2**16


def partner_format(format: str) -> str:
    """The format of what a cotangent in `format` is multiplied with."""
    return "fp8_e4m3" if format in _FLOATS else format


def kind(coding: Coding) -> str | None:
    """Codes of one kind can be multiplied with each other, and those of none are too wide."""
    if not coding.symmetric:
        return None
    if coding.grid.is_integer:
        return "int8" if coding.grid.low < 0 else None
    return partner_format(coding.format) if coding.format in (*_FLOATS, MICROSCALED) else None


def varying(coding: Coding, axes: Sequence[int]) -> Axes:
    """Those of these axes along which the scales vary."""
    return tuple(a for a in axes if (coding.blocks[a] or math.inf) < coding.shape[a])


def are_direct(left: Coding, right: Coding, contracting: tuple[Axes, Axes]) -> bool:
    """Whether `multiply` takes these."""
    if kind(left) is None or kind(left) != kind(right):
        return False
    if kind(left) == MICROSCALED:
        return any(left.blocks[a] == right.blocks[b] == _BLOCK for a, b in zip(*contracting))
    return not varying(left, contracting[0]) and not varying(right, contracting[1])


def recipe_along(x: Type | jax.Array, axes: Axes, format: str) -> Recipe:
    """For an operand that is summed over `axes`. Microscaled blocks run along the last of them."""
    wide, size = wide_dtype(x.dtype), formats.lookup(format).group_size
    shared = axes[-1:] if size else axes
    blocks = tuple(size if axis in shared else 1 for axis in range(x.ndim))
    coding = Coding(format, x.shape, blocks, None, True, wide)
    return Recipe(coding, jnp.dtype(jnp.uint8) if size else wide, None)


def rounded(x: jax.Array, axes: Axes, format: str, seed: jax.Array) -> Coded:
    """`x`, rounded at random for a sum over `axes`."""
    recipe = recipe_along(x, axes, format)
    draws = noise.uniform(x, seed).astype(recipe.coding.wide)
    return encoding.encode(x, draws, recipe, encoding.OPERAND)


def scales(q: Coded, shared: Sequence[int]) -> jax.Array:
    """The scales, in the shape of `q`, but for one entry along each of the `shared` axes."""
    spread = jnp.broadcast_to(per_element(q.numbers()[0], q.coding), q.coding.shape)
    return spread[tuple(slice(1 if a in shared else None) for a in range(spread.ndim))]


def _placed(scale: jax.Array, places: Mapping[int, int], ndim: int) -> jax.Array:
    """`scale` with its axes at these places among `ndim`. Its other axes have one entry."""
    kept = sorted(places, key=places.__getitem__)
    ordered = scale.transpose(*kept, *(a for a in range(scale.ndim) if a not in places))
    sizes = {places[axis]: scale.shape[axis] for axis in kept}
    return ordered.reshape([sizes.get(axis, 1) for axis in range(ndim)])


def rescaled(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`total * a * b`, in an order that overflows only if the result does."""
    dtype = max(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    total, a, b = (x.astype(dtype) for x in (total, a, b))
    is_less = jnp.abs(a) < jnp.abs(b)
    return total * jnp.where(is_less, a, b) * jnp.where(is_less, b, a)


def of_levels(product: Callable[..., jax.Array], left: Coded, right: Coded) -> jax.Array:
    """`product` of what the codes stand for without their scales, in float32."""

    def levels(q: Coded, dtype: jax.typing.DTypeLike) -> jax.Array:
        return q.coding.grid.decode(q.codes(), dtype)

    def in_8_bits(q: Coded) -> jax.Array:
        if q.coding.grid.is_integer:
            return levels(q, jnp.int8)
        return lax.bitcast_convert_type(q.stored, _FLOATS[q.coding.format])

    return lax.platform_dependent(
        left,
        right,
        # A CPU has no float8 arithmetic, and float32 holds every level exactly.
        cpu=lambda *operands: product(*(levels(q, jnp.float32) for q in operands)),
        default=lambda *operands: product(*map(in_8_bits, operands)),
    )


def accumulating(operand: jax.Array) -> dict[str, object]:
    """The fields of a product's record that make it sum such operands in 32 bits."""
    if operand.dtype == jnp.int8:
        return {"dtype": jnp.int32, "precision": lax.Precision.DEFAULT}
    # At any lower precision, cuBLAS keeps fewer bits of a sum of float8 products.
    return {"dtype": jnp.float32, "precision": lax.Precision.HIGHEST}


def _summed(left: jax.Array, right: jax.Array, dot: Dot) -> jax.Array:
    terms = math.prod(left.shape[axis] for axis in dot.contracting[0])
    if left.dtype != jnp.int8 or terms <= MOST_TERMS:
        wide = Dot(dot.contracting, dot.batch, **accumulating(left))  # type: ignore[arg-type]
        return wide(left, right).astype(jnp.float32)
    # A weight's gradient sums over every token of a batch, so it is added up in parts.
    axes = next(pair for pair in zip(*dot.contracting) if left.shape[pair[0]] > 1)
    size = max(MOST_TERMS * left.shape[axes[0]] // terms, 1)
    parts = in_groups(left, axes[0], size), in_groups(right, axes[1], size)
    return jax.vmap(functools.partial(_summed, dot=dot), axes)(*parts).sum(0)


def _microscaled(left: Coded, right: Coded, dot: Dot) -> jax.Array:
    # The axis of the blocks comes last, so that they stay whole when the sum is made one axis.
    pairs = sorted(zip(*dot.contracting), key=lambda pair: left.coding.blocks[pair[0]] == _BLOCK)

    def matrices(q: Coded, side: int) -> tuple[jax.Array, jax.Array]:
        shape, summed, exponents = q.coding.shape, [pair[side] for pair in pairs], q.parts[0]
        assert not isinstance(exponents, Coded)
        batch, free = dot.batch[side], dot.free(side, len(shape))
        padding = replaced(((0, 0),) * len(shape), summed[-1], (0, -shape[summed[-1]] % _BLOCK))
        leading = [
            math.prod(shape[a] for a in axes) for axes in (batch, free) if axes or axes is free
        ]

        def flat(bits: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
            matrix = bits.transpose(*batch, *free, *summed).reshape(*leading, -1)
            return lax.bitcast_convert_type(matrix, dtype)

        codes = jnp.pad(q.stored, padding)
        return flat(codes, jnp.float8_e4m3fn), flat(exponents, jnp.float8_e8m0fnu)

    def on_cpu(left: Coded, right: Coded) -> jax.Array:
        dense = (q.wide().astype(jnp.float32) for q in (left, right))
        return Dot(dot.contracting, dot.batch, jnp.float32)(*dense)

    def scaled(left: Coded, right: Coded) -> jax.Array:
        (a, a_scale), (b, b_scale) = matrices(left, 0), matrices(right, 1)
        last, batch = (a.ndim - 1,), tuple(range(a.ndim - 2))
        total = lax.scaled_dot(
            a,
            b,
            lhs_scale=a_scale,
            rhs_scale=b_scale,
            dimension_numbers=((last, last), (batch, batch)),
            preferred_element_type=jnp.float32,
        )
        # In a `shard_map`, `scaled_dot` forgets the axes along which its result varies.
        like = on_cpu(left, right)
        return total.reshape(like.shape) + jnp.zeros_like(like)

    return lax.platform_dependent(left, right, cpu=on_cpu, default=scaled)


def _multiply(left: Coded, right: Coded, dot: Dot) -> jax.Array:
    if left.coding.format == MICROSCALED:
        return _microscaled(left, right, dot)
    total = of_levels(functools.partial(_summed, dot=dot), left, right)
    ranks = len(left.coding.shape), len(right.coding.shape)
    factors = [
        _placed(scales(q, dot.contracting[n]), dot.places(n, ranks[n], ranks[1 - n])[1], total.ndim)
        for n, q in enumerate((left, right))
    ]
    return rescaled(total, *factors)


@functools.partial(jax.jit, static_argnums=(2, 3))
def multiply(left: Coded, right: Coded, dot: Dot, result: Type) -> jax.Array:
    """`dot` of two operands that `are_direct`, as an array of the type `result`."""
    product = lambda left, right: _multiply(left, right, dot).astype(result.dtype)
    return on_automatic_axes(product, left, right, out=result.sharding)


def without_scales(q: Coded, free: Axes, format: str, seed: jax.Array) -> tuple[Coded, jax.Array]:
    """`q` as codes for a cotangent in `format` to meet, and scales that are constant along `free`."""
    if kind(q.coding) != partner_format(format) or varying(q.coding, free):
        q = rounded(q.wide(), free, partner_format(format), seed + 1)
    bare = q.coding._replace(blocks=(None,) * len(q.coding.shape))
    return Coded(q.stored, jnp.ones((), bare.wide), bare), scales(q, free)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def backward(
    cotangent: jax.Array, saved: Coded, seed: jax.Array, dot: Dot, format: str, result: Type
) -> jax.Array:
    """`dot(cotangent, saved)`, with the cotangent rounded to `format`."""

    def product(cotangent: jax.Array, saved: Coded, seed: jax.Array) -> jax.Array:
        # Or XLA would share the forward pass's wide values with this one, and keep those.
        cotangent, saved = lax.optimization_barrier((cotangent, saved))
        shape, (own, theirs) = saved.coding.shape, dot.contracting
        cotangent = cotangent.astype(wide_dtype(cotangent.dtype))
        if not own or not cotangent.size or not math.prod(shape):
            exact = dataclasses.replace(dot, dtype=None, out_sharding=None)
            return exact(cotangent, saved.wide().astype(cotangent.dtype))
        if format == MICROSCALED:
            # Blocks run along the axis that needs the least padding.
            fit = lambda pair: shape[pair[1]] / (shape[pair[1]] + -shape[pair[1]] % _BLOCK)
            own, theirs = zip(*sorted(zip(own, theirs), key=fit))
            saved = rounded(saved.wide(), theirs, format, seed + 1)
        else:
            saved, scale = without_scales(saved, dot.free(1, len(shape)), format, seed)
            places = dot.places(1, len(shape), cotangent.ndim)[0]
            cotangent *= _placed(scale, places, cotangent.ndim).astype(cotangent.dtype)
        return _multiply(rounded(cotangent, own, format, seed), saved, dot)

    in_dtype = lambda *operands: product(*operands).astype(result.dtype)
    return on_automatic_axes(in_dtype, cotangent, saved, seed, out=result.sharding)
