"""Linear systems, by SciPy's SuperLU on the host."""

import warnings
from collections.abc import Sequence
from types import NotImplementedType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array

import hijax
from hijax.typing import AxisData
from hijax_sparse import _host
from hijax_sparse._bilinear import product
from hijax_sparse._entries import accumulator, dense, each_matrix
from hijax_sparse._joins import are_blocks
from hijax_sparse._type import SparseMatrix, entries_of, is_sparse

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def _solve_stack(
    values: np.ndarray, rows: np.ndarray, cols: np.ndarray, b: np.ndarray
) -> np.ndarray:
    # As with a dense solve, a matrix that is not finite gives NaN.
    x, size = np.full_like(b, np.nan), b.shape[-2]
    for at in np.ndindex(b.shape[:-2]):
        if b[at].size and np.isfinite(values[at]).all():
            a = _host.csr(values[at].astype(_host.wide(b.dtype)), rows[at], cols[at], (size, size))
            x[at] = _solve_one(a, b[at])
    return x


def _solve_one(a: "csr_array", b: np.ndarray) -> np.ndarray:
    import scipy.linalg
    from scipy.sparse.linalg import LinearOperator, onenormest, splu

    # Scale each row and column to about 1, so that the units of neither look like singularity.
    coo = a.tocoo()
    coo.eliminate_zeros()
    scales = []
    for name, index in zip(("row", "column"), coo.coords):
        largest = np.zeros(a.shape[0])
        np.maximum.at(largest, index, np.abs(coo.data))
        if not largest.all():
            raise _singular(f"{name} {largest.argmin()} is zero")
        scales.append(np.ldexp(1.0, -np.frexp(largest)[1]))
        coo.data = coo.data * scales[-1][index]
    try:
        lu = splu(coo.tocsc())
    except RuntimeError as error:
        raise _singular(f'SuperLU says "{error}"') from None
    # Rounding usually leaves a tiny pivot in place of a zero, and SuperLU then says nothing.
    inverse = LinearOperator(a.shape, lu.solve, lambda x: lu.solve(x, "H"), dtype=a.dtype)
    condition = np.bincount(coo.col, np.abs(coo.data)).max() * onenormest(inverse, t=1)
    if not condition * np.finfo(a.dtype).eps < 1:
        raise _singular(f"its condition number is about {condition:.0e}")
    if condition * np.finfo(b.dtype).eps > 1:
        warnings.warn(
            f"The sparse matrix has a condition number of about {condition:.0e}. If its entries were "
            f"rounded to {b.dtype}, it may be singular and the solution meaningless. Use 64 bits.",
            scipy.linalg.LinAlgWarning,
            stacklevel=1,
        )
    return scales[1][:, None] * lu.solve(scales[0][:, None] * b.astype(a.dtype))


def _singular(reason: str) -> np.linalg.LinAlgError:
    return np.linalg.LinAlgError(
        f"The sparse matrix is singular: {reason}. A Laplacian, for example, needs a boundary "
        "condition or a small multiple of the identity."
    )


@hijax.primitive(name="sparse_solve")
def solve_p(values: Array, rows: Array, cols: Array, b: Array) -> Array:
    """The solution for each column of `b`, which has the matrix's batch axes."""
    like = jax.ShapeDtypeStruct(b.shape, b.dtype)
    return _host.call(lambda *fields: [_solve_stack(*fields)], [like], values, rows, cols, b)[0]


def _by_values(dot: Array, x: Array, values: Array, rows: Array, cols: Array, b: Array) -> Array:
    # A x = b, so dx = A^-1 (db - dA x).
    times = each_matrix(lambda *operands: product(*operands, size=x.shape[-2]), rows)
    return solve_p(values, rows, cols, -times(dot, rows, cols, x))


solve_p.defjvps(
    _by_values, None, None, lambda dot, _, values, rows, cols, b: solve_p(values, rows, cols, dot)
)


@solve_p.deftranspose
def _(cotangent: Array, values: Array, rows: Array, cols: Array, b: hijax.GradAccum) -> None:
    b.accum(solve_p(values, cols, rows, hijax.instantiate_zeros(cotangent)))


@solve_p.defbatch
def _(axis_data: AxisData, args: Sequence[Array], dims: Sequence[int | None]) -> tuple[Array, int]:
    if all(dim is None for dim in dims[:3]) and axis_data.explicit_mesh_axis is None:
        # More right-hand sides are more columns, which share one factorization.
        b = jnp.moveaxis(args[3], dims[3] or 0, -1)
        values, rows, cols = args[:3]
        x = solve_p(values, rows, cols, jax.lax.collapse(b, b.ndim - 2))
        return x.reshape(b.shape), b.ndim - 1
    return _host.stacking(solve_p)(axis_data, args, dims)


@hijax.overload(SparseMatrix, (jnp.linalg.solve, jax.scipy.linalg.solve))
def solve(a: SparseMatrix | Array, b: SparseMatrix | Array) -> Array | NotImplementedType:
    if not (is_sparse(a) and are_blocks(a, b)):
        return NotImplemented
    if is_sparse(b):  # The solution is dense, and as large.
        b = dense(entries_of(b), b.m, b.n)
    dtype = jax.eval_shape(
        jnp.linalg.solve, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (a, b))
    ).dtype
    (values, rows, cols), wide = entries_of(a), accumulator(dtype)
    columns = jnp.asarray(b[:, None] if b.ndim == 1 else b, wide)
    if a.ndim == 2 and b.ndim > 2:
        side_by_side = jnp.moveaxis(columns, -2, 0)
        x = solve_p(values.astype(wide), rows, cols, jax.lax.collapse(side_by_side, 1))
        return jnp.moveaxis(x.reshape(side_by_side.shape), 0, -2).astype(dtype)
    batch = jnp.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    fields = (jnp.broadcast_to(x, (*batch, a.capacity)) for x in (values.astype(wide), rows, cols))
    values, rows, cols = fields
    columns = jnp.broadcast_to(columns, (*batch, *columns.shape[-2:]))
    x = solve_p(values, rows, cols, columns).astype(dtype)
    return x[..., 0] if b.ndim == 1 else x
