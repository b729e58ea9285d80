"""The derivatives of a product whose weight has `gradients`.

A product's forward rule gives one term for each operand's tangent. Here that term is a primitive
of the tangent and of the other operand *in 8 bits*. So those 8 bits are what JAX saves, and the
term's transpose, which is a backward product, can round the cotangent.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax.operations import Dot
from hijax.typing import Type, Value
from hijax_qarray._array.qarray import QArray, QArrayTy, coding_of, is_quantized, opened
from hijax_qarray._array.quantize import quantize_p
from hijax_qarray._codec import encoding, noise
from hijax_qarray._codec.axes import replaced
from hijax_qarray._codec.decoding import Coded, Coding, common_dtype
from hijax_qarray._codec.recipes import Recipe, check_piece
from hijax_qarray._products import narrow
from hijax_qarray._products.narrow import Axes


def _is_ordinary(types: Sequence[Type], contracting: tuple[Axes, Axes]) -> bool:
    """Whether a product sums over real numbers, and its sizes are known."""
    is_sized = all(isinstance(size, int) and size for ty in types for size in ty.shape)
    is_real = all(jnp.issubdtype(ty.dtype, jnp.floating) for ty in types)
    return bool(contracting[0]) and is_sized and is_real


def is_narrow(weight: Coding) -> bool:
    """Whether its products round as `narrow.py` does, and not to the CPU kernels' int8 blocks."""
    return bool(weight.gradients) or weight.activations not in (None, "int8")


def format_of(types: Sequence[Type], contracting: tuple[Axes, Axes]) -> str | None:
    """The format of the cotangent in the backward products, if they round it."""
    asked = [ty.gradients for ty in types if isinstance(ty, QArrayTy) and ty.gradients]
    return asked[-1] if asked and _is_ordinary(types, contracting) else None


def input_recipe(types: Sequence[Type], contracting: tuple[Axes, Axes]) -> Recipe | None:
    """How the array among these operands is rounded, if the other `is_narrow` and rounds it."""
    side = int(isinstance(types[1], QArrayTy))
    x, weight = types[1 - side], types[side]._coding
    if isinstance(x, QArrayTy) or not weight.activations or not is_narrow(weight):
        return None
    if not all(size != 0 for size in x.shape) or not contracting[0]:
        return None
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    return _recipe(x, weight, contracting[1 - side], contracting[side], weight.activations)


def _recipe(x: Type, weight: Coding, own: Axes, theirs: Axes, format: str) -> Recipe:
    # Microscaled blocks run beside the weight's groups.
    pairs = sorted(zip(theirs, own), key=lambda pair: weight.blocks[pair[0]] not in (1, None))
    return narrow.recipe_along(x, tuple(axis for _, axis in pairs), format)


def _in_whole_blocks(x: jax.Array, recipe: Recipe) -> jax.Array:
    sharding = jax.typeof(x).sharding
    for axis, size in enumerate(sharding.shard_shape(x.shape) if any(sharding.spec) else ()):
        try:
            if size < x.shape[axis]:
                check_piece(recipe, axis, size)
        except ValueError:  # Its shards would cut through blocks.
            spec = replaced(tuple(jax.typeof(x).sharding.spec.partitions), axis, None)
            x = jax.reshard(x, sharding.update(spec=jax.P(*spec)))
    return x


def quantized(x: jax.Array, recipe: Recipe, seed: jax.Array | None = None) -> QArray:
    """`x`, rounded to the nearest or with a `seed` at random. Derivatives pass straight through."""
    x = _in_whole_blocks(x, recipe)
    draws = None if seed is None else noise.uniform(lax.stop_gradient(x), seed)
    draws = None if draws is None else draws.astype(recipe.coding.wide)
    return quantize_p(x, draws, None, recipe=recipe, calibration=encoding.OPERAND)


def as_multiplied(operands: Sequence[Value], contracting: tuple[Axes, Axes]) -> list[Value]:
    """The operands, with the array rounded if `input_recipe` says so."""
    recipe = input_recipe(list(map(jax.typeof, operands)), contracting)
    return [x if recipe is None or is_quantized(x) else quantized(x, recipe) for x in operands]


def coded(operands: Sequence[Value], contracting: tuple[Axes, Axes]) -> list[Coded] | None:
    """In a primitive's body, the arrays of `as_multiplied`, if both have codes and are trained."""
    types = list(map(jax.typeof, operands))
    recipe = input_recipe(types, contracting)
    if not format_of(types, contracting) or not (recipe or all(map(is_quantized, operands))):
        return None
    encode = lambda x: encoding.encode(_in_whole_blocks(x, recipe), None, recipe, encoding.OPERAND)  # type: ignore[arg-type]
    return [opened(x) if is_quantized(x) else encode(x) for x in operands]


@hijax.primitive(name="checksum_q")
def _checksum(q: QArray, *, of_codes: bool) -> jax.Array:
    return noise.checksum(q.qvalue if of_codes else q.scale)


_checksum.defjvps(None)


def saved_for(
    side: int, operands: Sequence[Value], contracting: tuple[Axes, Axes], format: str
) -> tuple[QArray, jax.Array]:
    """What the gradient of the operand on `side` needs: the other one in 8 bits, and a seed."""
    at = int(is_quantized(operands[1]))
    both = as_multiplied(operands, contracting)
    # A weight's codes change with the key that rounded them, and an input's scales with the batch.
    # XLA may put off a checksum until the backward pass, so it must not read the float input.
    seed = _checksum(both[at], of_codes=True)
    if not is_quantized(x := both[1 - at]):
        axes, own = (contracting[1 - at], contracting[at]), narrow.partner_format(format)
        both[1 - at] = quantized(x, _recipe(x, coding_of(both[at]), *axes, own), seed)
    # Each backward product uses its seed and the next.
    return both[1 - side], seed + _checksum(both[1 - at], of_codes=False) + 2 * side


def varying_like(tangent: jax.Array, result: jax.Array) -> jax.Array:
    """In a `shard_map`, the transpose of this sums a shared operand's gradient over the shards."""
    missing = jax.typeof(result).mat.varying - jax.typeof(tangent).mat.varying
    return lax.pcast(tangent, tuple(missing), to="varying") if missing else tangent


def _in_floats(x: jax.Array, saved: jax.Array, dot: Dot, side: int = 0) -> jax.Array:
    dtype = common_dtype(x.dtype, saved.dtype)
    x, saved = x.astype(dtype), saved.astype(dtype)
    return dot(saved, x) if side else dot(x, saved)


@hijax.primitive(
    like=lambda tangent, saved, seed, *, dot, side, format: _in_floats(tangent, saved, dot, side),
    name="matmul_q_tangent",
)
def term(
    tangent: jax.Array, saved: QArray, seed: jax.Array, *, dot: Dot, side: int, format: str
) -> jax.Array:
    """`dot` of a tangent on `side`, which is not rounded, and the other operand."""
    return _in_floats(tangent, saved.materialize(), dot, side)


@hijax.primitive(
    like=lambda cotangent, saved, seed, *, dot, format: _in_floats(cotangent, saved, dot),
    name="matmul_q_backward",
)
def _backward(
    cotangent: jax.Array, saved: QArray, seed: jax.Array, *, dot: Dot, format: str
) -> jax.Array:
    """Its own derivative is that of the product without rounding."""
    result = dot.result_type(jax.typeof(cotangent), jax.typeof(saved))
    return narrow.backward(cotangent, opened(saved), seed, dot, format, result)


@term.deftranspose
def _transpose(
    cotangent: jax.Array,
    total: Any,
    saved: QArray,
    seed: jax.Array,
    *,
    dot: Dot,
    side: int,
    format: str,
) -> None:
    backward, order = transposed(dot, side, jax.typeof(cotangent), total.aval, jax.typeof(saved))
    found = _backward(cotangent, saved, seed, dot=backward, format=format)
    total.accum(lax.transpose(found, order).astype(total.aval.dtype))


def transposed(dot: Dot, side: int, cotangent: Type, x: Type, q: Type) -> tuple[Dot, list[int]]:
    """The product of the cotangent and `q` that is the gradient of `x`, and its axes' order."""
    x_free, q_free = dot.free(side, x.ndim), dot.free(1 - side, q.ndim)
    batch = len(dot.batch[0])
    first = batch + (0 if side else len(x_free))
    # The product's axes are the batch axes, x's free axes, then the contracted ones in q's order.
    contracted = [axis for _, axis in sorted(zip(dot.contracting[1 - side], dot.contracting[side]))]
    axes = [*dot.batch[side], *x_free, *contracted]
    spec = jax.P(*(x.sharding.spec.partitions[axis] for axis in axes))
    meshes = [m for m in (x.sharding.mesh, cotangent.sharding.mesh) if m.explicit_axes]
    backward = Dot(
        (tuple(range(first, first + len(q_free))), q_free),
        (tuple(range(batch)), dot.batch[1 - side]),
        precision=dot.precision[0] if isinstance(dot.precision, tuple) else dot.precision,
        out_sharding=jax.NamedSharding(meshes[0], spec) if meshes else None,
        dtype=common_dtype(cotangent.dtype, q.dtype),
    )
    return backward, [axes.index(n) for n in sorted(axes)]
