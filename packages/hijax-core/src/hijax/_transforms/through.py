"""`through`: crossing a JAX function that knows only arrays.

Many of JAX's rules broadcast, select or reshard their operands, which only arrays allow. So a hi
value is opened into `Parts` on its way into such a function, and closed on its way out. The function
may call bodies, for which the same happens in reverse.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from hijax._jax import binding, lowering, reuse, tracing
from hijax._plugins import manager
from hijax._types.parts import close_tree, open_tree
from hijax._types.stand_ins import unlift
from hijax.typing import Tree, Type, Value

F = TypeVar("F", bound=Callable[..., object])


def through(f: F) -> F:
    """Make a JAX function that knows only arrays and callables take and return hi values.

    `f` gets each hi value as a pytree of arrays, through which derivatives pass. The functions among
    its arguments get hi values again, and may return them. So it suits a function that only moves or
    chooses whole arrays, such as `jax.lax.cond`, and not one that computes with them or cuts an axis.
    If `f` returns a function, as `jax.named_call` does, that takes hi values too.

    A callable pytree, such as a model, counts as data. To have it called, wrap it in a `lambda`.
    """
    return _as_counterpart(f, lambda *args, **kwargs: _cross(f, args, kwargs))


def with_bodies(f: F, *names: str) -> F:
    """`through(f)`, for one of JAX's loops or branches, whose parameters `names` take functions."""
    signature = inspect.signature(f)

    def as_leaf(body: Callable[..., Tree]) -> Callable[..., Tree]:
        if isinstance(body, list | tuple):
            return list(map(as_leaf, body))
        if not callable(body):
            raise TypeError(f"Expected a function, but got {body!r}.")
        return functools.wraps(body, updated=())(lambda *args: body(*args))

    def call(*args: Tree, **kwargs: Tree) -> Tree:
        bound = signature.bind(*args, **kwargs)
        bound.arguments.update((name, as_leaf(bound.arguments[name])) for name in names)
        return _cross(functools.partial(compiled_once, f), bound.args, bound.kwargs)

    return _as_counterpart(f, call)


def _as_counterpart(f: F, call: Callable[..., Tree]) -> F:
    functools.update_wrapper(call, f, ("__name__", "__qualname__"), ())
    call.__doc__ = f"JAX's `{call.__name__}`, with hi values among its arguments and results."
    return cast(F, call)


def _cross(f: Callable[..., Tree], args: Tree, kwargs: Tree) -> Tree:
    leaves, tree = jax.tree.flatten((args, kwargs))
    is_body = lambda x: callable(x) and not isinstance(x, type) and not lowering.is_hi(x)
    if not any(map(is_body, leaves)):
        leaves = list(
            map(unlift, leaves)
        )  # A body, which was written for arrays, might not take it.
    boundary = Boundary()
    # Under `vmap` a branch becomes a select, of what its derivative saves too.
    enter = lambda x: boundary.wrap(x, saves_arrays=True) if is_body(x) else boundary.open(x)
    opened_args, opened_kwargs = tree.unflatten(map(enter, leaves))
    if not is_body(result := f(*opened_args, **opened_kwargs)) or not jax.tree_util.all_leaves(
        [result]
    ):
        return close_tree(result)

    # Bodies must be wrapped under the trace that calls them, so both calls are made again there.
    both = lambda first, second: f(*first[0], **first[1])(*second[0], **second[1])
    return lambda *more, **named: _cross(both, ((args, kwargs), (more, named)), {})


def has_explicit_axes() -> bool:
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def compiled_once(function: Callable[..., Tree], /, *args: object, **kwargs: object) -> Tree:
    """Call one of JAX's functions that has bodies. Outside `jit`, the same bodies compile once."""
    return reuse.call(lambda: function(*args, **kwargs), manager.generation())


class Boundary:
    """The edge of a JAX call that has bodies. Make it just before the call."""

    def __init__(self, closed_over: Callable[[Type], bool] = lambda ty: True) -> None:
        self.carry = tracing.may_be_differentiated()
        self._outside = tracing.current_trace()
        self._mesh = jax.sharding.get_abstract_mesh()
        self._closed_over = closed_over

    def open(self, tree: Tree, only: Callable[[Type], bool] = lambda ty: True) -> Tree:
        return open_tree(tree, self.carry, only)

    def wrap(self, body: Callable[..., Tree], saves_arrays: bool = False) -> Callable[..., Tree]:
        """A body that takes and gives opened values."""

        @functools.wraps(body, updated=())
        def wrapped(*args: Tree, **kwargs: Tree) -> Tree:
            call = lambda args, kwargs: body(*args, **kwargs)
            return self.run(call, args, kwargs, saves_arrays=saves_arrays)

        return wrapped

    def run(self, body: Callable[..., Tree], *args: Tree, saves_arrays: bool = False) -> Tree:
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
