"""Conformance cases, against dense linear algebra."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax import operations
from hijax_rank1 import _algebra, _norms, _products, _systems, _tangents, _truncation, _types
from hijax_rank1._lora import lora
from hijax_rank1._products import inner, matmul_r1
from hijax_rank1._types import low_rank, outer
from hijax_testing import Case

P = jax.P
N = 6


def _arrays(key: jax.Array, *shapes: tuple[int, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(jax.random.normal, jax.random.split(key, len(shapes)), shapes))


def _rank1(key: jax.Array) -> jax.Array:
    return outer(*_arrays(key, (N,), (N,)))


def _rank2(key: jax.Array) -> jax.Array:
    left, right = _arrays(jax.random.fold_in(key, 1), (N, 2), (2, N))
    # Two clearly different singular values keep the derivatives of truncation well conditioned.
    return low_rank(jnp.linalg.qr(left)[0] * jnp.array([[2.0, 0.7]]), jnp.linalg.qr(right.T)[0].T)


def _dense(key: jax.Array, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.fold_in(key, 2), shape)


def _diagonal(key: jax.Array) -> jax.Array:
    return 3 + jax.random.uniform(key, (N,))


def _several(make: Callable[[jax.Array], Any], key: jax.Array) -> Any:
    """A batch. A lone scalar result, or its tangent, may be so near zero that rounding swamps it."""
    return hijax.vmap(make)(jax.random.split(key, 3))


def _graded(key: jax.Array) -> jax.Array:
    left, right = (jnp.linalg.qr(x)[0] for x in _arrays(key, (N, 4), (4, 4)))
    return (left * jnp.array([[4.0, 3.0, 1.0, 0.5]])) @ right


def _truncated(x: jax.Array, rank: int) -> jax.Array:
    u, s, vt = jnp.linalg.svd(x, full_matrices=False)
    return (u[:, :rank] * s[None, :rank]) @ vt[:rank]


def _top_component(x: jax.Array) -> jax.Array:
    """By power iteration, since `svd` has no derivative at a matrix with repeated zeros."""
    gram = x.T @ x
    for _ in range(5):
        gram = gram @ gram / jnp.trace(gram @ gram)
    return x @ gram


def _adapted(key: jax.Array) -> jax.Array:
    left, right = _arrays(jax.random.fold_in(key, 3), (N, 2), (2, N))
    return lora(_rank1(key), left, right, scale=0.5)


_DOT = operations.Dot(((0,), (1,)))
_CUT = operations.Slice((1, 0), (N, 4), (2, 1))

CASES = [
    Case(
        "outer",
        outer,
        lambda key: _arrays(key, (N,), (N,)),
        jnp.outer,
        primitive=_types.outer_p,
        shardings=(P("i"), P()),
    ),
    Case(
        "low_rank",
        low_rank,
        lambda key: _arrays(key, (N, 2), (2, N)),
        jnp.matmul,
        primitive=_types.low_rank_p,
        shardings=(P(), P(None, "i")),
    ),
    Case(
        "matmul_right",
        matmul_r1,
        lambda key: (_dense(key, 4, N), _rank1(key)),
        jnp.matmul,
        primitive=_products.product_p,
        shardings=(P("i"), P()),
    ),
    Case(
        "matmul_left",
        matmul_r1,
        lambda key: (_rank2(key), _dense(key, N, 4)),
        jnp.matmul,
        primitive=_products.product_p,
        shardings=(P("i"), P()),
    ),
    Case(
        "matmul_both",
        matmul_r1,
        lambda key: (_rank1(key), _rank2(key)),
        jnp.matmul,
        primitive=_products.product_p,
        shardings=(P(), P(None, "i")),
    ),
    Case(
        "inner",
        inner,
        lambda key: (_several(_rank2, key), _several(_rank2, key) * _dense(key)),
        lambda a, b: jnp.sum(a * b, axis=(1, 2)),
        primitive=_products.product_p,
        shardings=(P(None, "i"), P(None, "i")),
    ),
    Case(
        "tangent_product",
        functools.partial(_tangents.tangent_product, dot=_DOT, tangent_side=0),
        lambda key: _arrays(key, (N, 4), (3, N)),
        lambda t, x: (x @ t).T,
        primitive=_tangents.tangent_product,
    ),
    Case(
        "transpose",
        _algebra.transpose,
        lambda key: (_rank2(key),),
        jnp.transpose,
        primitive=_algebra.transpose,
        shardings=(P("i"),),
    ),
    Case(
        "cast",
        functools.partial(_algebra.cast, dtype=jnp.dtype(jnp.bfloat16)),
        lambda key: (_rank1(key),),
        lambda x: x.astype(jnp.bfloat16 if x.dtype == jnp.float32 else x.dtype),
        primitive=_algebra.cast,
    ),
    Case(
        "scale",
        _algebra.scale,
        lambda key: (_rank1(key), _dense(key)),
        jnp.multiply,
        primitive=_algebra.scale,
        shardings=(P("i"), P()),
    ),
    Case(
        "add",
        _algebra.add,
        lambda key: (_rank1(key), _rank1(jax.random.fold_in(key, 1))),
        jnp.add,
        primitive=_algebra.add,
        shardings=(P("i"), P("i")),
    ),
    Case(
        "slice",
        functools.partial(_algebra.slice_, cut=_CUT),
        lambda key: (_rank1(key),),
        lambda x: x[1::2, :4],
        primitive=_algebra.slice_,
    ),
    Case(
        "take",
        functools.partial(_algebra.take, axis=-2),
        lambda key: (_rank2(key), jax.random.randint(key, (N,), 0, N)),
        lambda x, rows: x[rows],
        primitive=_algebra.take,
    ),
    Case(
        "diagonal",
        _norms.diagonal_p,
        lambda key: (_rank2(key),),
        jnp.diagonal,
        primitive=_norms.diagonal_p,
    ),
    Case(
        "norm",
        _norms.norm,
        lambda key: (_several(_rank2, key),),
        functools.partial(jnp.linalg.norm, axis=(1, 2)),
        primitive=_norms.norm_p,
    ),
    Case(
        "solve",
        _systems.solve,
        lambda key: (_diagonal(key), _rank2(key), _dense(key, N, 2)),
        lambda d, a, b: jnp.linalg.solve(jnp.diag(d) + a, b),
        primitive=_systems.solve_p,
    ),
    Case(
        "slogdet",
        _systems.slogdet,
        lambda key: (_several(_diagonal, key), _several(_rank2, key)),
        lambda d, a: tuple(jnp.linalg.slogdet(jax.vmap(jnp.diag)(d) + a)),
        primitive=_systems.slogdet_p,
    ),
    Case(
        "inverse",
        _systems.inverse_p,
        lambda key: (_diagonal(key), _rank1(key) / 8),
        lambda d, a: jnp.linalg.inv(jnp.diag(d) + a),
        primitive=_systems.inverse_p,
    ),
    Case(
        "approximate",
        lambda x: hijax.materialize(_truncation.approximate(x, 2)),
        lambda key: (_graded(key),),
        functools.partial(_truncated, rank=2),
    ),
    Case(
        "recompress",
        functools.partial(_truncation.recompress, rank=1),
        lambda key: (_rank2(key),),
        _top_component,
        primitive=_truncation.truncate_p,
    ),
    Case(
        "lora",
        hijax.lift(jnp.matmul, strict=True),
        lambda key: (_dense(key, 4, N), _adapted(key)),
        jnp.matmul,
        shardings=(P(), P(None, "i")),
    ),
]
