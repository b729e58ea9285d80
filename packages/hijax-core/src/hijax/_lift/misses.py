"""Finding the primitives in a program that miss a kernel, or build a dense array on this platform."""

import dataclasses

import jax

from hijax._jax import equations, late_choices, lowering, tracing
from hijax._jax.tracing import Program
from hijax._plugins import manager
from hijax._primitives import kernels
from hijax._primitives.dispatch import Application
from hijax.typing import Type, Value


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


def platform() -> str:
    """What is being compiled for: the abstract mesh's device, or else the default one."""
    described, device = jax.sharding.get_abstract_mesh().abstract_device, jax.devices()[0]
    if (name := (described or device).platform) != "gpu":
        return name
    return "rocm" if "rocm" in device.client.platform_version else "cuda"


def find(program: Program) -> list[Miss]:
    return [
        Miss(equation.name, tuple(equation.in_types), equation.source, reason)
        for equation in equations.walk(program)
        if isinstance(equation.rules, Application)
        and (reason := kernels.why_none(equation.rules.primitive, platform()))
        and not _expands_into_a_kernel(equation.rules)
    ]


def why_dense(program: Program) -> str | None:
    """Why one of its primitives builds a dense array on this accelerator, if one does."""
    for applied in _applications(program):
        if platform() in kernels.find(applied.primitive):
            continue
        about = {"primitive": applied.primitive, "platform": platform()}
        reason = next((answer for _, answer in manager.answers("hijax_why_dense", **about)), None)
        if reason is None:  # A wrapper's product is that of what it wraps.
            reason = why_dense(_expansion(applied))
        elif _expands_into_a_kernel(applied):
            continue
        elif missed := kernels.why_none(**about):
            reason += f", and no kernel takes it: {missed}"
        if reason:
            return reason
    return None


def _applications(program: Program) -> list[Application]:
    return [e.rules for e in equations.walk(program) if isinstance(e.rules, Application)]


def _expansion(applied: Application, lower: bool = False) -> Program:
    avals = [aval for ty in applied.in_types for aval in lowering.lo_types(ty)]
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if any(aval.sharding.mesh.manual_axes not in ((), manual) for aval in avals):
        return tracing.trace(list, ())  # It cannot be traced outside its `shard_map`.

    def expand(*arrays: Value) -> list[Value]:
        outputs = applied.expand(lowering.raise_all(applied.in_types, arrays))
        return lowering.lower_all(applied.out_types, outputs)

    return tracing.trace(expand, avals, lower=lower)


def _expands_into_a_kernel(applied: Application) -> bool:
    """As a sharded product does, which runs one on each shard."""
    return any(
        late_choices.chooses_on(platform(), kernels.is_unfit, equation.params)
        for equation in equations.walk(_expansion(applied, lower=True))
    )
