"""Finding the primitives in a program that a kernel could have run, and does not."""

import dataclasses

import jax

from hijax._adapter import equations
from hijax._adapter.tracing import Program
from hijax._adapter.values import Type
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
    declined = [
        (equation, reason)
        for equation in equations.walk(program)
        if isinstance(equation.rules, Application)
        and (reason := kernels.why_none(equation.rules.primitive, platform))
    ]
    # A primitive without a kernel may expand into one that has it, as a sharded product does.
    lowered = equations.walk(program.lowered()) if declined else ()
    served = [equation for equation in lowered if _has_kernel(equation)]
    return [
        Miss(equation.name, tuple(equation.in_types), equation.source, reason)
        for equation, reason in declined
        if not any(map(equation.has_the_origin_of, served))
    ]


def _has_kernel(equation: equations.Equation) -> bool:
    inside = (e for body in equation.bodies() for e in equations.walk(Program(body, ())))
    return any(e.params.get("when") is kernels.is_unfit for e in (equation, *inside))
