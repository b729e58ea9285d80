"""The function that JAX compiles for `hijax.jit`, and how hi values cross its boundary.

Each leaf of the call becomes a group, and so does each result. The arrays of a group are separate
arguments, since JAX would take time over a tuple at every call.
"""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from hijax._jax import calls, lowering, scope, tracing, values
from hijax._jax.values import TreeDef
from hijax._jit import siblings
from hijax._jit.arguments import Arguments
from hijax._lift import interpreter
from hijax._transforms import placement
from hijax._types.base import HiType
from hijax._types.derived import Structure
from hijax._types.parts import Parts, close_tree, is_opened, open_tree
from hijax.typing import Tree, Type, Value

# What makes a hi value from a tuple of its arrays, or None for a leaf that needs no making.
Builder = Structure | HiType | None


class Crossing(enum.IntEnum):
    """The group of a hi value."""

    # A tuple of its arrays. Outside any transformation, JAX then dispatches from C++.
    ARRAYS = enum.auto()
    # Itself, so that its rules still apply.
    WHOLE = enum.auto()
    # Its `Parts`, whose arrays can each be given a sharding, and which keeps derivatives.
    OPENED = enum.auto()


def parts_of(leaf: Value) -> tuple[Builder, tuple[jax.Array, ...]]:
    """What a concrete hi value shares with others of its kind, and its arrays."""
    ty = values.typeof(leaf)
    parts = _builder(ty), tuple(ty.lower_val(leaf))
    if parts[0] is not ty:
        leaf.__dict__["_parts"] = parts
    return parts


def taken_apart(leaves: Iterable[Value]) -> tuple[list[Builder], list[Value]]:
    """What makes each of these concrete leaves, and all their arrays in order."""
    builders: list[Builder] = []
    arrays: list[Value] = []
    for leaf in leaves:
        if type(leaf) in lowering.value_classes:
            builder, own = getattr(leaf, "_parts", None) or parts_of(leaf)
            arrays += own
            builders.append(builder)
        else:
            arrays.append(leaf)
            builders.append(None)
    return builders, arrays


def _builder(ty: Type) -> Builder:
    return getattr(ty, "_structure", ty) if lowering.is_hi_type(ty) else None


def _build(builder: Builder, group: Tree) -> Value:
    if builder is None:
        return group
    return builder.build(group) if isinstance(builder, Structure) else builder.raise_val(*group)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class Results:
    """The groups of a call's results, with what is needed to put them together.

    Attributes:
        builders: One for each group, or None if the hi values are opened.
    """

    groups: list[Any]
    tree: TreeDef = dataclasses.field(metadata={"static": True})
    types: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    builders: tuple[Builder, ...] | None = dataclasses.field(metadata={"static": True})

    def build(self) -> Tree:
        if self.builders is None:
            return self.tree.unflatten(close_tree(self.groups))
        return self.tree.unflatten(map(_build, self.builders, self.groups))

    def shardings(self, out_shardings: object) -> "Results":
        """The same tree, with the sharding of each array in its place."""
        skeleton = self.tree.unflatten(range(self.tree.num_leaves))
        targets = placement.per_leaf("out_shardings", out_shardings, skeleton)
        return dataclasses.replace(self, groups=list(map(spread, self.groups, self.types, targets)))


def spread(group: object, ty: Type, target: object) -> object:
    """The shardings of one leaf's arrays, in the form of its group."""
    if isinstance(group, Parts) and is_opened(group):
        # A carrier goes wherever its type says. JAX would refuse to move it for `in_shardings`.
        found = placement.spread_like(group, ty, target)
        return dataclasses.replace(found, carriers=(None,) * len(found.carriers or ()))
    return tuple(placement.spread(ty, target)) if isinstance(group, tuple) else target


class Body:
    """The user's function as a function of groups, for one form of call.

    Args:
        sizes: How many arguments each group is.
        always_flat: Return `Results` even if no result is a hi value.
    """

    def __init__(
        self,
        fun: Callable[..., object],
        arguments: Arguments,
        crossing: Crossing,
        builders: Sequence[Builder],
        sizes: Sequence[int],
        always_flat: bool,
    ) -> None:
        self._fun, self._plain, self._arguments = fun, arguments.plain_jit(fun), arguments
        self._crossing, self._builders, self._always_flat = crossing, builders, always_flat
        self.__name__ = self.__qualname__ = getattr(fun, "__name__", type(fun).__name__)
        self.places = [range(end - n, end) for n, end in zip(sizes, itertools.accumulate(sizes))]

    def grouped(self, args: Sequence[Tree]) -> list[Tree]:
        pairs = zip(self._builders, self.places)
        return [args[at.start] if b is None else tuple(args[at.start : at.stop]) for b, at in pairs]

    def ungrouped(self, groups: Iterable[Tree]) -> tuple[Tree, ...]:
        return tuple(x for b, g in zip(self._builders, groups) for x in ([g] if b is None else g))

    def __call__(self, *given: Tree) -> Tree:
        groups = self.grouped(given)
        if tracing.is_jit_disabled():
            args, kwargs = self._arguments.filled(map(_build, self._builders, close_tree(groups)))
            return self._fun(*args, **kwargs)
        if self._crossing is not Crossing.ARRAYS:
            return self._on_values(close_tree(list(groups)))
        return self._beside_a_ref(groups) if _has_hi_ref(groups) else self._on_arrays(groups)

    def _trace(self, leaves: Sequence[object]) -> tuple[tracing.Program, Any]:
        return tracing.trace_call(self._plain, *self._arguments.filled(leaves))

    def _on_values(self, leaves: Sequence[object]) -> Tree:
        program, tree = self._trace(leaves)
        outputs = interpreter.evaluate_for_jit(program, leaves)
        if self._crossing is Crossing.WHOLE:
            return tree.unflatten(outputs)
        return Results(
            open_tree(outputs, carry=True), tree, tuple(map(values.typeof, outputs)), None
        )

    def _beside_a_ref(self, groups: Sequence[Any]) -> Tree:
        # A ref of a hi value has no arrays to pass, so the other hi values are joined up again.
        leaves = [lowering.as_one_value(_build(b, g)) for b, g in zip(self._builders, groups)]
        program, tree = self._trace(leaves)
        outputs = interpreter.evaluate_for_jit(program, leaves)
        types = tuple(map(values.typeof, outputs))
        builders = tuple(map(_builder, types))
        pairs = zip(builders, outputs)
        made = [x if b is None else tuple(lowering.components_of(x)) for b, x in pairs]
        return Results(made, tree, types, builders)

    def _on_arrays(self, groups: Sequence[Any]) -> Tree:
        # Types stand in for the hi values. One hi equation in the function that is being compiled
        # would cost it fast dispatch before JAX 0.12.
        pairs = list(zip(self._builders, groups))
        with scope.expanding():
            leaves = [g if b is None else values.typeof(_build(b, g)) for b, g in pairs]
        program, tree = self._trace(leaves)
        program = fused(program)
        arrays = [x for b, g in pairs for x in (lowering.components_of(g) if b is None else g)]
        flat = iter(calls.run_lowered(siblings.joined(program.pruned()).lowered(), arrays))
        types = tuple(program.out_avals)
        builders = tuple(map(_builder, types))
        outputs = [
            next(flat) if builder is None else tuple(next(flat) for _ in ty.lo_ty())
            for builder, ty in zip(builders, types)
        ]
        if self._always_flat or any(builder is not None for builder in builders):
            return Results(outputs, tree, types, builders)
        return tree.unflatten(outputs)


def fused(program: tracing.Program) -> tracing.Program:
    if not interpreter.is_needed(program):
        return program
    return tracing.trace(lambda *xs: interpreter.evaluate_for_jit(program, xs), program.in_avals)


def _has_hi_ref(groups: Sequence[object]) -> bool:
    return any(values.is_hi_ref(values.typeof(x)) for x in groups if not isinstance(x, tuple))
