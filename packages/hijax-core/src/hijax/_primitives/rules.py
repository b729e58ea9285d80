"""A primitive as the rest of core sees it: its flat signature, and where each rule comes from."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from hijax._errors import PluginConflictError
from hijax._plugins import manager
from hijax._primitives.static import kinds_of
from hijax.typing import Type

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


# For a method that only hints at a rule, what makes the rule. It is built on other primitives.
DERIVATIONS: dict[str, Callable[..., Any]] = {}


class Rule(NamedTuple):
    """A function or a pair of functions, and where it came from."""

    functions: Any
    origin: str


class Accumulating(NamedTuple):
    """A backward rule in the form of `vjp_bwd`."""

    function: Callable[..., object]


def placeholder(method: F) -> F:
    """Mark a method of the base class, so that an override can be told from it."""
    method.is_placeholder = True  # type: ignore[attr-defined]
    return method


class Resolved:
    """One `HiPrim` instance, flattened. A rule is its own, or else a plugin's, or else derived.

    Attributes:
        primitive: What the author wrote.
        name: What jaxprs and errors call it.
        fits_results: Whether the results of rules are resharded, and summed or cast over manual
            axes, to fit their types.
        aligns_tangents: Whether tangents are given their values' integer components, in and out.
    """

    fits_results = False
    aligns_tangents = True

    def __init__(self, primitive: Any) -> None:
        self.primitive = primitive
        self.name: str = type(primitive).__name__
        self.in_types: list[Type]
        self.out_types: list[Type]
        self.in_types, self.in_tree = jax.tree.flatten(tuple(primitive.in_avals))
        self.out_types, self.out_tree = jax.tree.flatten(primitive.out_aval)

    @functools.cached_property
    def key(self) -> tuple[object, ...]:
        """What equal primitives share."""
        params = self.primitive.params
        types = tuple(self.in_types), self.in_tree, tuple(self.out_types), self.out_tree
        return type(self.primitive), tuple(params.items()), kinds_of(tuple(params.values())), types

    def __hash__(self) -> int:
        return hash(self.primitive)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resolved) and self.primitive == other.primitive

    def __repr__(self) -> str:
        return repr(self.primitive)

    @property
    def skips_constants(self) -> bool:
        """Whether, with no argument differentiated, the forward rules are left out."""
        return bool(self.primitive.skip_linearization_on_zero_tangents)

    def name_of(self, method: str) -> str:
        """What the primitive's author knows a `HiPrim` method as."""
        return method

    def defines(self, method: str) -> bool:
        return not hasattr(getattr(type(self.primitive), method), "is_placeholder")

    def derived_from(self, method: str) -> str | None:
        """The transformation that a method was derived from by one of the helpers, if it was."""
        return getattr(getattr(type(self.primitive), method), "derived_from", None)

    def own_rule(self, transformation: str) -> Any:
        primitive, names = self.primitive, METHODS[transformation]
        if transformation == "vjp" and any(map(self.defines, ("vjp_bwd", "vjp_bwd_retval_logs"))):
            return primitive.vjp_fwd, Accumulating(primitive.vjp_bwd)
        if not any(map(self.defines, names)):
            if transformation == "batch" and self.defines("batch_dim_rule"):
                return functools.partial(DERIVATIONS["batch_dim_rule"], self)
            return None
        methods = tuple(getattr(primitive, name) for name in names)
        return methods if len(methods) > 1 else methods[0]

    def derived_rule(self, transformation: str) -> Any:
        return None

    def written(self, transformation: str) -> Rule | None:
        """The rule from the primitive's author or from a plugin."""
        if (own := self.own_rule(transformation)) is not None:
            return Rule(own, "derived" if self.derived_from(METHODS[transformation][0]) else "own")
        asked = {"primitive": self.primitive, "transformation": transformation}
        found = list(manager.answers("hijax_rule", **asked))
        if len(found) > 1:
            raise PluginConflictError(
                f"Plugins {found[0][0]} and {found[1][0]} both supply the {transformation} rule of "
                f"{self.name}. Uninstall one, or leave it out of HIJAX_PLUGINS."
            )
        return Rule(found[0][1], f"plugin {found[0][0].name}") if found else None

    def find(self, transformation: str) -> Rule | None:
        if rule := self.written(transformation):
            return rule
        derived = self.derived_rule(transformation)
        return None if derived is None else Rule(derived, "derived")

    def require(self, transformation: str) -> Any:
        if rule := self.find(transformation):
            return rule.functions
        raise self.missing(transformation)

    def missing(self, transformation: str) -> NotImplementedError:
        purpose, advice = _ADVICE[transformation]
        return NotImplementedError(
            f"{purpose} of {self.name} needs a rule. On {self.name}, define {advice}."
        )
