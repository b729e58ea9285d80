"""A product with matrices that were taken from a stack, which a kernel can read in place."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

import hijax
from hijax.operations import Dot
from hijax.typing import AxisData, Value
from hijax_qarray._array.qarray import QArray
from hijax_qarray._products import dot as _dot


@hijax.primitive(
    out_type=lambda left, right, *_, dot, side: dot.result_type(left, right), name="matmul_q_taken"
)
def dot_q_taken(
    left: Value, right: Value, stack: QArray, indices: jax.Array, *, dot: Dot, side: int
) -> jax.Array:
    """`dot_q` with the operands of a `hijax.operations.TakenDot`.

    The operand on `side` is quantized, and the other is an array. If a kernel reads `stack` in
    place of the first, the compiler never makes that copy.
    """
    return _dot.dot_q(left, right, dot=dot)


def _term(
    n: int, tangent: jax.Array, result: jax.Array, *operands: Value, dot: Dot, side: int
) -> jax.Array:
    return _dot.term(n, tangent, result, *operands[:2], dot=dot)


dot_q_taken.defjvps(functools.partial(_term, 0), functools.partial(_term, 1), None, None)


@dot_q_taken.deftranspose
def _transpose(cotangent: jax.Array, *operands: Any, dot: Dot, side: int) -> None:
    _dot.transpose(cotangent, *operands[:2], dot=dot)


@dot_q_taken.defbatch
def _batch(
    axis_data: AxisData, args: Sequence[Value], dims: Sequence[int | None], *, dot: Dot, side: int
) -> tuple[jax.Array, int | None]:
    if dims[0] is None and dims[1] is None:
        return _dot.dot_q(*args[:2], dot=dot), None
    dot, out_dim = dot.batched(axis_data, args[:2], dims[:2])
    if all(dims[n] is None for n in (side, 2, 3)):
        return dot_q_taken(*args, dot=dot, side=side), out_dim
    return _dot.dot_q(*args[:2], dot=dot), out_dim
