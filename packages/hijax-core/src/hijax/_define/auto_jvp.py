"""Deriving a jvp rule: from a backward rule, from a dense function, or from a primitive's body."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from hijax._jax import lowering, scope, tracing, values
from hijax._jax.values import fill
from hijax._lift import interpreter
from hijax._primitives import autodiff, checks
from hijax._primitives.autodiff import is_zero, nonzero
from hijax._primitives.dispatch import Application
from hijax._trees.arrays import materialize
from hijax._types import facts, pack_unpack, retraction, transposition
from hijax._types.derived import DerivedType
from hijax.typing import Tree, Type, Value

Values = Sequence[Any]


def on_trees(
    rule: Callable[..., Any], applied: Application, *extra: object
) -> Callable[[Any, Any], Any]:
    """Give a rule on flat lists the signature of `HiPrim.jvp`."""

    def jvp(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        flat = map(applied.in_tree.flatten_up_to, (primals, tangents))
        return tuple(map(applied.out_tree.unflatten, rule(applied, *flat, *extra)))

    return jvp


def from_partials(
    applied: Application,
    primals: Values,
    tangents: Values,
    partials: Sequence[Callable[..., Tree] | None],
) -> tuple[Values, Values]:
    """Sum one term for each argument that is differentiated."""
    args, dots = map(applied.in_tree.unflatten, (primals, tangents))
    if len(partials) != len(args):
        raise TypeError(
            f"{applied.name}.defjvps needs a function, or None, for each of the {len(args)} "
            f"arguments, but got {len(partials)}."
        )
    result, total = applied(*args), autodiff.zero_tangents(applied.out_types)
    for position, (partial, dot) in enumerate(zip(partials, dots)):
        leaves, tree = jax.tree.flatten(dot, is_leaf=is_zero)
        if partial is not None and autodiff.any_nonzero(leaves):
            dot = tree.unflatten(map(values.instantiate_zeros, leaves))
            term = partial(dot, result, *args, **applied.primitive.params)
            terms = checks.tangents(applied, f"defjvps[{position}]", term)
            total = list(map(values.add_tangents, total, terms))
    return jax.tree.leaves(result), total


def from_backward(applied: Application, primals: Values, tangents: Values) -> tuple[Values, Values]:
    """Transpose the backward rule. A vjp of it would be wrong in silence where it is not linear."""
    mask = [not is_zero(tangent) for tangent in tangents]
    outputs, residuals, live = autodiff.call_forward(applied, "vjp", mask, primals)
    zeros = [values.Zero(aval.to_ct_aval()) for aval in applied.out_types]

    def backward(*cotangents: Value) -> Values:
        found, _ = autodiff.backward_values(applied, residuals, fill(live, cotangents, zeros), mask)
        return list(map(values.instantiate_zeros, found))

    try:
        avals = [zero.aval for zero, marked in zip(zeros, live) if marked]
        return outputs, fill(
            live, transposition.transpose(backward, avals, nonzero(tangents)), zeros
        )
    except transposition.NotLinearError as error:
        raise NotImplementedError(
            f"Cannot derive a jvp rule for {applied.name} from its backward rule, which is not "
            f"linear in the cotangent or cannot be transposed ({error}). Write one with `defjvp`."
        ) from error


def from_dense(
    applied: Application, primals: Values, tangents: Values, like: Callable[..., Any]
) -> tuple[Values, Values]:
    """Differentiate `like`, a function of the arrays that the arguments stand for."""
    mask = [not is_zero(tangent) for tangent in tangents]
    for aval in applied.out_types:
        if lowering.is_hi_type(aval.to_tangent_aval()):
            raise TypeError(
                f"`like` gives {applied.name} dense tangents, but its result {aval} has tangents "
                "of another type. Leave `like` out, or use `defjvp`."
            )

    def dense(*args: Value) -> Values:
        result = like(*materialize(applied.in_tree.unflatten(args)), **applied.primitive.params)
        return applied.out_tree.flatten_up_to(result)

    def tangent(*args: Value) -> Values:
        dots = fill(mask, args[len(primals) :], tangents)
        return autodiff.push_forward(dense, args[: len(primals)], dots)[1]

    result = applied(*applied.in_tree.unflatten(primals))
    return jax.tree.leaves(result), interpreter.fused_tangent(
        tangent, [*primals, *nonzero(tangents)]
    )


def from_body(applied: Application, primals: Values, tangents: Values) -> tuple[Values, Values]:
    """Differentiate the body, where that cannot disagree with the tangent types."""
    types, moving = applied.in_types, [not is_zero(tangent) for tangent in tangents]
    _check_no_rounding(applied, moving)

    def body(read_all: bool, *args: Value) -> Values:
        with scope.expanding():
            args = tuple(
                readable(x, read_all) if read_all or _has_own_tangent(x) else x for x in args
            )
            result = applied.primitive.expand(*applied.in_tree.unflatten(args))
            return list(map(lowering.as_one_value, applied.out_tree.flatten_up_to(result)))

    try:
        # A value with a dense tangent stays a tracer, which the body can pass to other primitives.
        return autodiff.push_forward(lambda *args: body(False, *args), primals, tangents)
    except AttributeError as error:
        for ty, marked in zip(types, moving):
            if not marked or not lowering.is_hi_type(ty) or _is_own_tangent(ty):
                continue
            if not retraction.exists(ty):
                tangent = "a dense tangent"
                advice = 'Declare the type with tangent="self", give the primitive `like=` a function of arrays'
                if facts.of(ty).tangent_kind == "other":
                    tangent = f"its tangent, a {ty.to_tangent_aval()},"
                    advice = "Give the class an `apply_tangent` that does not round"
                raise NotImplementedError(
                    f"Cannot derive a jvp rule for {applied.name}: its body reads the components "
                    f"of {ty}, and {tangent} does not say how they change. {advice}, or write a "
                    "rule with `defjvp` or `defvjp`."
                ) from error
    return autodiff.push_forward(lambda *args: body(True, *args), primals, tangents)


def _has_own_tangent(x: Value) -> bool:
    return lowering.is_hi_type(ty := values.typeof(x)) and _is_own_tangent(ty)


def _is_own_tangent(ty: Type) -> bool:
    return facts.of(ty).has_hi_tangent and facts.of(ty).tangent_kind != "other"


def readable(x: Value, deep: bool = False) -> Value:
    """A hi tracer as its value class, around tracers. With `deep`, so are its hi fields."""
    ty = values.typeof(x)
    if not isinstance(x, values.Tracer) or not lowering.is_hi_type(ty):
        return x
    if isinstance(ty, DerivedType):
        fields = [readable(field, deep) if deep else field for field in pack_unpack.unpack(x)]
        value = pack_unpack.container(ty, fields)
        if not _is_own_tangent(ty):
            value.__dict__["_whole"] = x  # Packing its fields again would lose its tangent.
        return value
    return lowering.raise_all([ty], lowering.components_of(x))[0]


def _check_no_rounding(applied: Application, moving: Sequence[bool]) -> None:
    """Refuse if differentiated inputs end up in the integer components of a hi result."""
    is_code = [
        lowering.is_hi_type(ty) and not lowering.is_inexact(lo)
        for ty in applied.out_types
        for lo in lowering.lo_types(ty)
    ]
    if not any(is_code):
        return
    types = applied.in_types
    avals = [lo for ty in types for lo in lowering.lo_types(ty)]
    expand = lambda *xs: applied.expansion(lowering.raise_all(types, xs))()
    needed = tracing.inputs_needed(tracing.trace(expand, avals, lower=True), is_code)
    marks = [marked for ty, marked in zip(types, moving) for _ in lowering.lo_types(ty)]
    if any(
        used and marked and lowering.is_inexact(a) for used, marked, a in zip(needed, marks, avals)
    ):
        raise NotImplementedError(
            f"Cannot derive a jvp rule for {applied.name}: its body rounds its input into integer "
            "components, through which no derivative flows. Choose a convention: `like=lambda x: x` "
            "passes derivatives straight through, and `defjvp` allows any other."
        )
