"""`@primitive`: a primitive from a function."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar, overload

import jax

from hijax._define import auto_jvp
from hijax._define.auto_batch import batch_by_mapping
from hijax._define.auto_transpose import transpose_by_body
from hijax._jax import lowering, refs, scope, tracing, values
from hijax._jax.auxiliary import with_aux
from hijax._jax.values import TreeDef
from hijax._plugins import manager
from hijax._primitives import autodiff, checks, rule_helpers
from hijax._primitives.builtin import Builtin, BuiltinApplication
from hijax._primitives.static import kinds_of
from hijax._types import stand_ins
from hijax.typing import Tree, Value

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


@overload
def primitive(body: Callable[P, R], /) -> "Primitive[P, R]": ...
@overload
def primitive(
    *,
    like: Callable[..., Any] | None = None,
    linear: int | Sequence[int] = (),
    out_type: Callable[..., Any] | None = None,
    name: str | None = None,
    aliases: bool = False,
) -> Callable[[Callable[P, R]], "Primitive[P, R]"]: ...
def primitive(
    body: Callable[..., Any] | None = None,
    /,
    *,
    like: Callable[..., Any] | None = None,
    linear: int | Sequence[int] = (),
    out_type: Callable[..., Any] | None = None,
    name: str | None = None,
    aliases: bool = False,
) -> object:
    """Make a function into a primitive, and derive every rule that it is not given.

    Positional arguments are traced, and may be pytrees. Keyword-only arguments are static params,
    which every rule receives too. In the body, hi arguments are instances of their value classes,
    and the body may construct one. A rule may get tracers instead, but it too may read the fields of
    a `@hitype` value and call its constructor. There these mean `unpack` and `pack`.

    Rules are derived as follows. Where that is not possible, the transformation raises an error.

    - Reverse mode and `linearize` come from the forward rule. Each primitive that the rule applies
      to a tangent needs `linear=` or `deftranspose`.
    - Forward mode comes from transposing the backward rule, which must be linear in the cotangent.
    - With neither rule, forward mode comes from `like`, or else from the body. The body must not
      read components that neither the tangent nor `apply_tangent` accounts for, build a value whose
      tangent is of another type, or round its input into integer components.
    - Transposition comes from the body, which must be linear in the arguments that `linear` names.
      A `while_loop` on them must be inside a primitive that has `deftranspose`, and then they and
      the results must be arrays.
    - Batching maps the body and each rule. That hides the primitive from kernels, so a product that
      has a kernel should use `defbatch`.

    Error messages call the body `expand`, after the `HiPrim` method that it becomes.

    Args:
        body: The implementation.
        like: A function of arrays, with the same arguments, whose derivative this one shares. It
            sees each hi argument as the array that it stands for.
        linear: The positions of the arguments in which the body is linear. A primitive needs this,
            or `deftranspose`, to be applied to tangents or cotangents inside another's rule.
        out_type: Computes the result's type from the arguments' types, in place of tracing `body`.
        name: What jaxprs and errors call it. The default is the function's name.
        aliases: Let a result share buffers with a hi argument, as when a container is built or
            read. Otherwise, outside `jit`, they are copied, so that donating one spares the other.
    """

    def make(body: Callable[P, R]) -> Primitive[P, R]:
        return Primitive(body, like, linear, out_type, name, aliases)

    return make if body is None else make(body)


class Primitive(Generic[P, R]):
    """What `@primitive` returns. `isinstance(p, f)` tells a hook that `p` is an application of `f`."""

    def __init__(
        self,
        body: Callable[P, R],
        like: Callable[..., Tree] | None,
        linear: int | Sequence[int],
        out_type: Callable[..., Tree] | None,
        name: str | None,
        aliases: bool = False,
    ) -> None:
        if not callable(body):
            raise TypeError(f"@hijax.primitive takes a function, but got {body!r}.")
        functools.update_wrapper(self, body, updated=())
        self.__name__ = name or getattr(body, "__name__", type(body).__name__)
        self._body, self._like, self._out_type = body, like, out_type
        self._linear = (linear,) if isinstance(linear, int) else tuple(linear)
        self._signature = inspect.signature(body)
        parameters = self._signature.parameters.values()
        self._positional = sum(
            p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters
        )
        self._keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._rules: dict[str, Any] = {}
        self._class = type(self.__name__, (_Applied,), {"_owner": self, "aliases": bool(aliases)})

    def __call__(self, /, *args: P.args, **params: P.kwargs) -> R:
        return self._apply(args, params)

    def _apply(self, args: tuple[Tree, ...], params: dict[str, object]) -> Tree:
        if len(args) != self._positional or params.keys() != self._keywords:
            try:
                bound = self._signature.bind(*args, **params)
            except TypeError as error:
                raise TypeError(f"{self.__name__}{self._signature}: {error}") from None
            bound.apply_defaults()
            args, params = bound.args, bound.kwargs
        for key, value in params.items():
            checks.check_hashable(self.__name__, key, value)
        leaves, tree = jax.tree.flatten(args)
        try:
            applied = self._applied(leaves, tree, params)
        except (AttributeError, TypeError) as error:
            # Inside `lift`, the arguments that it cannot take as arrays may stand in for hi values.
            known = list(map(stand_ins.unlift, leaves))
            if any(new is not old for new, old in zip(known, leaves)):
                return self._applied(known, tree, params)(*tree.unflatten(known))
            if isinstance(error, AttributeError) and isinstance(error.obj, values.Tracer):
                error.add_note(
                    f"{self.__name__} reads `.{error.name}` of a {error.obj.aval.str_short()}. If "
                    "that is one of its arguments, pass a hi value in its place. Inside hijax.lift, "
                    "a loop's argument is just an array: give the loop hijax.unlift of the value."
                )
            raise
        return applied(*args)

    def _applied(self, leaves: Sequence[Any], tree: TreeDef, params: dict[str, Any]) -> "_Applied":
        what = f"An argument of {self.__name__}, whose static params must be keyword-only,"
        avals = tuple(checks.typeof(what, leaf) for leaf in leaves)
        static = tuple(
            (key, (type(value), kinds_of(value)), value) for key, value in sorted(params.items())
        )
        return _instance(self, tree, avals, static)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._class)

    def __repr__(self) -> str:
        return f"<hijax primitive {self.__name__}>"

    def __reduce__(self) -> str:
        return self._body.__qualname__

    def defjvp(self, rule: F, *, symbolic_zeros: bool = False) -> F:
        """Set `rule(primals, tangents, **params) -> (result, tangent)`, as for `jax.custom_jvp`.

        With `symbolic_zeros`, an input that is not differentiated has a `Zero` for its tangent.
        """
        self._rules["jvp"] = rule, symbolic_zeros
        return rule

    def defjvps(self, *partials: Callable[..., Tree] | None) -> None:
        """Set the forward rule as one `partial(tangent, result, *primals, **params)` per argument.

        Each gives that argument's term of the result's tangent, and the terms are summed. One is
        not called if its argument is not differentiated, and None stands for a zero derivative.
        """
        if not all(partial is None or callable(partial) for partial in partials):
            raise TypeError(f"{self.__name__}.defjvps takes functions or None, but got {partials}.")
        self._rules["jvp"] = partials, True

    def defvjp(
        self, fwd: Callable[..., Any], bwd: Callable[..., Any], *, symbolic_zeros: bool = False
    ) -> None:
        """Set `fwd(*args, **params) -> (result, residuals)` and `bwd(residuals, cotangent, **params)`.

        `bwd` returns a tuple with a cotangent, or None, for each argument. With `symbolic_zeros`,
        parts of `cotangent` may be `Zero`, and `fwd` first takes `nzs_in`, as `HiPrim.vjp_fwd` does.
        """
        self._rules["vjp"] = (fwd, bwd), symbolic_zeros

    def defbatch(self, rule: F) -> F:
        """Set `rule(axis_data, args, dims, **params)`, which is as `HiPrim.batch`."""
        self._rules["batch"] = rule, True
        return rule

    def deftranspose(self, rule: F) -> F:
        """Set `rule(cotangent, *args, **params)`, which is as `HiPrim.transpose`."""
        self._rules["transpose"] = rule, True
        return rule


@tracing.cache
def _instance(
    owner: Primitive,
    tree: TreeDef,
    avals: tuple[Any, ...],
    static: tuple[tuple[str, object, object], ...],
) -> "_Applied":
    params, in_avals = {key: value for key, _, value in static}, tree.unflatten(avals)
    if owner._out_type is not None:
        # The body is not traced, so it may write to any ref.
        effects = refs.writes(n for n, ty in enumerate(avals) if isinstance(ty, values.AbstractRef))
        return owner._class(in_avals, owner._out_type(*in_avals, **params), effects, params)

    def run(*arrays: Value) -> tuple[list[Value], Tree]:
        with scope.expanding():
            result = owner._body(*tree.unflatten(lowering.raise_all(avals, arrays)), **params)
            what = f"The result of {owner.__name__}"
            types = jax.tree.map(lambda x: checks.typeof(what, x), result)
            return lowering.lower_all(jax.tree.leaves(types), jax.tree.leaves(result)), types

    components = [part for aval in avals for part in lowering.lo_types(aval)]
    try:
        program, out_aval = with_aux(tracing.trace, run, components, lower=True)
    except jax.errors.ConcretizationTypeError as error:
        error.add_note(
            f"{owner.__name__} is traced to find its result's type. Make that argument keyword-only, "
            "or give @primitive `out_type=` if the body has to branch on the values of arrays."
        )
        raise
    if any(isinstance(const, values.Tracer) for const in program.consts):
        raise TypeError(
            f"{owner.__name__} closes over a traced value, which its rules could not see. Pass "
            "that value as a positional argument."
        )
    owners = [n for n, aval in enumerate(avals) for _ in lowering.lo_types(aval)]
    effects = program.effects | refs.effects_on(program, owners)
    return owner._class(in_avals, out_aval, effects, params)


@tracing.cache
def _has_kernel(applied: BuiltinApplication, plugins: int) -> bool:
    """Layers of one shape share an application, and so ask the plugins once."""
    return BuiltinApplication.has_kernel(applied)


def _filled(tree: Tree) -> Tree:
    return jax.tree.map(values.instantiate_zeros, tree, is_leaf=autodiff.is_zero)


class _FunctionApplication(BuiltinApplication):
    """The rules of a `@primitive` function: those that it was given, and the derived ones."""

    def __init__(self, primitive: "_Applied") -> None:
        super().__init__(primitive)
        self.owner, self.name = primitive._owner, type(primitive).__name__

    def has_kernel(self) -> bool:
        if not tracing.is_staging():
            return super().has_kernel()
        return _has_kernel(self, manager.generation())

    def name_of(self, method: str) -> str:
        transformation = method.partition("_")[0]
        return f"def{transformation}" if transformation in self.owner._rules else method

    def own_rule(self, transformation: str) -> Any:
        owner = self.owner
        if transformation not in owner._rules:
            if transformation == "jvp" and owner._like is not None:
                return auto_jvp.on_trees(auto_jvp.from_dense, self, owner._like)
            return None
        rule, symbolic_zeros = owner._rules[transformation]
        as_rule = scope.running_rule()
        bind = lambda function: as_rule(lambda *args: function(*args, **self.primitive.params))
        if transformation == "vjp":
            fwd, bwd = map(bind, rule)
            if symbolic_zeros:
                return fwd, bwd
            return lambda _, *args: fwd(*args), lambda saved, ct: bwd(saved, _filled(ct))
        if isinstance(rule, tuple):
            return as_rule(auto_jvp.on_trees(auto_jvp.from_partials, self, rule))
        if symbolic_zeros:
            return bind(rule)
        return lambda primals, tangents: bind(rule)(primals, _filled(tangents))

    def derived_rule(self, transformation: str) -> Any:
        match transformation:
            case "jvp" if self.written("linearize"):
                return functools.partial(rule_helpers.jvp_from_lin, self.primitive)
            case "jvp" if self.written("vjp"):
                return auto_jvp.on_trees(auto_jvp.from_backward, self)
            case "jvp":
                return auto_jvp.on_trees(auto_jvp.from_body, self)
            case "batch":
                return functools.partial(batch_by_mapping, self)
            case "transpose":
                return self._transpose_body if self.owner._linear else None
        return super().derived_rule(transformation)

    def _transpose_body(self, cotangent: Tree, *args: Tree) -> None:
        for position, arg in enumerate(args):
            is_linear = any(isinstance(leaf, values.GradAccum) for leaf in jax.tree.leaves(arg))
            if is_linear and position not in self.owner._linear:
                raise NotImplementedError(
                    f"Cannot transpose {self.name} in argument {position}, which is not among "
                    f"those declared linear={self.owner._linear}."
                )
        transpose_by_body(self, cotangent, *args)


class _Applied(Builtin):
    """A `@primitive` function at particular types and params."""

    _applied_as = _FunctionApplication
    _owner: ClassVar[Primitive]

    def __init__(
        self, in_avals: Tree, out_aval: Tree, effects: frozenset[object], params: dict[str, Any]
    ) -> None:
        self.effects = effects
        super().__init__(in_avals, out_aval, **params)

    def expand(self, *args: Tree) -> Tree:
        return self._owner._body(*args, **self.params)
