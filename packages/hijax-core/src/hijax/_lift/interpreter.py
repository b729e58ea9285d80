"""The pass that evaluates a program while keeping materialized hi values lazy."""

from collections.abc import Callable, Sequence
from typing import Any

from hijax._errors import MaterializationError
from hijax._jax import calls, equations, records, tracing, values
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program
from hijax._lift import deferred, fusion, lazy, report
from hijax._lift.deferred import Deferred
from hijax._lift.lazy import Lazy, Origin
from hijax._lift.rules import calls as bodies
from hijax._lift.rules import custom_derivatives, functions, own_primitives
from hijax._lift.site import Site, rewrite
from hijax._primitives.dispatch import Application
from hijax._types.materialize import Convert, Materialize, Summand, dense_sum_refusal
from hijax._types.permute import Permute
from hijax._types.stand_ins import Expose, Marker, Unlift
from hijax.typing import Value


def _primitive_of(equation: Equation) -> object:
    rules = equation.rules
    return rules.primitive if isinstance(rules, Application) else None


_search = equations.Search(
    lambda e: (
        type(_primitive_of(e)) in (Materialize, Convert, Summand) or calls.cannot_be_lowered(e)
    )
)
is_needed = _search.finds_in


def evaluate(program: Program, args: Sequence[Any], fuses: bool = True) -> list[Any]:
    """Run a program. Its arguments and results may be `Lazy` where it has arrays."""
    step = Pass(fusion.Fuser(evaluate) if fuses and fusion.is_possible() else None)
    return list(map(deferred.whole, _interpret(program, args, step)))


def _interpret(
    program: Program, args: Sequence[Any], step: "Pass", caller: Equation | None = None
) -> list[Any]:
    # A gradient may not need its forward pass, but only that shows a call whose rule it went round.
    is_explicit = any(isinstance(x, Lazy) and not x.type.is_implicit for x in args)
    prunes = not (is_explicit and equations.has_backward_pass(program))
    return equations.interpret(program, args, step, caller, prunes)


def evaluate_dense(program: Program, args: Sequence[Value]) -> list[Value]:
    return [lazy.force(out, None, "it is returned") for out in evaluate(program, args)]


def evaluate_for_jit(program: Program, args: Sequence[Value]) -> list[Value]:
    """Run a program on hi values. One that JAX turned into an array unasked, as in `c * value`,
    comes back as `lift` would return it. A derivative keeps the type that JAX promised for it."""
    pairs = zip(evaluate(program, args), equations.differentiated_results(program))
    dense = lambda out: lazy.force(out, None, "it is a derivative")
    return [dense(out) if _is_derivative(maker) else lazy.result_of(out) for out, maker in pairs]


def _is_derivative(maker: Equation | None) -> bool:
    """A value that is only converted in a forward pass is its auxiliary result, as Keras' state is."""
    return maker is not None and (
        "transpose" in maker.transformations or not isinstance(_primitive_of(maker), Convert)
    )


def fused_tangent(function: Callable[..., Sequence[Value]], args: Sequence[Value]) -> list[Value]:
    """Call a flat function that computes tangents, fusing the products in it."""
    with report.under(report.Settings(is_linear=True)):
        return evaluate_dense(tracing.trace(function, list(map(values.typeof, args))), args)


class Pass:
    """Takes each equation of one program in turn."""

    def __init__(self, fuser: fusion.Fuser | None = None) -> None:
        self._fuser = fuser
        # For each hi value that was transposed: itself, and its array as one of the original, so
        # that a product need not move data.
        self._transposed: dict[int, tuple[Value, Lazy]] = {}
        self._passed: set[int] = set()

    def __call__(self, equation: Equation, operands: list[Any]) -> Sequence[Any]:
        results = self._run(equation, operands)
        return self._fuser.after(self, equation, operands, results) if self._fuser else results

    def _run(self, equation: Equation, operands: list[Any]) -> Sequence[Any]:
        kinds = set(map(type, operands))
        if equation.rules is not None:
            return self._own(equation, operands, Lazy in kinds)
        if Lazy in kinds:
            summand = next((x for x in operands if type(x) is Lazy and x.origin.is_summand), None)
            if summand is None:
                return self._on_lazy(Site(equation), operands)
            try:
                with report.changed(strict=True):
                    return self._on_lazy(Site(equation), operands)
            except MaterializationError:
                raise dense_sum_refusal(summand.type) from None
        if Deferred in kinds or records.builds_from_little(equation):
            if (result := deferred.defer(equation, operands)) is not None:
                return [result]
            operands = list(map(deferred.whole, operands))
        if _search.finds_inside(equation) or calls.cannot_be_lowered(equation):
            results = self._enter(equation, operands)
            return equation.bind(operands) if results is None else results
        return equation.bind(operands)

    def _on_lazy(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        """The ways to replace an equation, from the one that knows most of it to the least."""
        results = functions.as_function(site, operands, self._passed)
        if results is None:
            results = rewrite(records.read(site.equation), site, *operands)
        if results is None:
            results = self._enter(site.equation, operands)
        if results is None:
            results = site.as_primitive(operands)
        if results is None:
            return site.equation.bind(list(map(site.force, operands)))
        site.report_success()
        return results if isinstance(results, list | tuple) else [results]

    def _enter(self, equation: Equation, operands: list[Any]) -> Sequence[Any] | None:
        call = calls.read(equation)
        if isinstance(call, calls.Inline):
            return _interpret(call.body, operands, self, caller=equation)
        is_explicit = any(isinstance(x, Lazy) and not x.type.is_implicit for x in operands)
        if call is None or (isinstance(call, calls.LinearSolve) and is_explicit):
            return None  # A solve takes and gives only arrays, so such a type needs a rule for it.
        operands = list(map(deferred.whole, operands))
        if isinstance(call, calls.CustomDerivative):
            return custom_derivatives.apply(equation, call, operands, evaluate)
        return bodies.Enter(equation, evaluate)(call, operands)

    def _own(self, equation: Equation, operands: list[Any], has_lazy: bool) -> Sequence[Any]:
        """An application of a hijax primitive."""
        primitive = _primitive_of(equation)
        first: Any = operands[0] if operands else None
        if isinstance(primitive, Summand):
            return [self._array_of(first).noting(is_summand=True)]
        if isinstance(primitive, Convert):
            return [self._array_of(first)]
        if isinstance(primitive, Materialize) and values.typeof(first).is_implicit:
            return [self._array_of(first).noting(is_asked=True)]
        if isinstance(primitive, Permute):
            (result,) = equation.bind(operands)
            self._transposed[id(result)] = (
                result,
                self._array_of(first).transposed(primitive.permutation),
            )
            return [result]
        if has_lazy and isinstance(primitive, Unlift):
            return [own_primitives.unlifted(equation, first)]
        if has_lazy and isinstance(primitive, Marker):
            if not isinstance(primitive, Expose):
                return [first]
            return [first.noting(is_asked=True) if first.type.is_implicit else first.dense()]
        if has_lazy and isinstance(primitive, fusion.Fused):
            return [primitive.steps(primitive.operation, operands)]  # An inner `lift` made it.
        site = Site(equation)
        if has_lazy and primitive is not None:
            results: Sequence[Value] | None = own_primitives.on_hi_values(equation.rules, operands)
            if results is not None or (results := site.as_primitive(operands)) is not None:
                site.report_success()
                return results
        return equation.bind(list(map(site.force, operands)))

    def _array_of(self, value: Value) -> Lazy:
        known = self._transposed.get(id(value))
        return Lazy(value, Origin(path=report.settings().path)) if known is None else known[1]
