"""Giving one kernel the primitives that share an operand, as a layer's q, k and v products do.

This waits until a program is about to be compiled, so nothing here needs a derivative.
"""

from collections.abc import Sequence

from hijax._jax import equations
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program
from hijax._lift import misses
from hijax._plugins import manager
from hijax._primitives import kernels
from hijax._primitives.base import HiPrim, application_of
from hijax._primitives.builtin import Builtin
from hijax._primitives.dispatch import Application
from hijax.typing import Tree


class Siblings(Builtin):
    """Several `primitives`, each with a tuple of arguments. All have one array at `shared`."""

    primitives: tuple[HiPrim, ...]

    def expand(self, *args: Sequence[Tree]) -> list[Tree]:
        return [primitive(*own) for primitive, own in zip(self.primitives, args)]


def joined(program: Program) -> Program:
    if not program.jaxpr.is_high or not manager.is_implemented("hijax_kernel"):
        return program
    return equations.join_siblings(program, _place, _together)


def _place(equation: Equation) -> int | None:
    """For a primitive of one array and some hi values, which operand is the array."""
    if not isinstance(equation.rules, Application) or equation.rules.effects:
        return None
    arrays = [n for n, ty in enumerate(equation.in_types) if not ty.is_high]
    return arrays[0] if len(arrays) == 1 < len(equation.in_types) else None


def _together(group: Sequence[Equation]) -> Application | None:
    primitives = tuple(equation.rules.primitive for equation in group)
    types = tuple(p.in_avals for p in primitives), [p.out_aval for p in primitives]
    together = Siblings(*types, primitives=primitives, shared=_place(group[0]))
    if (platform := misses.platform()) not in kernels.find(together):
        return None
    # A plugin that would get one of them alone must not lose it to another's kernel for the group.
    offers = (manager.answers("hijax_kernel", primitive=p, platform=platform) for p in primitives)
    owner, _ = next(manager.answers("hijax_kernel", primitive=together, platform=platform))
    is_own = all(next(each, (owner,))[0] is owner for each in offers)
    return application_of(together) if is_own else None
