"""The best approximation of a given rank, of a dense or a factored matrix."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import hijax
from hijax_rank1._algebra import cast, scale, transpose
from hijax_rank1._bases import orthogonalized
from hijax_rank1._products import matmul_r1
from hijax_rank1._ranges import exponent, fitted, peak_exponent, power_of_two, times_power
from hijax_rank1._tangents import times_tangent
from hijax_rank1._types import Factored, LowRank, as_matrices, is_factored, require_factored


class Svd(NamedTuple):
    """`unit * u @ diag(s) @ v.mT`. The unit, of shape `[..., 1, 1]`, keeps `s` near 1."""

    u: jax.Array
    s: jax.Array
    v: jax.Array
    unit: jax.Array


@hijax.primitive
def thin_svd(a: Factored | jax.Array, *, order: int = 0) -> Svd:
    """With no more columns than a factored `a` has rank.

    `order` counts the derivatives that have already been taken.
    """
    if not is_factored(a):
        return _dense_svd(jnp.asarray(a), 0)
    left, core, right, n = orthogonalized(*as_matrices(a))
    u, s, v, unit = _dense_svd(core, n)
    return Svd(left @ u, s, right @ v, unit)


@jax.jit
def _dense_svd(core: jax.Array, n: jax.Array | int) -> Svd:
    """Of `2**n * core`."""
    peak = peak_exponent(core, (-2, -1))
    u, s, vt = jnp.linalg.svd(times_power(core, -peak[..., None, None]), full_matrices=False)
    unit = power_of_two(n + peak, s.dtype)
    s = times_power(s, (n + peak - exponent(unit))[..., None])
    return Svd(u, s, vt.mT, unit[..., None, None])


def _inverse(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`1 / x`, or zero where `x` is within rounding of zero for numbers of size `scale`."""
    clear = jnp.abs(x) > 16 * jnp.finfo(x.dtype).eps * scale
    return jnp.where(clear, 1 / jnp.where(clear, x, 1), 0)


def _projections(u: jax.Array, v: jax.Array, tangent: jax.Array) -> tuple[jax.Array, ...]:
    """T V, T^T U and U^T T V."""
    tangent = tangent.astype(u.dtype)
    forward = times_tangent(tangent, v)
    return forward, times_tangent(tangent, u, transposed=True), u.mT @ forward


def _gaps(first: jax.Array, second: jax.Array, top: jax.Array) -> jax.Array:
    """`1 / (first**2 - second**2)`, or zero where the singular values are equal."""
    return _inverse(first - second, top) * _inverse(first + second, top)


@thin_svd.defjvp
def _svd_jvp(primals: Sequence[Any], tangents: Sequence[jax.Array], *, order: int) -> Any:
    if order and is_factored(primals[0]):
        # The formula below ignores singular values that a dense tangent would raise from zero.
        raise NotImplementedError(
            "recompress has two derivatives. For more, use approximate(hijax.materialize(a), rank)."
        )
    u, s, v, unit = svd = thin_svd(*primals, order=order + 1)
    forward, backward, core = (x / unit for x in _projections(u, v, *tangents))
    rows, columns, top = s[..., :, None], s[..., None, :], s[..., :1, None]
    gaps, inverse = _gaps(columns, rows, top), _inverse(columns, top)
    u_dot = u @ (gaps * (core * columns + rows * core.mT)) + (forward - u @ core) * inverse
    v_dot = v @ (gaps * (rows * core + core.mT * columns)) + (backward - v @ core.mT) * inverse
    return svd, Svd(u_dot, jnp.diagonal(core, axis1=-2, axis2=-1), v_dot, jnp.zeros_like(unit))


@hijax.primitive(name="truncate")
def truncate_p(a: Factored | jax.Array, *, rank: int) -> LowRank:
    u, s, v, unit = thin_svd(a)
    left, right = u[..., :rank] * s[..., None, :rank], v[..., :rank].mT
    return LowRank(*fitted(left, right, a.dtype, left_scale=unit))


@truncate_p.defjvp
def _truncate_jvp(primals: Sequence[Any], tangents: Sequence[jax.Array], *, rank: int) -> Any:
    # The approximation does not depend on the choice of singular vectors, so its derivative needs
    # only the gaps between kept values (i) and dropped ones (j). In the bases U and V it is the
    # tangent T without its dropped-dropped block, plus s_j (s_j T_ij + s_i T_ji) / (s_i^2 - s_j^2)
    # at (i, j), and the mirror of that at (j, i). Where a gap closes, that coupling is left out.
    (a,) = primals
    u, s, v, unit = thin_svd(a)
    forward, backward, core = _projections(u, v, *tangents)
    kept, dropped = s[..., :rank, None], s[..., None, rank:]
    weight = dropped * _gaps(kept, dropped, s[..., :1, None])
    above, below = core[..., :rank, rank:], core[..., rank:, :rank].mT
    u_kept, v_kept = u[..., :rank], v[..., :rank]
    rows = backward[..., :rank].mT + (weight * (dropped * above + kept * below)) @ v[..., rank:].mT
    columns = forward[..., :rank] - u_kept @ core[..., :rank, :rank]
    columns += u[..., rank:] @ (weight * (dropped * below + kept * above)).mT
    if is_factored(a):
        # The part of `a` outside U and V is zero, but a second derivative needs its tangent.
        inverse = _inverse(s[..., None, :rank], s[..., :1, None])
        outside = lambda a, u, v, x: matmul_r1(a, x) - u @ (s[..., None] * (v.mT @ x))
        per_unit = jnp.broadcast_to(1 / jax.lax.stop_gradient(unit[..., 0]), a.shape[:-1])
        small = scale(cast(a, dtype=s.dtype), per_unit)
        rows += (outside(transpose(small), v, u, forward[..., :rank]) * inverse).mT
        columns += outside(small, u, v, backward[..., :rank]) * inverse
    return truncate_p(a, rank=rank), (u_kept @ rows + columns @ v_kept.mT).astype(a.dtype)


def _checked_rank(rank: int, limit: int, of: jax.Array) -> int:
    if not 1 <= operator.index(rank) <= limit:
        raise ValueError(f"The rank must be from 1 to {limit} for {jax.typeof(of)}, not {rank}.")
    return operator.index(rank)


def approximate(x: Factored | ArrayLike, rank: int) -> LowRank:
    """The matrix of this rank that is nearest to the array `x` in the Frobenius norm.

    Its gradient is finite where singular values repeat. If the last value kept equals the first one
    dropped, the result is not unique, and the gradient ignores how the two would mix.
    """
    if is_factored(factored := hijax.unlift(x)):
        return recompress(factored, rank)
    x = jnp.asarray(x)
    if x.ndim < 2 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"approximate takes a floating-point matrix, but got {jax.typeof(x)}.")
    return truncate_p(x, rank=_checked_rank(rank, min(x.shape[-2:]), x))


def recompress(a: Factored, rank: int) -> LowRank:
    """The best approximation of a factored matrix at a rank no higher than its own.

    It can be differentiated twice.
    """
    a = require_factored("recompress", a)
    limit = min(*a.shape[-2:], a.rank)
    return truncate_p(a, rank=_checked_rank(rank, limit, a))
