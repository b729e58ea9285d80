"""Refusing a value that JAX would silently relabel as another type with the same components."""

import functools
import sys
from collections.abc import Callable
from typing import TypeVar

import jax

from hijax._jax import frames, lowering, refs, scope, values
from hijax.typing import Type, Value

T = TypeVar("T")

_MESSAGES = {
    "ref": (
        "Cannot write a {actual} into a ref of a {declared}. Convert it to that type first. A type "
        "that converts what is written does so only under an index, as in `ref[:] = x`."
    ),
    "compiled": (
        "This function was compiled for a {declared}, but got a {actual}. Compile it for that type."
    ),
    "program": (
        "A traced function that takes a {declared} got a {actual}. If that is a tangent, give "
        "jax.jvp one of the type jax.typeof(value).to_tangent_aval()."
    ),
}


def checking_jax(lower_val: Callable[[Type, Value], T]) -> Callable[[Type, Value], T]:
    """Wrap a type's `lower_val`, which is all that JAX calls before it relabels a value."""

    @functools.wraps(lower_val)
    def checked(self: Type, value: Value) -> T:
        if frames.is_jax(caller := sys._getframe(1)):
            for found in frames.under_way(caller, self, value):
                _check(*found)
        return lower_val(self, value)

    return checked


def _check(receiver: str, declared: Type, value: Value) -> None:
    if not lowering.is_hi(value) and not isinstance(value, jax.Array) and receiver != "ref":
        return
    with scope.expanding():
        actual = values.typeof(value)
    if actual == declared or refs.holds_refs(actual) or refs.holds_refs(declared):
        return
    if not _has_the_parameters_of(declared, actual):
        names = {"declared": lowering.spelled_out(declared), "actual": lowering.spelled_out(actual)}
        raise TypeError(_MESSAGES[receiver].format(**names))


def _has_the_parameters_of(declared: Type, actual: Type) -> bool:
    """Whether only the components differ, which JAX compares for itself."""
    if type(declared) is not type(actual) or len(declared.lo_ty()) != len(actual.lo_ty()):
        return False
    try:
        return lowering.same_type(lowering.retype(declared, actual.lo_ty()), actual)
    except (TypeError, ValueError):
        return False
