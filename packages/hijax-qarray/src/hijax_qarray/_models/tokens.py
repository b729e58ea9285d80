"""Telling a table of embeddings from one of positions or biases, which is looked up as well.

The indices of an embedding are data: the batch chooses most of them freely. Positions are counted,
and an expert's bias is chosen by what the model computed. So each lookup leaves a mark in the
traced program, and one pass over it counts how many entries of each value the batch chooses.

The program is only read, so the two primitives here need no rule but that for their type.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from hijax.typing import Type

# The count of a value that depends on the weights, and so is no data whatever else went into it.
COMPUTED = -1


class Lookup(NamedTuple):
    """The number of a weight, and its axes that a looked-up row keeps."""

    weight: int
    row: tuple[int, ...]


_mark_p, _computed_p = core.Primitive("looked_up"), core.Primitive("computed")
_mark_p.def_abstract_eval(lambda indices, *, lookup: indices)
_computed_p.def_abstract_eval(lambda *, ty: ty)


def mark(indices: jax.Array, lookup: Lookup) -> None:
    _mark_p.bind(indices, lookup=lookup)


def computed(ty: Type) -> jax.Array:
    """The result of a product with a weight."""
    return _computed_p.bind(ty=ty)


def lookups(program: core.ClosedJaxpr, counts: Sequence[int]) -> dict[Lookup, bool]:
    """Whether each lookup was ever at data, given the count of each argument of the program."""
    found: dict[Lookup, bool] = {}
    _counted(program.jaxpr, counts, found)
    return found


def _counted(jaxpr: core.Jaxpr, given: Sequence[int], found: dict[Lookup, bool]) -> list[int]:
    # A body's arguments are its caller's last operands. A loop's first pass stands for them all.
    known = dict(zip(reversed(jaxpr.invars), reversed(given)))
    read = lambda atoms: [0 if isinstance(x, core.Literal) else known.get(x, 0) for x in atoms]
    for equation in jaxpr.eqns:
        counts, outputs = read(equation.invars), equation.outvars
        if equation.primitive is _mark_p:
            lookup, size = equation.params["lookup"], _size(outputs[0].aval)
            found[lookup] = found.get(lookup, False) or 2 * counts[0] > size
        bodies = [_counted(body, counts, found) for body in core.jaxprs_in_params(equation.params)]
        results = [max(same) for same in zip(*(b for b in bodies if len(b) == len(outputs)))]
        if not results:
            results = [_result_count(equation.primitive, counts, x.aval) for x in outputs]
        known.update(zip(outputs, results))
    return read(jaxpr.outvars)


def _result_count(primitive: core.Primitive, counts: Sequence[int], ty: Type) -> int:
    if primitive is _computed_p or COMPUTED in counts:
        return COMPUTED
    # Padding decides which positions are counted, but that does not make them data.
    if primitive is lax.cumsum_p or getattr(ty, "dtype", None) == jnp.bool_:
        return 0
    return min(sum(counts) if primitive is lax.concatenate_p else max(counts, default=0), _size(ty))


def _size(ty: Type) -> int:
    return math.prod(getattr(ty, "shape", ()))
