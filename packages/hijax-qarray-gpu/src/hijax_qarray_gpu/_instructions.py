"""The two operations of the kernel that Mosaic's interpreter lacks. Its tests replace them."""

from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref


def mma(total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """`total + left @ right`, on the matrix units."""
    return plgpu.mma(total, left, right)  # type: ignore[attr-defined, unused-ignore]


def gather(ref: Any, index: jax.Array, layout: Any) -> jax.Array:
    """`ref[...].ravel()[index]`, where each thread loads the entries that `layout` gives it."""
    is_integer = jnp.issubdtype(ref.dtype, jnp.integer)
    is_signed = jnp.issubdtype(ref.dtype, jnp.signedinteger) if is_integer else None
    result = plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout=layout)
    # JAX 0.12 takes a ref for written unless it is told, and 0.11 cannot be told.
    access: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
    size = ref.size

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**access), layout), return_type=result)
    def load(_: object, ref: ir.Value, index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        flat = mgpu.memref_reshape(ref, (size,))
        one = lambda at, _: memref.load(flat, [arith.index_castui(ir.IndexType.get(), at)])
        return index.foreach(one, create_array=True, is_signed=is_signed)

    return load(ref, index)
