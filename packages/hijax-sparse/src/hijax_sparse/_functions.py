"""Functions with the names of SciPy's. They need no `lift`, and work inside one too."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import hijax
from hijax_sparse._construct import checked_shape, from_coo, sparse
from hijax_sparse._host import are_known
from hijax_sparse._sparse_products import matmul_within, product_of
from hijax_sparse._type import SparseMatrix, checked_capacity

if TYPE_CHECKING:
    import scipy.sparse

Matrix: TypeAlias = "ArrayLike | SparseMatrix | scipy.sparse.sparray | scipy.sparse.spmatrix"


def _as_sparse(x: Matrix) -> SparseMatrix:
    """A tracer stays as it is. Inside `lift` it may stand for a sparse matrix, and rules take arrays."""
    return cast(SparseMatrix, x) if isinstance(x, SparseMatrix | jax.core.Tracer) else sparse(x)


def eye(m: int, n: int | None = None, *, k: int = 0, dtype: DTypeLike = float) -> SparseMatrix:
    """The `m` x `n` matrix with ones on the diagonal that is `k` above the main one."""
    return diags(np.ones((), jax.dtypes.canonicalize_dtype(dtype)), k, (m, m if n is None else n))


def diags(
    diagonals: ArrayLike | Sequence[ArrayLike],
    offsets: int | Sequence[int] = 0,
    shape: tuple[int, int] | None = None,
) -> SparseMatrix:
    """The matrix with these diagonals, which may be traced.

    Args:
        diagonals: For each offset, a vector as long as that diagonal, or a scalar to fill it.
        offsets: How far each is above the main diagonal. With one integer, give one diagonal.
        shape: The default is the square that the first diagonal fits.
    """
    is_one = np.ndim(offsets) == 0
    shifts = list(map(operator.index, np.atleast_1d(offsets)))
    vectors = [jnp.asarray(x) for x in ([diagonals] if is_one else diagonals)]  # type: ignore[union-attr]
    if len(vectors) != len(shifts) or not vectors:
        raise ValueError(f"diags got {len(vectors)} diagonals for the offsets {shifts}.")
    if shape is None and not vectors[0].ndim:
        raise ValueError("diags needs a `shape` if the first diagonal is a scalar.")
    m, n = checked_shape((len(vectors[0]) + abs(shifts[0]),) * 2 if shape is None else shape)
    rows = [np.arange(max(-k, 0), min(m, n - k)) for k in shifts]
    for vector, k, own in zip(vectors, shifts, rows):
        if vector.shape not in ((), (1,), own.shape):
            raise ValueError(
                f"The diagonal at offset {k} of a {m} x {n} matrix has {len(own)} entries, but diags "
                f"got an array of shape {vector.shape}."
            )
    values = jnp.concatenate([jnp.broadcast_to(x, own.shape) for x, own in zip(vectors, rows)])
    cols = [own + k for own, k in zip(rows, shifts)]
    return from_coo(np.concatenate(rows), np.concatenate(cols), values, (m, n))


def _lifted(f: Callable[..., Array]) -> Callable[..., SparseMatrix]:
    return cast(Callable[..., SparseMatrix], hijax.lift(f))


def hstack(blocks: Sequence[Matrix]) -> SparseMatrix:
    """The matrices side by side."""
    return _lifted(jnp.concatenate)(list(map(_as_sparse, blocks)), axis=-1)


def vstack(blocks: Sequence[Matrix]) -> SparseMatrix:
    """The matrices one above the other."""
    return _lifted(jnp.concatenate)(list(map(_as_sparse, blocks)), axis=-2)


def block_array(blocks: "Sequence[Sequence[Matrix | None]]") -> SparseMatrix:
    """The matrix with these rows of blocks. None stands for a block of zeros."""
    given = {
        (i, j): _as_sparse(x)
        for i, row in enumerate(blocks)
        for j, x in enumerate(row)
        if x is not None
    }
    heights = {i: x.shape[-2] for (i, _), x in given.items()}
    widths = {j: x.shape[-1] for (_, j), x in given.items()}
    if len(heights) != len(blocks) or {len(row) for row in blocks} != {len(widths)}:
        raise ValueError(
            "block_array needs rows of one length, and in each row and each column of blocks at "
            "least one that is not None."
        )
    first = next(iter(given.values()))

    def block(i: int, j: int) -> SparseMatrix:
        if (i, j) in given:
            return given[i, j]
        none = np.zeros((*first.shape[:-2], 0), first.dtype)
        return from_coo(none, none, none, (heights[i], widths[j]))

    return vstack([hstack([block(i, j) for j in sorted(widths)]) for i in sorted(heights)])


def block_diag(blocks: Sequence[Matrix]) -> SparseMatrix:
    """The matrix with these blocks along its diagonal."""
    matrices = list(map(_as_sparse, blocks))
    ends = np.cumsum([x.shape[-1] for x in matrices]).tolist()

    def widened(x: Array, end: int) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(end - x.shape[-1], ends[-1] - end)])

    return vstack([hijax.lift(widened)(x, end) for x, end in zip(matrices, ends)])


def kron(a: Matrix, b: Matrix) -> SparseMatrix:
    """The Kronecker product of two matrices."""
    return _lifted(jnp.kron)(_as_sparse(a), _as_sparse(b))


def matmul(a: Matrix, b: Matrix, *, capacity: int | None = None) -> SparseMatrix:
    """`a @ b`, for two sparse matrices, with a capacity of your choice.

    Under `lift` or `jit` the patterns are unknown. The default capacity is then enough for any
    patterns, if 65,536 entries are. Otherwise it is twice what the product would need if the
    entries were spread evenly over the rows, and at least 65,536. That is too little if a few rows
    hold many of the entries, as in a graph with hubs, and the error says so.

    Args:
        a: A matrix or a stack.
        b: Likewise. The batch axes of the two broadcast.
        capacity: How many entries the product has room for. It is an error if it has more, in
            compiled code too. The default is just what it needs outside any transformation.
    """
    a, b = _as_sparse(a), _as_sparse(b)
    if capacity is not None:
        return hijax.lift(matmul_within)(a, b, jnp.zeros((checked_capacity(capacity), 0), bool))
    is_known = all(isinstance(x, SparseMatrix) and are_known(x.rows, x.cols) for x in (a, b))
    if is_known and are_known(a.values, b.values):
        return product_of(a, b, 0, may_grow=True)
    return _lifted(jnp.matmul)(a, b)


def spsolve(a: Matrix, b: ArrayLike) -> Array:
    """The solution of `a @ x = b`, as from `jnp.linalg.solve`. A singular matrix is an error.

    SciPy's SuperLU factorizes the matrix on the host, in 64 bits. There are derivatives of every
    order, and each factorizes again. A matrix that is singular to the precision of float64 raises
    `numpy.linalg.LinAlgError`, or in compiled code JAX's own error with the same message. A float32
    matrix whose condition number exceeds about 10 million gets a warning, because rounding could
    have hidden that it is singular.
    """
    return hijax.lift(jnp.linalg.solve)(_as_sparse(a), jnp.asarray(hijax.materialize(b)))
