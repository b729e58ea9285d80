"""`lift`: tracing a function on arrays, and running it on the hi values that they stand in for."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from hijax._jax import batching, equations, lowering, tracing, values
from hijax._lift import argument_paths, interpreter, lazy, report, stateful
from hijax._lift.lazy import Lazy, Origin
from hijax._primitives import sharing
from hijax._types import stand_ins
from hijax.typing import Tree, Type, Value

P = ParamSpec("P")
T = TypeVar("T")


def lift(f: Callable[P, T], *, strict: bool = False) -> Callable[P, T]:
    """Let `f`, which was written for arrays, take hi values that stand for arrays.

    `f` is traced, as under `jax.jit`, with an array in place of each such value. Each operation then
    runs by a rule of the value's type, and one that has no rule gets the materialized array. A result
    that is still one of the type's values comes back as a hi value.

    `f` may itself be a pytree that holds hi values, such as an Equinox or Flax NNX model. Leaves
    that are not arrays are passed as they are.

    Some details:

    - Looking up rows or columns by an index array gives a plain array, since they usually go on to
      be used as activations. `strict` allows that however many are looked up, even for
      `w[permutation]`. Looking up whole matrices of a stack, such as experts, keeps them in their
      type.
    - If a type has no rule for a transposition, a cast to a wider dtype, or a scaling of rows or
      columns, the operation is put off and folded into the next product. A scaling in float16 is
      not.
    - As for an array, an index that is out of bounds reads the nearest row and drops its gradient.
      If the lookup keeps its type, what all the rows share, such as a scalar factor, still gets one.
    - `dots_saveable` and the other checkpoint policies for products also save a type's products.
    - For a Flax NNX model, it keeps the changes that `nnx.jit` keeps: statistics, random streams,
      caches, `eval()`, and attributes that are added or removed.

    Args:
        f: The function or model.
        strict: Raise `MaterializationError` where a dense array would be built. It changes no result.
    """
    if not callable(f):
        raise TypeError(f"hijax.lift takes a function or a callable model, but got {f!r}.")

    def lifted(*args: P.args, **kwargs: P.kwargs) -> T:
        owner, function = (f.__self__, f.__func__) if inspect.ismethod(f) else (f, None)

        def call(owner: Any, args: Sequence[Tree], kwargs: Any) -> T:
            return owner(*args, **kwargs) if function is None else function(owner, *args, **kwargs)

        run = functools.partial(
            _call_lazily, lambda: argument_paths.by_leaf(f, owner, args, kwargs)
        )
        with report.changed(strict=strict or report.settings().strict):
            return stateful.call_with_state(run, call, (owner, args, kwargs))

    return functools.wraps(f, updated=())(lifted)


def _stands_for_array(leaf: object) -> bool:
    return lowering.is_hi(leaf) and lowering.stands_for_array(values.typeof(leaf))


def _lazies(given: Sequence[Value], find_paths: Callable[[], dict[int, str]]) -> list[Lazy]:
    now = report.settings()
    is_reported = now.strict or now.steps is not None
    is_reported = is_reported or not all(values.typeof(x).is_implicit for x in given)
    # Inside a rule, a value is a part of the one that the rule is for.
    paths = find_paths() if is_reported and not now.path else {}
    return [Lazy(lowering.as_one_value(x), Origin(paths.get(id(x), now.path))) for x in given]


def _call_lazily(
    find_paths: Callable[[], dict[int, str]], function: Callable[[Tree], Tree], argument: Tree
) -> Tree:
    leaves, tree = jax.tree.flatten(argument)
    places = [n for n, leaf in enumerate(leaves) if _stands_for_array(leaf)]
    inputs = _lazies([leaves[n] for n in places], find_paths)

    def traced(*arrays: Value) -> _Results:
        given = dict(zip(places, arrays))
        with stand_ins.tracing_for(_Lifting(arrays, inputs)), _explaining_fields(arrays):
            return _Results.of(
                function(tree.unflatten(given.get(*pair) for pair in enumerate(leaves)))
            )

    staged = tracing.stage(traced, *(lowering.dense_type(x.type) for x in inputs))
    with sharing.deferred():
        outputs = list(map(lazy.result_of, interpreter.evaluate(staged.program, inputs)))
    outputs = sharing.unshared(outputs, [x.value for x in inputs])
    return staged.structure.unflatten(outputs).whole()


@contextlib.contextmanager
def _explaining_fields(arrays: Sequence[Value]) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if any(error.obj is x for x in arrays):
            error.add_note(
                f"Inside hijax.lift a hi value is an array, which has no `.{error.name}`. Read a "
                "component in a primitive or with hijax.unpack, and get the value with hijax.unlift."
            )
        raise


@jax.tree_util.register_pytree_node_class
class _Results:
    """A function's result, as a pytree whose only leaves are the tracers in it."""

    def __init__(self, rest: tuple[Any, list[object], list[int]], tracers: Sequence[Value]) -> None:
        self._rest, self._tracers = rest, tracers

    @classmethod
    def of(cls, result: Tree) -> "_Results":
        leaves, tree = jax.tree.flatten(result)
        places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, values.Tracer)]
        others = [None if isinstance(leaf, values.Tracer) else leaf for leaf in leaves]
        return cls((tree, others, places), [leaves[n] for n in places])

    def tree_flatten(self) -> tuple[Sequence[Value], Any]:
        return self._tracers, self._rest

    @classmethod
    def tree_unflatten(cls, rest: Any, tracers: Sequence[Value]) -> "_Results":
        return cls(rest, tracers)

    def whole(self) -> Tree:
        tree, others, places = self._rest
        found = dict(zip(places, self._tracers))
        return tree.unflatten(found.get(*pair) for pair in enumerate(others))


class _Lifting:
    """Works out what an array stands in for, while the function is still being traced."""

    def __init__(self, arrays: Sequence[Value], inputs: Sequence[Lazy]) -> None:
        self._arrays, self._inputs, self._trace = arrays, inputs, tracing.current_trace()

    @functools.cached_property
    def _known(self) -> dict[object, Lazy | None]:
        """For each variable so far, a lazy array of types, or None if it is a plain array."""
        variables = map(equations.variable_of, self._arrays)
        return dict(zip(variables, jax.tree.map(values.typeof, list(self._inputs))))

    def type_behind(self, tracer: Value) -> Type | None:
        if (batch := batching.batch_of(tracer)) is not None:
            whole, axis, size = batch
            with contextlib.suppress(NotImplementedError, ValueError):
                stack = self.type_behind(whole)
                return stack and stack.dec_rank(size, stack.axis_spec(axis))
        if not self._inputs or not tracing.is_traced_by(tracer, self._trace):
            return None
        with report.under(report.Settings()):
            self._learn(equations.history(tracer, self._known))
            form = self._known.get(equations.variable_of(tracer))
            if form is None or form.origin.is_asked:
                return None
            settled = tracing.stage(Lazy.settled, form).out_types if form.order else form.settled()
        return None if settled is None else settled.value

    def _learn(self, history: equations.History) -> None:
        def run(*args: Tree) -> list[Lazy | None]:
            return [
                x if lazy.is_lazy(x) else None for x in history.interpret(args, interpreter.Pass())
            ]

        args = [self._known.get(var) or ty for var, ty in history.inputs.items()]
        found = [None] * len(history.outputs)
        if history.outputs and any(map(lazy.is_lazy, args)):
            found = tracing.stage(run, *args).out_types
        self._known.update(zip(history.outputs, found))
