"""The functions whose steps, each by its own rule, would not add up to the right answer.

JAX divides a sum by a count that it takes from the shape, for one, and that includes what is missing.
Others, such as `jnp.std` and `jnp.linalg.norm`, come out right and need no rule.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

import hijax
from hijax_masked._array import MaskedArray, filled, masked, parts
from hijax_masked._rules import Answer, rule

Axis = int | tuple[int, ...] | None


def _chosen(x: Array, where: Array | None) -> MaskedArray:
    return masked(x, False if where is None else ~jnp.asarray(filled(where, False)))


@rule(jnp.mean)
def mean(
    x: MaskedArray,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: Array | None = None,
) -> MaskedArray:
    x = _chosen(x, where)
    # A slice with nothing in it is missing, and counts its zeros so as not to divide by none.
    empty = x.mask.all(axis, keepdims=True)
    result = jnp.mean(x.filled(0), axis, dtype, keepdims=keepdims, where=~x.mask | empty)
    return MaskedArray(result, empty.reshape(result.shape))


@rule(jnp.var)
def var(
    x: MaskedArray,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: Array | None = None,
    ddof: int = 0,
) -> MaskedArray:
    x = _chosen(x, where)
    too_few = (~x.mask).sum(axis, keepdims=True) <= ddof
    result = jnp.var(
        x.filled(0), axis, dtype, ddof=ddof, keepdims=keepdims, where=~x.mask | too_few
    )
    return MaskedArray(result, too_few.reshape(result.shape))


@rule(jnp.average)
def average(
    x: Array, axis: Axis = None, keepdims: bool = False, weights: Array | None = None
) -> MaskedArray:
    if weights is None:
        return mean(masked(x), axis, keepdims=keepdims)
    axes = np.array(range(x.ndim) if weights.shape == x.shape else axis, ndmin=1) % x.ndim
    spread = lambda part: lax.broadcast_in_dim(part, x.shape, axes.tolist())
    weights, unknown = map(spread, parts(weights))
    x = masked(x, unknown)
    # The weight of a missing entry must leave the divisor too.
    empty = x.mask.all(axis, keepdims=True)
    weights = jnp.where(x.mask, empty.astype(weights.dtype), weights)
    result = jnp.average(x.filled(0), axis, weights, keepdims=keepdims)
    return MaskedArray(result, empty.reshape(result.shape))


@rule(jnp.median)
def median(x: MaskedArray, axis: Axis = None, keepdims: bool = False) -> Answer:
    return quantile(x, 0.5, axis, keepdims)


@rule(jnp.percentile)
def percentile(x: MaskedArray, q: Array, axis: Axis = None, keepdims: bool = False) -> Answer:
    return quantile(x, q if isinstance(q, MaskedArray) else q / 100, axis, keepdims)


@rule(jnp.quantile)
def quantile(x: MaskedArray, q: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Answer:
    if isinstance(q, MaskedArray):
        return NotImplemented
    data = x.data.astype(jax.eval_shape(jnp.median, x.data).dtype)
    result = jnp.nanquantile(jnp.where(x.mask, jnp.nan, data), q, axis, keepdims=keepdims)
    # `nanquantile` also skips the NaNs that are present, which should spread.
    has_nan, empty = (
        jnp.broadcast_to(flags, result.shape)
        for flags in (
            jnp.isnan(x.filled(0)).any(axis, keepdims=keepdims),
            x.mask.all(axis, keepdims=keepdims),
        )
    )
    return MaskedArray(jnp.where(has_nan, jnp.nan, result), empty)


@rule(jnp.partition)
def partition(x: MaskedArray, kth: int, axis: int = -1) -> Array:
    """JAX takes the least entries and then the greatest, which overlap if some are missing."""
    return hijax.lift(lambda x: jnp.sort(x, axis))(x)


@rule(jnp.cov)
def cov(x: MaskedArray) -> MaskedArray:
    """Each pair of rows counts the columns that both have."""
    rows = MaskedArray(*map(jnp.atleast_2d, parts(x)))
    centred = jnp.where(rows.mask, 0, rows.filled(0) - mean(rows, 1, keepdims=True).data)
    present = (~rows.mask).astype(centred.dtype)
    count = present @ present.T - 1
    return MaskedArray(
        (centred @ centred.conj().T / jnp.maximum(count, 1)).squeeze(), (count < 1).squeeze()
    )


# These two have derivative rules of their own, which know nothing of a mask.


@rule(jax.nn.softmax)
def softmax(x: Array, axis: Axis = -1, where: Array | None = None) -> MaskedArray:
    x, chosen = masked(x), _chosen(x, where)
    empty = chosen.mask.all(axis, keepdims=True)
    result = jax.nn.softmax(chosen.filled(0), axis, where=~chosen.mask | empty)
    return MaskedArray(jnp.where(empty, 0, result), x.mask)


@rule(jax.nn.logsumexp)
def logsumexp(
    x: MaskedArray, axis: Axis = None, keepdims: bool = False, where: Array | None = None
) -> MaskedArray:
    x = _chosen(x, where)
    empty = x.mask.all(axis, keepdims=True)
    result = jax.nn.logsumexp(x.filled(0), axis, keepdims=keepdims, where=~x.mask | empty)
    return MaskedArray(result, empty.reshape(result.shape))


@rule(jnp.remainder)
def remainder(x: Array, y: Array) -> MaskedArray:
    """JAX replaces an integer divisor of zero before the rule for `Elementwise` could see it."""
    divisor = jnp.asarray(filled(y, 0))
    result = jnp.remainder(filled(x, 0), jnp.where(divisor == 0, jnp.ones_like(divisor), divisor))
    return masked(result, parts(x)[1] | (divisor == 0))
