"""Checking a kernel on the device, once, before any program depends on it."""

import concurrent.futures
import dataclasses
import functools
import math
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.operations import Dot
from hijax.typing import Type, Value
from hijax_qarray import QArrayTy, dot_q
from hijax_qarray.kernels import Arrangement, Matrices
from hijax_qarray_gpu import KernelWarning, _products
from hijax_qarray_gpu._choice import Plan

# Of the largest entry. Both forms round to 16 bits in places, which explains a tenth of this.
_TOLERANCE = 0.04
_first_warning = threading.Lock()


@functools.cache
def fault(plan: Plan) -> str | None:
    """What went wrong when the kernel ran on random codes, if anything did."""
    # This is called while JAX traces. Another thread is in no trace, mesh or context.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        found = thread.submit(_compare, plan).result()
    if found and _first_warning.acquire(blocking=False):
        warnings.warn(
            f"The GPU kernel for {plan.weight} {found}. Plain XLA is used in its place, which is "
            "right but may be slower. hijax.explain lists every product that this affects.",
            KernelWarning,
            stacklevel=1,
        )
    return found


def _compare(plan: Plan) -> str | None:
    # Two matrices along each axis of a stack show whether the right one is read.
    ty, sizes = plan.weight, {axis: min(plan.weight.shape[axis], 2) for axis in plan.stacked}
    sources = tuple(None if axis in sizes else axis for axis in range(ty.ndim))
    ty = ty.restructured(sources, sizes) if sizes else ty
    matrices = Matrices.of(ty, plan.stacked, plan.contracted)
    tiling = dataclasses.replace(plan.tiling, matrices=matrices)
    count, terms = len(sizes), tuple(ty.shape[axis] for axis in plan.contracted)
    axes = tuple(range(count + 1, count + 1 + len(terms))), plan.contracted
    dot = Dot(axes, (tuple(range(count)), plan.stacked), jnp.dtype(jnp.float32))
    arranged = Arrangement(dot, 1, ty.shape)

    @hijax.primitive(out_type=dot.result_type)
    def by_kernel(x: jax.Array, q: Value) -> jax.Array:
        every = jnp.arange(math.prod(sizes.values()), dtype=jnp.int32) if sizes else None
        out = _products.in_runs(*plan.operands(arranged.rows(x), q), every, tiling)
        return arranged.result(out, x.shape)

    random = np.random.default_rng(0)
    x = random.standard_normal((*sizes.values(), tiling.rows, *terms)).astype(plan.dtype)
    q = _example(ty, random)
    try:
        with hijax.use_kernels(False):
            expected = np.asarray(hijax.jit(functools.partial(dot_q, dot=dot))(x, q))
        found = np.asarray(hijax.jit(by_kernel)(jax.device_put(x), q))
    except Exception as error:  # Mosaic, its compiler and the driver each raise their own kinds.
        return f"failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    gap = np.abs(found - expected).max() / np.abs(expected).max()
    return None if gap <= _TOLERANCE else f"disagrees with XLA by {gap:.0%} of the largest entry"


def _example(ty: Type, random: np.random.Generator) -> Value:
    """A value of this type whose entries are finite in any dtype."""
    return ty.raise_val(*map(jnp.asarray, _buffers(ty, random)))


def _buffers(ty: Type, random: np.random.Generator) -> list[np.ndarray]:
    if isinstance(ty, hijax.ShapedArray):
        if jnp.issubdtype(ty.dtype, jnp.integer):
            return [random.integers(0, 256, ty.shape, np.uint8).astype(ty.dtype)]
        return [(random.uniform(0.5, 1, ty.shape) / 16).astype(ty.dtype)]
    buffers = [array for part in ty.components for array in _buffers(part, random)]
    if isinstance(ty, QArrayTy) and "fp8" in ty.format_name:
        buffers[0] &= 0xBF  # Without the exponent's top bit.
    if isinstance(ty, QArrayTy) and ty.format_name.startswith("mx"):
        buffers[1] = 124 + buffers[1] % 4
    return buffers
