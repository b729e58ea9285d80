"""`jit`, with fusion and fast dispatch for hi values.

Outside any transformation, hi arguments are flattened here and JAX sees a function of arrays, which
it can dispatch from C++. Under a transformation they stay whole, so their rules still apply.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from hijax._adapter import calls, tracing, values
from hijax._primitives import packing
from hijax._primitives.opened import Opened, close_tree, open_tree
from hijax._transforms import fusion, placement
from hijax._transforms.closures import has_explicit_axes
from hijax._types import lowering, scope
from hijax._types.base import is_hi, value_classes
from hijax._types.derived import Structure

_UNSPECIFIED: Any = inspect.signature(jax.jit).parameters["in_shardings"].default
_flatten = jax.tree_util.default_registry.flatten
_at_top_level = tracing.at_top_level

# How hi values cross the boundary of the function that JAX compiles.
_AS_ARRAYS, _WHOLE, _OPENED = "arrays", "whole", "opened"


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    in_shardings: Any = _UNSPECIFIED,
    out_shardings: Any = _UNSPECIFIED,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    device: Any = None,
    backend: str | None = None,
    inline: Any = False,
    compiler_options: dict[str, Any] | None = None,
) -> Any:
    """`jax.jit`, for functions of hi values.

    It dispatches about as fast as `jax.jit` does on pytrees, fuses array operations on hi values
    as `lift` does, and takes shardings over a hi value's own axes.
    """
    options = {name: value for name, value in locals().items() if name != "fun"}
    return functools.partial(Jitted, **options) if fun is None else Jitted(fun, **options)


def _parts(leaf: Any) -> tuple[Any, tuple[Any, ...]]:
    """What a concrete hi value shares with others of its kind, and its arrays."""
    ty = values.typeof(leaf)
    parts = getattr(ty, "_structure", ty), tuple(ty.lower_val(leaf))
    if parts[0] is not ty:
        leaf.__dict__["_parts"] = parts
    return parts


def _has_hi_ref(groups: Any) -> bool:
    return any(values.is_hi_ref(values.typeof(x)) for x in groups if not isinstance(x, tuple))


def _build(builder: Any, group: Any) -> Any:
    if builder is None:
        return group
    return builder.build(group) if type(builder) is Structure else builder.raise_val(*group)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Results:
    """The flat results of a call, with what is needed to put them together."""

    groups: list[Any]
    recipe: Any = dataclasses.field(metadata={"static": True})

    def build(self) -> Any:
        tree, builders = self.recipe
        if builders is None:
            return tree.unflatten(close_tree(self.groups))
        return tree.unflatten(map(_build, builders, self.groups))


class Jitted:
    """What `hijax.jit` returns."""

    def __init__(self, fun: Callable[..., Any], **options: Any) -> None:
        functools.update_wrapper(self, fun, updated=())
        static = {name: options.pop(name) for name in ("static_argnums", "static_argnames")}
        donate = {name: options.pop(name) for name in ("donate_argnums", "donate_argnames")}
        jax.jit(fun, **static, **donate)  # Raises if the options do not fit the function.
        self._fun, self._plain = fun, jax.jit(fun, **static)
        self._static = tracing.resolve_argnums(fun, *static.values())
        self._donate = tracing.resolve_argnums(fun, *donate.values())
        self._in, self._out = options.pop("in_shardings"), options.pop("out_shardings")
        self._has_static = any(self._static)
        self._has_shardings = self._in is not _UNSPECIFIED or self._out is not _UNSPECIFIED
        self._options = options
        self._compiled: dict[Any, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_shardings and tracing.is_jit_disabled():
            return self._fun(*args, **kwargs)
        if _at_top_level():
            mode = _AS_ARRAYS
        else:
            # JAX's vmap of a jit cannot tell a hi type which mesh axis the batch is sharded over.
            mode = _OPENED if self._has_shardings or has_explicit_axes() else _WHOLE
        function, groups = self._prepare(mode, args, kwargs)
        result = function(*groups)
        return result.build() if type(result) is _Results else result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _prepare(self, mode: str, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        """The `jax.jit` function for this kind of call, and its arguments, one for each leaf."""
        static: Any = None
        if self._has_static:
            static, args, kwargs = self._take_static(args, kwargs)
        groups, tree = _flatten((args, kwargs))
        avals = tuple(map(values.typeof, groups)) if self._has_shardings else None
        builders: Any = [None] * len(groups)
        if mode is _AS_ARRAYS:
            for index, leaf in enumerate(groups):
                if type(leaf) in value_classes:
                    builders[index], groups[index] = getattr(leaf, "_parts", None) or _parts(leaf)
        elif mode is _OPENED:
            groups = open_tree(groups, carry=True)
        key = mode, tree, static, avals, tuple(builders)
        function = self._compiled.get(key)
        if function is None:
            if len(self._compiled) >= 4096:
                self._compiled.clear()
            function = self._compiled[key] = self._compile(*key, groups)
        return function, groups

    def _take_static(self, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        numbers, names = self._static
        positions = sorted(n % len(args) for n in numbers if -len(args) <= n < len(args))
        taken = [(n, args[n]) for n in positions] + [(n, kwargs[n]) for n in names if n in kwargs]
        static = tuple((where, type(value), value) for where, value in taken)
        try:
            hash(static)
        except TypeError as error:
            raise ValueError(f"Non-hashable static arguments are not supported: {error}.") from None
        args = tuple(None if n in positions else arg for n, arg in enumerate(args))
        return static, args, {name: arg for name, arg in kwargs.items() if name not in names}

    def _compile(
        self, mode: str, tree: Any, static: Any, avals: Any, builders: Any, groups: list[Any]
    ) -> Any:
        fun, plain, always_flat = self._fun, self._plain, self._out is not _UNSPECIFIED
        traced_results: list[Any] = []

        def with_static(leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
            args, kwargs = tree.unflatten(leaves)
            args = list(args)
            for where, _, value in static or ():
                (args if isinstance(where, int) else kwargs)[where] = value
            return args, kwargs

        def flat(*groups: Any) -> Any:
            if tracing.is_jit_disabled() or (mode is _AS_ARRAYS and _has_hi_ref(groups)):
                args, kwargs = with_static(list(map(_build, builders, close_tree(groups))))
                return fun(*args, **kwargs)
            if mode is _AS_ARRAYS:
                program, out_tree = _trace_apart(plain, with_static, builders, groups)
            else:
                leaves = close_tree(list(groups))
                program, out_tree = tracing.trace_call(plain, *with_static(leaves))
            types = program.out_avals
            traced_results[:] = [(out_tree, types)]
            if mode is _AS_ARRAYS:
                outputs, made = _run_on_arrays(program, groups, builders)
                is_plain = not any(made) and not always_flat
                return (
                    out_tree.unflatten(outputs) if is_plain else _Results(outputs, (out_tree, made))
                )
            outputs = fusion.evaluate_dense(program, leaves)
            if mode is _WHOLE:
                return out_tree.unflatten(outputs)
            return _Results(open_tree(outputs, carry=True), (out_tree, None))

        flat.__name__ = flat.__qualname__ = getattr(fun, "__name__", type(fun).__name__)
        options: dict[str, Any] = dict(self._options, donate_argnums=self._donated(tree))
        if self._in is not _UNSPECIFIED:
            options["in_shardings"] = tuple(self._in_shardings(tree, static, avals, groups))
        if always_flat:
            shape = jax.jit(flat, **options).trace(*groups).out_info
            out_tree, out_types = traced_results[0]
            skeleton = out_tree.unflatten(range(out_tree.num_leaves))
            targets = placement.per_leaf("out_shardings", self._out, skeleton)
            spread = list(map(_spread, shape.groups, out_types, targets))
            options["out_shardings"] = _Results(spread, shape.recipe)
        return jax.jit(flat, **options)

    def _donated(self, tree: Any) -> tuple[int, ...]:
        args, kwargs = tree.unflatten(range(tree.num_leaves))
        numbers, names = self._donate
        chosen = [args[n] for n in numbers if -len(args) <= n < len(args)]
        return tuple(jax.tree.leaves([chosen, [kwargs.get(name) for name in names]]))

    def _in_shardings(self, tree: Any, static: Any, avals: Any, groups: list[Any]) -> Iterable[Any]:
        args, kwargs = tree.unflatten(range(tree.num_leaves))
        if kwargs:
            raise ValueError("With in_shardings, pass every argument by position.")
        fixed = {where for where, _, _ in static or ()}
        dynamic = tuple(arg for n, arg in enumerate(args) if n not in fixed)
        given = tuple(self._in) if isinstance(self._in, list) else self._in
        return map(_spread, groups, avals, placement.per_leaf("in_shardings", given, dynamic))

    def trace(self, /, *args: Any, **kwargs: Any) -> "Stage":
        """Trace the function. The result has `jaxpr`, with hi values in it, and `lower()`."""
        args, kwargs = jax.tree.map(_abstract_value, (args, kwargs))
        function, groups = self._prepare(_AS_ARRAYS, args, kwargs)
        static, dynamic, named = self._take_static(args, kwargs)
        fixed = {where for where, _, _ in static}
        dynamic = tuple(arg for n, arg in enumerate(dynamic) if n not in fixed)

        def jaxpr() -> Any:
            whole, leaves = self._prepare(_OPENED if self._has_shardings else _WHOLE, args, kwargs)
            return whole.trace(*leaves).jaxpr

        return Stage(function.trace(*groups), _signature(dynamic, named)[0], jaxpr)

    def lower(self, /, *args: Any, **kwargs: Any) -> "Stage":
        """Lower the function ahead of time. A hi argument may be given as its type."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes of the results, with its type in place of each hi value."""
        return self._plain.eval_shape(*jax.tree.map(_abstract_value, args), **kwargs)

    def clear_cache(self) -> None:
        """Forget everything that was traced and compiled."""
        self._compiled.clear()
        self._plain.clear_cache()  # type: ignore[attr-defined]


def _trace_apart(plain: Any, arguments: Any, builders: Sequence[Any], groups: Sequence[Any]) -> Any:
    """Trace on hi values, in a trace of its own. One hi equation in the function that is being
    compiled would cost it fast dispatch before JAX 0.12."""
    with scope.expanding():
        types = [values.typeof(_build(builder, group)) for builder, group in zip(builders, groups)]
    found = []

    def run(*leaves: Any) -> list[Any]:
        found.append(tracing.trace_call(plain, *arguments(leaves)))
        return []

    tracing.trace(run, types)
    return found[0]


def _run_on_arrays(program: tracing.Program, groups: Any, builders: Any) -> tuple[list[Any], Any]:
    if fusion.materializes(program.jaxpr):
        original = program
        program = tracing.trace(lambda *xs: fusion.evaluate_dense(original, xs), program.in_avals)
    arrays = [x for b, g in zip(builders, groups) for x in (g if b else packing.components_of(g))]
    flat = iter(calls.run_lowered(program.pruned().lowered(), arrays))
    outputs, made = [], []
    for ty in program.out_avals:
        is_hi_type = lowering.is_hi_type(ty)
        outputs.append(tuple(next(flat) for _ in ty.lo_ty()) if is_hi_type else next(flat))
        made.append(getattr(ty, "_structure", ty) if is_hi_type else None)
    return outputs, tuple(made)


def _spread(group: Any, ty: Any, target: Any) -> Any:
    """The shardings of one leaf's arrays, in the form in which that leaf crosses the boundary."""
    if isinstance(group, Opened):
        # A carrier goes wherever its type says. JAX would refuse to move it for `in_shardings`.
        spread = placement.spread_like(group, ty, target)
        return dataclasses.replace(spread, carriers=[None] * len(group.carriers))
    return tuple(placement.spread(ty, target, 0)[0]) if isinstance(group, tuple) else target


def _abstract_value(leaf: Any) -> Any:
    if not lowering.is_hi_type(leaf):
        return leaf

    def shape_of(aval: Any) -> Any:
        sharding = None if aval.sharding.mesh.empty else aval.sharding
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

    return leaf.raise_val(*map(shape_of, leaf.lo_ty()))


def _signature(args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    leaves, tree = _flatten((args, kwargs))
    parts = [_parts(leaf) if is_hi(leaf) else (None, leaf) for leaf in leaves]
    return (tree, [builder for builder, _ in parts]), [group for _, group in parts]


class Stage:
    """A traced, lowered or compiled `hijax.jit` function, with the methods of JAX's own stage."""

    def __init__(self, stage: Any, signature: Any, jaxpr: Callable[[], Any] | None = None) -> None:
        self._stage, self._signature, self._jaxpr = stage, signature, jaxpr

    def __getattr__(self, name: str) -> Any:
        return self._jaxpr() if name == "jaxpr" and self._jaxpr else getattr(self._stage, name)

    def lower(self, **options: Any) -> "Stage":
        return Stage(self._stage.lower(**options), self._signature)

    def compile(self, *args: Any, **options: Any) -> "Stage":
        return Stage(self._stage.compile(*args, **options), self._signature)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run a compiled stage. As in JAX, static arguments are left out."""
        signature, groups = _signature(args, kwargs)
        if signature != self._signature:
            raise TypeError(
                "This function was compiled for arguments of another structure, or for hi values "
                "of other types. Lower and compile it again for these."
            )
        result = self._stage(*groups)
        return result.build() if type(result) is _Results else result
