"""Linear functions of a matrix's dense tangent, whose cotangents are structured.

Each cotangent is returned materialized, as its type requires. Under `hijax.jit` it stays lazy, so a
gradient that ends on the factors never forms it.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hijax
from hijax.operations import Dot, Take
from hijax.typing import AxisData
from hijax_rank1._contract import Labels, Term, contract, labels_of
from hijax_rank1._parts import Picked, Shifted
from hijax_rank1._ranges import Factors
from hijax_rank1._types import is_sharded, low_rank


@hijax.primitive
def tangent_product(left: jax.Array, right: jax.Array, *, dot: Dot, tangent_side: int) -> jax.Array:
    """`dot(left, right)`, where the operand at `tangent_side` (0 or 1) is a matrix's tangent."""
    return dot(left, right)


tangent_product.defjvps(
    lambda left_dot, _, left, right, **params: tangent_product(left_dot, right, **params),
    lambda right_dot, _, left, right, **params: tangent_product(left, right_dot, **params),
)


@tangent_product.deftranspose
def _tangent_product_transpose(
    cotangent: jax.Array, left: Any, right: Any, *, dot: Dot, tangent_side: int
) -> None:
    # In index notation out = left * right, so the cotangent of either operand is the other operand
    # times the cotangent of out, summed over the indices that the first does not have.
    unknown: Any
    if isinstance(left, hijax.GradAccum):
        unknown, known, is_matrix = left, right, tangent_side == 0
        own, theirs, out = labels_of(dot, unknown.aval.ndim, known.ndim)
    else:
        unknown, known, is_matrix = right, left, tangent_side == 1
        theirs, own, out = labels_of(dot, known.ndim, unknown.aval.ndim)
    terms, aval = [Term(known, theirs), Term(cotangent, out)], unknown.aval
    # Narrowing each factor is not narrowing their product: it may underflow, or be complex.
    only_widens = all(np.can_cast(x.dtype, aval.dtype) for x in (known, cotangent))
    if is_matrix and only_widens and (factors := _as_factors(terms, own, aval)):
        unknown.accum(hijax.materialize(low_rank(*(x.astype(aval.dtype) for x in factors))))
        return
    product = contract(terms, own, dot.precision, aval)
    is_complex = jnp.issubdtype(aval.dtype, jnp.complexfloating)
    unknown.accum((product if is_complex else product.real).astype(aval.dtype))


def _as_factors(terms: list[Term], labels: Labels, aval: hijax.ShapedArray) -> Factors | None:
    """The two terms as factors, if one has the matrix's rows, the other its columns, and both its
    batch axes. All their other axes become the rank."""
    *batch, rows, columns = labels
    with_rows, with_columns = terms if rows in terms[0].labels else terms[::-1]
    summed = [label for label in with_rows.labels if label not in labels]
    left_labels, right_labels = [*batch, rows, *summed], [*batch, *summed, columns]
    if (
        sorted(with_rows.labels) != sorted(left_labels)
        or sorted(with_columns.labels) != sorted(right_labels)
        or is_sharded(aval, *(jax.typeof(term.array) for term in terms))
    ):
        return None
    left, right = jnp.einsum(*with_rows, left_labels), jnp.einsum(*with_columns, right_labels)
    rank = math.prod(left.shape[len(batch) + 1 :])
    *sizes, m, n = aval.shape
    return left.reshape(*sizes, m, rank), right.reshape(*sizes, rank, n)


@tangent_product.defbatch
def _tangent_product_batch(
    axis_data: AxisData,
    args: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    dot: Dot,
    tangent_side: int,
) -> tuple[jax.Array, int]:
    args = [x if d is None else hijax.move_batch_axis(axis_data, x, d) for x, d in zip(args, dims)]
    batched, out_dim = dot.batched(axis_data, args, [None if d is None else 0 for d in dims])
    return tangent_product(*args, dot=batched, tangent_side=tangent_side), out_dim


def times_tangent(tangent: jax.Array, x: jax.Array, transposed: bool = False) -> jax.Array:
    """`tangent @ x`, or `tangent.mT @ x`, for matrices with the same batch axes."""
    batch, summed = tuple(range(x.ndim - 2)), x.ndim - (2 if transposed else 1)
    dot = Dot(((summed,), (x.ndim - 2,)), (batch, batch), precision="highest")
    return tangent_product(tangent, x, dot=dot, tangent_side=0)


@hijax.primitive
def tangent_diagonal(tangent: jax.Array) -> jax.Array:
    """The diagonal of a square matrix's tangent."""
    return jnp.diagonal(tangent, axis1=-2, axis2=-1)


tangent_diagonal.defjvps(lambda dot, _, tangent: tangent_diagonal(dot))


@tangent_diagonal.deftranspose
def _tangent_diagonal_transpose(cotangent: jax.Array, tangent: hijax.GradAccum) -> None:
    empty = cotangent[..., None][..., :0]
    tangent.accum(hijax.materialize(hijax.pack(Shifted, cotangent, empty, empty.mT)))


@hijax.primitive
def tangent_take(tangent: jax.Array, indices: jax.Array, *, axis: int) -> jax.Array:
    """Rows (`axis=-2`) or columns (`axis=-1`) of a matrix's tangent."""
    return Take(tangent.ndim + axis)(tangent, indices)


tangent_take.defjvps(
    lambda dot, _, tangent, indices, axis: tangent_take(dot, indices, axis=axis), None
)


@tangent_take.deftranspose
def _tangent_take_transpose(
    cotangent: jax.Array, tangent: hijax.GradAccum, indices: jax.Array, *, axis: int
) -> None:
    aval: Any = tangent.aval
    *batch, m, n = aval.shape
    chosen = lax.broadcast(jax.nn.one_hot(indices, aval.shape[axis], dtype=bool), batch)
    left, right = (chosen.mT, cotangent) if axis == -2 else (cotangent, chosen)
    dtype = cotangent.dtype
    nothing = low_rank(jnp.zeros((*batch, m, 0), dtype), jnp.zeros((*batch, 0, n), dtype))
    tangent.accum(hijax.materialize(hijax.pack(Picked, nothing, left, right)))
