"""Specs with one entry for each element of a tuple."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

import hijax


@dataclasses.dataclass(frozen=True, eq=False)
class TupSpec(hijax.MappingSpec):
    """For `vmap`: each element's axis, spec or None. If all are one integer, it equals that."""

    val: tuple[Any, ...]

    def __init__(self, val: Iterable[Any]) -> None:
        object.__setattr__(self, "val", tuple(val))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TupSpec):
            return self.val == other.val
        return type(other) is int and all(entry == other for entry in self.val)

    def __hash__(self) -> int:
        return hash(self.val[0] if len(set(self.val)) == 1 else self.val or 0)


@dataclasses.dataclass(frozen=True)
class TupP(hijax.HiPspec):
    """For `shard_map`: each element's `jax.P` or `HiPspec`."""

    val: tuple[Any, ...]

    def __init__(self, val: Iterable[Any]) -> None:
        object.__setattr__(self, "val", tuple(val))

    def to_lo(self) -> tuple[jax.P, ...]:
        return tuple(part for spec in self.val for part in spec.to_lo())

    def to_tangent_spec(self) -> "TupP":
        return TupP(spec.to_tangent_spec() for spec in self.val)

    def to_ct_spec(self) -> "TupP":
        return TupP(spec.to_ct_spec() for spec in self.val)
