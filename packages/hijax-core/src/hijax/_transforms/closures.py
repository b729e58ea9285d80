"""Opening the hi values that a loop body or branch closes over."""

from collections.abc import Callable
from typing import Any

import jax

from hijax._jax import binding, reuse, tracing
from hijax._jax.values import Tree, Value
from hijax._plugins import manager
from hijax._types.parts import close_tree, open_tree


def has_explicit_axes() -> bool:
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def compiled_once(function: Callable[..., Tree], /, *args: object, **kwargs: object) -> Tree:
    """Call one of JAX's functions that has bodies. Outside `jit`, the same bodies compile once."""
    return reuse.call(lambda: function(*args, **kwargs), manager.generation())


class Boundary:
    """The edge of a JAX call that has bodies. Make it just before the call."""

    def __init__(self, closed_over: Callable[[Any], bool] = lambda ty: True) -> None:
        self.carry = tracing.may_be_differentiated()
        self._outside = tracing.current_trace()
        self._mesh = jax.sharding.get_abstract_mesh()
        self._closed_over = closed_over

    def open(self, tree: Tree, only: Callable[[Any], bool] = lambda ty: True) -> Tree:
        return open_tree(tree, self.carry, only)

    def run(self, body: Callable[..., Any], *args: Tree, saves_arrays: bool = False) -> Tree:
        """Call a body on opened arguments, and open its result.

        The hi values that it closes over are opened outside and joined inside. With `saves_arrays`,
        a derivative keeps no hi value for its backward pass, but joins it again from arrays.
        """
        if tracing.current_trace() is self._outside:
            return self.open(body(*close_tree(args)))
        staged = tracing.stage(lambda: self.open(body(*close_tree(args))))
        program = staged.program
        inside = list(map(tracing.is_traced_here, program.consts))
        with tracing.under_trace(self._outside), jax.sharding.use_abstract_mesh(self._mesh):
            pairs = zip(program.consts, inside)
            consts = [x if local else self.open(x, self._closed_over) for x, local in pairs]

        def evaluate(consts: Value) -> list[Any]:
            return tracing.Program(program.jaxpr, close_tree(consts))()

        if saves_arrays and self.carry and program.jaxpr.is_high and not program.has_state:
            evaluate = jax.checkpoint(evaluate, prevent_cse=False, policy=binding.saves_only_arrays)
        return staged.structure.unflatten(evaluate(consts))
