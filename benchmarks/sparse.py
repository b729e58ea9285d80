"""Sparse operations and gradients, beside SciPy and JAX's `BCOO` and `BCSR`.

Run alone, it times only the algebra: `python benchmarks/sparse.py [ROWS]`.
"""

import functools
import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental.sparse import BCOO, BCSR, sparsify
from jax.experimental.sparse.linalg import spsolve
from timing import interleaved, table

import hijax
from hijax_sparse import matmul, sparse

ENTRIES_A_ROW = 10
# For each number of rows and columns, how many rounds to time.
ROUNDS = {200_000: 9, 2_000_000: 3}
NAMES = ["hijax", "SciPy", "BCOO", "BCSR"]
# A contender is left out if XLA would take more scratch memory than this.
MOST_BYTES = 6 << 30

Contenders = dict[str, Callable[[], Any]]


def random_matrix(size: int) -> scipy.sparse.csr_array:
    random = np.random.default_rng(0)
    places = random.integers(size, size=(2, ENTRIES_A_ROW * size), dtype=np.int32)
    values = random.standard_normal(places.shape[1], np.float32)
    return scipy.sparse.coo_array((values, tuple(places)), shape=(size, size)).tocsr()


def in_jax(matrix: scipy.sparse.csr_array) -> dict[str, tuple[Any, jax.Array, Callable[..., Any]]]:
    """For each library: the matrix, its values, and how to give it other values."""
    ours, coo, csr = sparse(matrix), BCOO.from_scipy_sparse(matrix), BCSR.from_scipy_sparse(matrix)
    options = {"shape": matrix.shape, "indices_sorted": True, "unique_indices": True}
    with_coo = lambda a, values: BCOO((values, a.indices), **options)
    with_csr = lambda a, values: BCSR((values, a.indices, a.indptr), **options)
    return {
        "hijax": (ours, ours.values, lambda a, values: a.with_values(values)),
        "BCOO": (with_coo(coo, coo.data), coo.data, with_coo),
        "BCSR": (with_csr(csr, csr.data), csr.data, with_csr),
    }


def compiled(name: str, f: Callable[..., Any], *args: Any) -> Contenders:
    run = (hijax.jit if name == "hijax" else jax.jit)(f)
    scratch = run.lower(*args).compile().memory_analysis().temp_size_in_bytes
    return {name: lambda: run(*args)} if scratch <= MOST_BYTES else {}


def milliseconds(contenders: Contenders, rounds: int) -> list[str]:
    first, *others = (jax.tree.leaves(run()) for run in contenders.values())
    for results in others:
        for expected, actual in zip(first, results, strict=True):
            np.testing.assert_allclose(actual[:10_000], expected[:10_000], rtol=1e-3, atol=1e-2)
    del first, others
    seconds = interleaved(contenders, rounds, settle=True)
    return [f"{1e3 * seconds[name]:.1f}" if name in seconds else "-" for name in NAMES]


def products(rounds: dict[int, int] = ROUNDS) -> str:
    rows = []
    for size, count in rounds.items():
        matrix = random_matrix(size)
        matrices = in_jax(matrix)
        for label, shape in {"a vector": (size,), "64 columns": (size, 64)}.items():
            host = np.random.default_rng(1).standard_normal(shape, np.float32)
            x = jnp.asarray(host)
            found: Contenders = {"SciPy": lambda matrix=matrix, host=host: matrix @ host}
            gradients: Contenders = {}
            for name, (a, values, rebuild) in matrices.items():
                loss = lambda values, x, a, rebuild=rebuild: jnp.sum((rebuild(a, values) @ x) ** 2)
                found |= compiled(name, lambda a, x: a @ x, a, x)
                gradients |= compiled(name, jax.grad(loss, (0, 1)), values, x, a)
            rows.append([f"{size:,}", f"Product with {label}", *milliseconds(found, count)])
            rows.append([f"{size:,}", f"Gradient with {label}", *milliseconds(gradients, count)])
    return (
        f"Milliseconds, for a square float32 matrix with {ENTRIES_A_ROW} entries a row on average.\n\n"
        + table(["Rows", "", *NAMES], rows)
    )


def laplacian(side: int) -> scipy.sparse.csr_array:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line).astype(np.float32).tocsr()


class Operation(NamedTuple):
    """One piece of work, as each library's user writes it. `in_jax` is None if JAX has no way."""

    operands: tuple[Any, ...]
    ours: Callable[..., Any]
    in_scipy: Callable[..., Any]
    in_jax: Callable[..., Any] | None = None


def operations(size: int) -> dict[str, Operation]:
    a, grid = random_matrix(size), laplacian(int(size**0.5) // 2)
    b, small, mesh = a.T.tocsr(), a[: size // 10, : size // 10], laplacian(int(size**0.5))
    d, tile = np.linspace(1, 2, size, dtype=np.float32), laplacian(4)
    rows, cols = np.random.default_rng(2).integers(size, size=(2, 1000), dtype=np.int32)
    diagonal, exact = scipy.sparse.diags_array, (mesh @ mesh).nnz

    def written(a: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        a = a.copy()
        with warnings.catch_warnings(action="ignore"):
            a[rows, cols] = 1
        return a

    def solved(a: BCOO, b: jax.Array) -> jax.Array:
        csr = BCSR.from_bcoo(a)
        return spsolve(csr.data, csr.indices, csr.indptr, b)

    across, down = (lambda a, b: jnp.hstack([a, b])), lambda a, b: jnp.vstack([a, b])
    blocks = lambda a, b: jnp.block([[a, b], [b, a]])
    return {
        "`a @ a`, a grid's Laplacian": Operation((mesh,), lambda a: a @ a, lambda a: a @ a),
        "The same, with its exact capacity": Operation(
            (mesh,), lambda a: matmul(a, a, capacity=exact), lambda a: a @ a
        ),
        "`diag(d) @ a @ diag(d)`": Operation(
            (a, d),
            lambda a, d: jnp.diag(d) @ a @ jnp.diag(d),
            lambda a, d: diagonal(d) @ a @ diagonal(d),
            lambda a, d: a * d[:, None] * d[None, :],
        ),
        "`solve`, a quarter as many rows": Operation(
            (grid, d[: grid.shape[0]]), jnp.linalg.solve, scipy.sparse.linalg.spsolve, solved
        ),
        "`max` of each row": Operation((a,), lambda a: a.max(1), lambda a: a.max(1).toarray()),
        "`min` of each column": Operation((a,), lambda a: a.min(0), lambda a: a.min(0).toarray()),
        "`any` of each row": Operation((a,), lambda a: a.any(1), lambda a: a.count_nonzero(1) > 0),
        "`relu`": Operation((a,), jax.nn.relu, lambda a: a.maximum(0)),
        "`hstack`": Operation(
            (a, b), across, lambda *xs: scipy.sparse.hstack(xs), sparsify(across)
        ),
        "`vstack`": Operation((a, b), down, lambda *xs: scipy.sparse.vstack(xs), sparsify(down)),
        "`block`, 2 x 2": Operation(
            (a, b),
            blocks,
            lambda a, b: scipy.sparse.block_array([[a, b], [b, a]]),
            sparsify(blocks),
        ),
        "`kron`": Operation((small, tile), jnp.kron, lambda a, b: scipy.sparse.kron(a, b, "coo")),
        "`.at[].set`, 1,000 entries": Operation((a,), lambda a: a.at[rows, cols].set(1), written),
        "`a + b`, other patterns": Operation((a, b), jnp.add, operator.add, operator.add),
    }


def algebra(size: int = 200_000, rounds: int = 5) -> str:
    rows = []
    for label, (operands, ours, in_scipy, in_jax) in operations(size).items():
        as_ = lambda convert, xs=operands: [
            convert(x) if scipy.sparse.issparse(x) else jnp.asarray(x) for x in xs
        ]
        contenders = compiled("hijax", hijax.lift(ours, strict=True), *as_(sparse))
        contenders["SciPy"] = functools.partial(in_scipy, *operands)
        if in_jax is not None:
            contenders |= compiled("BCOO", in_jax, *as_(BCOO.from_scipy_sparse))
        found, expected = contenders["hijax"](), contenders["SciPy"]()
        if scipy.sparse.issparse(expected):
            assert abs(found.tocsr() - expected).max() < 1e-3, label
        else:
            np.testing.assert_allclose(found, expected, rtol=1e-2)
        seconds = interleaved(contenders, rounds, settle=True)
        times = [f"{1e3 * seconds[name]:.1f}" if name in seconds else "-" for name in NAMES[:3]]
        rows.append([label, *times, f"{seconds['hijax'] / seconds['SciPy']:.2f}"])
    return f"Milliseconds, for matrices of {size:,} rows.\n\n" + table(
        ["Work", *NAMES[:3], "hijax / SciPy"], rows
    )


def run(rounds: dict[int, int] = ROUNDS) -> str:
    return f"{products(rounds)}\n\n{algebra(min(rounds))}"


if __name__ == "__main__":
    print(algebra(*map(int, sys.argv[1:])))
