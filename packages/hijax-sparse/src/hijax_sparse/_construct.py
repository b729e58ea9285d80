"""Making a `SparseMatrix`. Known indices give one with no room to spare, and traced ones are padded."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import hijax
from hijax_sparse import _host, _search
from hijax_sparse._bilinear import summed
from hijax_sparse._entries import LARGEST, accumulator, each_matrix
from hijax_sparse._type import SparseMatrix, SparseMatrixTy

if TYPE_CHECKING:
    import scipy.sparse
    from jax.experimental.sparse import BCOO, BCSR

Vectors = Array | np.ndarray


def sparse(
    matrix: "ArrayLike | SparseMatrix | scipy.sparse.sparray | scipy.sparse.spmatrix | BCOO | BCSR",
) -> SparseMatrix:
    """The nonzero entries of a dense array, or the stored entries of a sparse one.

    A zero that a sparse format stores is kept, and can be trained.

    Args:
        matrix: An array, a SciPy array or matrix in any format, a `BCOO`, a `BCSR`, or a
            `SparseMatrix`, which is sorted and loses the room that it does not need. Axes before
            the last two are batch axes. A dense array cannot be traced.
    """
    import scipy.sparse
    from jax.experimental.sparse import BCOO, BCSR

    matrix = hijax.unlift(matrix, SparseMatrix)
    if isinstance(matrix, SparseMatrix):
        values, rows, cols = hijax.unpack(matrix)
        return _from_padded(values, rows, cols, matrix.shape)
    if isinstance(matrix, BCOO | BCSR):
        return _from_bcoo(matrix if isinstance(matrix, BCOO) else matrix.to_bcoo())
    if isinstance(matrix, scipy.sparse.sparray | scipy.sparse.spmatrix):
        coo = matrix.tocoo()
        return _from_entries(coo.coords, coo.data, checked_shape(coo.shape))
    if isinstance(matrix, jax.core.Tracer):
        if isinstance(jax.typeof(matrix), SparseMatrixTy):
            return cast(SparseMatrix, matrix)
        raise TypeError(
            f"The nonzero entries of a traced {jax.typeof(matrix).str_short()} are not known. Call "
            "`sparse` outside the transformation, or `from_coo(rows, cols, x[rows, cols], x.shape)`."
        )
    dense = np.asarray(matrix)
    _check_numbers("sparse takes an array or a sparse matrix", dense)
    shape, indices = checked_shape(dense.shape), np.nonzero(dense)
    return _from_entries(indices, dense[indices], shape)


def from_coo(
    rows: ArrayLike, cols: ArrayLike, values: ArrayLike, shape: Sequence[int]
) -> SparseMatrix:
    """The matrix with `values[e]` at `rows[e], cols[e]`, in any order. Duplicates are summed.

    Any of the three may be traced. An index that is negative or too large raises an `IndexError`.
    For a traced index, the error comes at run time.

    Args:
        rows: Integers, of shape `[..., entries]`.
        cols: Likewise.
        values: Likewise. The leading axes of the three broadcast, and are batch axes.
        shape: The number of rows and of columns, after the batch axes if you wish.
    """
    shape = checked_shape(shape)
    given = {"rows": rows, "cols": cols, "values": values}
    arrays = {name: _as_array(x) for name, x in given.items()}
    shapes = ", ".join(f"{name} has shape {x.shape}" for name, x in arrays.items())
    if len({x.shape[-1:] for x in arrays.values()}) > 1 or not arrays["rows"].ndim:
        raise ValueError(f"rows, cols and values must be vectors of one length, but {shapes}.")
    _check_numbers("values must be numbers", arrays["values"])
    try:
        batch = np.broadcast_shapes(shape[:-2], *(x.shape[:-1] for x in arrays.values()))
    except ValueError:
        batch = None
    if batch is None or shape[:-2] not in ((), batch):
        raise ValueError(f"The batch axes disagree: shape is {shape}, {shapes}.")
    indices = [_in_range(name, arrays[name], n) for name, n in zip(("rows", "cols"), shape[-2:])]
    return _from_padded(arrays["values"], indices[0], indices[1], (*batch, *shape[-2:]))


def _as_array(x: ArrayLike) -> Vectors:
    """A NumPy array, unless `x` is or holds a tracer."""
    try:
        return np.asarray(x)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(x)


def _check_numbers(requirement: str, x: Vectors) -> None:
    if not jnp.issubdtype(x.dtype, jnp.number) and x.dtype != bool:
        raise TypeError(f"{requirement}, but got something of dtype {x.dtype}.")


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"The shape must be a sequence of integers, not {shape!r}.") from None
    if len(sizes) < 2 or not all(0 <= size <= LARGEST for size in sizes):
        raise ValueError(
            f"A SparseMatrix has two or more axes, of sizes from 0 to {LARGEST}, but the shape is "
            f"{sizes}."
        )
    return sizes


def _in_range(name: str, index: Vectors, size: int) -> Vectors:
    """The indices as int32, once they are known to be below `size`."""
    if index.size and not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, but has dtype {index.dtype}.")

    def refuse(index: np.ndarray) -> None:
        wrong = np.argwhere((index < 0) | (index >= size))[0]
        kind = "rows" if name == "rows" else "columns"
        raise IndexError(
            f"{name}{wrong.tolist()} is {index[tuple(wrong)]}, which is out of range for a "
            f"matrix of {size} {kind}. Indices count from 0."
        )

    narrow = cast(Array, index.astype(np.int32))
    is_wrong = (narrow < 0) | (narrow >= size) | (narrow.astype(index.dtype) != index)
    return _host.checked(narrow, is_wrong, refuse, cast(Array, index))


def _from_bcoo(matrix: "BCOO") -> SparseMatrix:
    from jax.experimental.sparse import bcoo_update_layout

    shape = checked_shape(matrix.shape)
    if matrix.n_dense or matrix.n_sparse != 2:
        matrix = bcoo_update_layout(matrix, n_batch=len(shape) - 2, n_dense=0, on_inefficient=None)
    indices = _as_array(matrix.indices)
    # A BCOO counts a negative index from the end, and takes one that is out of range as padding.
    xp = np if isinstance(indices, np.ndarray) else jnp
    wrapped = lambda i, size: xp.where(i < 0, i + size, i)
    rows, cols = (wrapped(indices[..., n].astype(int), shape[n - 2]) for n in (0, 1))
    return _from_padded(matrix.data, rows, cols, shape)


def _from_padded(
    values: Vectors, rows: Vectors, cols: Vectors, shape: tuple[int, ...]
) -> SparseMatrix:
    """From arrays that broadcast to `[..., entries]`. An index that is out of range is padding."""
    values, rows, cols = map(_as_array, (values, rows, cols))
    *batch, m, n = shape
    full = (*batch, values.shape[-1])
    is_known = isinstance(rows, np.ndarray) and isinstance(cols, np.ndarray)
    rows, cols = ((np if is_known else jnp).broadcast_to(x, full) for x in (rows, cols))
    values = (np if isinstance(values, np.ndarray) else jnp).broadcast_to(values, full)
    keep = (rows >= 0) & (rows < m) & (cols >= 0) & (cols < n)
    if not is_known:
        rows, cols = (
            jnp.where(keep, x, size).astype(jnp.int32) for x, size in ((rows, m), (cols, n))
        )
        return summing_duplicates(jnp.asarray(values), rows, cols, m, n)
    kept = np.nonzero(keep)
    return _from_entries((*kept[:-1], rows[kept], cols[kept]), values[kept], shape)


def _from_entries(
    indices: Sequence[Vectors], values: Vectors, shape: tuple[int, ...]
) -> SparseMatrix:
    """From vectors, with one of known indices for each axis."""
    *batch, m, n = shape
    count = math.prod(batch)
    matrices = np.ravel_multi_index(indices[:-2], batch) if batch else np.zeros(len(values), int)
    places = np.asarray(indices[-2], np.int64) * n + np.asarray(indices[-1], np.int64)
    order = np.lexsort((places, matrices))
    matrices, places = matrices[order], places[order]
    is_first = (np.diff(places, prepend=-1) != 0) | (np.diff(matrices, prepend=-1) != 0)
    sizes = np.bincount(matrices[is_first], minlength=count)
    slots = np.cumsum(is_first) - 1 - (np.cumsum(sizes) - sizes)[matrices]

    room = (count, int(sizes.max(initial=0)))
    rows, cols = np.full(room, m, np.int32), np.full(room, n, np.int32)
    rows[matrices, slots], cols[matrices, slots] = np.divmod(places, max(n, 1))
    sums: Vectors
    if isinstance(values, np.ndarray):
        sums = np.zeros(room, _host.wide(accumulator(values.dtype)))
        np.add.at(sums, (matrices, slots), values[order].astype(sums.dtype))
        sums = sums.astype(values.dtype)
    else:
        targets = jnp.asarray(matrices * room[1] + slots, jnp.int32)
        sums = summed(values[order], targets, math.prod(room))
    components = (jnp.asarray(x.reshape(*batch, room[1])) for x in (sums, rows, cols))
    return hijax.pack(SparseMatrix, *components, m=m, n=n)


def summing_duplicates(values: Array, rows: Array, cols: Array, m: int, n: int) -> SparseMatrix:
    """From traced entries and padding. The room of each duplicate becomes padding."""

    def one(values: Array, rows: Array, cols: Array) -> tuple[Array, Array, Array]:
        rows, cols, origin = _search.in_order(rows, cols)
        is_new = (rows[1:] != rows[:-1]) | (cols[1:] != cols[:-1])
        slots = jnp.cumulative_sum(is_new, dtype=jnp.int32, include_initial=True)
        slots = jnp.where(rows < m, slots, len(rows))
        return (
            summed(values[origin], slots, len(rows)),
            jnp.full_like(rows, m).at[slots].set(rows, mode="drop"),
            jnp.full_like(cols, n).at[slots].set(cols, mode="drop"),
        )

    if values.shape[-1]:
        values, rows, cols = each_matrix(one, rows)(values, rows, cols)
    return hijax.pack(SparseMatrix, values, rows, cols, m=m, n=n)
