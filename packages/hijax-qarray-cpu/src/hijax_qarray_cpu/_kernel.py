"""Choosing the products that the kernels take, and calling the library for them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.operations import Dot, RaggedDot
from hijax.typing import Type, Value
from hijax_qarray import QArray, QArrayTy
from hijax_qarray.kernels import Arrangement, Declined
from hijax_qarray_cpu import _library, _matmul, _weights
from hijax_qarray_cpu._weights import Layout

Kernel = Callable[..., jax.Array]

# A quantized activation with more entries is left to hijax-qarray, which decodes it in pieces.
_MOST_DECODED = 2**12

DTYPES = set(map(jnp.dtype, ("float32", "bfloat16", "float16")))


@dataclasses.dataclass(frozen=True)
class _Plan:
    """`x_block` is set if the other operand is int8, and says how many of its values share a scale."""

    arranged: Arrangement
    layout: Layout
    dtype: np.dtype
    rounds: bool
    x_block: int | None = None


def for_product(dot: Dot, types: Sequence[Type], result: hijax.ShapedArray) -> Kernel:
    """The kernel for `dot` on operands of these types. It raises `Declined` if there is none."""
    return functools.partial(_run, _plan_for(dot, types, result))


def for_siblings(products: Sequence[Any], shared: int) -> Callable[..., list[jax.Array]]:
    """The kernel for applications of `dot_q` that have one array at `shared`.

    Weights that differ only in their number of results share a call, and one rounding of the array.
    """
    plans = [_plan_for(p.dot, p.in_avals, p.out_aval) for p in products]
    calls: dict[object, list[int]] = {}
    for n, (product, plan) in enumerate(zip(products, plans)):
        q, (_, *layout) = product.in_avals[1 - shared], plan.layout
        if plan.arranged.stacked:
            raise Declined("a stack has a call of its own")
        summed = plan.arranged.dot.places(1 - shared, q.ndim, product.in_avals[shared].ndim)[0]
        rows = tuple(summed[axis] for axis in sorted(summed))
        calls.setdefault((rows, *layout, _weights.kind_of(q)), []).append(n)
    if len(calls) == len(products):
        raise Declined("no two of the weights are alike")

    def run(*pairs: Sequence[Value]) -> list[jax.Array]:
        x = pairs[0][shared]
        found: dict[int, jax.Array] = {}
        for members in calls.values():
            each = [_weights.arguments(pairs[n][1 - shared], plans[n].layout) for n in members]
            weights = [_matmul.Weight(*map(own.pop, _matmul.Weight._fields)) for own in each]
            first = plans[members[0]]
            rows = _readable(first.arranged.rows(x))
            found.update(
                zip(members, _matmul.matmuls(rows, weights, rounds=first.rounds, **each[0]))
            )
        return [p.arranged.result(found[n], x.shape).astype(p.dtype) for n, p in enumerate(plans)]

    return run


def _plan_for(dot: Dot, types: Sequence[Type], result: hijax.ShapedArray) -> _Plan:
    quantized = [isinstance(ty, QArrayTy) for ty in types]
    side = int(types[1].size >= types[0].size) if all(quantized) else quantized.index(True)
    q, x = types[side], types[1 - side]
    _check(x, q, result)
    stacked = tuple(sorted(dot.batch[side]))
    layout = _weights.as_matrices(q, stacked, dot.contracting[side])
    rounds = bool(q.activations) and not all(quantized)
    plan = _Plan(Arrangement(dot, side, q.shape), layout, result.dtype, rounds)
    m = x.size // (layout.shape[layout.contract] * math.prod(layout.stack))
    if isinstance(x, QArrayTy):
        if _are_exact_integers(dot, types):
            raise Declined("two such int8 operands must accumulate in int32")
        block = None if stacked else _activation_block(x, dot.contracting[1 - side])
        is_grouped = layout.blocks[layout.contract] >= min(layout.shape[layout.contract], 2)
        if block and q.symmetric and is_grouped and _library.is_whole(layout.format):
            plan = dataclasses.replace(plan, x_block=block)
        elif x.size > _MOST_DECODED:
            raise Declined("the other operand is too large to decode, and is not plain int8")
    _check_speed(m, layout, rounds)
    return plan


def for_taken(dot: Dot, side: int, types: Sequence[Type], result: hijax.ShapedArray) -> Kernel:
    """The kernel for `dot_q_taken`, which reads the weight's matrices where they are in the stack."""
    q, x, (stack, indices) = types[side], types[1 - side], types[2:]
    _check(x, q, result, stack, indices)
    arranged = Arrangement(dot, side, q.shape, indices.ndim)
    stacked, contracted = arranged.axes_in(stack)
    layout = _weights.as_matrices(stack, stacked, contracted)
    k = layout.shape[layout.contract]
    if q.activations and k % 32 and len(contracted) < len(dot.contracting[side]):
        raise Declined("a block of the rounded operand would span two matrices")
    plan = _Plan(arranged, layout, result.dtype, bool(q.activations))
    free = dot.free(1 - side, x.ndim)
    _check_speed(math.prod(x.shape[axis] for axis in free), layout, plan.rounds)

    def run(left: Value, right: Value, stack: QArray, indices: jax.Array) -> jax.Array:
        return _multiply(plan, (left, right)[1 - side], stack, arranged.places(indices))

    return run


def for_ragged(ragged: RaggedDot, types: Sequence[Type], result: hijax.ShapedArray) -> Kernel:
    """The kernel for `ragged_dot_q`."""
    x, q, _ = types
    _check(x, q, result, types[2])
    layout = _weights.as_matrices(q, [ragged.group or 0], ragged.contracting[1])
    _check_speed(x.shape[ragged.ragged] // math.prod(layout.stack), layout, bool(q.activations))
    order = ragged.ragged, *(axis for _, axis in sorted(zip(*ragged.contracting[::-1])))

    def run(x: jax.Array, q: QArray, sizes: jax.Array) -> jax.Array:
        out = _matmul.matmul(
            _readable(x.transpose(order).reshape(-1, layout.shape[layout.contract])),
            **_weights.arguments(q, layout),
            rounds=bool(q.activations),
            sizes=sizes.astype(jnp.int32),
        )
        return out.reshape(result.shape).astype(result.dtype)

    return run


def _check(x: Type, q: Type, result: Type, *others: Type) -> None:
    if any(map(is_distributed, (x, q, result, *others))):
        raise Declined("it is sharded, and the kernels are offered only a shard's product")
    if not result.size or not x.size:
        raise Declined("it is empty")
    if unknown := {x.dtype, q.dtype, result.dtype} - DTYPES:
        raise Declined(f"there is no kernel for {unknown.pop()}")


def _check_speed(m: int, layout: Layout, rounds: bool) -> None:
    if rounds and _matmul.multiplies_integers(*layout[:-1]):
        return
    if reason := _matmul.why_slower(m, layout.shape, layout.format, layout.blocks):
        raise Declined(f"XLA is faster: {reason}")


def is_distributed(ty: Type) -> bool:
    """hijax-qarray offers such a product again, for one shard."""
    meshes = ty.sharding.mesh, jax.sharding.get_abstract_mesh()
    automatic = any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)
    return automatic or any(ty.sharding.spec.partitions)


def _are_exact_integers(dot: Dot, types: Sequence[Type]) -> bool:
    terms = math.prod(types[0].shape[axis] for axis in dot.contracting[0])
    return terms < 2**17 and all(
        ty.format_name == "int8" and ty.symmetric and all(ty.blocks[axis] is None for axis in axes)
        for ty, axes in zip(types, dot.contracting)
    )


def _activation_block(x: QArrayTy, contracted: Sequence[int]) -> int | None:
    """If `x` is int8 with scales that run along its rows, how many values share one."""
    if x.format_name != "int8" or not x.symmetric or not _weights.is_known(x):
        return None
    if tuple(contracted) != (x.ndim - 1,) or set(x.blocks[:-1]) - {1}:
        return None
    return x.blocks[-1] or x.shape[-1]


def _readable(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


def _run(plan: _Plan, *operands: Value) -> jax.Array:
    count = math.prod(plan.layout.stack)
    indices = np.arange(count, dtype=np.int32) if plan.arranged.stacked else None
    return _multiply(plan, operands[1 - plan.arranged.side], operands[plan.arranged.side], indices)


def _multiply(
    plan: _Plan, x: Value, q: QArray, indices: jax.Array | np.ndarray | None
) -> jax.Array:
    options: dict[str, Any] = {"rounds": plan.rounds, "indices": indices}
    options |= _weights.arguments(q, plan.layout)
    if plan.x_block:
        rows = plan.arranged.rows(x.qvalue)
        scale = x.scale.astype(jnp.float32).reshape(len(rows), -1)
        options |= {"x_scale": scale, "x_block": plan.x_block}
    else:
        rows = _readable(plan.arranged.rows(x.materialize() if isinstance(x, QArray) else x))
    return plan.arranged.result(_matmul.matmul(rows, **options), x.shape).astype(plan.dtype)
