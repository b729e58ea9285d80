"""Conformance cases."""

import functools

import jax
import jax.numpy as jnp

from hijax import operations
from hijax_hub._permuted import Permuted, product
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


CASES = [
    _case("over_columns", operations.Dot(((1,), (1,))), 1, (2, 8)),
    _case("over_rows", operations.Dot(((0,), (0,))), 0, (4, 2)),
]
