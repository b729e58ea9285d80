"""What can be learnt of any type from its lowering methods alone."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hijax._jax import scope, tracing, values
from hijax._jax.auxiliary import with_aux
from hijax.typing import Mesh, Spec, Type, Value


class OwnType(values.HiType):
    """What primitives ask of hijax's types. `hijax.HiType` answers, with the help of primitives.

    That is the one place where the two depend on each other. A type that was made with JAX's own base
    class is a hi type too, but answers none of this.
    """

    # Whether a tangent holds the value's integer components.
    _shares_integers: bool
    # The arrays of a tracer; and one tracer for a value class around tracers.
    _components_of: Callable[[Value], list[Value]]
    _as_one_value: Callable[[Value], Value]
    # A value in the form in which it leaves a `shard_map` for the backward pass.
    _as_residual: Callable[[Value], Value]
    # A tangent with the value's integers; and a derivative marked as this type is.
    _aligned: Callable[[Value, Value], Value]
    _relabel: Callable[[Value], Value]
    # A batch axis as the type's batch rules expect it.
    _batch_spec: Callable[[Spec], Spec]


def is_hi_type(aval: Type) -> bool:
    return isinstance(aval, values.HiType)


# The class of each kind of hi value, and the module that registered it.
value_classes: dict[type, str] = {}


def is_hi(x: object) -> bool:
    """Whether `x` is a hi value or a tracer of one."""
    if isinstance(x, values.Tracer):
        return isinstance(x.aval, OwnType)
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


def components_if_known(ty: Type, value: Value) -> list[Value]:
    """A type needs no `lower_val` until it meets `jit`, so an author can try it out before."""
    try:
        return ty.lower_val(value)
    except NotImplementedError:
        return []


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
