"""Sparse matrices for JAX, in code that was written for arrays.

Each matrix has a capacity: the number of entries that it has room for. That of a result is as
follows, and at most the number of rows times columns:

- A sum of matrices with one pattern, as in `a - 0.1 * jnp.tanh(a)` or `a - 0.1 * gradient`, has
  that of `a`. Traced code knows that two matrices have one pattern only if it made one from the
  other, or both from a third. Outside a transformation, `+` and `-` compare the patterns, and leave
  at most half of a sum as padding.
- Any other sum, and a join, adds those of the operands. `kron` multiplies them.
- A write adds one for each entry written, but `a.at[rows].set(0)` adds none.
- A slice has that of the whole matrix, and a stack that of its fullest matrix.
- `a @ b` is described under `matmul`.

As in SciPy, an entry that is not stored stays zero when it meets an infinity or a NaN in a product.
It also stays zero when divided by zero, so normalizing an empty row gives no NaN. The zeros that
are not stored take part in `max`, `min`, `any` and `all`.

On a CPU, a product with 16 or more columns runs on every core if the entries are sorted along the
axis that it keeps, as they are for `a @ x` after `sparse` or `from_coo`. Other products add up
their result on one core. Floats of 16 bits are summed in float32. A row of more than about 3,000
entries is summed in two stages so that it keeps its digits, which takes an extra pass over the
entries on one core.

Some errors are raised from the host at run time: those for a traced index that is out of range, for
too small a capacity, and for a step that leaves the pattern. `jax.export` refuses a program that
has such a check.
"""

from hijax_sparse import (  # noqa: F401  They register the rules.
    _dense_products,
    _entrywise,
    _indexing,
    _joins,
    _operators,
    _reductions,
    _solving,
    _sparse_products,
    _writes,
)
from hijax_sparse._construct import from_coo, sparse
from hijax_sparse._functions import (
    block_array,
    block_diag,
    diags,
    eye,
    hstack,
    kron,
    matmul,
    spsolve,
    vstack,
)
from hijax_sparse._type import SparseMatrix, SparseMatrixTy

__all__ = [
    "SparseMatrix",
    "SparseMatrixTy",
    "block_array",
    "block_diag",
    "diags",
    "eye",
    "from_coo",
    "hstack",
    "kron",
    "matmul",
    "sparse",
    "spsolve",
    "vstack",
]
