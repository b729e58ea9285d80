"""Running an `@overload` rule, so that it gets the same kind of operands in every mode.

A rule gets instances of value classes, whose fields may be tracers. The fields of a value that is its
own tangent can be differentiated, so its rule runs in place. No derivative reaches the fields of any
other value, so its rule becomes the body of a primitive that has the dense operation's derivative.
A rule with `traced=True` reads no field, and gets tracers.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from hijax._define.auto_jvp import readable
from hijax._define.primitive import primitive
from hijax._jax import lowering, scope, tracing, values
from hijax._lift import deferred, report
from hijax._lift.site import PRODUCTS
from hijax._types import facts, materialize
from hijax.operations import Operation
from hijax.typing import Tree, Type, Value


@dataclasses.dataclass(frozen=True)
class _Constant:
    """A small operand that the program spells out, which must not become a tracer."""

    data: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, x: Value) -> "_Constant | None":
        known = deferred.constant(x)
        is_small = known is not None and known.size <= deferred.MOST_CONSTANT_ENTRIES
        return (
            cls(known.tobytes(), known.dtype, known.shape)
            if known is not None and is_small
            else None
        )


Constants = tuple[_Constant | None, ...]


def _merged(constants: Constants, others: Sequence[Value]) -> list[Value]:
    remaining = iter(others)
    return [
        next(remaining) if c is None else np.frombuffer(c.data, c.dtype).reshape(c.shape)
        for c in constants
    ]


class _Plan(NamedTuple):
    """What a rule does at some types: the primitive that runs it, if any, and what it materializes."""

    primitive: Callable[..., Tree] | None
    materialized: list[Type]


def _answer(rule: Callable[..., Tree], operation: Operation, operands: Sequence[Value]) -> Tree:
    with scope.expanding():
        result = rule(operation, *operands)
        return None if result is NotImplemented else jax.tree.map(lowering.as_one_value, result)


def run_traced(rule: Callable[..., Tree], operation: Operation, *operands: Value) -> Tree:
    """Call a rule with a tracer for each hi operand. A concrete one needs a trace of its own."""
    concrete = [lowering.is_hi(x) and not isinstance(x, values.Tracer) for x in operands]
    if not any(concrete):
        return _answer(rule, operation, operands)
    materialized: list[Type] = []

    def run(*tracers: Value) -> Tree:
        with materialize.noticed_by(materialized.append):
            return _answer(rule, operation, values.fill(concrete, tracers, operands))

    given = list(itertools.compress(operands, concrete))
    staged = tracing.stage(run, *map(values.typeof, given))
    for ty in materialized:
        materialize.notice(ty)
    return staged(*given)


class RuleRunner:
    """Calls `rule(operation, *operands)` on instances. It returns None if the rule declines."""

    def __init__(self, type_class: type, rule: Callable[..., Tree], name: str) -> None:
        self._type_class, self._rule = type_class, rule

        def body(*xs: Value, operation: Operation, constants: Constants) -> list[Value]:
            return jax.tree.leaves(rule(operation, *_merged(constants, xs)))

        def like(*xs: Value, operation: Operation, constants: Constants) -> list[Value]:
            return jax.tree.leaves(operation(*_merged(constants, xs)))

        self._general = primitive(like=like, name=name)(body)
        self._linear = primitive(like=like, linear=(0, 1), name=name)(body)

    def __call__(self, operation: Operation, *operands: Value) -> Tree:
        own = [ty for ty in map(values.typeof, operands) if isinstance(ty, self._type_class)]
        if all(facts.of(ty).tangent_kind == "fields" for ty in own):
            return self._in_place(operation, operands)

        constants = tuple(map(_Constant.of, operands))
        traced = [x for x, constant in zip(operands, constants) if constant is None]
        plan = _plan(self, operation, constants, tuple(map(values.typeof, traced)))
        if plan is None:
            return None
        if plan.primitive is None:
            return self._in_place(operation, operands)
        for ty in plan.materialized:
            materialize.notice(ty)
        results = plan.primitive(*traced, operation=operation, constants=constants)
        return results[0] if len(results) == 1 else results

    def _in_place(self, operation: Operation, operands: Sequence[Value]) -> Tree:
        with scope.expanding():
            return _answer(self._rule, operation, list(map(readable, operands)))

    def plan(
        self, operation: Operation, constants: Constants, types: Sequence[Type]
    ) -> _Plan | None:
        """None if the rule declines at these types."""
        materialized: list[Type] = []

        def run(*xs: Value) -> Tree:
            with materialize.noticed_by(materialized.append):
                return self._in_place(operation, _merged(constants, xs))

        with report.under(report.Settings()):
            if (results := tracing.stage(run, *types).out_types) is None:
                return None
            if any(facts.of(ty).has_hi_tangent for ty in jax.tree.leaves(results)):
                return _Plan(None, materialized)  # The dense derivative would not fit that result.
            is_linear = isinstance(operation, PRODUCTS) and self._is_linear(
                operation, constants, types
            )
        return _Plan(self._linear if is_linear else self._general, materialized)

    def _is_linear(self, operation: Operation, constants: Constants, types: Sequence[Type]) -> bool:
        """Whether a product can be transposed in its array. One that rounds that array cannot."""

        def transposed(*xs: Value) -> Tree:
            side = int(lowering.is_hi(xs[0]))
            run = lambda x: self._linear(
                *xs[:side], x, *xs[side + 1 :], operation=operation, constants=constants
            )
            return jax.linear_transpose(run, xs[side])(run(xs[side]))

        if any(constants[:2]) or sum(ty.is_high for ty in types) != 1:
            return False
        try:
            tracing.stage(transposed, *types).program.lowered()
        except NotImplementedError:
            return False
        return True


_plan = tracing.cache(RuleRunner.plan)
