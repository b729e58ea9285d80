"""Products with a sparse matrix and their gradients, beside SciPy and JAX's `BCOO` and `BCSR`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from timing import interleaved, table

import hijax
from hijax_sparse import sparse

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


def run(rounds: dict[int, int] = ROUNDS) -> str:
    rows = []
    for size, count in rounds.items():
        matrix = random_matrix(size)
        matrices = in_jax(matrix)
        for label, shape in {"a vector": (size,), "64 columns": (size, 64)}.items():
            host = np.random.default_rng(1).standard_normal(shape, np.float32)
            x = jnp.asarray(host)
            products: Contenders = {"SciPy": lambda matrix=matrix, host=host: matrix @ host}
            gradients: Contenders = {}
            for name, (a, values, rebuild) in matrices.items():
                loss = lambda values, x, a, rebuild=rebuild: jnp.sum((rebuild(a, values) @ x) ** 2)
                products |= compiled(name, lambda a, x: a @ x, a, x)
                gradients |= compiled(name, jax.grad(loss, (0, 1)), values, x, a)
            rows.append([f"{size:,}", f"Product with {label}", *milliseconds(products, count)])
            rows.append([f"{size:,}", f"Gradient with {label}", *milliseconds(gradients, count)])
    return (
        f"Milliseconds, for a square float32 matrix with {ENTRIES_A_ROW} entries a row on average.\n\n"
        + table(["Rows", "", *NAMES], rows)
    )
