"""Each array operation on a hi value, against the same operation on its array."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax import operations
from hijax_testing import _trees
from hijax_testing._checks.registry import Values, several, type_check
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject


def _applications(value: Any, other: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    dense = jax.typeof(hijax.materialize(value))
    shape, axes = dense.shape, tuple(range(dense.ndim))
    array = lambda *shape: _trees.random_like(hijax.ShapedArray(shape, dense.dtype), len(shape))
    for axis, size in enumerate(shape):
        yield operations.Dot(((1,), (axis,))), (array(3, size), value)
        yield operations.Dot(((axis,), (0,))), (value, array(size))
        yield operations.Take(axis), (value, jnp.array([size - 1, 0, size // 2]))
    if len(shape) > 1:
        yield (
            operations.Dot(((0,), (axes[-1],)), ((2,), (0,))),
            (array(shape[-1], 2, shape[0]), value),
        )
        yield operations.Dot(((axes[-1],), (axes[-1],)), (axes[:-2], axes[:-2])), (value, other)
        yield operations.Transpose((*axes[:-2], axes[-1], axes[-2])), (value,)
    yield operations.Dot((axes, axes)), (value, other)
    yield (
        operations.Slice((0,) * len(shape), tuple(n - n // 3 for n in shape), (1,) * len(shape)),
        (value,),
    )
    yield operations.Slice(tuple(n // 3 for n in shape), shape, (2,) * len(shape)), (value,)
    yield operations.Reshape((1, *shape)), (value,)
    yield (
        operations.Cast(jnp.dtype(jnp.float32 if dense.dtype != jnp.float32 else jnp.float16)),
        (value,),
    )
    yield operations.Scale(), (value, jnp.asarray(-1.5, dense.dtype))
    yield operations.Add(), (value, other)


def _is_fused(operation: Any, operands: Any) -> bool:
    with contextlib.redirect_stdout(io.StringIO()):
        return all(step.fused for step in hijax.explain(operation, *operands))


@type_check("hijax_overload, or the primitive that it applies")
def overloads(s: Subject, values: Values) -> None:
    """Products, lookups, slices and the rest under `lift`, with their gradients."""
    value, other = several(values, 2)
    if _trees.is_hi(hijax.materialize(value)):
        raise NotApplicable("the type does not stand for an array")
    for operation, operands in _applications(value, other):
        if not _is_fused(operation, operands):
            continue

        @jax.jit
        def both(*operands: Any, operation: Any = operation) -> Any:
            fused = lambda *xs: hijax.materialize(hijax.lift(operation)(*xs))
            dense = lambda *xs: operation(*hijax.materialize(xs))
            return [
                (f(*operands), _trees.grad(lambda *xs, f=f: _trees.weighted_sum(f(*xs)))(*operands))
                for f in (fused, dense)
            ]

        actual, expected = both(*operands)
        s.close(f"The overload of {operation}", actual[0], expected[0], coarsest=expected[0].dtype)
        s.close(
            f"The gradient of the overload of {operation}",
            actual[1],
            expected[1],
            coarsest=expected[0].dtype,
        )
