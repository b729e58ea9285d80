"""Each array operation that a type has a rule for, against the same operation on its array."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax import operations
from hijax.typing import Tree, Value
from hijax_testing import _platform, _trees
from hijax_testing._checks.registry import REUSED, Need, Values, reused, several, type_check
from hijax_testing._examples import Example, Examples
from hijax_testing._subject import Mismatch, Subject

# Core's own rules for these test a type's layout. Its other rules would test nothing new.
_LAYOUT = operations.Take, operations.Slice, operations.Transpose, operations.Reshape


class Trial(NamedTuple):
    """An example that reaches some rules, and whether to compare its gradient too."""

    example: Example
    rules: frozenset[str]
    with_gradient: bool

    def __str__(self) -> str:
        return f"overload of {self.example}, by {' and '.join(sorted(self.rules))},"


def trials(value: Value, other: Value, with_further: bool = True) -> Iterator[Trial]:
    examples = Examples(value, other)
    further = examples.further() if with_further else ()
    # The further examples include functions such as `sqrt`, whose gradient at a zero is not finite.
    for found, with_gradient in (examples.usual(), True), (further, False):
        for example in found:
            if rules := reused(("rules", example.key), functools.partial(_rules_of, example)):
                yield Trial(example, rules, with_gradient)


def rules_used(function: Callable[..., Tree], args: Sequence[Tree]) -> frozenset[str]:
    """The names of the rules that run when `function` is traced, as it is when it is compared."""
    names: set[str] = set()

    def trace(*xs: Tree) -> None:
        names.update(step.rule for step in hijax.explanation(lambda: function(*xs)))

    jax.eval_shape(trace, *args)
    return frozenset(names - {""})


def _rules_of(example: Example) -> frozenset[str]:
    types = list(map(jax.typeof, example.operands))
    try:
        example.operation.result_type(*types)
    except (TypeError, ValueError, NotImplementedError):
        return frozenset()  # The operation does not take arrays of these types either.
    is_implicit = all(getattr(ty, "is_implicit", True) for ty in types)
    # A type that is not implicit refuses what it cannot do, and its rules may too.
    refusals = (hijax.MaterializationError,) if is_implicit else (TypeError, ValueError)
    with contextlib.suppress(*refusals):
        rules = rules_used(example.lifted, example.variables)
        if isinstance(example.operation, operations.Transpose) and not rules:
            return _transposing_rules(example)
        return rules if isinstance(example.operation, _LAYOUT) else rules - {"core"}
    return frozenset()


def _transposing_rules(example: Example) -> frozenset[str]:
    """`lift` puts off a transposition until the end, where it makes no step of an explanation."""
    if not isinstance(jax.eval_shape(example.lifted, *example.variables), hijax.HiType):
        return frozenset()
    return rules_for(example) or frozenset({"core"})


def rules_for(example: Example) -> frozenset[str]:
    """The rules whose target is the example's own record, or a family that it is in."""
    types = [jax.typeof(x) for x in _trees.hi_leaves(example.operands)]
    targets = hijax.overloads_of(types[0]).items()
    fits = lambda target: isinstance(target, type) and isinstance(example.operation, target)
    return frozenset(name for target, names in targets if fits(target) for name in names)


def fused(example: Example, *xs: Value) -> Tree:
    return hijax.materialize(example.lifted(*xs))


def dense(example: Example, *xs: Value, roughness: float = 0.0) -> Tree:
    return example.on_arrays(*(_roughened(hijax.materialize(x), roughness) for x in xs))


def _roughened(x: jax.Array, last_bits: float) -> jax.Array:
    """`x` with each entry off by up to this many of its last bits."""
    if not last_bits or not _trees.is_float(jax.typeof(x)):
        return x
    noise = np.cos(np.arange(x.size) * 2.3).reshape(x.shape) * last_bits * jnp.finfo(x.dtype).eps
    return x * (1 + noise).astype(x.dtype)


def _outcome(trial: Trial, f: Callable[..., Tree], xs: Sequence[Value]) -> tuple[Tree, Tree]:
    f = functools.partial(f, trial.example)
    loss = lambda *xs: _trees.weighted_sum(f(*xs))
    return f(*xs), _trees.grad(loss)(*xs) if trial.with_gradient else ()


def _compare_with_twin(s: Subject, trial: Trial) -> bool:
    def close(actual: Tree, expected: Tree) -> None:
        dtype = _trees.coarsest(expected[0])
        s.close(f"The {trial}", actual[0], expected[0], dtype)
        s.close(f"The gradient of the {trial}", actual[1], expected[1], dtype)

    both = lambda *xs: (_outcome(trial, fused, xs), _outcome(trial, dense, xs))
    key, variables = ("twins", trial.example.key, trial.with_gradient), trial.example.variables
    try:
        actual, expected = jax.block_until_ready(reused(key, lambda: jax.jit(both))(*variables))
        close(actual, expected)
    except (Mismatch, jax.errors.JaxRuntimeError):
        if not isinstance(trial.example.operation, operations.Function):
            raise
        # A solve with a singular matrix, say, has no right answer, and a rule may well refuse it.
        expected, rough = (
            _outcome(trial, functools.partial(dense, roughness=n), variables) for n in (0, 8)
        )
        try:
            close(rough, expected)
        except Mismatch:
            return False
        if all(np.isfinite(x).all() for x in _trees.floats(expected[0])):
            raise
        return False
    return _trees.is_telling(expected[0])


def compare(s: Subject, trial: Trial) -> bool:
    """Fail if the rules are wrong. Return whether the example could have shown that."""
    example = trial.example
    # What core does to batch axes means the same for every type, so it needs no oracle.
    if (s.case.oracle or s.case.invariant) and trial.rules != {"core"}:
        run = reused(("lifted", example.key), lambda: jax.jit(lambda *xs: example.lifted(*xs)))
        with s.rounding_as(run, *example.variables):
            result = run(*example.variables)
            is_judged = s.judge(f"The {trial}", result, example.operation, example.operands)
        if not s.has_twin:
            return is_judged and _trees.is_telling(s.view(result))
    both_ways = lambda *xs: (fused(example, *xs), dense(example, *xs))
    try:
        with s.rounding_as(both_ways, *example.variables):
            return _compare_with_twin(s, trial)
    except Mismatch:
        if not _platform.product_error(both_ways, *example.variables):
            raise
    # Where terms cancel, rounded operands can move a sum by any share of itself. The rule must
    # then be right without that rounding, to the CPU's tolerance.
    with jax.default_matmul_precision("highest"), s.rounding_as(both_ways, *example.variables):
        return _compare_with_twin(s, trial)


@type_check(
    "the type's @overload or hijax_overload, or the primitive that it applies",
    each_value=True,
    needs=Need(_trees.stands_for_array, "the type does not stand for an array"),
)
def overloads(s: Subject, values: Values) -> None:
    """Products, lookups, slices and the rest under `lift`, with their gradients."""
    value, other = several(values, 2)
    # The many further examples look for a wrong branch, which the types of one class would share.
    ty = jax.typeof(value)
    kind: tuple[object, ...] = (
        "further",
        type(ty),
        getattr(ty, "dtype", None),
        s.case.oracle,
        s.case.invariant,
    )
    for trial in trials(value, other, with_further=kind not in REUSED):
        compare(s, trial)
    REUSED[kind] = True
