"""From a partition spec over a value's axes to one spec per component."""

import dataclasses
from collections.abc import Hashable, Set
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType

from hijax._jax import values
from hijax._jax.lowering import is_hi_type, retype, tangent_or_none
from hijax._types.batch_dims import component_dims
from hijax._types.specs import ComponentSpec, mesh_axes, padded, trimmed
from hijax.typing import Mesh, Spec, Type


def inferred_axes(ty: Type) -> tuple[tuple[int | None, ...], ...]:
    """How the components of a hand-written type follow the axes of its values."""
    fields = dataclasses.fields(ty) if dataclasses.is_dataclass(ty) else ()
    names = [f.name for f in fields if isinstance(getattr(ty, f.name), jax.NamedSharding)]
    if len(names) == 1 and ty.ndim:
        # Shard every axis over a mesh axis of its own, and see where each one lands.
        labels = tuple(map(str, range(ty.ndim)))
        mesh = AbstractMesh((1,) * ty.ndim, labels, (AxisType.Explicit,) * ty.ndim)
        probe = dataclasses.replace(ty, **{names[0]: jax.NamedSharding(mesh, jax.P(*labels))})
        return tuple(
            tuple(None if label is None else int(label) for label in values.partitions(aval))
            for aval in probe.lo_ty()
        )
    try:
        dims = component_dims(ty, ty.leading_axis_spec())
    except NotImplementedError:
        dims = [None] * len(ty.lo_ty())
    return tuple(
        tuple(0 if axis == dim else None for axis in range(aval.ndim))
        for aval, dim in zip(ty.lo_ty(), dims)
    )


def component_spec(ty: Type, spec: Spec) -> ComponentSpec:
    """Spell out a `jax.P`, or a hand-written `HiPspec`, for the type `ty`."""
    if isinstance(spec, ComponentSpec):
        return spec
    if isinstance(spec, jax.P):
        components, whole = _from_value_spec(ty, spec), spec
    else:
        components, whole = tuple(spec.to_lo()), None
        if len(components) != len(ty.lo_ty()):
            raise ValueError(
                f"{spec} has {len(components)} partition specs, but {ty} has {len(ty.lo_ty())} "
                "components. Use a plain jax.P with hijax.shard_map."
            )
    tangent = tangent_or_none(ty)
    if tangent is None or tangent == ty:
        return ComponentSpec(components)
    if whole is None:
        try:
            whole = spec.to_tangent_spec()
        except NotImplementedError:
            whole = spec if type(tangent) is type(ty) else _to_value_spec(ty, components)
    return ComponentSpec(
        components, tangent.partition_spec(whole) if is_hi_type(tangent) else whole
    )


def _from_value_spec(ty: Type, spec: jax.P) -> tuple[jax.P, ...]:
    entries = tuple(spec.partitions)
    if all(entry is None for entry in entries):
        return (jax.P(),) * len(ty.lo_ty())
    followed = ty.component_axes()
    for axis, entry in enumerate(entries):
        if mesh_axes(entry) and not any(axis in axes for axes in followed):
            known = sorted({a for axes in followed for a in axes if a is not None})
            raise ValueError(
                f"Cannot shard axis {axis} of {ty} as {spec} asks: no component follows that axis. "
                f"The axes that can be sharded are {known}."
            )
    return tuple(
        trimmed(None if a is None or a >= len(entries) else entries[a] for a in axes)
        for axes in followed
    )


def _to_value_spec(ty: Type, components: tuple[jax.P, ...]) -> jax.P:
    entries = {
        axis: entry
        for axes, spec in zip(ty.component_axes(), components)
        for axis, entry in zip(axes, padded(spec, len(axes)))
        if axis is not None and entry is not None
    }
    return jax.P(*(entries.get(axis) for axis in range(max(entries, default=-1) + 1)))


def shard(
    ty: Type, mesh: Mesh, manual_axes: Set[Hashable], check_vma: bool, spec: ComponentSpec
) -> Type:
    pairs = zip(ty.lo_ty(), spec.to_lo(), strict=True)
    return retype(ty, [aval.shard(mesh, manual_axes, check_vma, part) for aval, part in pairs])


def resharded(ty: Type, sharding: jax.NamedSharding | values.HiPspec) -> Type:
    if isinstance(sharding, jax.NamedSharding):
        mesh, specs = sharding.mesh.abstract_mesh, ty.partition_spec(sharding.spec).to_lo()
    else:
        mesh, specs = jax.sharding.get_abstract_mesh(), ty.partition_spec(sharding).to_lo()
    parts = [
        aval.update(sharding=jax.NamedSharding(mesh, jax.P(*padded(spec, aval.ndim))))
        for aval, spec in zip(ty.lo_ty(), specs, strict=True)
    ]
    return retype(ty, parts)


def residual_spec(ty: Type, mesh: Mesh, check_vma: bool, all_names: Any) -> ComponentSpec:
    components = tuple(aval.nospec(mesh, check_vma, all_names) for aval in ty.lo_ty())
    tangent = tangent_or_none(ty)
    if tangent is None or tangent == ty:
        return ComponentSpec(components, None, any(components))
    return ComponentSpec(components, tangent.nospec(mesh, check_vma, all_names), any(components))


class ShardsMayDisagreeError(ValueError):
    """A component that the shards of a result must share is not known to be the same on each."""


def check_replication(ty: Type, spec: ComponentSpec, check_vma: bool) -> None:
    """Raise unless the shards of a result are known to agree on the components they must share."""
    used = [{name for entry in p.partitions for name in mesh_axes(entry)} for p in spec.to_lo()]
    for aval, own in zip(ty.lo_ty(), used):
        suspect = values.varying_axes(aval) if check_vma else set().union(*used)
        if unproven := suspect - own:
            raise ShardsMayDisagreeError(
                f"The shards of this {ty} may not make up one value: its out_specs need a component "
                f"to be the same all along the mesh axes {sorted(unproven)}, and it may differ "
                "there. Shard a batch axis instead, or return the materialized array."
            )
