"""How the axes of a value's components relate to the axes of the value."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from hijax._jax import values
from hijax._types.specs import mesh_axes
from hijax.typing import Type


@dataclasses.dataclass(frozen=True)
class Layout:
    """What `DerivedType.describe` says of one type.

    Attributes:
        shape: The shape of the value.
        dtype: The dtype of the array that the value stands for.
        axes: For each axis of each component, the axis of the value that it follows, or None.
        movable: How many leading axes of the value can be reordered. In each component, those of
            them that it has come first, in order.
        batch_axes: The movable axes along which the value is simply a stack of smaller values.
    """

    shape: tuple[int, ...]
    dtype: Any
    axes: tuple[tuple[int | None, ...], ...]
    movable: int
    batch_axes: frozenset[int]


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Axis names, such as "... m n"."""

    batched: bool
    names: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        words = text.replace("...", "... ").split()
        batched = words[:1] == ["..."]
        if not all(word.isidentifier() for word in words[batched:]):
            raise ValueError(
                f"Cannot read the axes {text!r}. Write names with spaces between them, after an "
                'optional "..." for batch axes, as in "... m n".'
            )
        return cls(batched, tuple(words[batched:]))

    def __str__(self) -> str:
        return repr(" ".join(["..."] * self.batched + list(self.names)))


def match(
    owner: str,
    value: Pattern,
    patterns: Mapping[str, Pattern],
    shapes: Sequence[tuple[int, ...]],
    static: Mapping[str, Any],
    dtype: DTypeLike,
) -> Layout:
    """Check the components' shapes against their declared axes, and find the value's shape."""
    sizes: dict[str, tuple[Any, str]] = {
        name: (int(size), f"the field `{name}`")
        for name, size in static.items()
        if type(size) is int or isinstance(size, np.integer)
    }
    axes = []
    for (field, pattern), shape in zip(patterns.items(), shapes):
        extra = len(shape) - len(pattern.names)
        if extra < 0 or (extra and not pattern.batched):
            raise TypeError(f"{owner}.{field} must have the axes {pattern}, but has shape {shape}.")
        for name, size in [("...", shape[:extra]), *zip(pattern.names, shape[extra:])]:
            known, source = sizes.setdefault(name, (size, f"`{field}`"))
            if known != size:
                raise TypeError(
                    f"The components of {owner} disagree: {name} is {known} in {source}, but "
                    f"{size} in `{field}`, which has shape {shape} and the axes {pattern}."
                )
        named = [extra + value.names.index(n) if n in value.names else None for n in pattern.names]
        axes.append((*range(extra), *named))
    batch = sizes["..."][0]
    for name in (name for name in value.names if name not in sizes):
        raise TypeError(
            f"{owner}.{name} is an axis's size, so it must be an int, not {static[name]!r}."
        )
    shape = (*batch, *(sizes[name][0] for name in value.names))
    return Layout(shape, dtype, tuple(axes), len(batch), frozenset(range(len(batch))))


def dense_type(owner: str, layout: Layout, components: Sequence[Any]) -> Type:
    """The array type that a value stands for, sharded and varying as its components are."""
    entries: list[Any] = [None] * len(layout.shape)
    for aval, axes in zip(components, layout.axes):
        for axis, entry in zip(axes, values.partitions(aval)):
            if axis is None or entry is None:
                continue
            if entries[axis] not in (None, entry):
                raise TypeError(
                    f"The components of {owner} shard its axis {axis} over both {entries[axis]!r} "
                    f"and {entry!r}. Reshard them to agree."
                )
            entries[axis] = entry
    used = [name for entry in entries for name in mesh_axes(entry)]
    if len(set(used)) != len(used):
        raise TypeError(
            f"The components of {owner} would shard it as {jax.P(*entries)}, which uses a mesh "
            "axis twice. Reshard one of them."
        )
    meshes = [aval.sharding.mesh for aval in components if not aval.sharding.mesh.empty]
    if not meshes:
        return values.ShapedArray(layout.shape, layout.dtype)
    mesh = max(meshes, key=lambda mesh: len(mesh.manual_axes))
    sharding = jax.NamedSharding(mesh, jax.P(*entries))
    varying = frozenset().union(*map(values.varying_axes, components))
    dense = values.ShapedArray(layout.shape, layout.dtype, sharding=sharding)
    return values.with_varying_axes(dense, varying) if varying else dense
