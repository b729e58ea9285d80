"""Names for what types and rules pass around.

`Type` is JAX's type of a value: a `ShapedArray` or a `HiType`. `Value` is an array, a hi value or a
tracer of either, and `Tree` a pytree of those. `Spec` says how a value is mapped or sharded: an integer,
None, a `jax.P`, or a type's own `MappingSpec` or `HiPspec`. A type checker accepts anything for those
four, since their kinds share no attributes. `AxisData` describes the axis that `vmap` maps, and `Mesh`
is a mesh, with or without devices.
"""

from hijax._jax.batching import AxisData
from hijax._jax.values import Mesh, Spec, Tree, Type, Value

__all__ = ["AxisData", "Mesh", "Spec", "Tree", "Type", "Value"]
