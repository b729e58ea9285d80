"""Where a mapping spec puts the mapped axis in each component of any type."""

from collections.abc import Sequence
from typing import Any

from hijax._jax import batching
from hijax._jax.lowering import lo_types, retype
from hijax.typing import AxisData, Spec, Type

# Stacking a type this many times reveals the new axis, since no real axis has such a size.
MARKER = 1_000_000_007


def marked_axes(avals: Sequence[Any]) -> list[int | None]:
    return [aval.shape.index(MARKER) if MARKER in aval.shape else None for aval in avals]


def component_dims(element: Type, spec: Spec) -> list[int | None]:
    """The batch axis of each component, when values of type `element` are stacked by `spec`."""
    if spec is None:
        return [None] * len(lo_types(element))
    return marked_axes(lo_types(element.inc_rank(MARKER, spec)))


def new_axis_spec(element: Type, spec: Spec) -> Spec:
    """The spec for `inc_rank` that stands for `spec`, which may be an integer."""
    if type(spec) is not int:
        return spec
    leading = element.leading_axis_spec()
    if spec == 0:
        return leading
    if type(leading) is int or "axis_spec" in vars(type(element)):
        return spec
    if spec == -element.ndim - 1:
        return leading
    raise unmappable(element, spec)


def unmappable(ty: Type, axis: int) -> ValueError:
    return ValueError(
        f"Cannot map {ty} along axis {axis}: its type has no spec for that axis. Use axis 0, or "
        "one of the type's own mapping specs."
    )


def batched_type(axis_data: AxisData, aval: Type, spec: Spec = None) -> Type:
    """In a batch rule, the type of a batch of `aval`, sharding included. By default it leads."""
    spec = aval.leading_axis_spec() if spec is None else spec
    pairs = zip(lo_types(aval), component_dims(aval, spec))
    components = [batching.stacked_array_type(axis_data, lo, dim) for lo, dim in pairs]
    return retype(aval.inc_rank(axis_data.size, spec), components)


def mapped_size(ty: Type, spec: Spec) -> int | None:
    """The size of the axis that `spec` maps, or None if it maps no component."""
    shape = getattr(ty, "shape", ())
    if type(spec) is int and 0 <= spec < len(shape):
        ty.dec_rank(shape[spec], spec)
        return shape[spec]
    shapes = [aval.shape for aval in ty.lo_ty()]
    failures = []
    for size in dict.fromkeys([size for shape in shapes for size in shape] or [0]):
        try:
            element = ty.dec_rank(size, spec)
            if all(dim is None for dim in component_dims(element, spec)):
                return None
            if [aval.shape for aval in element.inc_rank(size, spec).lo_ty()] == shapes:
                return size
        except (AssertionError, IndexError, TypeError, ValueError) as error:
            failures.append(error)
    if failures and str(failures[0]):
        raise failures[0]
    raise ValueError(f"Cannot map {ty} with {spec!r}: no axis size fits all of its components.")
