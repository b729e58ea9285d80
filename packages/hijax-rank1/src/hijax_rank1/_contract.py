"""A product in which some operands are given as factors, computed two arrays at a time."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax.operations import Dot
from hijax_rank1._ranges import working_dtype

Labels = list[int]


class Term(NamedTuple):
    """An array with a label for each axis, as in `einsum`.

    With one label more than it has axes, it holds the diagonal of the last two. If it is boolean it
    selects, so that a False beside an infinity gives 0 and not NaN.
    """

    array: jax.Array
    labels: Labels


def labels_of(dot: Dot, left_ndim: int, right_ndim: int) -> tuple[Labels, Labels, Labels]:
    """Labels for the left operand, the right operand and the result, all below their total ndim."""
    left, right = list(range(left_ndim)), list(range(left_ndim, left_ndim + right_ndim))
    for own, theirs in zip(dot.contracting[0] + dot.batch[0], dot.contracting[1] + dot.batch[1]):
        right[theirs] = left[own]
    out = [left[axis] for axis in dot.batch[0] + dot.free(0, left_ndim)]
    return left, right, out + [right[axis] for axis in dot.free(1, right_ndim)]


def factor_terms(
    left: jax.Array, right: jax.Array, labels: Labels, rank: int, out: Collection[int]
) -> list[Term]:
    """A matrix's two factors. One that is summed over comes first, to keep what follows small."""
    batch, columns_start = left.ndim + right.ndim - 2 - len(labels), left.ndim - 1
    terms = [
        Term(left, [*labels[:columns_start], rank]),
        Term(right, [*labels[:batch], rank, *labels[columns_start:]]),
    ]
    return terms[::-1] if set(labels[batch:columns_start]) <= set(out) else terms


def contract(
    terms: Sequence[Term],
    out: Labels,
    precision: lax.PrecisionLike = None,
    result: hijax.ShapedArray | None = None,
) -> jax.Array:
    """Multiply the terms from left to right, in the working dtype, ending sharded like `result`."""
    terms = _along_diagonals(terms, out)
    dtype = working_dtype(*(term.array.dtype for term in terms), result.dtype if result else bool)
    sharding = result.sharding if result and result.sharding.mesh.explicit_axes else None
    placed = {} if sharding is None else dict(zip(out, sharding.spec.partitions))
    total = terms[0]
    for count, term in enumerate(terms[1:], 2):
        needed = {*out, *(label for later in terms[count:] for label in later.labels)}
        kept = [label for label in dict.fromkeys(total.labels + term.labels) if label in needed]
        labels = kept if terms[count:] else out
        target = None if sharding is None else sharding.update(spec=jax.P(*map(placed.get, labels)))
        total = Term(_multiply(total, term, labels, dtype, precision, target), labels)
    return total.array


def _along_diagonals(terms: Sequence[Term], out: Labels) -> list[Term]:
    """Give one label to the two axes of each diagonal, at least one of which is summed over."""
    for n in range(len(terms)):
        if terms[n].array.ndim < len(terms[n].labels):
            summed, kept = sorted(terms[n].labels[-2:], key=out.__contains__)
            terms = [Term(x, [kept if a == summed else a for a in labels]) for x, labels in terms]
    return [Term(x, labels[: x.ndim]) for x, labels in terms]


def _multiply(
    first: Term,
    second: Term,
    out: Labels,
    dtype: jnp.dtype,
    precision: lax.PrecisionLike,
    sharding: jax.NamedSharding | None,
) -> jax.Array:
    if second.array.dtype == bool:
        first, second = second, first

    def times_first(y: jax.Array) -> jax.Array:
        operands = first.array.astype(dtype), first.labels, y.astype(dtype), second.labels
        return jnp.einsum(*operands, out, precision=precision, out_sharding=sharding)

    y = second.array
    if first.array.dtype != bool or not jnp.issubdtype(y.dtype, jnp.floating):
        return times_first(y)
    # Count the infinities that are selected, apart from the rest. A NaN counts as one of each sign.
    above, below = times_first(~(y < jnp.inf)) > 0, times_first(~(y > -jnp.inf)) > 0
    finite = times_first(jnp.where(jnp.isfinite(y), y, 0))
    return finite + jnp.where(above, jnp.inf, 0) - jnp.where(below, jnp.inf, 0)


def exact_matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right` at full precision on any device, even if the summed axis is sharded."""
    batch = list(range(3, left.ndim + 1))
    terms = Term(left, [*batch, 0, 1]), Term(right, [*batch, 1, 2])
    rows, columns = jax.typeof(left), jax.typeof(right).sharding.spec.partitions[-1]
    spec = rows.sharding.spec.partitions[:-1]
    sharding = rows.sharding.update(spec=jax.P(*spec, None if columns in spec else columns))
    result = rows.update(shape=(*left.shape[:-1], right.shape[-1]), sharding=sharding)
    return contract(terms, [*batch, 0, 2], lax.Precision.HIGHEST, result)
