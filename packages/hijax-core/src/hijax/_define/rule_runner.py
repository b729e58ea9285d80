"""Running an `@overload` rule so that it can read fields, and derivatives stay right.

The fields of a value that is its own tangent can be differentiated, so a rule reads them in place.
No derivative reaches the fields of any other value. A rule that reads those becomes the body of a
primitive, which has the dense operation's derivative.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from hijax._define.auto_jvp import readable
from hijax._define.primitive import primitive
from hijax._errors import UnreadableComponentError
from hijax._jax import lowering, scope, tracing, values
from hijax._jax.values import Tree, Type, Value
from hijax._lift import deferred, report
from hijax._lift.site import PRODUCTS
from hijax._types import materialize
from hijax.operations import Operation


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


def _has_own_tangent(x: Value) -> bool:
    return lowering.tangent_kind(values.typeof(x)) == "fields"


class _Plan(NamedTuple):
    """How a rule that reads fields runs at some types, and the types that it materializes."""

    apply: Callable[..., Tree]
    materialized: list[Type]


class RuleRunner:
    """Calls `rule(operation, *operands)`, which returns None to decline."""

    def __init__(self, rule: Callable[..., Tree], name: str) -> None:
        self._rule = rule

        def body(*xs: Value, operation: Operation, constants: Constants) -> list[Value]:
            return jax.tree.leaves(rule(operation, *_merged(constants, xs)))

        def like(*xs: Value, operation: Operation, constants: Constants) -> list[Value]:
            return jax.tree.leaves(operation(*_merged(constants, xs)))

        self._general = primitive(like=like, name=name)(body)
        self._linear = primitive(like=like, linear=(0, 1), name=name)(body)

    def __call__(self, operation: Operation, *operands: Value) -> Tree:
        if all(_has_own_tangent(x) for x in operands if lowering.is_hi(x)):
            return self._in_place(operation, operands)
        # What is found from types alone does not depend on which operands happen to be tracers.
        constants = tuple(map(_Constant.of, operands))
        traced = [x for x, constant in zip(operands, constants) if constant is None]
        plan = _plan(self, operation, constants, tuple(map(values.typeof, traced)))
        if plan is None:
            return self._in_place(operation, operands)
        for ty in plan.materialized:
            materialize.notice(ty)
        return plan.apply(*traced, operation=operation, constants=constants)

    def _in_place(
        self, operation: Operation, operands: Sequence[Value], reads_all: bool = False
    ) -> Tree:
        with scope.expanding(), report.changed(keeps_types=True):
            opened = [readable(x) if reads_all or _has_own_tangent(x) else x for x in operands]
            return jax.tree.map(lowering.as_one_value, self._rule(operation, *opened))

    def plan(
        self, operation: Operation, constants: Constants, types: Sequence[Type]
    ) -> _Plan | None:
        """None if the rule does as well with tracers, whose fields it cannot read."""

        materialized: list[Type] = []

        def answers(reads_all: bool) -> bool:
            def run(*xs: Value) -> Tree:
                with materialize.noticed_by(materialized.append):
                    return self._in_place(operation, _merged(constants, xs), reads_all)

            return tracing.stage(run, *types).out_types is not None

        with report.under(report.Settings()):
            with contextlib.suppress(UnreadableComponentError):
                if answers(reads_all=False):
                    return None
            materialized.clear()
            if not answers(reads_all=True):
                return None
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
