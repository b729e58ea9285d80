"""A case with its inputs built, and the comparison of results."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import hijax
from hijax.typing import Tree, Type, Value
from hijax_testing import _platform, _trees
from hijax_testing._case import Case
from hijax_testing._modes import Modes
from hijax_testing._platform import NotApplicable


class Mismatch(AssertionError):
    """A result is not what the reference gives."""


class WrongValues(Mismatch):
    """Some entries of a result are further from the reference's than is allowed."""

    def __init__(self, summary: str, example: str, advice: str) -> None:
        super().__init__(summary, example, advice)
        self.example = example

    def __str__(self) -> str:
        return "\n".join(filter(None, self.args))


_LOSSY_ADVICE = (
    "An operation that is meant to be lossy needs a `reference` that rounds in the same way, and a "
    "`surrogate` for its derivatives."
)
_TOLERANCE_ADVICE = f"If this is rounding error, raise the Case's `rtol` or `atol`. {_LOSSY_ADVICE}"


def require(condition: Any, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def require_equal(what: str, actual: Tree, expected: Tree) -> None:
    require(actual == expected, f"{what} differs.\n  expected: {expected}\n  actual:   {actual}")


def describe(aval: Type) -> tuple[Any, ...]:
    return aval.shape, str(aval.dtype), tuple(aval.sharding.spec.partitions)


def _types(tree: Tree) -> list[object]:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return [ty if isinstance(ty, hijax.HiType) else describe(ty)[:2] for ty in types]


def require_identical(what: str, actual: Tree, expected: Tree) -> None:
    """Two hi values have one type, wherever they are, and the same bits."""
    left, right = hijax.to_arrays(actual), hijax.to_arrays(expected)
    require_equal(f"The type of {what}", jax.tree.structure(left), jax.tree.structure(right))
    for got, want in zip(jax.tree.leaves(left), jax.tree.leaves(right)):
        require(not isinstance(got, jax.core.Tracer), f"{what} holds a leaked tracer: {got}")
        same = _trees.contents(got) == _trees.contents(want)
        require(same, f"A component of {what} changed.\n  expected: {want!r}\n  actual:   {got!r}")


def _rounding(dtype: DTypeLike | None) -> float:
    """Narrow floats are usually summed in float32, and so lose only a few of their own last bits."""
    if dtype is None:
        return 0.0
    info = jnp.finfo(dtype)
    return float(info.eps) * (4 if info.bits <= 16 else 200)


def _no_mesh() -> Any:
    is_set = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()


def _viewed(view: Callable[[Value], Tree] | None, tree: Tree) -> Tree:
    def one(leaf: Value) -> Value:
        if not _trees.is_hi(leaf):
            return leaf
        seen = (view or hijax.materialize)(leaf)
        if _trees.hi_leaves(seen):
            raise TypeError(f"{jax.typeof(leaf)} does not materialize. Give the case a `view`.")
        return seen

    return jax.tree.map(one, tree)


def size_in(view: Callable[[Value], Tree] | None, value: Value) -> jax.Array:
    """A scalar function of a hi value, which is not linear."""
    return _trees.weighted_sum([jnp.sin(x) for x in _trees.floats(_viewed(view, value))])


class Subject:
    """`actual`, `expected` and `smooth` all take the case's arguments, and return arrays."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._samples: dict[int, tuple[Any, ...]] = {}
        self._hi_values: dict[int, list[Any]] = {}
        self._product_error: float | None = None

    def sample(self, seed: int) -> tuple[Any, ...]:
        if seed not in self._samples:
            with _no_mesh():
                built = self.case.inputs(jax.random.key(seed))
            if not isinstance(built, tuple | list):
                raise TypeError(
                    f"The `inputs` of {self.case.name!r} must return a tuple of arguments."
                )
            self._samples[seed] = tuple(built)
        return self._samples[seed]

    def samples(self, count: int) -> list[tuple[Any, ...]]:
        return [self.sample(seed) for seed in range(count)]

    @property
    def args(self) -> tuple[Any, ...]:
        return self.sample(0)

    def view(self, tree: Tree) -> Tree:
        return _viewed(self.case.view, tree)

    def actual(self, *args: Tree) -> Tree:
        return self.view(self.case.operation(*args))

    @functools.cached_property
    def has_twin(self) -> bool:
        """Whether the right result is the reference's, on the arrays that the values stand for."""
        if self.case.oracle is not None or self.case.invariant is None:
            return self.case.oracle is None
        return all(getattr(jax.typeof(x), "is_implicit", True) for x in self.hi_values(0))

    def expected(self, *args: Tree) -> Tree:
        """With no twin, `judge` vouches for the plain operation, and transformations must match it."""
        return self.case.reference(*self.view(args)) if self.has_twin else self.actual(*args)

    def smooth(self, *args: Tree) -> Tree:
        """The function whose derivatives the operation's should equal."""
        surrogate = self.case.surrogate
        return surrogate(*self.view(args)) if surrogate else self.expected(*args)

    def loss(self, *args: Tree) -> Tree:
        return _trees.weighted_sum(self.actual(*args))

    def size(self, value: Value) -> jax.Array:
        return size_in(self.case.view, value)

    def size_gradient(self, value: Value) -> Tree:
        with _no_mesh():
            return self._compiled["size_gradient"](value)[0]

    @functools.cached_property
    def _compiled(self) -> dict[str, Callable[..., Any]]:
        gradient = _trees.grad(lambda *args: _trees.weighted_sum(self.smooth(*args)))
        return {
            "value": jax.jit(self.expected),
            "gradient": jax.jit(gradient),
            "size_gradient": jax.jit(_trees.grad(self.size)),
            "tangent": jax.jit(lambda args, dots: jax.jvp(self.smooth, args, dots)[1]),
        }

    @functools.cached_property
    def modes(self) -> Modes:
        return Modes(self.case.operation)

    def value(self, args: Sequence[Any]) -> Tree:
        with _no_mesh():
            return self._compiled["value"](*args)

    def gradient(self, args: Sequence[Any]) -> Tree:
        """What the gradient of `loss` should be."""
        with _no_mesh():
            return self._compiled["gradient"](*args)

    def tangent(self, args: Sequence[Any], dots: Sequence[Any]) -> Tree:
        with _no_mesh():
            return self._compiled["tangent"](tuple(args), tuple(dots))

    @functools.cached_property
    def is_differentiable(self) -> bool:
        return _trees.is_differentiable(self.args) and bool(_trees.floats(self.value(self.args)))

    def prepare(self) -> None:
        """Compute, outside any transformation, what checks may ask for inside one."""
        _ = self.has_twin, self.is_differentiable, self.rtol

    def require_differentiable(self) -> None:
        if not self.is_differentiable:
            raise NotApplicable("no float result depends on a differentiable argument")

    def hi_values(self, seed: int) -> list[Any]:
        """The hi values among a sample's arguments and results."""
        if seed not in self._hi_values:
            args = self.sample(seed)
            with _no_mesh():
                self._hi_values[seed] = _trees.hi_leaves((args, self.case.operation(*args)))
        return self._hi_values[seed]

    @functools.cached_property
    def _own_rtol(self) -> float:
        if self.case.rtol is not None:
            return self.case.rtol
        arrays = _trees.floats((self.view(self.args), self.value(self.args)))
        return max((_rounding(x.dtype) for x in arrays), default=0.0)

    @functools.cached_property
    def _operation_error(self) -> float:
        both = lambda *args: (self.actual(*args), self.expected(*args))
        return _platform.product_error(both, *self.args)

    @property
    def rtol(self) -> float:
        error = self._operation_error if self._product_error is None else self._product_error
        return max(self._own_rtol, error)

    @contextlib.contextmanager
    def rounding_as(
        self, function: Callable[..., Any], *args: Tree, coarsest: DTypeLike | None = None
    ) -> Iterator[None]:
        """Allow for the products in `function`, and not for those of the case's operation.

        `coarsest` is a dtype that the function rounds to, whatever the case's own dtypes.
        """
        error = max(_platform.product_error(function, *args), _rounding(coarsest))
        outer, self._product_error = self._product_error, error
        try:
            yield
        finally:
            self._product_error = outer

    def close(self, what: str, actual: Tree, expected: Tree, coarsest: Any = None) -> None:
        """Compare two trees, which may hold hi values, component by component.

        `coarsest` is a dtype that the check itself rounds to, whatever the case's own dtypes.
        """
        rtol = max(self.rtol, _rounding(coarsest))
        got, want = (jax.tree.leaves(hijax.to_arrays(tree)) for tree in (actual, expected))
        require(
            not any(isinstance(x, jax.core.Tracer) for x in got), f"{what} holds a leaked tracer."
        )
        signatures = [[(np.shape(x), str(jax.typeof(x).dtype)) for x in xs] for xs in (got, want)]
        require_equal(f"The shape or dtype of {what}", *signatures)
        for x, y in zip(got, want):
            if jax.typeof(y).dtype != jax.dtypes.float0:
                self._close_arrays(what, np.asarray(x), np.asarray(y), rtol)

    def judge(self, what: str, result: Tree, f: Callable[..., Tree], args: Sequence[Tree]) -> bool:
        """Hold the result of `f` to the case's oracle and invariant. False if neither has a say."""
        oracle, invariant = self.case.oracle, self.case.invariant
        expected = NotImplemented if oracle is None else oracle(f, *args)
        if expected is not NotImplemented:
            seen = self.view(result)
            self.close(what, seen, self.view(expected), _trees.coarsest(seen))
        if invariant is not None:
            if (holds := invariant(result, f, *args)) is None:
                raise TypeError(
                    "The case's `invariant` must return whether it holds, and not None."
                )
            require(
                np.all(holds), f"{what} breaks the case's invariant. It is {self.view(result)}."
            )
        return expected is not NotImplemented or invariant is not None

    @property
    def is_judged(self) -> bool:
        """Whether anything says what the operation's result should be."""
        if self.has_twin or self.case.invariant or not self.case.oracle:
            return True
        return self.case.oracle(self.case.reference, *self.args) is not NotImplemented

    def agree(self, what: str, results: Mapping[str, Tree]) -> None:
        """The results of one function in several modes have one type, and one value."""
        (first, expected), *others = results.items()
        for mode, result in others:
            title = f"{what} {mode}, against that {first},"
            require_equal(f"The type of {title}", _types(result), _types(expected))
            seen = self.view(expected)
            self.close(f"The value of {title}", self.view(result), seen, _trees.coarsest(seen))

    def _close_arrays(
        self, what: str, actual: np.ndarray, expected: np.ndarray, rtol: float
    ) -> None:
        if jnp.issubdtype(expected.dtype, jnp.inexact):
            x, y = actual.astype(complex), expected.astype(complex)
            size = np.abs(y[np.isfinite(y)]).max(initial=0)
            allowed = self.case.atol + rtol * size
            same = np.isclose(x, y, rtol=0, atol=allowed, equal_nan=True)
            is_near = np.allclose(x, y, rtol=0, atol=size / 4, equal_nan=True)
            advice = _TOLERANCE_ADVICE if is_near else _LOSSY_ADVICE
        else:
            allowed, same, advice = 0, actual == expected, ""
        if not same.all():
            where = tuple(int(n) for n in np.argwhere(~same)[0])
            raise WrongValues(
                f"{what} is wrong in {(~same).sum()} of {same.size} entries, beyond the {allowed:.2g} "
                f"allowed. The first is at {where}.",
                f"  expected: {expected[where]}\n  actual:   {actual[where]}",
                advice,
            )
