"""The conformance cases. Each key gives another pattern, with duplicates and so with padding."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import hijax
from hijax_sparse import _bilinear
from hijax_sparse._construct import summing_duplicates
from hijax_sparse._functions import matmul
from hijax_sparse._type import SparseMatrix
from hijax_testing import Case

TARGETS, SOURCES = [0, 3, 3, 1, 4, 0], [2, 0, 1, 1, 3, 0]


def _matrix(key: Array) -> SparseMatrix:
    places, numbers = jax.random.split(key)
    rows, cols = jax.random.randint(places, (2, 2, 9), 0, 4, jnp.int32)
    return summing_duplicates(jax.random.normal(numbers, (2, 9)), rows, cols, 4, 4)


def _normal(key: Array, *shapes: tuple[int, ...]) -> list[Array]:
    return list(map(jax.random.normal, jax.random.split(key, len(shapes)), shapes))


def _places() -> tuple[Array, Array]:
    return jnp.array(TARGETS, jnp.int32), jnp.array(SOURCES, jnp.int32)


def _product_inputs(key: Array) -> tuple[Array, ...]:
    values, x = _normal(key, (6,), (3, 2))
    return values, *_places(), x


def _dense_product(values: Array, targets: Array, sources: Array, x: Array) -> Array:
    return (jax.nn.one_hot(targets, 4).T * values[None]) @ jax.nn.one_hot(sources, 3) @ x


def _dense_sample(targets: Array, sources: Array, y: Array, x: Array) -> Array:
    return (y @ x.T).at[targets, sources].get(mode="fill", fill_value=0)


def _single(key: Array) -> SparseMatrix:
    """With a large diagonal, so that it is not singular."""
    values, rows, cols = (x[0, :5] for x in hijax.unpack(_matrix(key)))
    diagonal = jnp.arange(4, dtype=jnp.int32)
    rows, cols = (jnp.concatenate([x, diagonal]) for x in (rows, cols))
    values = jnp.concatenate([values / 2, 3 + jax.random.uniform(key, (4,))])
    return summing_duplicates(values, rows, cols, 4, 4)


def _pair(key: Array) -> tuple[SparseMatrix, ...]:
    return tuple(map(_single, jax.random.split(key)))


# SciPy does these on the host. JAX cannot export such a call, or lower it for an absent device.
_ON_HOST = {"export": "host_callbacks", "lowers_for_accelerators": "lowering platform"}
_strict = functools.partial(hijax.lift, strict=True)

CASES = [
    Case(
        "matmul",
        lambda a, x: a @ x,
        lambda key: (_matrix(key), *_normal(key, (2, 4, 3))),
        jnp.matmul,
        shardings=(jax.P("i"), jax.P("i")),
    ),
    Case(
        "product",
        functools.partial(_bilinear.product, size=4),
        _product_inputs,
        _dense_product,
        primitive=_bilinear.product,
    ),
    Case(
        "sampled_product",
        _bilinear.sampled_product,
        lambda key: (*_places(), *_normal(key, (4, 2), (3, 2))),
        _dense_sample,
        primitive=_bilinear.sampled_product,
    ),
    Case(
        "matmul_within",
        functools.partial(matmul, capacity=16),
        _pair,
        jnp.matmul,
        unsupported=_ON_HOST,
    ),
    Case(
        "solve",
        _strict(jnp.linalg.solve),
        lambda key: (_single(key), *_normal(key, (4, 2))),
        jnp.linalg.solve,
        unsupported=_ON_HOST,
    ),
    Case("kron", _strict(jnp.kron), _pair, jnp.kron),
]
