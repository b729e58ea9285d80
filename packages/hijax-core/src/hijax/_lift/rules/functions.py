"""Offering a call of a whole function, such as `jnp.linalg.solve` or `jnp.mean`, to a type's rules."""

from collections.abc import Iterator, Sequence

from hijax import operations as ops
from hijax._errors import MaterializationError
from hijax._jax import matching
from hijax._jax.equations import Equation
from hijax._jax.matching import Call
from hijax._lift import deferred, registry
from hijax._lift.lazy import Lazy
from hijax._lift.site import Site
from hijax.typing import Value


def as_function(site: Site, operands: Sequence[Value], passed: set[int]) -> Sequence[Value] | None:
    """The equation's results, if it starts a call of a function that a type has a rule for.

    Args:
        passed: The equations of the calls that the rules have declined, which this adds to.
    """
    equation = site.equation
    lazies = {n: x for n, x in enumerate(operands) if isinstance(x, Lazy)}
    rules = [r for r in registry.rules_for([x.type for x in lazies.values()]) if r.is_for_function]
    if not rules or id(equation.raw) in passed:
        return None
    refused: list[tuple[ops.Function, Call | None]] = []
    for function, call in _calls(site, rules, operands):
        if _counts_entries(function) and _is_differentiated(equation):
            for x in (x for x in lazies.values() if not x.type.is_implicit):
                raise _unmatched(site, x, ops.Function(function), None)
        record, arguments = _record(function, call)
        if call is None or not any(rule.takes(record) for rule in rules):
            refused.append((record, call))
            continue
        if (found := site.attempt(record, *arguments)) is not None:
            return call.answer(equation, found if isinstance(found, list) else [found])
        passed.update(map(id, call.raws))
    # The steps of a masked mean, each by its own rule, do not make the mean. For a type that only
    # stores an array they do.
    if refused and id(equation.raw) not in passed:
        for x in (x for x in lazies.values() if not x.type.is_implicit):
            raise _unmatched(site, x, *refused[0])
    return None


def _counts_entries(function: matching.Function) -> bool:
    return bool({"axis", "ddof"} & set(matching.parameters(function)))


def _is_differentiated(equation: Equation | None) -> bool:
    """Then JAX has made the derivative from the function's steps, where no rule can replace it."""
    return equation is not None and (
        "jvp" in equation.transformations or _is_differentiated(equation.caller)
    )


def _calls(
    site: Site, rules: Sequence[registry.Rule], operands: Sequence[Value]
) -> Iterator[tuple[matching.Function, Call | None]]:
    """The functions that made this equation, each with its call if that can be made out."""
    equation, first = site.equation, [isinstance(x, Lazy) for x in operands].index(True)
    by_target, matched = {rule.target: rule for rule in rules}, []
    for function, rule in by_target.items():
        if rule.signature not in (None, matching.signature(equation)):
            continue
        # Knowing what its calls look like spares tracing the function at each equation's types.
        pattern = matching.as_one_equation(matching.traced(function, tuple(equation.in_types)))
        rule.signature = pattern and matching.signature(pattern)
        if call := matching.single_call(equation, function, operands):
            matched.append(function)
            yield function, call
    for function in by_target:
        if function not in matched and (raws := matching.equations_of_call(equation, function)):
            call = matching.call_with_options(equation, function, first, raws)
            if call is not None or _counts_entries(function):
                yield function, call


def _record(function: matching.Function, call: Call | None) -> tuple[ops.Function, list[Value]]:
    """A call's record and operands. An option such as `ddof=1` reaches the rule as a number."""
    if call is None:
        return ops.Function(function), []
    count = len(call.operands) - len(call.keywords)
    options, arrays = dict(call.options), dict(zip(call.keywords, call.operands[count:]))
    if (ddof := deferred.constant(arrays.get("ddof"))) is not None:
        del arrays["ddof"]
        options |= {"ddof": ddof.item()} if ddof else {}
    record = ops.Function(function, tuple(options.items()), tuple(arrays))
    return record, [*call.operands[:count], *arrays.values()]


def _unmatched(site: Site, x: Lazy, record: ops.Function, call: Call | None) -> Exception:
    name = getattr(matching.unwrapped(record.function), "__name__", "the function")
    problem = (
        "lift cannot make out the call. It has an unusual option, or is under a vmap or a derivative "
        "inside lift. Put lift inside those"
    )
    if call is not None:
        options = ", ".join([*dict(record.options), *record.keywords])
        problem = f"the rule does not take the options {options}. Add them to its parameters"
    return MaterializationError(
        f"A {x.type} has a rule for `{name}`, which is called at {site.equation.source}, but "
        f"{problem}."
    )
