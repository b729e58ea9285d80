"""Seeing a product with any dimension numbers as a product of two matrices, where it is one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import hijax
from hijax.operations import Dot
from hijax_qarray import QArray, QArrayTy
from hijax_qarray_cpu import _matmul

# A QArray with any other field comes from a later hijax-qarray, and may mean something else.
_KNOWN_FIELDS = {"format_name", "dtype", "symmetric", "additive", "table"}
_KNOWN_FIELDS |= {"trailing_blocks", "packed_axis", "padded", "round_writes", "activations"}

# A quantized activation with more entries is left to hijax-qarray, which decodes it in pieces.
_MOST_DECODED = 2**12

# The least magnitude that rounds to infinity.
_FLOAT16_OVERFLOWS = 65520.0


class _Matrix(NamedTuple):
    """A quantized array's buffers, seen as a matrix without moving anything."""

    shape: tuple[int, int]
    blocks: tuple[int, int]
    packed_axis: int | None


class _Plan(NamedTuple):
    side: int
    weight: _Matrix
    contract: int
    x_order: tuple[int, ...]
    x_block: int | None
    out_shape: tuple[int, ...]
    out_dtype: Any
    overflow: float


def for_product(dot: Dot, types: Sequence[Any], result: Any) -> Callable[..., Any] | None:
    """The kernel for `dot` on operands of these types, or None to leave it to XLA."""
    if dot.batch[0] or not result.size or any(map(_is_distributed, (*types, result))):
        return None
    quantized = [isinstance(ty, QArrayTy) for ty in types]
    side = int(types[1].size >= types[0].size) if all(quantized) else quantized.index(True)
    q, x = types[side], types[1 - side]
    if {q.dtype, x.dtype, result.dtype} - set(map(jnp.dtype, ("float32", "bfloat16", "float16"))):
        return None
    if not _has_known_scales(q):
        return None
    pairs = sorted(zip(dot.contracting[side], dot.contracting[1 - side]))
    contracted, free = [own for own, _ in pairs], dot.free(side, q.ndim)
    if not contracted or not free or not x.size:
        return None
    contract = int(contracted[0] != 0)
    split = len(free) if contract else len(contracted)
    if contracted != list(range(split, q.ndim) if contract else range(split)):
        return None
    if (weight := _as_matrix(q, split)) is None:
        return None
    if all(quantized) and _are_exact_integers(dot, types):
        return None  # Those must accumulate in int32.

    x_order = (*dot.free(1 - side, x.ndim), *(theirs for _, theirs in pairs))
    options: dict[str, Any] = {
        **weight._asdict(),
        "m": x.size // weight.shape[contract],
        "format": q.format_name,
        "contract": contract,
        "symmetric": q.symmetric,
    }
    x_block = _activation_block(x, x_order, len(pairs))
    if x_block and not _matmul.supports(x_dtype=jnp.int8, x_block=x_block, **options):
        x_block = None
    if not x_block and all(quantized) and x.size > _MOST_DECODED:
        return None
    if not x_block and not _matmul.supports(x_dtype=jnp.float32, **options):
        return None
    overflow = _FLOAT16_OVERFLOWS if q.dtype == jnp.float16 else math.inf
    plan = _Plan(side, weight, contract, x_order, x_block, result.shape, result.dtype, overflow)
    return functools.partial(_run, plan)


def _has_known_scales(q: QArrayTy) -> bool:
    """Whether the scales and any zero points are an array of floats, and nothing else is stored."""
    if set(q.static) != _KNOWN_FIELDS or q.additive or q.activations:
        return False
    affine = q.components[1]
    return isinstance(affine, hijax.ShapedArray) and jnp.issubdtype(affine.dtype, jnp.floating)


def _is_distributed(ty: Any) -> bool:
    """A sharded product comes back once for each shard. Under an Auto mesh it never could."""
    meshes = ty.sharding.mesh, jax.sharding.get_abstract_mesh()
    automatic = any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)
    return automatic or any(ty.sharding.spec.partitions)


def _are_exact_integers(dot: Dot, types: Sequence[Any]) -> bool:
    return all(
        ty.format_name == "int8" and ty.symmetric and all(ty.blocks[axis] is None for axis in axes)
        for ty, axes in zip(types, dot.contracting)
    )


def _activation_block(x: Any, order: tuple[int, ...], contracted: int) -> int | None:
    """If `x` is int8 with scales that run along its rows, how many values share one."""
    if not isinstance(x, QArrayTy) or x.format_name != "int8" or not x.symmetric:
        return None
    if not _has_known_scales(x):
        return None
    if contracted != 1 or order != tuple(range(x.ndim)) or set(x.blocks[:-1]) - {1}:
        return None
    return x.blocks[-1] or x.shape[-1]


def _as_matrix(q: Any, split: int) -> _Matrix | None:
    packed = None if q.packed_axis is None else q.packed_axis + q.ndim
    sizes, blocks = [], []
    for axes in range(split), range(split, q.ndim):
        block = _merged_block([q.shape[a] for a in axes], [q.blocks[a] for a in axes])
        if block is None or (packed in axes and len(axes) > 1 and (packed != axes[-1] or q.padded)):
            return None
        sizes.append(math.prod(q.shape[axis] for axis in axes))
        blocks.append(block)
    axis = None if packed is None else int(packed >= split)
    return _Matrix((sizes[0], sizes[1]), (blocks[0], blocks[1]), axis)


def _merged_block(sizes: list[int], blocks: list[int | None]) -> int | None:
    """The block along the one axis that these make, if each scale covers a run of it."""
    inner = 1
    while blocks and blocks[-1] is None:
        blocks.pop()
        inner *= sizes.pop()
    if not blocks:
        return inner
    last = blocks.pop() or 1
    return None if set(blocks) - {1} or (blocks and sizes[-1] % last) else last * inner


def _run(plan: _Plan, *operands: Any) -> jax.Array:
    q: QArray = operands[plan.side]
    x = operands[1 - plan.side]
    if isinstance(x, QArray) and not plan.x_block:
        x = x.materialize()
    arrays = (x.qvalue, x.scale) if plan.x_block else (x, None)
    return _product(*arrays, q.qvalue, q.affine, plan, q.format_name, q.symmetric, q.levels)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _product(
    x: jax.Array,
    x_scale: jax.Array | None,
    codes: jax.Array,
    affine: jax.Array,
    plan: _Plan,
    format: str,
    symmetric: bool,
    table: Sequence[float] | None,
) -> jax.Array:
    weight = plan.weight
    x = x.transpose(plan.x_order).reshape(-1, weight.shape[plan.contract])
    stored = [-(-n // 2) if a == weight.packed_axis else n for a, n in enumerate(weight.shape)]
    scales = [-(-size // block) for size, block in zip(weight.shape, weight.blocks)]
    out = _matmul.matmul(
        x.astype(jnp.float32) if x.dtype == jnp.float16 else x,
        codes.reshape(stored),
        affine.astype(jnp.float32).reshape(scales if symmetric else [*scales, 2]),
        **weight._asdict(),
        format=format,
        contract=plan.contract,
        table=table,
        x_scale=None if x_scale is None else x_scale.astype(jnp.float32).reshape(len(x), -1),
        x_block=plan.x_block,
        overflow=plan.overflow,
    )
    return (out if plan.side else out.T).reshape(plan.out_shape).astype(plan.out_dtype)
