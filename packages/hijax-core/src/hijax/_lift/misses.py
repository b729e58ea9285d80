"""Finding the primitives in a program that a kernel could have run, and does not."""

import dataclasses

import jax

from hijax._jax import equations, lowering, tracing
from hijax._jax.tracing import Program
from hijax._jax.values import Type, Value
from hijax._primitives import kernels
from hijax._primitives.dispatch import Application


@dataclasses.dataclass(frozen=True)
class Miss:
    """One application of a primitive that runs without a kernel.

    Attributes:
        primitive: Its name.
        types: The types of its operands.
        source: The file and line that it comes from.
        reason: What a plugin says of it.
    """

    primitive: str
    types: tuple[Type, ...]
    source: str
    reason: str


def find(program: Program) -> list[Miss]:
    """The misses on the default platform."""
    platform = jax.devices()[0].platform
    if platform == "gpu":
        platform = "rocm" if "rocm" in jax.devices()[0].client.platform_version else "cuda"
    return [
        Miss(equation.name, tuple(equation.in_types), equation.source, reason)
        for equation in equations.walk(program)
        if isinstance(equation.rules, Application)
        and (reason := kernels.why_none(equation.rules.primitive, platform))
        and not _expands_into_a_kernel(equation.rules)
    ]


def _expands_into_a_kernel(application: Application) -> bool:
    """As a sharded product does, which runs one on each shard."""
    avals = [aval for ty in application.in_types for aval in lowering.lo_types(ty)]
    if any(aval.sharding.mesh.manual_axes for aval in avals):
        return False  # It cannot be traced outside its `shard_map`.

    def expand(*arrays: Value) -> list[Value]:
        outputs = application.expand(lowering.raise_all(application.in_types, arrays))
        return lowering.lower_all(application.out_types, outputs)

    found = equations.walk(tracing.trace(expand, avals, lower=True))
    return any(equation.params.get("when") is kernels.is_unfit for equation in found)
