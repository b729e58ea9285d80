"""Finding a rule: the primitive's own, then a plugin's, then a derived one."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from hijax._errors import PluginConflictError
from hijax._plugins import manager

F = TypeVar("F", bound=Callable[..., Any])

METHODS = {
    "jvp": ("jvp",),
    "vjp": ("vjp_fwd", "vjp_bwd_retval"),
    "linearize": ("lin", "linearized"),
    "batch": ("batch",),
    "transpose": ("transpose",),
}

_ADVICE = {
    "jvp": ("Forward-mode differentiation", "`jvp`, or set `jvp = hijax.jvp_from_lin`"),
    "vjp": (
        "Reverse-mode differentiation",
        "`vjp_fwd` and `vjp_bwd_retval` (or `vjp_bwd`), or derive them from `jvp` with "
        "`vjp_fwd, vjp_bwd_retval = hijax.vjp_from_jvp`",
    ),
    "linearize": (
        "jax.linearize",
        "`lin` and `linearized`, or derive them from `jvp` with "
        "`lin, linearized = hijax.linearize_from_jvp`",
    ),
    "batch": ("vmap", "`batch`"),
    "transpose": ("Transposition", "`transpose`; for a @primitive, `linear=` or `deftranspose`"),
}


class Rule(NamedTuple):
    """A function or a pair of functions, and where it came from."""

    functions: Any
    origin: str


class Accumulating(NamedTuple):
    """A backward rule in the form of `vjp_bwd`."""

    function: Callable[..., None]


def placeholder(method: F) -> F:
    """Mark a method of the base class, so that an override can be told from it."""
    method.is_placeholder = True  # type: ignore[attr-defined]
    return method


def defines(primitive: Any, method: str) -> bool:
    return not hasattr(getattr(type(primitive), method), "is_placeholder")


def derived_from(primitive: Any, method: str) -> str | None:
    """The transformation that a method was derived from by one of the helpers, if it was."""
    return getattr(getattr(type(primitive), method), "derived_from", None)


def missing(primitive: Any, transformation: str) -> NotImplementedError:
    purpose, advice = _ADVICE[transformation]
    name = primitive._name
    return NotImplementedError(f"{purpose} of {name} needs a rule. On {name}, define {advice}.")


def check_consistent(primitive: Any) -> None:
    name = primitive._name
    if defines(primitive, "vjp_bwd") and defines(primitive, "vjp_bwd_retval"):
        raise TypeError(f"{name} defines both `vjp_bwd` and `vjp_bwd_retval`. Keep one of them.")
    if derived_from(primitive, "jvp") and derived_from(primitive, "lin"):
        raise TypeError(
            f"{name} derives its rules in a circle: `jvp = jvp_from_lin`, and `lin, linearized = "
            "linearize_from_jvp`. Write either `jvp`, or `lin` and `linearized`, by hand."
        )


def from_methods(primitive: Any, transformation: str) -> Any:
    names = METHODS[transformation]
    if transformation == "vjp" and defines(primitive, "vjp_bwd"):
        return primitive.vjp_fwd, Accumulating(primitive.vjp_bwd)
    if not any(defines(primitive, name) for name in names):
        return None
    methods = tuple(getattr(primitive, name) for name in names)
    return methods if len(methods) > 1 else methods[0]


def written(primitive: Any, transformation: str) -> Rule | None:
    """The rule from the primitive's author or from a plugin."""
    if (own := primitive._own_rule(transformation)) is not None:
        source = derived_from(primitive, METHODS[transformation][0])
        return Rule(own, "derived" if source else "own")
    found = list(manager.answers("hijax_rule", primitive=primitive, transformation=transformation))
    if len(found) > 1:
        raise PluginConflictError(
            f"Plugins {found[0][0]} and {found[1][0]} both supply the {transformation} rule of "
            f"{primitive._name}. Uninstall one, or leave it out of HIJAX_PLUGINS."
        )
    return Rule(found[0][1], f"plugin {found[0][0].name}") if found else None


def find(primitive: Any, transformation: str) -> Rule | None:
    if rule := written(primitive, transformation):
        return rule
    derived = primitive._derived_rule(transformation)
    return None if derived is None else Rule(derived, "derived")


def require(primitive: Any, transformation: str) -> Any:
    if rule := find(primitive, transformation):
        return rule.functions
    raise missing(primitive, transformation)
