"""`ragged_dot` with a quantized stack of experts, which reads only those that get rows."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax.operations import Dot, RaggedDot
from hijax.typing import Type, Value
from hijax_qarray._array.qarray import QArray, closed, coding_of, opened
from hijax_qarray._codec import pieces, rearranging
from hijax_qarray._codec.axes import replaced
from hijax_qarray._codec.decoding import Coded
from hijax_qarray._products import activations, gradients, narrow_ragged
from hijax_qarray._products import dot as _dot
from hijax_qarray._products.activations import exact

_MOST_ROWS = 512
# With more rows, an accelerator decodes the whole stack for one `ragged_dot` of its own.
FEW_ROWS = 64


@hijax.primitive(name="ragged_dot_q")
def ragged_dot(x: jax.Array, q: QArray, sizes: jax.Array, *, ragged: RaggedDot) -> jax.Array:
    """`ragged(x, q, sizes)`, where there are no batch axes and `x` has only its ragged axis free.

    This is the primitive behind `jax.lax.ragged_dot` under `lift`, for a `hijax_kernel` to recognise.
    """
    pair = gradients.coded((x, q), ragged.contracting)
    if pair and narrow_ragged.are_direct(pair[0].coding, pair[1].coding, ragged):
        result = ragged.result_type(*map(jax.typeof, (x, q, sizes)))
        return narrow_ragged.multiply(*pair, sizes, ragged, result)
    return _multiply(x, opened(q), sizes, ragged)


@functools.partial(jax.jit, static_argnums=3)
def _multiply(x: jax.Array, q: Coded, sizes: jax.Array, ragged: RaggedDot) -> jax.Array:
    by_tiles = functools.partial(_by_tiles, ragged=ragged)

    @jax.custom_batching.custom_vmap
    def whole(x: jax.Array, q: Coded, sizes: jax.Array) -> jax.Array:
        result = jax.eval_shape(ragged, x, q.dense(), sizes)
        if gradients.is_narrow(q.coding):
            x = _as_multiplied(x, closed(q), ragged)
        elif q.coding.activations:
            x = activations.rounded(x, activations.axes_of(Dot(ragged.contracting), 1))
        return ragged(x, q.dense(), sizes).astype(result.dtype)

    @whole.def_vmap
    def mapped(
        size: int, is_mapped: list[object], x: jax.Array, q: Coded, sizes: jax.Array
    ) -> tuple[jax.Array, bool]:
        """JAX maps its own `ragged_dot` only over every operand at once."""
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
        return jax.vmap(by_tiles, axes)(x, q, sizes), True

    if jax.sharding.get_abstract_mesh().explicit_axes:  # JAX's own has no rule for these.
        return by_tiles(x, q, sizes)
    is_symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
    if not is_symbolic and x.shape[ragged.ragged] <= FEW_ROWS:
        return hijax.decode_late(whole, x, q, sizes, locally=by_tiles)
    return pieces.by_platform(whole if is_symbolic else by_tiles, whole, x, q, sizes)


def of_one_expert(ragged: RaggedDot) -> Dot:
    contracted = tuple(axis - (axis > (ragged.group or 0)) for axis in ragged.contracting[1])
    return Dot((ragged.contracting[0], contracted), dtype=ragged.dtype, precision=ragged.precision)


def tile_size(rows: int, experts: int) -> int:
    return min(rows, _MOST_ROWS, 2 ** math.ceil(math.log2(max(rows / experts, 1))))


def _by_tiles(x: jax.Array, q: Coded, sizes: jax.Array, ragged: RaggedDot) -> jax.Array:
    """Cut each expert's run of rows into tiles of one size, and multiply a tile at a time."""
    group, rows = ragged.group or 0, x.shape[ragged.ragged]
    q = q.with_plain_scales() if q.is_flat else q
    shape = q.coding.shape
    dot, tile = of_one_expert(ragged), tile_size(rows, shape[group])

    # A negative size would keep the loop from ending.
    ends = jnp.minimum(jnp.cumsum(jnp.maximum(sizes.astype(jnp.int32), 0), dtype=jnp.int32), rows)

    def product(start: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A tile that holds row `start`: its first row, its product, and where that expert ends."""
        expert = jnp.sum(ends <= start, dtype=jnp.int32)
        weight = rearranging.reshaped(
            rearranging.taken(q, expert[None], group), replaced(shape, group)
        )
        first = jnp.minimum(start, rows - tile)
        part = lax.dynamic_slice_in_dim(x, first, tile, ragged.ragged)
        return first, _dot.dot_q(part, closed(weight), dot=dot), ends[expert]

    def add_tile(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, total = carry
        first, new, end = product(start)
        row = first + lax.broadcasted_iota(jnp.int32, new.shape, 0)
        new = jnp.where(
            (start <= row) & (row < end), new, lax.dynamic_slice_in_dim(total, first, tile)
        )
        return jnp.minimum(first + tile, end), lax.dynamic_update_slice_in_dim(total, new, first, 0)

    start = jnp.zeros_like(ends[0])
    one = product(start)[1]
    total = jnp.zeros_like(one, shape=(rows, *one.shape[1:]))
    return lax.while_loop(lambda carry: carry[0] < ends[-1], add_tile, (start, total))[1]


def _masked(x: jax.Array, experts: jax.Array, sizes: jax.Array, ragged: RaggedDot) -> jax.Array:
    """`ragged` on arrays as one dot, since JAX cannot map or twice differentiate its own in general."""
    ends = jnp.cumsum(sizes.astype(jnp.int32), dtype=jnp.int32)[:, None]
    row = jnp.arange(x.shape[ragged.ragged], dtype=jnp.int32)[None]
    is_own = (ends - sizes.astype(jnp.int32)[:, None] <= row) & (row < ends)
    others = [1 + axis for axis in ragged.contracting[0]]
    dtype = max(x.dtype, experts.dtype, key=lambda dtype: dtype.itemsize)
    spread = jnp.where(jnp.expand_dims(is_own, others), x[None], 0).astype(dtype)
    contracting = (0, *others), (ragged.group or 0, *ragged.contracting[1])
    dot = Dot(contracting, dtype=ragged.dtype, precision=ragged.precision)
    return dot(spread, experts.astype(dtype))


def _as_multiplied(x: jax.Array, q: QArray, ragged: RaggedDot) -> jax.Array:
    if gradients.is_narrow(coding_of(q)) or not jax.typeof(q).activations:
        return hijax.materialize(gradients.as_multiplied((x, q), ragged.contracting)[0])
    return activations.straight_through(x, activations.axes_of(Dot(ragged.contracting), 1))


def _in_floats(
    tangent: jax.Array, saved: jax.Array, sizes: jax.Array, ragged: RaggedDot, side: int
) -> jax.Array:
    return _masked(*((saved, tangent) if side else (tangent, saved)), sizes, ragged)


@hijax.primitive(
    like=lambda tangent, saved, sizes, _, *, ragged, side, format: _in_floats(
        tangent, saved, sizes, ragged, side
    ),
    name="ragged_dot_q_tangent",
)
def _narrow_term(
    tangent: jax.Array,
    saved: QArray,
    sizes: jax.Array,
    seed: jax.Array,
    *,
    ragged: RaggedDot,
    side: int,
    format: str,
) -> jax.Array:
    """As `gradients.term`."""
    return _in_floats(tangent, saved.materialize(), sizes, ragged, side)


def _backward_in_floats(
    cotangent: jax.Array,
    saved: jax.Array,
    sizes: jax.Array,
    seed: jax.Array,
    *,
    ragged: RaggedDot,
    side: int,
    format: str,
    result: Type,
) -> jax.Array:
    term = lambda tangent: _in_floats(tangent, saved, sizes, ragged, side)
    return jax.linear_transpose(term, result)(cotangent)[0]


@hijax.primitive(like=_backward_in_floats, name="ragged_dot_q_backward")
def _narrow_backward(
    cotangent: jax.Array,
    saved: QArray,
    sizes: jax.Array,
    seed: jax.Array,
    *,
    ragged: RaggedDot,
    side: int,
    format: str,
    result: Type,
) -> jax.Array:
    operands = cotangent, opened(saved), sizes, seed
    return narrow_ragged.backward(*operands, ragged, side, format, result)


@_narrow_term.deftranspose
def _narrow_transpose(cotangent: jax.Array, total: Any, *saved: Value, **params: Any) -> None:
    total.accum(_narrow_backward(cotangent, *saved, **params, result=total.aval))


def _term(
    side: int,
    tangent: jax.Array,
    result: jax.Array,
    x: jax.Array,
    q: QArray,
    sizes: jax.Array,
    *,
    ragged: RaggedDot,
) -> jax.Array:
    if format := gradients.format_of((jax.typeof(x), jax.typeof(q)), ragged.contracting):
        saved, seed = gradients.saved_for(side, (x, q), ragged.contracting, format)
        tangent = gradients.varying_like(tangent, result)
        ragged = dataclasses.replace(ragged, dtype=result.dtype)
        return _narrow_term(tangent, saved, sizes, seed, ragged=ragged, side=side, format=format)
    if side:
        return _masked(_as_multiplied(x, q, ragged), tangent, sizes, ragged)
    return ragged_dot(tangent, exact(q), sizes, ragged=ragged)


ragged_dot.defjvps(functools.partial(_term, 0), functools.partial(_term, 1), None)


@ragged_dot.deftranspose
def _transpose(
    cotangent: jax.Array, x: Any, q: QArray, sizes: jax.Array, *, ragged: RaggedDot
) -> None:
    free = tuple(a for a in range(q.ndim) if a not in (ragged.group, *ragged.contracting[1]))
    backward = dataclasses.replace(
        ragged,
        contracting=(tuple(range(1, cotangent.ndim)), free),
        ragged=0,
        dtype=max(cotangent.dtype, x.aval.dtype, key=lambda dtype: dtype.itemsize),
    )
    # The product's axes are the rows, and then the contracted ones in the order that q has them.
    axes = [ragged.ragged, *(own for _, own in sorted(zip(*ragged.contracting[::-1])))]
    result = ragged_dot(cotangent, exact(q), sizes, ragged=backward).astype(x.aval.dtype)
    x.accum(lax.transpose(result, [axes.index(n) for n in sorted(axes)]))
