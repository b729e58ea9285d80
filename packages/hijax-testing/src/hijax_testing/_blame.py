"""Where a failed check sends its reader: to code that they wrote, and never to what was derived."""

import re
from collections.abc import Mapping

import jax

import hijax
from hijax_testing._case import Case
from hijax_testing._checks import Check

_NAMES = {
    "jvp": "the jvp rule",
    "vjp": "the backward rule",
    "linearize": "lin and linearized",
    "batch": "the batch rule",
    "transpose": "the transpose rule",
}
# For each rule, those that it may be derived from.
_SOURCES = {
    "jvp": ("linearize", "vjp"),
    "vjp": ("jvp", "linearize", "transpose"),
    "linearize": ("jvp", "vjp"),
    "batch": (),
}
# The rules that each check's `suspects` name. Any other check that speaks of rules means them all.
_TESTED = {
    **dict.fromkeys(["jvp", "finite_differences", "symbolic_zeros"], ("jvp",)),
    **dict.fromkeys(["vmap", "vmap_axes", "vmap_nested", "sharded_vmap"], ("batch",)),
    **dict.fromkeys(["vmap_and_derivatives", "compositions"], ("batch", "jvp")),
    "vjp": ("vjp",),
    "linearize": ("linearize",),
    "adjoint": ("jvp", "vjp"),
}


def of_operation(case: Case, check: Check) -> str:
    """A sentence on where to look, when a check of the case's operation has failed."""
    if case.primitive is None:
        return (
            "Look at the case's operation and reference or, if a primitive of yours has such a "
            f"part, at {check.suspects}."
        )
    suspects, is_function = check.suspects, not isinstance(case.primitive, type)
    if origins := _origins(case):
        suspects = _written_rules(check, origins)
    if is_function:
        suspects = suspects.replace("expand", "the body").replace("out_aval", "the result's type")
    return f"In {case.primitive.__name__}, look at {suspects}."


def _origins(case: Case) -> dict[str, str]:
    try:
        applied = hijax.primitives_of(case.operation, *case.inputs(jax.random.key(0)))
        return next(hijax.rule_origins(p) for p in applied if isinstance(p, case.primitive))
    except Exception:  # The case is known to be faulty, and may not get this far.
        return {}


def _written_rules(check: Check, origins: Mapping[str, str]) -> str:
    written = [name for name, origin in origins.items() if origin != "derived"]
    tested = _TESTED.get(check.name, ())
    derived = [name for name in tested if origins.get(name) == "derived"]
    if not derived and (tested or written or "rule" not in check.suspects):
        return check.suspects
    sources = {*tested, *(source for name in derived for source in _SOURCES[name])}
    if own := [_NAMES[name] for name in written if name in sources]:
        return f"{' and '.join(own)}, from which the rest is derived"
    return "expand, from which its rules are derived, and at the case's reference"


def of_type(ty: hijax.HiType | None, check: Check) -> str:
    """A sentence on where to look, when a check of `ty` has failed."""
    methods = [word for word in re.findall(r"\w+", check.suspects) if word in vars(hijax.HiType)]
    if not isinstance(ty, hijax.DerivedType) or not methods:
        return f"Look at {check.suspects}."
    is_written = lambda name: not getattr(type(ty), name).__module__.startswith("hijax.")
    own = [name for name in (*methods, "describe", "rearranged") if is_written(name)]
    if own:
        return f"Look at {' or '.join(own)}."
    return "Look at what the @hitype class declares, and at its `materialize` or the case's view."
