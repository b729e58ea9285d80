"""Conformance cases, against Python's own tuples."""

from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax.typing import Tree, Value
from hijax_testing import Case
from hijax_tuple import _value
from hijax_tuple._specs import TupP
from hijax_tuple._value import TupTy, get_tuple_element, make_tup

P = jax.P


def view(value: Value) -> Tree:
    return (
        tuple(map(view, value))
        if isinstance(jax.typeof(value), TupTy)
        else hijax.materialize(value)
    )


def _arrays(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    first, second = jax.random.split(key)
    return jax.random.normal(first, (4, 3)), jax.random.normal(second, ())


def _nested(key: jax.Array) -> Any:
    matrix, scalar = _arrays(key)
    return make_tup(
        make_tup(matrix, scalar), jax.random.randint(key, (2,), 0, 9), make_tup(), -matrix[0]
    )


CASES = [
    Case(
        "make_tup",
        make_tup,
        _arrays,
        lambda *elements: elements,
        primitive=_value.make_p,
        view=view,
        shardings=(P("i"), P()),
    ),
    Case(
        "get_tuple_element",
        lambda tup: get_tuple_element(tup, 0),
        lambda key: (make_tup(*_arrays(key)),),
        lambda tup: tup[0],
        primitive=_value.get_p,
        view=view,
        shardings=(TupP([P("i"), P()]),),
    ),
    Case(
        "add_to_element",
        lambda tup, term: _value.add_at_p(tup, term, index=1),
        lambda key: (make_tup(*_arrays(key)), jax.random.uniform(key)),
        lambda tup, term: (tup[0], tup[1] + term),
        primitive=_value.add_at_p,
        view=view,
    ),
    Case(
        "nested_with_integers",
        lambda tup: (jnp.sin(tup[0][0]) * tup[-1][None] + tup[0][1], tup[1] + 1),
        lambda key: (_nested(key),),
        lambda tup: (jnp.sin(tup[0][0]) * tup[-1][None] + tup[0][1], tup[1] + 1),
        view=view,
    ),
]
