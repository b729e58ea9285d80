"""Specs that tell `vmap` and `shard_map` how to cut a hi value."""

import dataclasses
from typing import Any

import jax

from hijax._jax import values
from hijax.typing import Spec


class MappingSpec(values.MappingSpec):
    """Base class for the `in_axes` and `out_axes` entries of a hi type."""


class HiPspec(values.HiPspec):
    """Base class for the `in_specs` and `out_specs` entries of a hi type."""

    def to_lo(self) -> tuple[jax.P, ...]:
        """One partition spec per component, in the order of `lo_ty`."""
        raise missing(self, "to_lo", "shard_map")

    def to_tangent_spec(self) -> Spec:
        """The spec of a tangent: a `jax.P` if tangents are arrays, and otherwise an `HiPspec`."""
        raise missing(self, "to_tangent_spec", "differentiating through jax.shard_map")

    def to_ct_spec(self) -> Spec:
        """The spec of a cotangent. By default it follows from the tangent's."""
        tangent = self.to_tangent_spec()
        return self if tangent == self else tangent.to_ct_spec()


def missing(owner: Any, method: str, purpose: str) -> NotImplementedError:
    name = type(owner).__name__
    return NotImplementedError(f"{purpose} needs `{name}.{method}`. Define `{method}` on {name}.")


@dataclasses.dataclass(frozen=True)
class ComponentSpec(HiPspec):
    """An `HiPspec` spelled out for one type. `tangent` is None if it is the spec itself."""

    components: tuple[jax.P, ...]
    tangent: Any = None
    for_residual: bool = False

    def to_lo(self) -> tuple[jax.P, ...]:
        return self.components

    def to_tangent_spec(self) -> Spec:
        return self if self.tangent is None else self.tangent


def padded(spec: jax.P, ndim: int) -> tuple[Any, ...]:
    """The entries of `spec`, one per axis."""
    entries = tuple(spec.partitions)
    return entries + (None,) * (ndim - len(entries))


def trimmed(entries: Any) -> jax.P:
    """A spec without trailing Nones, so that it fits arrays of any sufficient rank."""
    entries = list(entries)
    while entries and entries[-1] is None:
        entries.pop()
    return jax.P(*entries)


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a partition spec."""
    if entry is None or entry is jax.P.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)
