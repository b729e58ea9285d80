"""The base class of the primitives that core itself defines."""

import functools
import re
from typing import Any, ClassVar

from hijax._primitives import autodiff
from hijax._primitives.base import HiPrim
from hijax._primitives.dispatch import Application
from hijax.typing import Type


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


class BuiltinApplication(Application):
    """Reverse mode and linearization follow from the jvp rule."""

    fits_results = True

    def __init__(self, primitive: HiPrim) -> None:
        super().__init__(primitive)
        self.name = _snake_case(self.name)

    def derived_rule(self, transformation: str) -> Any:
        return autodiff.FROM_JVP if transformation in ("vjp", "linearize") else None


class Builtin(HiPrim):
    _applied_as: ClassVar[type[Application]] = BuiltinApplication

    def __init__(self, in_avals: tuple[Any, ...], out_aval: Type, /, **params: Any) -> None:
        self.in_avals, self.out_aval, self.params = in_avals, out_aval, params
        super().__init__()
