"""Conformance cases."""

import functools

import jax
import jax.numpy as jnp

import hijax
from hijax import operations
from hijax_hub._arranged import Arranged
from hijax_hub._codebook import Codebook
from hijax_hub._permuted import Permuted, product
from hijax_hub._scaled import Scaled
from hijax_qarray import quantize
from hijax_testing import Case


def _case(name: str, dot: operations.Dot, side: int, shape: tuple[int, int]) -> Case:
    def inputs(key: jax.Array) -> tuple[Permuted, jax.Array]:
        keys = jax.random.split(key, 3)
        base = quantize(jax.random.normal(keys[0], (4, 8)), "int4", axis=1, group_size=4)
        order = jax.random.permutation(keys[1], jnp.arange(8, dtype=jnp.int32))
        return Permuted(base, order), jax.random.normal(keys[2], shape)

    return Case(
        name,
        functools.partial(product, dot=dot, side=side),
        inputs,
        reference=lambda w, x: dot(x, w) if side else dot(w, x),
        primitive=product,
    )


def _codebook(key: jax.Array) -> tuple[Codebook, jax.Array]:
    keys = jax.random.split(key, 4)
    words, signs = (jax.random.bits(each, (4, 32), jnp.uint8) for each in keys[:2])
    scales = jax.random.uniform(keys[2], (4, 8), minval=0.01, maxval=0.03)
    return Codebook(words, signs, scales), jax.random.normal(keys[3], (256, 2))


def _scaled(key: jax.Array, axis: int) -> tuple[Scaled, jax.Array]:
    keys = jax.random.split(key, 3)
    base = quantize(jax.random.normal(keys[0], (4, 8)), "int8", axis=1)
    gains = jax.random.uniform(keys[1], (base.shape[axis],), minval=0.5, maxval=2)
    return Scaled(base, gains, axis), jax.random.normal(keys[2], (8, 2))


def _arranged(key: jax.Array) -> tuple[Arranged, jax.Array]:
    keys = jax.random.split(key)
    base = quantize(jax.random.normal(keys[0], (4, 6)), "int8", axis=1)
    return Arranged(base, (2, 4, 3), (0, 2)), jax.random.normal(keys[1], (3, 5, 2))


def _heads(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.einsum("hok,kth->ot", w, x)


_matmul = hijax.lift(jnp.matmul, strict=True)

CASES = [
    Case("arranged", hijax.lift(_heads, strict=True), _arranged, reference=_heads),
    Case("codebook", _matmul, _codebook, reference=jnp.matmul),
    Case("scaled_rows", _matmul, functools.partial(_scaled, axis=-2), reference=jnp.matmul),
    Case("scaled_columns", _matmul, functools.partial(_scaled, axis=-1), reference=jnp.matmul),
    _case("over_columns", operations.Dot(((1,), (1,))), 1, (2, 8)),
    _case("over_rows", operations.Dot(((0,), (0,))), 0, (4, 2)),
]
