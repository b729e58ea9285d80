"""Each law catches a plugin that the checks of one step, in one mode, let through."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from hijax import operations as ops
from hijax_testing import Case, ConformanceError, _cli, check

pytestmark = pytest.mark.slow


def diagonal_case(**methods):
    """A new class, with no rules yet, and a case for it."""

    @hijax.hitype("... n n", tangent="self", type=type("Ty", (hijax.DerivedType,), methods))
    class Diagonal:
        d: jax.Array = hijax.component("... n")
        label: str = ""

        def materialize(self):
            return jnp.einsum("...i,ij->...ij", self.d, jnp.eye(self.shape[-1], dtype=self.dtype))

    inputs = lambda key: (Diagonal(jax.random.normal(key, (3,))),)
    return Diagonal, Case("diagonal", hijax.materialize, inputs, lambda x: x)


def passes(case, *names):
    return all(outcome.status == "passed" for outcome in check(case, names))


def fails(case, name, message):
    with pytest.raises(ConformanceError, match=f"(?s)fails the check '{name}'.*{message}"):
        check(case, [name])


def is_traced(x):
    return isinstance(x, jax.core.Tracer)


def test_an_operation_whose_type_depends_on_the_mode():
    Diagonal, _ = diagonal_case()
    make = lambda d: hijax.pack(Diagonal, d, label="traced" if is_traced(d) else "")
    case = Case("make", make, lambda key: (jax.random.normal(key, (3,)),), jnp.diag)
    assert passes(case, "eager", "jit", "vmap", "scan")
    fails(case, "modes", "The type of the result under jax.jit, against that eagerly, differs")


@pytest.mark.parametrize(
    ("eagerly", "message"),
    [({"factor": 2}, "The value of the overload of Scale"), ({"label": "known"}, "The type of")],
)
def test_a_rule_that_depends_on_the_mode(eagerly, message):
    Diagonal, case = diagonal_case()
    right = lambda op, a, by, factor=1, label="": Diagonal(a.d * by * factor, label)
    hijax.overload(Diagonal, ops.Scale)(right)
    assert passes(case, "rule_modes")
    hijax.overload(Diagonal, ops.Scale)(
        lambda op, a, by: right(op, a, by, **({} if is_traced(a.d) else eagerly))
    )
    assert passes(case, "type_overloads")
    fails(case, "rule_modes", message)


def test_an_operator_that_depends_on_the_mode(monkeypatch):
    Diagonal, case = diagonal_case()
    assert passes(case, "rule_modes")
    monkeypatch.setattr(Diagonal, "__eq__", lambda self, other: self is other)
    fails(case, "rule_modes", "operator.eq")


def test_a_rule_that_is_right_only_to_first_order():
    Diagonal, case = diagonal_case()

    def flat_tanh(x):
        fixed = lax.stop_gradient(x)
        return jnp.tanh(fixed) + (x - fixed) * (1 - jnp.tanh(fixed) ** 2)

    rule = lambda tanh: lambda op, *xs: Diagonal(tanh(xs[0].d)) if op.name == "tanh" else None
    hijax.overload(Diagonal, ops.Elementwise)(rule(jnp.tanh))
    assert passes(case, "rule_second_order")
    hijax.overload(Diagonal, ops.Elementwise)(rule(flat_tanh))
    assert passes(case, "type_overloads")
    fails(case, "rule_second_order", "second derivative of the overload of Elementwise.*tanh")


def test_a_step_that_cannot_be_differentiated():
    def apply_tangent(self, x, dot, step):
        return type(x)(x.d + step * lax.stop_gradient(dot.d))

    assert passes(diagonal_case()[1], "type_second_order")
    _, case = diagonal_case(apply_tangent=apply_tangent)
    assert passes(case, "type_apply_tangent", "second_order")
    fails(case, "type_second_order", "through two steps")


@pytest.mark.parametrize("kind", ["zero", "tiny"])
def test_steps_that_drift(kind):
    def apply_tangent(self, x, dot, step):
        shrinks = (step == 0) == (kind == "zero")
        return type(x)(x.d * jnp.where(shrinks, 1 - 5e-6, 1.0) + step * dot.d)

    assert passes(diagonal_case()[1], "type_many_steps")
    _, case = diagonal_case(apply_tangent=apply_tangent)
    assert passes(case, "type_apply_tangent")
    fails(case, "type_many_steps", f"after 100 {kind} steps is wrong")


def test_round_trips_that_drift():
    Diagonal, case = diagonal_case()
    hijax.overload(Diagonal, ops.Scale)(lambda op, a, by: Diagonal(a.d * by * (1 - 2e-6)))
    assert passes(case, "type_overloads")
    fails(case, "type_many_steps", r"after 100 rounds of -\(-x\)")


def test_updates_that_grow():
    @hijax.hitype("... n", tangent="self")
    class Terms:
        terms: jax.Array = hijax.component("... k n")

        def materialize(self):
            return self.terms.sum(-2)

    def add(op, *xs):
        if not all(isinstance(x, Terms) for x in xs):
            return NotImplemented
        return Terms(jnp.concatenate([x.terms for x in xs], -2))

    hijax.overload(Terms, ops.Add)(add)
    hijax.overload(Terms, ops.Scale)(lambda op, a, by: Terms(a.terms * by))
    inputs = lambda key: (Terms(jax.random.normal(key, (1, 3))),)
    case = Case("terms", hijax.materialize, inputs, lambda x: x)
    assert passes(case, "type_overloads")
    fails(case, "type_many_steps", r"After 4 rounds of `x = x \* 0.5 \+ x \* 0.5`.* has grown")


@pytest.mark.parametrize(
    ("target", "name"),
    [(ops.Elementwise, "cos"), (ops.Elementwise, "pow"), (ops.Reduce, "min"), (ops.Compare, "le")],
)
def test_a_rule_for_a_family_that_is_wrong_for_one_member(target, name):
    Diagonal, case = diagonal_case()

    @hijax.overload(Diagonal, target)
    def forgets_the_zeros(op, a, *others):
        if op.name != name or not isinstance(a, Diagonal) or any(x.ndim for x in others):
            return NotImplemented
        if target is ops.Reduce:
            return a.d
        entries = op(a.d, *others)
        return jnp.diag(entries) if target is ops.Compare else Diagonal(entries)

    fails(case, "type_overloads", f"name='{name}'.*forgets_the_zeros")


def test_a_rule_that_takes_only_a_constant_is_compared():
    Diagonal, case = diagonal_case()

    @hijax.overload(Diagonal, ops.Pad)
    def pads_with_ones(op, a, fill):
        return NotImplemented if is_traced(fill) else op(a.materialize(), jnp.ones_like(fill))

    fails(case, "type_overloads", "pads_with_ones")


def test_a_transposition_is_compared():
    @hijax.hitype("... n n", tangent="self")
    class Outer:
        left: jax.Array = hijax.component("... n")
        right: jax.Array = hijax.component("... n")

        def materialize(self):
            return self.left[..., :, None] * self.right[..., None, :]

    hijax.overload(Outer, ops.Transpose)(lambda op, a: a)
    inputs = lambda key: (Outer(*jax.random.normal(key, (2, 3))),)
    fails(Case("outer", hijax.materialize, inputs, lambda x: x), "type_overloads", "Transpose")


def test_a_rule_that_no_example_reaches_is_named_until_a_case_does():
    Diagonal, case = diagonal_case()

    @hijax.overload(Diagonal, ops.Elementwise)
    def fifth_power(op, *xs):
        return Diagonal(op(xs[0].d)) if op.exponent == 5 else NotImplemented

    fails(case, "rule_coverage", "fifth_power")
    power = lambda x: x**5
    reaching = dataclasses.replace(case, operation=hijax.lift(power), reference=power)
    assert passes(reaching, "rule_coverage")


def test_a_rule_that_meets_only_nans_is_named():
    Diagonal, case = diagonal_case()

    @hijax.overload(Diagonal, jnp.linalg.cholesky)
    def nonsense(a):
        return Diagonal(jnp.log(a.d))

    negative = lambda key: (Diagonal(-1 - jax.random.uniform(key, (3,))),)
    fails(dataclasses.replace(case, inputs=negative), "rule_coverage", "nonsense")


def test_a_plugins_cases_reach_its_rules_together(capsys):
    Diagonal, case = diagonal_case()
    hijax.overload(Diagonal, ops.Elementwise)(
        lambda op, *xs: Diagonal(op(xs[0].d)) if op.exponent == 5 else NotImplemented
    )
    power = Case("power", hijax.lift(lambda x: x**5), case.inputs, lambda x: x**5)

    def run(cases, *listed):
        names = {f"mine/{n}": cls for n, cls in enumerate(listed)}
        hooks = {"hijax_cases": lambda: cases, "hijax_types": lambda: names}
        marked = {name: hijax.hookimpl(hook) for name, hook in hooks.items()}
        hijax.register_plugin(types.SimpleNamespace(**marked), "mine")
        try:
            return _cli.main(["mine", "--check", "rule_coverage", "--case", "diagonal"])
        finally:
            hijax.unregister_plugin("mine")

    assert (run([case, power], Diagonal), run([case], Diagonal)) == (0, 1)
    assert run([case, power], Diagonal, diagonal_case()[0]) == 1
    assert "No case takes or returns a value of" in capsys.readouterr().out


def logarithm_case(add=jnp.logaddexp, **judges):
    """Positive numbers that are held as their logarithms, which `materialize` gives."""

    @hijax.hitype("...", tangent="self", implicit=False)
    class Log:
        log: jax.Array = hijax.component("...")

        def materialize(self):
            return self.log

    @hijax.overload(Log, ops.Add)
    def plus(op, x, y):
        return Log(add(x.log, y.log)) if type(x) is type(y) else NotImplemented

    inputs = lambda key: tuple(map(Log, jax.random.normal(key, (2, 3))))
    return Case("sum", hijax.lift(jnp.add), inputs, lambda x, y: x + y, **judges)


def in_numpy(f, *args):
    return np.log(f(*(np.exp(np.asarray(x.log)) for x in args)))


def exceeds_its_terms(result, f, *args):
    return all((result.log > x.log).all() for x in args)


JUDGED = "eager", "type_overloads"
DERIVED = "jit", "vjp", "finite_differences", "second_order", "rule_second_order", "rule_coverage"


@pytest.mark.parametrize("judges", [{"oracle": in_numpy}, {"invariant": exceeds_its_terms}])
def test_an_oracle_or_an_invariant_takes_the_place_of_the_dense_twin(judges):
    assert passes(logarithm_case(**judges), *JUDGED, *DERIVED)
    for name in JUDGED:
        fails(logarithm_case(), name, "is wrong")
        fails(logarithm_case(jnp.maximum, **judges), name, "is wrong|breaks the case's invariant")


@pytest.mark.parametrize("name", ["finite_differences", "second_order", "rule_second_order"])
def test_derivatives_are_checked_with_no_dense_twin(name):
    half_frozen = lambda x, y: jnp.logaddexp(x, lax.stop_gradient(y))
    fails(logarithm_case(half_frozen, oracle=in_numpy), name, "is wrong")


def test_an_oracle_that_declines_vouches_for_nothing():
    case = logarithm_case(oracle=lambda f, *args: NotImplemented)
    fails(case, "eager", "nothing says whether the result is right")
    fails(case, "rule_coverage", "plus")


def test_an_invariant_adds_to_the_dense_twin_of_an_implicit_type():
    _, case = diagonal_case()
    lenient = dataclasses.replace(case, invariant=lambda *_: True, reference=jnp.negative)
    fails(lenient, "eager", "is wrong")
    fails(dataclasses.replace(case, invariant=lambda *_: False), "eager", "invariant")
    fails(dataclasses.replace(case, invariant=lambda *_: None), "eager", "and not None")


def test_what_a_type_lacks_is_declared_and_not_skipped():
    def refuse(self, spec):
        raise NotImplementedError("Pallas needs `lower_block_spec`. Define `lower_block_spec`.")

    _, case = diagonal_case(lower_block_spec=refuse)
    fails(case, "type_pallas", "list 'type_pallas' in the case's `unsupported`")
    declared = dataclasses.replace(case, unsupported={"type_pallas": "lower_block_spec"})
    assert check(declared, ["type_pallas"])[0].status == "unsupported"


def test_a_select_that_is_wrong_only_when_an_array_comes_first():
    Diagonal, case = diagonal_case()

    @hijax.overload(Diagonal, ops.Where)
    def _(op, condition, x, y):
        return op(condition, *hijax.materialize((x, y) if isinstance(x, Diagonal) else (y, x)))

    fails(case, "type_overloads", "Where")


def test_a_function_with_no_finite_answer_is_not_held_against_its_rule():
    Diagonal, case = diagonal_case()
    hijax.overload(Diagonal, jnp.linalg.inv)(lambda a: Diagonal(jnp.where(a.d == 0, 0, 1 / a.d)))
    hijax.overload(Diagonal, ops.Scale)(lambda op, a, by: Diagonal(a.d * by))
    singular = lambda key: (Diagonal(jax.random.normal(key, (3,)).at[0].set(0)),)
    assert passes(dataclasses.replace(case, inputs=singular), "type_overloads")


def test_steps_are_checked_on_each_value_of_a_type():
    clipped = lambda self, x, tangent, step: Diagonal(jnp.minimum(x.d + step * tangent.d, 50))
    Diagonal, case = diagonal_case(apply_tangent=clipped)
    assert passes(case, "type_apply_tangent")
    inputs = lambda key: (*case.inputs(key), Diagonal(jnp.full(3, 99.0)))
    both = Case("both", lambda *xs: hijax.materialize(xs), inputs, lambda *xs: xs)
    fails(both, "type_apply_tangent", "A step of zero")
