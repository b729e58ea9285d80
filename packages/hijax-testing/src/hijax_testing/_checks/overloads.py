"""Each array operation that a type has a rule for, against the same operation on its array."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import hijax
from hijax import operations
from hijax.operations import Operation, Sample
from hijax.typing import Tree, Value
from hijax_testing import _platform, _trees
from hijax_testing._checks.registry import REUSED, Values, several, type_check
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Mismatch, Subject

_RECORDS = [
    cls
    for cls in map(vars(operations).get, operations.__all__)
    if isinstance(cls, type) and issubclass(cls, Operation)
]
# Core's own rules for these test a type's layout. Its other rules would test nothing new.
_LAYOUT = operations.Take, operations.Slice, operations.Transpose, operations.Reshape


def _examples(value: Value, other: Tree) -> Iterator[tuple[Operation, tuple[Any, ...]]]:
    dense = jax.typeof(hijax.materialize(value))
    array = lambda *shape: _trees.random_like(hijax.ShapedArray(shape, dense.dtype), len(shape))
    sample = Sample(value, other, dense.shape, dense.dtype, array)
    for record in _RECORDS:
        yield from record.examples(sample)
    *batch, rows, _ = (1, 1, *dense.shape) if dense.ndim < 2 else dense.shape
    partners = [other, array(rows), array(*(batch if dense.ndim > 1 else ()), rows, 2)]
    for target in hijax.overloads_of(jax.typeof(value)):
        if not isinstance(target, type):
            for operands in [(value,), *((value, x) for x in partners), (partners[1], value)]:
                yield operations.Function(target), operands


def _rules(operation: Operation, operands: Sequence[Any]) -> set[str]:
    """The names of the rules worth testing that this operation uses."""
    types = list(map(jax.typeof, operands))
    try:
        operation.result_type(*types)
    except (TypeError, ValueError, NotImplementedError):
        return set()  # The operation does not take arrays of these types either.
    is_implicit = all(getattr(ty, "is_implicit", True) for ty in types)
    # A type that is not implicit refuses what it cannot do, and its rules may too.
    refusals = () if is_implicit else (TypeError, ValueError)
    with contextlib.suppress(*refusals):
        rules = {step.rule for step in hijax.explanation(operation, *operands)}
        return rules - {""} if isinstance(operation, _LAYOUT) else rules - {"", "core"}
    return set()


def _with_gradient(f: Callable[..., Any], operands: Sequence[Any]) -> Tree:
    return f(*operands), _trees.grad(lambda *xs: _trees.weighted_sum(f(*xs)))(*operands)


def _fused(operation: Operation, *xs: Value) -> Tree:
    return hijax.materialize(hijax.lift(operation)(*xs))


def _dense(operation: Operation, *xs: Value, roughness: float = 0.0) -> Tree:
    return operation(*(_roughened(hijax.materialize(x), roughness) for x in xs))


class _Comparison(NamedTuple):
    """The rules that an operation uses, and a compiled function for its two results and gradients."""

    rules: set[str]
    both: Callable[..., Tree]


def _comparison(operation: Operation, operands: Sequence[Any]) -> _Comparison:
    ways = [functools.partial(f, operation) for f in (_fused, _dense)]
    both = jax.jit(lambda *xs: [_with_gradient(f, xs) for f in ways])
    return _Comparison(_rules(operation, operands), both)


def _compare(s: Subject, operation: Operation, operands: Sequence[Any], how: _Comparison) -> None:
    types = " and ".join(jax.typeof(x).str_short() for x in operands)
    what = f"overload of {operation} on {types}, by {' and '.join(sorted(how.rules))},"

    def close(actual: Tree, expected: Tree) -> None:
        dtype = min((x.dtype for x in _trees.floats(expected[0])), key=_precision, default=None)
        s.close(f"The {what}", actual[0], expected[0], dtype)
        s.close(f"The gradient of the {what}", actual[1], expected[1], dtype)

    actual, expected = how.both(*operands)
    try:
        close(actual, expected)
    except Mismatch:
        if not isinstance(operation, operations.Function):
            raise
        # A solve with a singular matrix, say, has no right answer in floating point.
        rough = _with_gradient(functools.partial(_dense, operation, roughness=8), operands)
        try:
            close(rough, expected)
        except Mismatch:
            return
        if all(np.isfinite(x).all() for x in _trees.floats(expected[0])):
            raise


def _precision(dtype: DTypeLike) -> int:
    return jnp.finfo(dtype).nmant


def _roughened(x: jax.Array, last_bits: float) -> jax.Array:
    """`x` with each entry off by up to this many of its last bits."""
    if not last_bits or not _trees.is_float(jax.typeof(x)):
        return x
    noise = np.cos(np.arange(x.size) * 2.3).reshape(x.shape) * last_bits * jnp.finfo(x.dtype).eps
    return x * (1 + noise).astype(x.dtype)


@type_check("the type's @overload or hijax_overload, or the primitive that it applies")
def overloads(s: Subject, values: Values) -> None:
    """Products, lookups, slices and the rest under `lift`, with their gradients."""
    value, other = several(values, 2)
    if _trees.is_hi(hijax.materialize(value)):
        raise NotApplicable("the type does not stand for an array")
    for operation, operands in _examples(value, other):
        key = operation, *map(jax.typeof, operands)
        how = REUSED.get(key) or _comparison(operation, operands)
        if how.rules:
            _compare_allowing_for_products(s, operation, operands, how)
        REUSED[key] = how


def _compare_allowing_for_products(
    s: Subject, operation: Operation, operands: Sequence[Any], how: _Comparison
) -> None:
    both_ways = lambda *xs: (_fused(operation, *xs), _dense(operation, *xs))
    try:
        with s.rounding_as(both_ways, *operands):
            _compare(s, operation, operands, how)
    except Mismatch:
        if not _platform.product_error(both_ways, *operands):
            raise
        # Where terms cancel, rounded operands can move a sum by any share of itself. The rule must
        # then be right without that rounding, to the CPU's tolerance.
        with jax.default_matmul_precision("highest"), s.rounding_as(both_ways, *operands):
            _compare(s, operation, operands, how)
