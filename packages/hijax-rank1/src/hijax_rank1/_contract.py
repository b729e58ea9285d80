"""A product in which some operands are given as factors, computed two arrays at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hijax.operations import Dot


class Term(NamedTuple):
    """An array with a label for each axis."""

    array: jax.Array
    labels: list[int]


def labels_of(dot: Dot, ndims: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Labels for the axes of the left operand, the right operand and the result."""
    left, right = list(range(ndims[0])), list(range(ndims[0], sum(ndims)))
    for own, theirs in zip(dot.contracting[0] + dot.batch[0], dot.contracting[1] + dot.batch[1]):
        right[theirs] = left[own]
    out = [left[axis] for axis in dot.batch[0] + dot.free(0, ndims[0])]
    return left, right, out + [right[axis] for axis in dot.free(1, ndims[1])]


def factor_terms(
    left: jax.Array, right: jax.Array, labels: list[int], rank: int, shared: Sequence[int]
) -> list[Term]:
    """A matrix's two factors. One that meets the other operand comes first, to keep sums small."""
    *batch, rows, columns = labels
    terms = [Term(left, [*batch, rows, rank]), Term(right, [*batch, rank, columns])]
    return terms if rows in shared else terms[::-1]


def contract(terms: Sequence[Term], out: list[int], dot: Dot, result: Any = None) -> jax.Array:
    """Multiply the terms from left to right. `result` is the type whose sharding the end has."""
    total = terms[0]
    sharding = None if result is None or not result.sharding.mesh.explicit_axes else result.sharding
    placed = {} if sharding is None else dict(zip(out, sharding.spec.partitions))
    for count, term in enumerate(terms[1:], 2):
        needed = {*out, *(label for later in terms[count:] for label in later.labels)}
        kept = [label for label in dict.fromkeys(total.labels + term.labels) if label in needed]
        labels = kept if terms[count:] else out
        spec = jax.P(*map(placed.get, labels))
        array = jnp.einsum(
            *total,
            *term,
            labels,
            precision=dot.precision,
            preferred_element_type=dot.dtype,
            out_sharding=None if sharding is None else sharding.update(spec=spec),
        )
        total = Term(array, labels)
    return total.array
