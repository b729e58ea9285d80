"""Opening the hi values that a loop body or branch closes over."""

from collections.abc import Callable
from typing import Any

import jax

from hijax._adapter import tracing
from hijax._primitives.opened import close_tree, open_tree


def has_explicit_axes() -> bool:
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


class Boundary:
    """The edge of a JAX call that has bodies. Make it just before the call."""

    def __init__(self, closed_over: Callable[[Any], bool] = lambda ty: True) -> None:
        self.carry = tracing.may_be_differentiated()
        self._outside = tracing.current_trace()
        self._mesh = jax.sharding.get_abstract_mesh()
        self._closed_over = closed_over

    def open(self, tree: Any, only: Callable[[Any], bool] = lambda ty: True) -> Any:
        return open_tree(tree, self.carry, only)

    def run(self, body: Callable[..., Any], *args: Any) -> Any:
        """Call a body, with the hi values that it closes over opened outside and joined inside."""
        if tracing.current_trace() is self._outside:
            return body(*args)
        trees = []

        def flat() -> list[Any]:
            leaves, tree = jax.tree.flatten(body(*args))
            trees.append(tree)
            return leaves

        program = tracing.trace(flat, ())
        consts = []
        for const in program.consts:
            if not tracing.is_traced_here(const) and jax.typeof(const).is_high:
                with tracing.under_trace(self._outside), jax.sharding.use_abstract_mesh(self._mesh):
                    const = self.open(const, self._closed_over)
            consts.append(close_tree(const))
        return trees[0].unflatten(tracing.Program(program.jaxpr, consts)())
