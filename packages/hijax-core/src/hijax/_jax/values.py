"""JAX's types, zeros and accumulators, and the operations on array types."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from jax._src import ad_util, core, effects, hijax, tree_util
from jax._src.interpreters import ad
from jax._src.state import types
from jax.experimental import hijax as public

from hijax.typing import Type, Value

# The structure of a pytree. JAX binds `PyTreeDef` to a variable, which is no type to a checker.
TreeDef: TypeAlias = Any

AbstractValue = core.AbstractValue
ShapedArray = core.ShapedArray
ShardingTypeError = core.ShardingTypeError
Tracer = core.Tracer
aval_method = core.aval_method
aval_property = core.aval_property
typeof = core.typeof

AbstractRef = types.AbstractRef
TransformedRef = types.TransformedRef
control_flow_allowed_effects = effects.control_flow_allowed_effects

HiType = hijax.HiType
HiPspec = hijax.HiPspec
MappingSpec = hijax.MappingSpec
register_hitype = hijax.register_hitype

Zero = ad_util.Zero
GradAccum = ad.GradAccum
NullAccum = ad.NullAccum
RefAccum = ad.RefAccum
ValAccum = ad.ValAccum
is_undefined_primal = ad.is_undefined_primal
add_tangents = ad.add_tangents
instantiate_zeros: Callable[[Any], Any] = ad.instantiate_zeros

broadcast_prefix = tree_util.broadcast_prefix


# What `jax.experimental.hijax` had in JAX 0.10 and has lost since, with what took its place.
RETIRED = {
    "AvalMutableQDD": "a ref of a hi value",
    "AvalQDD": "a ref of a hi value",
    "HiPrimitive": "hijax.HiPrim",
    "MutableHiType": "a ref of a hi value",
}


def retired(name: str) -> type:
    if not hasattr(public, name):
        raise AttributeError(f"`{name}` exists only with JAX 0.10. Use {RETIRED[name]}.")
    return getattr(public, name)


def contents_type(x: Value) -> Type:
    """The type of `x` or, if `x` is a ref, of what it holds."""
    aval = core.typeof(x)
    return aval.inner_aval if isinstance(aval, AbstractRef) else aval


def is_hi_ref(aval: Type) -> bool:
    return isinstance(aval, AbstractRef) and aval.is_high


def varying_axes(aval: Type) -> frozenset[Any]:
    """The manual mesh axes along which an array differs between shards."""
    return aval.mat.varying


def vary(array: Value, axes: Iterable[Any]) -> Value:
    """Mark an array as varying along those of these manual mesh axes that it does not yet."""
    known = varying_axes(core.typeof(array))
    return core.pvary(array, tuple(axis for axis in axes if axis not in known))


def manual_axis_type(varying: frozenset[Any]) -> Any:
    return core.ManualAxisType(varying=varying)


def with_varying_axes(aval: Type, axes: frozenset[Any]) -> Type:
    return aval.update(manual_axis_type=aval.mat.update(varying=axes))


def partitions(aval: Type) -> tuple[Any, ...]:
    """One entry per axis of an array type: the mesh axes that it is split over, or None."""
    return tuple(aval.sharding.spec.partitions)


def fill(mask: Sequence[bool], present: Sequence[Value], absent: Sequence[Value]) -> list[Value]:
    """`absent`, with the entries that `mask` marks replaced in turn from `present`."""
    remaining = iter(present)
    return [next(remaining) if marked else other for marked, other in zip(mask, absent)]
