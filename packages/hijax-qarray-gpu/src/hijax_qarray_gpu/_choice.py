"""Which applications of hijax-qarray's primitives the kernel takes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
import hijax_qarray
from hijax.typing import Type, Value
from hijax_qarray import QArray, QArrayTy
from hijax_qarray.kernels import Arrangement, Chip, Declined, rounded
from hijax_qarray_gpu import _kernel, _products, _tiling, _weights
from hijax_qarray_gpu._tiling import Tiling

_DTYPES = set(map(jnp.dtype, ("float32", "bfloat16", "float16")))
# Finding each visit's rows compares every row with every other.
_MOST_RAGGED_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Plan:
    """The kernel for the matrices of a `weight`, and an operand of `dtype`."""

    weight: QArrayTy
    stacked: tuple[int, ...]
    contracted: tuple[int, ...]
    dtype: Any
    tiling: Tiling

    def operands(self, x: jax.Array, q: QArray) -> tuple[jax.Array, _weights.Codes]:
        """What `_products` takes, from a matrix of rows and the weight."""
        x = rounded(x, (1,)) if q.activations else x
        return x.astype(self.dtype), _weights.codes_of(q, self.stacked, self.contracted)


def find(primitive: Any, chip: Chip) -> tuple[Plan, Callable[..., jax.Array]]:
    """The plan for a product and the function that computes it. Raises `Declined` if there is none."""
    if not _kernel.is_supported():
        raise Declined("hijax-qarray-gpu needs JAX 0.11 or later")
    if (chip.capability or 0) < 80:
        raise Declined("the kernels need an Ampere GPU or a later one")
    is_one: Callable[[Any, Any], bool] = isinstance
    if is_one(primitive, (hijax_qarray.dot_q, hijax_qarray.dot_q_taken)):
        return _for_dot(primitive, chip)
    if is_one(primitive, hijax_qarray.ragged_dot_q):
        return _for_ragged(primitive, chip)
    raise Declined("there is none for this operation")


def _for_dot(primitive: Any, chip: Chip) -> tuple[Plan, Callable[..., jax.Array]]:
    types, result = primitive.in_avals, primitive.out_aval
    side = int(isinstance(types[1], QArrayTy))
    x, q = types[1 - side], types[side]
    _check(x, q, primitive, primitive.dot.precision)
    stack, taken = (types[2], types[3].ndim) if len(types) > 2 else (q, 0)
    arranged = Arrangement(primitive.dot, side, q.shape, taken)
    rows = math.prod(x.shape[axis] for axis in primitive.dot.free(1 - side, x.ndim))
    runs = math.prod(q.shape[axis] for axis in arranged.stacked)
    plan = _plan(x, stack, *arranged.axes_in(stack), rows, runs, chip)
    summed = [axis for axis in primitive.dot.contracting[side] if axis in arranged.stacked]
    if q.activations and summed:
        raise Declined("a block of the rounded operand might span two matrices")

    def run(*operands: Value) -> jax.Array:
        x, q, matrices = operands[1 - side], operands[side], None
        if len(operands) > 2:
            q, matrices = operands[2], arranged.places(operands[3])
        out = _products.in_runs(*plan.operands(arranged.rows(x), q), matrices, plan.tiling)
        return arranged.result(out, x.shape).astype(result.dtype)

    return plan, run


def _for_ragged(primitive: Any, chip: Chip) -> tuple[Plan, Callable[..., jax.Array]]:
    (x, q, _), op, result = primitive.in_avals, primitive.ragged, primitive.out_aval
    _check(x, q, primitive, op.precision)
    rows, experts = x.shape[op.ragged], q.shape[op.group]
    if rows > _MOST_RAGGED_ROWS:
        raise Declined(f"with {rows} rows, XLA's own ragged dot should be faster")
    # A tile of twice the mean run is seldom crossed by more than one boundary.
    tile = min(rows, 2 * -(-rows // experts), _tiling.most_rows(chip))
    runs = _products.most_visits(rows, -(-tile // 8) * 8, experts)
    plan = _plan(x, q, [op.group], op.contracting[1], tile, runs, chip)
    order = op.ragged, *(axis for _, axis in sorted(zip(*op.contracting[::-1])))

    def run(x: jax.Array, q: QArray, sizes: jax.Array) -> jax.Array:
        operands = plan.operands(x.transpose(order).reshape(rows, -1), q)
        out = _products.ragged(*operands, sizes, plan.tiling)
        return out.reshape(result.shape).astype(result.dtype)

    return plan, run


def _check(x: Type, q: Type, primitive: Any, precision: Any) -> None:
    if isinstance(x, QArrayTy):
        raise Declined("it takes the product once the smaller operand is decoded")
    if any(map(_is_distributed, (*primitive.in_avals, primitive.out_aval))):
        raise Declined("it is sharded, and the kernel is offered each shard's product")
    if not x.size or not q.size:
        raise Declined("it is empty")
    if unknown := {x.dtype, q.dtype, primitive.out_aval.dtype} - _DTYPES:
        raise Declined(f"there is no kernel for {unknown.pop()}")
    asked = set(precision if isinstance(precision, tuple) else [precision])
    asked = asked - {None} or {jax.config.jax_default_matmul_precision}  # type: ignore[attr-defined]
    is_short = x.dtype == q.dtype != jnp.float32
    if not is_short and not asked <= _REDUCED:
        raise Declined("it asks for more precision than the kernel's 16 bits")


_REDUCED = {None, lax.Precision.DEFAULT, lax.Precision.HIGH, "default", "high"}
_REDUCED |= {"bfloat16", "bfloat16_3x", "tensorfloat32"}


def _is_distributed(ty: hijax.ShapedArray | QArrayTy) -> bool:
    meshes = ty.sharding.mesh, jax.sharding.get_abstract_mesh()
    is_automatic = any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)
    return is_automatic or any(ty.sharding.spec.partitions)


def _plan(
    x: Type,
    q: QArrayTy,
    stacked: Sequence[int],
    contracted: Sequence[int],
    rows: int,
    runs: int,
    chip: Chip,
) -> Plan:
    if rows > _tiling.most_rows(chip):
        raise Declined(f"with {rows} rows, XLA's own dot should be faster")
    matrices = _weights.matrices_of(q, stacked, contracted)
    tiling = _tiling.tile(matrices, q.bits, (x.dtype, q.dtype), rows, runs, chip)
    return Plan(q, tuple(stacked), tuple(contracted), x.dtype, tiling)
