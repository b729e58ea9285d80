"""Checks of a primitive's definition, its arguments, and what its rules return."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from hijax._jax import binding, lowering, values
from hijax._jax.lowering import same_type
from hijax._jax.values import TreeDef
from hijax._jax.version import JAX_VERSION
from hijax._primitives import prefixes
from hijax._primitives.rules import Resolved
from hijax.typing import Tree, Type, Value

_RESERVED = frozenset(
    [
        "in_avals",
        "out_aval",
        "params",
        "effects",
        "expand",
        "jvp",
        "vjp_fwd",
        "vjp_bwd",
        "vjp_bwd_retval",
        "lin",
        "linearized",
        "transpose",
        "batch",
        "dce",
        "remat",
    ]
)


def check_definition(primitive: Any) -> None:
    name = type(primitive).__name__
    for attribute in ("in_avals", "out_aval", "params"):
        if not hasattr(primitive, attribute):
            raise AttributeError(f"{name} must set `self.{attribute}` before `super().__init__()`.")
    if not isinstance(primitive.in_avals, tuple | list):
        raise TypeError(
            f"{name}.in_avals must be a tuple with one entry per argument, but is "
            f"{primitive.in_avals!r}. For one argument write `(aval,)`."
        )
    for key, value in primitive.params.items():
        if key in _RESERVED:
            raise ValueError(f"The param {key!r} would hide {name}.{key}. Give it another name.")
        check_hashable(name, key, value)


def check_hashable(name: str, key: str, value: object) -> None:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"The param {key!r} of {name} must be hashable, but is a {type(value).__name__}. Use a "
            "tuple for a list, and pass an array as an argument instead."
        ) from None


def check_resolved(applied: Resolved) -> None:
    name = applied.name
    if applied.defines("vjp_bwd") and applied.defines("vjp_bwd_retval"):
        raise TypeError(f"{name} defines both `vjp_bwd` and `vjp_bwd_retval`. Keep one of them.")
    if not applied.skips_constants and not binding.LINEARIZES_CONSTANTS:
        raise NotImplementedError(
            f"{name} sets skip_linearization_on_zero_tangents = False, which needs JAX 0.11 or "
            f"newer. This is JAX {JAX_VERSION}."
        )
    if hasattr(type(applied.primitive), "physicalize"):
        warnings.warn(
            f"{name}.physicalize will never be called: Pallas's fuser asks it only of subclasses "
            "of jax.experimental.hijax.HiPrim. Remove it, or keep that base class.",
            stacklevel=4,
        )
    if applied.derived_from("jvp") and applied.derived_from("lin"):
        raise TypeError(
            f"{name} derives its rules in a circle: `jvp = jvp_from_lin`, and `lin, linearized = "
            "linearize_from_jvp`. Write either `jvp`, or `lin` and `linearized`, by hand."
        )
    for attribute, avals in ("in_avals", applied.in_types), ("out_aval", applied.out_types):
        for aval in avals:
            if not isinstance(aval, values.AbstractValue):
                raise TypeError(
                    f"{name}.{attribute} must hold types, but holds a {type(aval).__name__}. Use "
                    "jax.typeof(value) or hijax.ShapedArray."
                )


def _show(aval: Type) -> str:
    return aval.str_short()


def _contrast(declared: Type, actual: Type) -> tuple[str, str]:
    shown = _show(declared), _show(actual)
    if shown[0] != shown[1]:
        return shown
    return lowering.spelled_out(declared), lowering.spelled_out(actual)


def _where(tree: TreeDef, index: int) -> str:
    paths, _ = jax.tree.flatten_with_path(jax.tree.unflatten(tree, range(tree.num_leaves)))
    return jax.tree_util.keystr(paths[index][0])


def typeof(what: str, value: Value) -> Type:
    try:
        return values.typeof(value)
    except TypeError:
        if lowering.is_hi(value):
            raise  # Its type has said what is wrong with it.
        raise TypeError(f"{what} is a {type(value).__name__}, which is not a JAX value.") from None


def arguments(applied: Resolved, args: tuple[Any, ...]) -> list[Any]:
    """Flatten the arguments of a call, which must match `in_avals`."""
    name = applied.name
    flat, tree = jax.tree.flatten(args)
    if tree != applied.in_tree:
        raise TypeError(
            f"{name} was built for arguments like {applied.primitive.in_avals}, but got the structure "
            f"{tree}. Give `in_avals` one entry per argument, with that argument's structure."
        )
    for index, (value, declared) in enumerate(zip(flat, applied.in_types)):
        actual = typeof(f"An argument of {name}", value)
        if not same_type(declared, actual):
            expected, got = _contrast(declared, actual)
            raise TypeError(
                f"{name} expected args{_where(tree, index)} to be {expected}, as its `in_avals` "
                f"say, but got {got}. Build the primitive from `jax.typeof` of these arguments."
            )
    return flat


def flatten(applied: Resolved, method: str, what: str, tree: TreeDef, value: object) -> list[Any]:
    """Flatten what a rule returned, which must have the structure `tree`."""
    try:
        return tree.flatten_up_to(value)
    except ValueError:
        raise TypeError(
            f"{applied.name}.{method} must return {what} with the structure {tree}, but "
            f"returned {jax.tree.structure(value)}."
        ) from None


def per_leaf(applied: Resolved, method: str, what: str, tree: TreeDef, prefix: Tree) -> list[Any]:
    """Flags or axes from a rule, one for each leaf of `tree`."""
    try:
        return prefixes.spread(prefix, tree)
    except ValueError as error:
        raise ValueError(f"{applied.name}.{method} returned {what} wrongly: {error}") from None


def logs(applied: Resolved, method: str, answer: object, advice: str) -> binding.Logs:
    """What a rule that accumulates its cotangents returned."""
    if answer is not None and type(answer) is not dict:
        raise TypeError(f"{applied.name}.{method} must return None, or a dict of logs. {advice}")
    if answer and not binding.HAS_LOGS:
        raise NotImplementedError(
            f"{applied.name}.{method} returned logs, which need JAX 0.11 or newer. This is JAX "
            f"{JAX_VERSION}."
        )
    return answer or None


def pair(
    applied: Resolved, method: str, parts: str, value: object, extra: int = 0
) -> Sequence[Any]:
    if not isinstance(value, tuple | list) or not 2 <= len(value) <= 2 + extra:
        raise TypeError(f"{applied.name}.{method} must return a pair ({parts}), not {value!r}.")
    return value


def check(applied: Resolved, method: str, what: str, declared: Type, actual: Type) -> None:
    if not same_type(declared, actual):
        expected, got = _contrast(declared, actual)
        advice = f"Correct `{method}`, or the declaration."
        if lowering.is_declared(declared) and not lowering.is_hi_type(actual):
            advice = f"In `{method}`, build that value from its components."
        raise TypeError(
            f"{applied.name}.{method} gave {what} of type {got}, but the primitive's declared "
            f"types call for {expected}. {advice}"
        )


def outputs(applied: Resolved, method: str, result: Any) -> list[Any]:
    """Flatten a result, which must match `out_aval`."""
    flat = flatten(applied, method, "a result", applied.out_tree, result)
    for value, declared in zip(flat, applied.out_types):
        actual = typeof(f"The result of {applied.name}.{method}", value)
        check(applied, method, "a result", declared, actual)
    return flat


def derivative(applied: Resolved, method: str, what: str, declared: Type, value: Value) -> Any:
    """A checked tangent or cotangent, with None and integers' derivatives as a `Zero`."""
    if value is None or isinstance(value, values.Zero) or lowering.is_float0(declared):
        return values.Zero(declared)
    actual = typeof(f"What {applied.name}.{method} gave as {what}", value)
    if applied.fits_results and actual != declared and type(actual) is values.ShapedArray:
        value = fit(value, declared)
    value = relabelled(value, declared)
    check(applied, method, what, declared, values.typeof(value))
    return value


def relabelled(derivative: Value, declared: Type) -> Value:
    """A derivative that is marked as a gradient, or is not, as the type `declared` is."""
    is_other = isinstance(declared, lowering.OwnType) and values.typeof(derivative) != declared
    return declared._relabel(derivative) if is_other else derivative


def incoming_tangent(applied: Resolved, ty: Type, tangent: Value) -> Value:
    """The tangent of an argument of type `ty`. JAX checks only those of arrays."""
    if not lowering.is_hi_type(ty) or isinstance(tangent, values.Zero):
        return tangent
    declared = ty.to_tangent_aval()
    actual = values.typeof(tangent := relabelled(tangent, declared))
    if lowering.is_hi_type(declared):
        fits = lowering.same_kind(declared, actual)
    else:
        fits = getattr(actual, "shape", None) == declared.shape
    if not fits:
        raise TypeError(
            f"{applied.name} got a {lowering.spelled_out(actual)} as the tangent of a {_show(ty)}, "
            f"whose tangent is a {lowering.spelled_out(declared)}. Give jax.jvp a tangent of the "
            "type jax.typeof(value).to_tangent_aval(). For jax.jacfwd or jax.hessian, use hijax's."
        )
    return tangent


def fit(array: Value, aval: Type) -> Value:
    """Give an array the sharding and varying axes of `aval`. Extra varying axes are summed."""
    if not isinstance(aval, values.ShapedArray) or array.shape != aval.shape:
        return array
    actual = values.typeof(array)
    if values.partitions(actual) != values.partitions(aval):
        mesh = actual.sharding.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
        array = jax.reshard(array, jax.NamedSharding(mesh, aval.sharding.spec))
    have, want = values.varying_axes(actual), values.varying_axes(aval)
    if have - want:
        array = lax.psum(array, tuple(sorted(have - want, key=str)))
    return values.vary(array, want)


def tangents(applied: Resolved, method: str, result: Any) -> list[Any]:
    flat = flatten(applied, method, "a tangent", applied.out_tree, result)
    return [
        derivative(applied, method, "a tangent", aval.to_tangent_aval(), value)
        for aval, value in zip(applied.out_types, flat)
    ]
