"""The laws that each rule must obey. They run once for all of a plugin's cases, on one example each."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax import operations
from hijax.typing import Tree, Value
from hijax_testing import _calculus, _trees
from hijax_testing._checks import overloads
from hijax_testing._checks.overloads import Trial
from hijax_testing._checks.registry import Suite, reused, rules_check
from hijax_testing._modes import Modes
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject, require

_RULE = "the rule that is named, or the primitive that it applies"
_OPERATORS: dict[str, Callable[[Value, Value], Value]] = {
    **{f"operator.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "add", "mul")},
    "2 * x": lambda x, y: 2 * x,
    "-x": lambda x, y: -x,
    "x[0]": lambda x, y: x[0],
    "x.T": lambda x, y: x.T,
}


class _Sample(NamedTuple):
    subject: Subject
    value: Value
    other: Value


@dataclasses.dataclass
class _Survey:
    """What a suite's cases reach.

    Attributes:
        samples: For each class of type, its first values.
        rules: The names of the rules of those classes.
        reached: The rules that have run on an example that could show them wrong. One that takes
            several records is also here with each record's class.
        trials: The examples that added to `reached`.
    """

    samples: dict[type, _Sample] = dataclasses.field(default_factory=dict)
    rules: set[str] = dataclasses.field(default_factory=set)
    reached: set[str | tuple[str, type]] = dataclasses.field(default_factory=set)
    trials: list[tuple[_Sample, Trial]] = dataclasses.field(default_factory=list)

    @property
    def missed(self) -> list[str]:
        return sorted(self.rules - self.reached)

    def add(self, sample: _Sample) -> None:
        ty = jax.typeof(sample.value)
        is_first = self.samples.setdefault(type(ty), sample) is sample
        own = {name for names in hijax.overloads_of(ty).values() for name in names}
        self.rules |= own
        if not (is_first or own - self.reached) or not _trees.stands_for_array(sample.value):
            return
        for trial in overloads.trials(sample.value, sample.other, with_further=is_first):
            record, names = type(trial.example.operation), trial.rules - {"core"}
            found: set[str | tuple[str, type]] = {
                *names,
                *((name, record) for name in names & overloads.rules_for(trial.example)),
            }
            if found - self.reached and overloads.compare(sample.subject, trial):
                self.trials.append((sample, trial))
                self.reached |= found


def _of_other_ranks(sample: _Sample) -> Iterator[_Sample]:
    """A rule may take only a stack of values, or only a single one."""
    s, x, y = sample
    if isinstance(ty := jax.typeof(x), hijax.DerivedType):
        if ty.ndim and ty.is_batch_axis(0):
            yield _Sample(s, _trees.row(x, 0), _trees.row(y, 0))
        with contextlib.suppress(TypeError, ValueError):  # It has no batch axes.
            yield _Sample(s, _trees.stack([x, y]), _trees.stack([y, x]))
            yield _Sample(s, _trees.stack([x]), _trees.stack([y]))


def _with_inner(values: Sequence[Value]) -> Iterator[Value]:
    for value in values:
        yield value
        if isinstance(jax.typeof(value), hijax.DerivedType):
            yield from _with_inner(_trees.hi_leaves(hijax.unpack(value)))


def _survey(suite: Suite) -> _Survey:
    def make() -> _Survey:
        survey, samples = _Survey(), dict[hijax.HiType, _Sample]()
        for s in suite.subjects:
            for value, other in zip(*(_with_inner(s.hi_values(seed)) for seed in (0, 1))):
                if suite.owns(type(ty := jax.typeof(value))):
                    samples.setdefault(ty, _Sample(s, value, other))
        # The quickest ways to reach a rule come first, and the rest only while one is missed.
        for ty, sample in list(samples.items()):
            if type(ty) not in survey.samples:
                survey.add(sample)
                del samples[ty]
        for sample in list(survey.samples.values()):
            for other in _of_other_ranks(sample) if survey.missed else ():
                survey.add(other)
        for s in suite.subjects:
            if survey.missed and s.is_judged and _trees.is_telling(s.value(s.args)):
                survey.reached |= overloads.rules_used(s.case.operation, s.args)
        for sample in samples.values():
            survey.add(sample)
        return survey

    return reused(("survey", *suite.subjects), make)


@rules_check("the cases")
def coverage(suite: Suite) -> None:
    """Each rule ran on an example that could tell right from wrong."""
    survey = _survey(suite)
    absent = [
        cls.__qualname__
        for cls in suite.listed
        if not any(issubclass(c, cls) for c in survey.samples)
    ]
    require(
        not absent,
        f"No case takes or returns a value of {', '.join(absent)}, so nothing checks it. Add a case that does.",
    )
    missed = [f"\n  {name}" for name in survey.missed]
    require(
        not missed,
        "These rules declined every example, or gave only zeros, NaNs or results that nothing "
        f"could judge:{''.join(missed)}\nAdd a case whose operation reaches each, such as "
        "`hijax.lift(function, strict=True)` on operands that the rule takes.",
    )
    if not survey.rules and not survey.trials:
        raise NotApplicable("the cases' own types have no rules")


@rules_check(_RULE)
def modes(suite: Suite) -> None:
    """Each rule and operator gives one value and one type: eagerly, and under `jit`, `vmap` and `scan`."""
    samples = [x for x in _survey(suite).samples.values() if _trees.stands_for_array(x.value)]
    if not samples:
        raise NotApplicable("the cases have no type of their own that stands for an array")
    for sample, trial in _survey(suite).trials:
        # A rule may do better with indices that it can read, so they stay constants in every mode.
        is_index = lambda x: not _trees.is_hi(x) and not _trees.is_float(jax.typeof(x))
        operands = tuple(np.asarray(x) if is_index(x) else x for x in trial.example.operands)
        example = trial.example._replace(operands=operands)
        first = example.variables
        second = [sample.other if x is sample.value else x for x in first]
        if isinstance(example.operation, operations.Function):
            second = list(first)  # The other value may be one that the function refuses.
        with sample.subject.rounding_as(example.lifted, *first):
            # JAX cannot map a ragged product of arrays without its group sizes.
            can_map = not isinstance(example.operation, operations.RaggedDot)
            results = Modes(example.lifted).results(first, second, can_map)
            sample.subject.agree(f"the {trial}".rstrip(","), results)
    for sample in samples:
        if isinstance(jax.typeof(sample.value), hijax.DerivedType):
            _compare_operators(*sample)


def _compare_operators(s: Subject, x: Value, y: Value) -> None:
    for name, function in _OPERATORS.items():
        results, refusals = {}, {}
        for mode, run in ("eagerly", function), ("under jax.jit", jax.jit(function)):
            try:
                results[mode] = run(x, y)
            except (TypeError, ValueError, IndexError) as error:
                refusals[mode] = error
        what = f"{name} on a {jax.typeof(x)}"
        for mode, refusal in refusals.items():
            require(not results, f"{what} is refused only {mode}: {refusal}")
        if results:
            s.agree(what, results)


def _direction(x: Value, towards: Value, seed: int) -> Value:
    """A tangent for `x`. A rule may hold only among values like the case's own, such as symmetric
    ones, so a tangent of the value's own kind is made of another such value's numbers."""
    tangent = _trees.tangents(x, seed)
    if not _trees.is_hi(x) or type(jax.typeof(tangent)) is not type(jax.typeof(x)):
        return tangent
    pairs = zip(_trees.components(tangent), _trees.components(towards))
    fits = lambda dot, part: _trees.is_float(jax.typeof(dot)) and dot.shape == part.shape
    parts = [
        jnp.nan_to_num(part).astype(dot.dtype) if fits(dot, part) else dot for dot, part in pairs
    ]
    return jax.typeof(tangent).raise_val(*parts)


@rules_check(_RULE)
def second_order(suite: Suite) -> None:
    """Second derivatives of each rule, in all four orders, against the dense array's."""
    ran = False
    for sample, trial in _survey(suite).trials:
        s, example = sample.subject, trial.example
        xs = example.variables
        result: Tree = jax.eval_shape(functools.partial(overloads.fused, example), *xs)
        if not trial.with_gradient or not _trees.floats(result) or not _trees.is_differentiable(xs):
            continue
        if isinstance(example.operation, operations.RaggedDot):
            continue  # JAX cannot differentiate a ragged product of arrays twice in reverse.
        viewed = lambda *xs, s=s, example=example: s.view(example.lifted(*xs))
        actual = functools.partial(overloads.fused, example) if s.has_twin else viewed
        expected = functools.partial(overloads.dense, example)
        loss = _calculus.curved(actual, expected if s.has_twin else actual)
        twin = _calculus.curved(expected, expected) if s.has_twin else None
        others = [sample.other if x is sample.value else sample.value for x in xs]
        dots = [_direction(*pair, seed) for seed, pair in enumerate(zip(xs, others))]
        what = f"The second derivative of the {trial}".rstrip(",")
        with s.rounding_as(actual, *xs, coarsest=_trees.coarsest(result)):
            _calculus.compare_second_derivatives(s, what, loss, twin, xs, dots)
        ran = True
    if not ran:
        raise NotApplicable("the cases' own types have no differentiable rule")
