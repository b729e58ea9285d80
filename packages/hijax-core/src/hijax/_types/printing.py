"""What a derived type prints after its shape, so that it prints unlike any other."""

from collections.abc import Iterator

import numpy as np

from hijax._jax import lowering, values
from hijax.typing import Type


def notes(ty: Type, spells_static: bool) -> list[str]:
    """All that tells `ty` from other types of its name and shape, unless it is the usual thing.

    Args:
        ty: A `DerivedType`.
        spells_static: Whether its name already tells its static fields.
    """
    dtype = [] if ty.dtype == np.float32 else [str(ty.dtype)]
    return [*dtype, *_inner_sizes(ty), *_components(ty), *([] if spells_static else _static(ty))]


def _inner_sizes(ty: Type) -> Iterator[str]:
    declared = ty._declaration
    sizes = {
        name: size
        for aval, axes in zip(ty.components, declared.components.values())
        if declared.axes and axes
        for name, size in zip(axes.names, lowering.dense_type(aval).shape[-len(axes.names) :])
        if name not in (*declared.axes.names, *declared.static)
    }
    return (f"{name}={size}" for name, size in sizes.items())


def _components(ty: Type) -> Iterator[str]:
    declared = ty._declaration.components.items()
    for (name, pattern), aval, axes in zip(declared, ty.components, ty._layout.axes):
        entries = values.partitions(lowering.dense_type(aval))
        is_sharded_inside = any(entry and axis is None for entry, axis in zip(entries, axes))
        if pattern is None or lowering.is_hi_type(aval) or is_sharded_inside:
            yield f"{name}={aval.str_short()}"
        elif aval.dtype != ty.dtype:
            yield f"{name}={aval.dtype}"


def _static(ty: Type) -> Iterator[str]:
    declared = ty._declaration
    shown = ("dtype", *(declared.axes.names if declared.axes else ()))
    for name, value in ty.static.items():
        is_default = name in declared.defaults and repr(value) == repr(declared.defaults[name])
        if name not in shown and not is_default:
            yield f"{name}={' '.join(repr(value).split())}"
