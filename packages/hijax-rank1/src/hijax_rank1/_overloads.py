"""What `lift` and the operators do with a structured matrix: one rule for each operation."""

import functools
from types import NotImplementedType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax
from jax.typing import ArrayLike

import hijax
from hijax import operations
from hijax_rank1 import _algebra, _norms, _systems
from hijax_rank1._parts import Shifted, Structured, is_shifted, is_structured
from hijax_rank1._products import Operand, product_p
from hijax_rank1._ranges import keeps_range, working_dtype
from hijax_rank1._types import MatrixTy, is_factored, is_sharded

Result: TypeAlias = Structured | jax.Array | NotImplementedType

structured = functools.partial(hijax.overload, MatrixTy, traced=True)
shifted = functools.partial(hijax.overload, Shifted, traced=True)


def _is_split(*operands: Operand) -> bool:
    return is_sharded(*map(jax.typeof, operands))


def _is_split_sum(*operands: Operand) -> bool:
    """Whether there is a sharded operand beside a type that cannot follow one."""
    return any(is_structured(x) and not is_factored(x) for x in operands) and _is_split(*operands)


@structured(operations.Dot)
def dot(op: operations.Dot, left: Operand, right: Operand) -> Result:
    types = jax.typeof(left), jax.typeof(right)
    dtype = op.result_type(*types).dtype
    is_known = all(is_structured(ty) or isinstance(ty, hijax.ShapedArray) for ty in types)
    if not is_known or not jnp.issubdtype(dtype, jnp.inexact) or _is_split_sum(left, right):
        return NotImplemented
    matrix, factor = (left, right) if left.ndim > right.ndim else (right, left)
    if is_structured(matrix) and left.dtype == right.dtype == dtype and not op.out_sharding:
        if not factor.ndim:
            return _algebra.scale(matrix, factor)
        # One number for each matrix, as in the gradient of a stack's determinants.
        is_for_each = op.batch == (tuple(range(matrix.ndim - 2)),) * 2 and not is_structured(factor)
        if is_for_each and factor.ndim == matrix.ndim - 2 and not _is_split(left, right):
            return _scaled(matrix, factor[..., None, None])
    # A diagonal or a selection needs an axis to be summed over, and two of them need both in common.
    sums = [side for side, ty in enumerate(types) if is_structured(ty) and not is_factored(ty)]
    if any(max(op.contracting[side], default=-1) < types[side].ndim - 2 for side in sums):
        return NotImplemented
    if len(sums) == 2 and not _pairs_matrix_axes(op, left.ndim, right.ndim):
        return NotImplemented
    return product_p(left, right, dot=op)


def _pairs_matrix_axes(op: operations.Dot, left_ndim: int, right_ndim: int) -> bool:
    pairs = zip(op.contracting[0] + op.batch[0], op.contracting[1] + op.batch[1])
    return sum(a >= left_ndim - 2 and b >= right_ndim - 2 for a, b in pairs) == 2


@structured(operations.Transpose)
def transpose(op: operations.Transpose, a: Structured) -> Result:
    *batch, rows, columns = op.permutation
    if (rows, columns) != (a.ndim - 1, a.ndim - 2):
        return NotImplemented
    return _algebra.transpose(a).transpose((*batch, columns, rows))


@structured(operations.Cast)
def cast(op: operations.Cast, a: Structured) -> Result:
    if not keeps_range(a.dtype, op.dtype):
        return NotImplemented
    # Several terms may cancel, and then rounding each of them would lose the matrix.
    is_one_term = is_factored(a) and jax.typeof(a).rank <= 1
    if not is_one_term and jnp.finfo(op.dtype).nmant < jnp.finfo(a.dtype).nmant:
        return NotImplemented
    return _algebra.cast(a, dtype=jnp.dtype(op.dtype))


@structured(operations.Scale)
def scale(_: operations.Scale, a: Structured, factor: jax.Array) -> Result:
    return _algebra.scale(a, factor)


@structured(operations.ScaleAxis)
def scale_axis(op: operations.ScaleAxis, a: Structured, vector: jax.Array) -> Result:
    return _scaled(a, lax.expand_dims(vector, [n for n in range(a.ndim) if n != op.axis]))


@structured(operations.Elementwise)
def scale_each_matrix(op: operations.Elementwise, *operands: jax.Array) -> Result:
    """A scaling of rows or columns that differs along the batch axes."""
    if op.name != "mul":
        return NotImplemented
    a, factor = operands if is_structured(operands[0]) else operands[::-1]
    is_array = isinstance(jax.typeof(factor), hijax.ShapedArray)
    if not is_structured(a) or not is_array or factor.dtype != a.dtype:
        return NotImplemented
    fits = factor.ndim == a.ndim and jnp.broadcast_shapes(a.shape, factor.shape) == a.shape
    return _scaled(a, factor) if fits and 1 in factor.shape[-2:] else NotImplemented


def _scaled(a: Structured, factor: jax.Array) -> Result:
    """`a * factor`, which has as many axes, and is constant along the rows or along the columns."""
    if _is_split(a, factor):
        return NotImplemented
    if factor.shape[-1] == 1:
        return _algebra.scale(a, jnp.broadcast_to(factor[..., 0], a.shape[:-1]))
    columns = jnp.broadcast_to(factor[..., 0, :], (*a.shape[:-2], a.shape[-1]))
    return _algebra.transpose(_algebra.scale(_algebra.transpose(a), columns))


@structured(operations.Add)
def add(_: operations.Add, a: Operand, b: Operand) -> Result:
    if not (is_structured(a) and is_structured(b)) or _is_split_sum(a, b):
        return NotImplemented
    # The factors are concatenated, so they must be sharded alike, and not along the rank.
    first, second = types = jax.typeof(a), jax.typeof(b)
    ranks = [ty.components[0].sharding.spec.partitions[a.ndim - 1 :] for ty in types]
    if first.sharding.spec.partitions != second.sharding.spec.partitions or any(map(any, ranks)):
        return NotImplemented
    return _algebra.add(a, b)


@structured(operations.AddDiagonal)
def add_diagonal(_: operations.AddDiagonal, a: Structured, entries: jax.Array) -> Result:
    return NotImplemented if _is_split(a, entries) else _algebra.add_diagonal(a, entries)


@structured(operations.Slice)
def slice_(op: operations.Slice, a: Structured) -> Result:
    *_, rows, columns = zip(op.start, op.stop, op.step)
    if _is_split(a) or not (is_factored(a) or (is_shifted(a) and rows == columns)):
        return NotImplemented
    return _algebra.slice_(a, cut=op)


@structured(operations.Take)
def take(op: operations.Take, a: Structured, indices: jax.Array) -> Result:
    if _is_split(a) or not is_factored(a) or op.axis < a.ndim - 2:
        return NotImplemented
    return _algebra.take(a, indices, axis=op.axis - a.ndim)


@structured(operations.Reduce)
def sum_(op: operations.Reduce, a: Structured) -> Result:
    """A product with ones along one of the matrix's axes, then an ordinary sum over any others."""
    if op.name != "sum" or max(op.axes, default=-1) < a.ndim - 2 or _is_split(a):
        return NotImplemented
    *others, last = sorted(op.axes)
    along = operations.Dot(((last,), (0,)), dtype=working_dtype(a.dtype), precision="highest")
    return product_p(a, jnp.ones(a.shape[last], a.dtype), dot=along).sum(others).astype(a.dtype)


@structured((jnp.diag, jnp.diagonal))
def diagonal_of_one(a: Structured) -> Result:
    return diagonal(a) if a.ndim == 2 else NotImplemented


@structured(jnp.linalg.diagonal)
def diagonal(a: Structured) -> Result:
    return NotImplemented if _is_split(a) else _norms.diagonal_p(a)


# The offset is traced if it is given, as `a.trace()` and `jnp.linalg.trace` do. For one
# matrix, plain `jnp.trace` is the same program.
@structured(
    (lambda a: jnp.trace(a, axis1=-2, axis2=-1), lambda a, offset: jnp.trace(a, offset, -2, -1))
)
def trace(a: Structured, offset: ArrayLike = 0) -> Result:
    if _is_split(a) or isinstance(offset, jax.core.Tracer) or offset != 0:
        return NotImplemented
    return _norms.diagonal_p(a).sum(-1)


@structured(
    (
        jnp.linalg.matrix_norm,
        functools.partial(jnp.linalg.norm, ord="fro"),
        functools.partial(jnp.linalg.norm, axis=(-2, -1)),
        functools.partial(jnp.linalg.norm, ord="fro", axis=(-2, -1)),
    )
)
def norm_of_each(a: Structured) -> Result:
    if (is_factored(a) or is_shifted(a)) and not _is_split(a):
        return _norms.norm_p(a)
    return NotImplemented


@structured(jnp.linalg.norm)
def norm_of_all(a: Structured) -> Result:
    norms = norm_of_each(a)
    if not isinstance(norms, jax.Array) or not norms.ndim:
        return norms
    return _norms.length(norms.ravel()).astype(a.dtype)


def _no_diagonal(a: Shifted) -> jax.Array:
    return jnp.zeros(a.shape[:-1], a.dtype)


@shifted((jnp.linalg.solve, jax.scipy.linalg.solve))
def solve(a: Operand, b: jax.Array) -> Result:
    if not is_shifted(a) or not isinstance(jax.typeof(b), hijax.ShapedArray) or _is_split(a, b):
        return NotImplemented
    if jnp.iscomplexobj(b) or jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]) != a.shape[:-2]:
        return NotImplemented
    return _systems.solve_any(0, a, b)


@shifted(jnp.linalg.slogdet)
def slogdet(a: Shifted) -> tuple[jax.Array, jax.Array] | NotImplementedType:
    return NotImplemented if _is_split(a) else _systems.slogdet_p(_no_diagonal(a), a)


@shifted(jnp.linalg.det)
def det(a: Shifted) -> Result:
    if _is_split(a):
        return NotImplemented
    sign, size = _systems.slogdet_p(_no_diagonal(a), a)
    return sign * jnp.exp(size)


@shifted(jnp.linalg.inv)
def inv(a: Shifted) -> Result:
    return NotImplemented if _is_split(a) else _systems.inverse_p(_no_diagonal(a), a)
