"""`jit`, with fusion and fast dispatch for hi values.

Outside any transformation, hi arguments are flattened here and JAX sees a function of arrays, which
it can dispatch from C++. Under a transformation they stay whole, so their rules still apply.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

import jax

from hijax._jax import argnums, interception, tracing, values
from hijax._jax.lowering import value_classes
from hijax._jit.arguments import Arguments, Choices, Static
from hijax._jit.boundary import Body, Crossing, Results, parts_of, spread, taken_apart
from hijax._jit.stages import Stage, signature_of
from hijax._transforms.through import has_explicit_axes
from hijax._trees.arrays import abstract_value
from hijax._types.parts import open_tree
from hijax.typing import Tree

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Owner = TypeVar("Owner")

_UNSPECIFIED: Any = inspect.signature(jax.jit).parameters["in_shardings"].default
_CHOICES = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_flatten = jax.tree_util.default_registry.flatten
_is_untouched = tracing.is_untouched
# A new object for each state of the settings that affect tracing.
_settings = tracing.cache(lambda: object())


class _Options(TypedDict, total=False):
    in_shardings: object
    out_shardings: object
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Iterable[str] | None
    keep_unused: bool
    device: object
    backend: str | None
    inline: object
    compiler_options: dict[str, Any] | None


@overload
def jit(fun: Callable[P, R], /, **options: Unpack[_Options]) -> "Jitted[P, R]": ...


@overload
def jit(
    fun: None = None, /, **options: Unpack[_Options]
) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    in_shardings: object = _UNSPECIFIED,
    out_shardings: object = _UNSPECIFIED,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    device: object = None,
    backend: str | None = None,
    inline: object = False,
    compiler_options: dict[str, Any] | None = None,
) -> object:
    """`jax.jit`, for functions of hi values.

    It dispatches about as fast as `jax.jit` does on pytrees, fuses array operations on hi values
    as `lift` does, and takes shardings over a hi value's own axes.
    """
    options = {name: value for name, value in locals().items() if name != "fun"}
    return functools.partial(Jitted, **options) if fun is None else Jitted(fun, **options)


class Jitted(Generic[P, R]):
    """What `hijax.jit` returns."""

    def __init__(self, fun: Callable[P, R], **options: Any) -> None:
        attributes = getattr(fun, "__dict__", {}) if inspect.isfunction(fun) else {}
        vars(self).update(item for item in attributes.items() if not hasattr(Jitted, item[0]))
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._given = fun, dict(options)
        self._plain = jax.jit(fun)  # Raises if `fun` cannot be compiled.
        self._choices = Choices(fun, **{name: options.pop(name) for name in _CHOICES})
        self._in, self._out = options.pop("in_shardings"), options.pop("out_shardings")
        if self._in is None:
            self._in = _UNSPECIFIED
        self._has_shardings = self._in is not _UNSPECIFIED or self._out is not _UNSPECIFIED
        self._has_options = self._has_shardings or self._choices.has_static
        self._options = options
        self._compiled: dict[object, jax.stages.Wrapped] = {}

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if kwargs or self._has_options or not _is_untouched():
            return self._call(args, kwargs)
        # The usual call is written out here, since a Python call is a twentieth of its time.
        leaves, tree = _flatten(args)
        arrays: list[object] = []
        form: list[object] = [tree]
        for leaf in leaves:
            if type(leaf) in value_classes:
                try:
                    builder, own = leaf._parts
                except AttributeError:
                    builder, own = parts_of(leaf)
                arrays += own
                form.append(builder)
            else:
                arrays.append(leaf)
                form.append(None)
        if (function := self._compiled.get(key := tuple(form))) is None:
            function = self._remember(key, self._prepare(Crossing.ARRAYS, args, kwargs)[0])
        result = function(*arrays)
        return result.build() if type(result) is Results else result

    def _call(self, args: Sequence[Tree], kwargs: Mapping[str, Tree]) -> Tree:
        if interception.is_current():
            with interception.suspended():
                return self(*args, **kwargs)  # type: ignore[arg-type]
        if self._has_shardings and tracing.is_jit_disabled():
            return self._fun(*args, **kwargs)
        if _is_untouched():
            crossing = Crossing.ARRAYS
        elif self._has_shardings or has_explicit_axes():
            # JAX's vmap of a jit cannot tell a hi type which mesh axis the batch is sharded over.
            crossing = Crossing.OPENED
        else:
            crossing = Crossing.WHOLE
        function, given = self._prepare(crossing, args, kwargs)
        result = function(*given)
        return result.build() if type(result) is Results else result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(
        self: "Jitted[Concatenate[Owner, Rest], R]", instance: Owner, owner: type | None = None
    ) -> Callable[Rest, R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        given = {name: value for name, value in self._given.items() if value is not _UNSPECIFIED}
        return functools.partial(jit, **given), (self._fun,)

    def _prepare(
        self, crossing: Crossing, args: Sequence[Tree], kwargs: Mapping[str, Tree]
    ) -> tuple[jax.stages.Wrapped, list[Any]]:
        """The `jax.jit` function for this form of call, and its arguments."""
        static: Static = ()
        if self._choices.has_static:
            static, args, kwargs = self._choices.take_static(args, kwargs)
        leaves, tree = _flatten((args, kwargs))
        # Shardings are spread over types, and those of the results depend on JAX's settings too.
        typed = (_settings(), *map(values.typeof, leaves)) if self._has_shardings else ()
        if crossing is Crossing.ARRAYS:
            builders, given = taken_apart(leaves)
        else:
            builders = [None] * len(leaves)
            given = open_tree(leaves, carry=True) if crossing is Crossing.OPENED else leaves
        key = crossing, tree, static, typed, *builders
        if (function := self._compiled.get(key)) is None:
            arguments = Arguments(tree, static)
            sizes = [1 if b is None else len(parts_of(x)[1]) for b, x in zip(builders, leaves)]
            is_flat = self._out is not _UNSPECIFIED
            body = Body(self._fun, arguments, crossing, builders, sizes, is_flat)
            function = self._remember(key, self._compile(body, arguments, given, typed[1:]))
        return function, given

    def _remember(self, key: object, function: jax.stages.Wrapped) -> jax.stages.Wrapped:
        if len(self._compiled) >= 4096:
            self._compiled.clear()
        self._compiled[key] = function
        return function

    def _compile(
        self, body: Body, arguments: Arguments, given: Sequence[object], avals: Sequence[object]
    ) -> jax.stages.Wrapped:
        donated = [n for leaf in self._choices.donated(arguments) for n in body.places[leaf]]
        options: dict[str, Any] = dict(self._options, donate_argnums=donated)
        if self._in is not _UNSPECIFIED:
            targets = arguments.shardings(self._in)
            options["in_shardings"] = body.ungrouped(
                map(spread, body.grouped(given), avals, targets)
            )
        if self._out is not _UNSPECIFIED:
            results = jax.jit(body, **options).trace(*given).out_info
            options["out_shardings"] = results.shardings(self._out)
        return jax.jit(body, **options)

    def _abstract(
        self, args: Sequence[Tree], kwargs: Mapping[str, Tree]
    ) -> tuple[Arguments, list[object]]:
        """The form of a call, and its leaves, with an abstract value in place of each hi type."""
        static, args, kwargs = self._choices.take_static(args, kwargs)
        leaves, tree = _flatten((args, kwargs))
        return Arguments(tree, static), list(map(abstract_value, leaves))

    def trace(self, /, *args: object, **kwargs: object) -> Stage:
        """Trace the function. The result has `jaxpr`, with hi values in it, and `lower()`."""
        arguments, leaves = self._abstract(args, kwargs)
        call = arguments.filled(leaves)

        def traced(crossing: Crossing) -> jax.stages.Traced:
            function, given = self._prepare(crossing, tuple(call[0]), call[1])
            return function.trace(*given)

        dynamic, named = arguments.tree.unflatten(leaves)
        signature, _ = signature_of(arguments.without_static(dynamic), named)
        keeping_types = Crossing.OPENED if self._has_shardings else Crossing.WHOLE
        return Stage(traced(Crossing.ARRAYS), signature, lambda: traced(keeping_types).jaxpr)

    def lower(self, /, *args: object, **kwargs: object) -> Stage:
        """Lower the function ahead of time. A hi argument may be given as its type."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: object, **kwargs: object) -> Tree:
        """The shapes of the results, with its type in place of each hi value."""
        arguments, leaves = self._abstract(args, kwargs)
        positional, named = arguments.filled(leaves)
        function, given = self._prepare(Crossing.ARRAYS, tuple(positional), named)
        shapes = function.trace(*given).out_info
        if type(shapes) is not Results:
            return shapes
        pairs = zip(shapes.types, shapes.groups)
        return shapes.tree.unflatten(ty if ty.is_high else shape for ty, shape in pairs)

    def clear_cache(self) -> None:
        """Forget everything that was traced and compiled."""
        self._compiled.clear()
        self._plain.clear_cache()  # type: ignore[attr-defined]


def choices_of(fun: Callable[..., object]) -> Choices:
    """The static parameters of a function from `hijax.jit` or `jax.jit`. Any other has none."""
    if isinstance(fun, Jitted):
        return fun._choices
    numbers, names = argnums.static_options(fun)
    return Choices(
        fun, static_argnums=numbers, static_argnames=names, donate_argnums=(), donate_argnames=()
    )
