"""The accumulators that a backward rule receives. Each is of the class of the one that it wraps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hijax._jax import values
from hijax._primitives import checks
from hijax._primitives.rules import Resolved
from hijax.typing import Tree, Value


class _Checked(values.GradAccum):
    """Checks each cotangent that a rule gives for an argument, and passes it on."""

    def __init__(self, target: Any, check: Callable[[Value], Value]) -> None:
        self.aval, self._target, self._check = target.aval, target, check

    def accum(self, cotangent: Value) -> None:
        if not isinstance(cotangent := self._check(cotangent), values.Zero):
            self._target.accum(cotangent)

    def freeze(self) -> Value:
        return self._target.freeze()

    def update(self, add_to: Callable[[Value], Value]) -> None:
        """Replace the sum so far by `add_to(sum)`, where that is cheaper than a whole cotangent."""
        self.accum(add_to(values.instantiate_zeros(values.Zero(self.aval))))


class _CheckedValue(_Checked, values.ValAccum):
    @property
    def val(self) -> Value:
        return self._target.val

    @val.setter
    def val(self, total: Value) -> None:
        self._target.val = self._check(total)

    def update(self, add_to: Callable[[Value], Value]) -> None:
        self.val = add_to(values.instantiate_zeros(self.val))


class _CheckedRef(_Checked, values.RefAccum):
    @property
    def ref(self) -> Any:
        return self._target.ref

    @ref.setter
    def ref(self, ref: Any) -> None:
        self._target.ref = ref


def is_live(arg: object) -> bool:
    return isinstance(arg, values.GradAccum) and not isinstance(arg, values.NullAccum)


def checked(applied: Resolved, method: str, args: Sequence[Any]) -> Tree:
    """The arguments of a backward rule, in their structure, with live accumulators checked."""

    def wrap(index: int, target: Any) -> _Checked:
        what = f"a cotangent for input {index}"
        check = functools.partial(checks.derivative, applied, method, what, target.aval)
        if isinstance(target, values.ValAccum):
            return _CheckedValue(target, check)
        return (_CheckedRef if isinstance(target, values.RefAccum) else _Checked)(target, check)

    return applied.in_tree.unflatten(wrap(n, x) if is_live(x) else x for n, x in enumerate(args))
