"""What core needs to know of a type's derivatives, found once for each type.

A `@hitype` answers most of it from its declaration. Any other type has only methods, so those are
traced, and the answers are read from the programs.
"""

import functools
from typing import Literal

import jax

from hijax._jax import equations, lowering, offsets, scope, tracing
from hijax._jax.lowering import is_float0, is_hi_type, is_inexact, is_integer
from hijax.typing import Type, Value


@functools.lru_cache(maxsize=4096)
def of(ty: Type) -> "Facts":
    return Facts(ty)


class Facts:
    """The answers for one type, which may be an array's. Each is worked out when it is first needed."""

    def __init__(self, ty: Type) -> None:
        self._ty = ty

    @functools.cached_property
    def tangent(self) -> Type | None:
        return lowering.tangent_or_none(self._ty)

    @property
    def has_hi_tangent(self) -> bool:
        return is_hi_type(self.tangent)

    @property
    def tangent_kind(self) -> Literal["dense", "fields", "other"] | None:
        """For a `@hitype`: whether its tangent is the array's, its fields', or of another type."""
        return self._ty._tangent_kind if lowering.is_declared(self._ty) else None

    @functools.cached_property
    def shares_integers(self) -> bool:
        """Whether a tangent holds integer components that are the value's."""
        method = getattr(type(self._ty), "align_tangent", None)
        if method is None or hasattr(method, "is_placeholder"):
            return False
        return self.has_hi_tangent and any(map(is_integer, self._ty.to_tangent_aval().lo_ty()))

    @functools.cached_property
    def is_transparent(self) -> bool:
        """Whether the components of a tangent are the tangents of the components."""
        if not is_hi_type(self._ty):
            return True
        if self.tangent is None or type(self.tangent) is not type(self._ty):
            return False
        own, found = ([a.to_tangent_aval() for a in ty.lo_ty()] for ty in (self._ty, self.tangent))
        is_same = len(own) == len(found) and all(map(lowering.same_type, own, found))
        return is_same and of(self.tangent).adds_componentwise

    @functools.cached_property
    def adds_componentwise(self) -> bool:
        """For a tangent type: whether its floating-point components are linear coordinates on it."""
        if not is_hi_type(ty := self._ty):
            return True
        meshes = (aval.sharding.mesh for aval in ty.lo_ty())
        if any(mesh.auto_axes + mesh.explicit_axes for mesh in meshes):
            ty = lowering.unplaced(ty)  # Its mesh may not be the current one.
        avals = ty.lo_ty()
        if not all(is_inexact(aval) or is_float0(aval) or is_integer(aval) for aval in avals):
            return False
        if any(map(is_integer, avals)) and not (of(ty).shares_integers and of(ty).tangent == ty):
            return False
        return _sums_each_float(ty)

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether the array is a linear function of the components, with the integers held still.

        Only then does a gradient, which holds a derivative for each field, stand for an array.
        """
        plain = lowering.unplaced(self._ty).normalize()
        return _materializes_linearly(plain) if plain == self._ty else of(plain).is_linear


def _sums_each_float(ty: Type) -> bool:
    def add(*components: Value) -> list[jax.Array]:
        with scope.expanding():
            return ty.lower_val(ty.vspace_add(*lowering.raise_all([ty, ty], components)))

    avals = ty.lo_ty()
    try:
        program = tracing.trace(add, [*avals, *avals], lower=True).pruned()
    except NotImplementedError:
        return False
    pairs = enumerate(zip(avals, equations.summed_arguments(program)))
    return all(terms == {n, len(avals) + n} or not is_inexact(aval) for n, (aval, terms) in pairs)


def _materializes_linearly(ty: Type) -> bool:
    avals = ty.lo_ty()
    moving = list(map(is_inexact, avals))

    def dense(*arrays: Value) -> list[jax.Array]:
        with scope.expanding():
            return [ty.materialize(*lowering.raise_all([ty], arrays))]

    try:
        program = tracing.trace(dense, avals, lower=True).pruned()
    except Exception:  # The author's error belongs to whoever materializes, not to every gradient.
        return True
    if offsets.has_offset(program, moving):
        return False

    # A function is affine if its derivative is the same at every point.
    def slope(*arrays: Value) -> list[jax.Array]:
        point, direction = arrays[: len(avals)], arrays[len(avals) :]
        return jax.jvp(program.__call__, point, direction)[1]

    try:
        derivative = tracing.trace(slope, [*avals, *(a.to_tangent_aval() for a in avals)])
    except (NotImplementedError, TypeError, ValueError):
        return False
    needed = tracing.inputs_needed(derivative, [True])
    return not any(used and is_float for used, is_float in zip(needed, moving))
