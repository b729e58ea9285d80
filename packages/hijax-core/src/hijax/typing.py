"""Names for what types and rules pass around.

`Type` is JAX's type of a value: a `ShapedArray` or a `HiType`. `Value` is an array, a hi value or a
tracer of either, and `Tree` a pytree of those. `Spec` says how a value is mapped or sharded: an integer,
None, a `jax.P`, or a type's own `MappingSpec` or `HiPspec`. A type checker accepts anything for those
four, since their kinds share no attributes. `AxisData` describes the axis that `vmap` maps, and `Mesh`
is a mesh, with or without devices.
"""

from collections.abc import Hashable
from typing import Any, Protocol, TypeAlias

import jax

__all__ = ["AxisData", "Mesh", "Spec", "Tree", "Type", "Value"]

Type: TypeAlias = Any
Value: TypeAlias = Any
Tree: TypeAlias = Any
Spec: TypeAlias = Any
Mesh: TypeAlias = jax.sharding.Mesh | jax.sharding.AbstractMesh


class AxisData(Protocol):
    """The axis that `vmap` maps: its name and size, and the mesh axes that it is sharded over."""

    @property
    def name(self) -> Hashable: ...

    @property
    def size(self) -> int: ...

    @property
    def spmd_name(self) -> tuple[Hashable, ...] | None: ...

    @property
    def explicit_mesh_axis(self) -> tuple[Hashable, ...] | None: ...
