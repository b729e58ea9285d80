"""The base class of the primitives that core itself defines."""

from typing import Any

from hijax._primitives import autodiff
from hijax._primitives.base import HiPrim


class Builtin(HiPrim):
    """A primitive whose reverse mode and linearization follow from its jvp rule."""

    _fits_results = True

    def __init__(self, in_avals: tuple[Any, ...], out_aval: Any, /, **params: Any) -> None:
        self.in_avals, self.out_aval, self.params = in_avals, out_aval, params
        super().__init__()

    def _derived_rule(self, transformation: str) -> Any:
        return autodiff.FROM_JVP if transformation in ("vjp", "linearize") else None
