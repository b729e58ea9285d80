"""Tracing, lowering and compiling a `hijax.jit` function ahead of time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from hijax._jit.boundary import Results, taken_apart
from hijax.typing import Tree


def signature_of(args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[object, list[Any]]:
    """What a compiled stage needs of every call, and the arrays of this one."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    builders, arrays = taken_apart(leaves)
    return (tree, builders), arrays


class Stage:
    """A traced, lowered or compiled `hijax.jit` function, with the methods of JAX's own stage."""

    def __init__(
        self, stage: Any, signature: object, jaxpr: Callable[[], Any] | None = None
    ) -> None:
        self._stage, self._signature, self._jaxpr = stage, signature, jaxpr

    def __getattr__(self, name: str) -> Any:
        return self._jaxpr() if name == "jaxpr" and self._jaxpr else getattr(self._stage, name)

    def lower(self, **options: object) -> "Stage":
        return Stage(self._stage.lower(**options), self._signature)

    def compile(self, *args: object, **options: object) -> "Stage":
        return Stage(self._stage.compile(*args, **options), self._signature)

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        """Run a compiled stage. As in JAX, static arguments are left out."""
        signature, arrays = signature_of(args, kwargs)
        if signature != self._signature:
            raise TypeError(
                "This function was compiled for arguments of another structure, or for hi values "
                "of other types. Lower and compile it again for these."
            )
        result = self._stage(*arrays)
        return result.build() if type(result) is Results else result
