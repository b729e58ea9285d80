"""Conformance cases that reach the kernels."""

from typing import Any

import jax
import jax.numpy as jnp

from hijax_qarray import matmul_q, quantize
from hijax_testing import Case


def _inputs(key: Any) -> tuple[Any, Any]:
    first, second = jax.random.split(key)
    weight = quantize(jax.random.normal(first, (32, 6)), "int4", axis=0, group_size=16)
    return jax.random.normal(second, (2, 32)), weight


CASES = [Case("matmul", matmul_q, _inputs, jnp.matmul, shardings=(jax.P(), jax.P(None, "i")))]
