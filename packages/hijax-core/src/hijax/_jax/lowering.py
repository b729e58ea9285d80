"""What can be learnt of any type from its lowering methods alone."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hijax._jax import scope, tracing, values
from hijax._jax.auxiliary import with_aux
from hijax._jax.values import Mesh, Type, Value


def is_hi_type(aval: Type) -> bool:
    return isinstance(aval, values.HiType)


# The class of each kind of hi value, and the module that registered it.
value_classes: dict[type, str] = {}


def is_hi(x: object) -> bool:
    """Whether `x` is a hi value or a tracer of one."""
    if isinstance(x, values.Tracer):
        return hasattr(type(x.aval), "_as_one_value")
    cls = type(x)
    return cls in value_classes or any(base in value_classes for base in cls.__mro__[1:-1])


def is_declared(ty: Type) -> bool:
    """Whether `@hitype` derived this type, so that its values have named fields."""
    return hasattr(type(ty), "_declaration")


def stands_for_array(ty: Type) -> bool:
    method = getattr(type(ty), "materialize", None)
    return method is not None and not hasattr(method, "is_placeholder")


def components_of(value: Value) -> list[Value]:
    """The arrays in any JAX value."""
    ty = values.typeof(value)
    is_traced = isinstance(value, values.Tracer) and is_hi_type(ty)
    return ty._components_of(value) if is_traced else lower(ty, value)


def as_one_value(value: Value) -> Value:
    """Turn a value class around tracers into one tracer, which a transformation can follow."""
    if isinstance(value, values.Tracer) or not is_hi(value):
        return value
    return values.typeof(value)._as_one_value(value)


def lo_types(aval: Type) -> list[Any]:
    return list(aval.lo_ty()) if is_hi_type(aval) else [aval]


def lower(aval: Type, value: Value) -> list[Any]:
    return list(aval.lower_val(value)) if is_hi_type(aval) else [value]


def lower_all(avals: Sequence[Any], hi_values: Sequence[Any]) -> list[Any]:
    return [lo for aval, value in zip(avals, hi_values, strict=True) for lo in lower(aval, value)]


def raise_all(avals: Sequence[Any], components: Iterable[Any]) -> list[Any]:
    """Put components, traced or not, into value classes."""
    components = iter(components)
    with scope.expanding():
        return [
            aval.raise_val(*itertools.islice(components, len(aval.lo_ty())))
            if is_hi_type(aval)
            else next(components)
            for aval in avals
        ]


def retype(ty: Type, components: Sequence[Any]) -> Type:
    """The type of the value that `ty` would raise from components of these types."""
    if not is_hi_type(ty):
        return components[0]
    components = tuple(aval.strip_weak_type() for aval in components)
    return ty if components == tuple(ty.lo_ty()) else _retype(ty, components)


@functools.lru_cache(maxsize=4096)
def _retype(ty: Type, components: tuple[Any, ...]) -> Type:
    def build(*arrays: Value) -> tuple[list[Value], Type]:
        return [], values.typeof(raise_all([ty], arrays)[0])

    return with_aux(tracing.trace, build, components, lower=True)[1]


def same_type(declared: Type, actual: Type) -> bool:
    """Whether two types agree, apart from weak types, meshes and varying axes."""
    if declared is actual or declared == actual:
        return True
    if isinstance(declared, values.ShapedArray) and isinstance(actual, values.ShapedArray):
        return (
            declared.shape == actual.shape
            and declared.dtype == actual.dtype
            and values.partitions(declared) == values.partitions(actual)
        )
    if type(declared) is not type(actual):
        return False
    if not is_hi_type(declared):
        return hasattr(declared, "inner_aval") and same_type(declared.inner_aval, actual.inner_aval)
    expected, found = declared.lo_ty(), actual.lo_ty()
    if len(expected) != len(found) or not all(map(same_type, expected, found)):
        return False
    # The components agree, so any difference that remains is in the static parameters.
    found = tuple(aval.strip_weak_type() for aval in found)
    return _retype(declared, found).normalize() == _retype(actual, found).normalize()


def same_kind(declared: Type, actual: Type) -> bool:
    """Whether two hi types agree in all but their placement and the width of their floats."""
    if declared == actual:
        return True
    if type(declared) is not type(actual):
        return False
    own, found = declared.lo_ty(), actual.lo_ty()
    outline = lambda aval: (aval.shape, is_inexact(aval) or aval.dtype)
    if list(map(outline, own)) != list(map(outline, found)):
        return False
    try:
        return same_type(declared, retype(actual, own))
    except (TypeError, ValueError):
        return False


def spelled_out(ty: Type) -> str:
    """A type for an error message, with what its short form may leave out."""
    if not is_hi_type(ty):
        return ty.str_short()
    static = [f"{k}={v!r}" for k, v in ty.static.items()] if is_declared(ty) else []
    components = ", ".join(aval.str_short() for aval in ty.lo_ty())
    return f"{ty.str_short()} ({'; '.join([f'components {components}', *static])})"


def is_float0(aval: Type) -> bool:
    return isinstance(aval, values.ShapedArray) and aval.dtype == jax.dtypes.float0


def is_inexact(aval: Type) -> bool:
    return aval.dtype != jax.dtypes.float0 and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_integer(aval: Type) -> bool:
    """Whether this is an array of integers or booleans."""
    if not isinstance(aval, values.ShapedArray) or is_float0(aval):
        return False
    return aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.integer)


def tangent_or_none(ty: Type) -> Type:
    try:
        return ty.to_tangent_aval()
    except NotImplementedError:
        return None


def tangent_kind(ty: Type) -> str | None:
    """For a `@hitype`, whether its tangent is "dense", that of its "fields", or some "other"."""
    return ty._tangent_kind if is_declared(ty) else None


@functools.lru_cache(maxsize=4096)
def shares_integers(ty: Type) -> bool:
    """Whether a tangent of this type holds integer components that are the value's."""
    method = getattr(type(ty), "align_tangent", None)
    if method is None or hasattr(method, "is_placeholder"):
        return False
    return has_hi_tangent(ty) and any(map(is_integer, ty.to_tangent_aval().lo_ty()))


def has_hi_tangent(ty: Type) -> bool:
    return is_hi_type(tangent_or_none(ty))


@functools.lru_cache(maxsize=4096)
def adds_componentwise(ty: Type) -> bool:
    """Whether the floating-point components of a tangent type are linear coordinates on it."""
    if not is_hi_type(ty):
        return True
    if any(aval.sharding.mesh.auto_axes + aval.sharding.mesh.explicit_axes for aval in ty.lo_ty()):
        ty = unplaced(ty)  # Its mesh may not be the current one.
    avals = ty.lo_ty()
    if not all(is_inexact(aval) or is_float0(aval) or is_integer(aval) for aval in avals):
        return False
    if any(map(is_integer, avals)) and not (shares_integers(ty) and ty.to_tangent_aval() == ty):
        return False

    def add(*components: Value) -> list[Any]:
        with scope.expanding():
            return lower(ty, ty.vspace_add(*raise_all([ty, ty], components)))

    try:
        program = tracing.trace(add, [*avals, *avals], lower=True).pruned()
    except NotImplementedError:
        return False
    inputs = program.binders[len(program.consts) :]
    sums = {
        id(eqn.outvars[0]): set(map(id, eqn.invars))
        for eqn in program.jaxpr.eqns
        if eqn.primitive.name in ("add", "add_any")
    }
    return all(
        sums.get(id(out)) == {id(x), id(y)} or not is_inexact(aval)
        for aval, out, x, y in zip(avals, program.jaxpr.outvars, inputs, inputs[len(avals) :])
    )


@functools.lru_cache(maxsize=4096)
def is_transparent(ty: Type) -> bool:
    """Whether the components of a tangent are the tangents of the components."""
    if not is_hi_type(ty):
        return True
    tangent = tangent_or_none(ty)
    if type(tangent) is not type(ty):
        return False
    expected = [aval.to_tangent_aval() for aval in ty.lo_ty()]
    found = [aval.to_tangent_aval() for aval in tangent.lo_ty()]
    same = len(expected) == len(found) and all(map(same_type, expected, found))
    return same and adds_componentwise(tangent)


@functools.lru_cache(maxsize=4096)
def records_varying_axes(ty: Type, mesh: Mesh) -> bool:
    """Whether a type can say along which of a mesh's axes its components vary."""
    axes, manual = frozenset(mesh.axis_names), (jax.sharding.AxisType.Manual,) * len(mesh.shape)
    mesh = jax.sharding.AbstractMesh(mesh.axis_sizes, mesh.axis_names, manual)
    replicated = jax.NamedSharding(mesh, jax.P())
    avals = [values.ShapedArray(a.shape, a.dtype, sharding=replicated) for a in lo_types(ty)]
    probed = retype(ty, [values.with_varying_axes(aval, axes) for aval in avals])
    return all(values.varying_axes(aval) == axes for aval in lo_types(probed))


def varying_axes(aval: Type) -> frozenset[Any]:
    arrays = [lo for lo in lo_types(aval) if isinstance(lo, values.ShapedArray)]
    return frozenset().union(*map(values.varying_axes, arrays))


def dense_type(ty: Type) -> Type:
    """The type of the array that values of `ty` stand for."""
    if not is_hi_type(ty):
        return ty
    dense = vars(ty).get("dense") if hasattr(ty, "__dict__") else None
    return dense if isinstance(dense, values.ShapedArray) else _traced_dense_type(ty)


@tracing.cache
def _traced_dense_type(ty: Type) -> Type:
    def materialize(*components: Value) -> list[Any]:
        with scope.expanding():
            return [ty.materialize(*raise_all([ty], components))]

    return tracing.trace(materialize, ty.lo_ty(), lower=True).out_avals[0].strip_weak_type()


def unplaced(ty: Type) -> Type:
    """The type with no mesh, sharding or varying axes, to compare equal wherever a value is."""
    return retype(ty, [values.ShapedArray(aval.shape, aval.dtype) for aval in ty.lo_ty()])


@tracing.cache
def result_type(operation: Any, types: tuple[Any, ...]) -> Type:
    """The type that an array operation gives, on the arrays that these types stand for."""
    dense = list(map(dense_type, types))
    varying = frozenset().union(*map(values.varying_axes, dense))
    result = tracing.stage(operation, *dense).out_types
    return (
        jax.tree.map(lambda ty: values.with_varying_axes(ty, varying), result)
        if varying
        else result
    )
