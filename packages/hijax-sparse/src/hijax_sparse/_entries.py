"""A matrix's entries as plain arrays, and what many operations do with them.

Each array has the batch axes, then one slot for each entry. A slot that is not used is padding: its
value is zero, and its row and column are the matrix's sizes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

import hijax

P = ParamSpec("P")
R = TypeVar("R")

# Places and slots are counted in int32.
LARGEST = int(np.iinfo(np.int32).max)


class Entries(NamedTuple):
    values: Array
    rows: Array
    cols: Array

    @property
    def transposed(self) -> "Entries":
        return Entries(self.values, self.cols, self.rows)


def each_matrix(f: Callable[P, R], field: Array) -> Callable[P, R]:
    """`f`, mapped over the batch axes of the matrices that have this field."""
    return functools.reduce(lambda f, _: jax.vmap(f), field.shape[:-1], f)


def by_xla(f: Callable[..., R], like: hijax.ShapedArray, *arrays: Array) -> R:
    """`f(*arrays)`, sharded as `like`. Any axis may be sharded, and XLA plans the communication."""
    types = like, *map(jax.typeof, arrays)
    if not any(any(ty.sharding.spec.partitions) for ty in types):
        return f(*arrays)
    return jax.sharding.auto_axes(f, out_sharding=like.sharding)(*arrays)


def scattered(shape: tuple[int, ...], places: tuple[ArrayLike, ...], values: Array) -> Array:
    """Zeros, plus `values` at those of `places` that are in range. Booleans add as in NumPy."""
    zeros = jnp.zeros(shape, values.dtype)
    if not zeros.size:  # JAX cannot transpose a scatter into nothing.
        return zeros
    at = zeros.at[places]
    return (at.max if values.dtype == bool else at.add)(values, mode="drop")


def dense(entries: Entries, m: int, n: int) -> Array:
    one = lambda values, rows, cols: scattered((m, n), (rows, cols), values)
    return each_matrix(one, entries.rows)(*entries)


def masked(keep: Array, values: Array) -> Array:
    return jnp.where(keep, values, jnp.zeros((), values.dtype))


def coordinates(rows: Array, cols: Array) -> tuple[Array, ...]:
    """Each entry's index along each axis."""
    batch = (lax.broadcasted_iota(jnp.int32, rows.shape, axis) for axis in range(rows.ndim - 1))
    return *batch, rows, cols


def kept(keep: Array, entries: Entries, m: int, n: int) -> Entries:
    """The entries where `keep` holds, in an `m` x `n` matrix. The others become padding."""
    values, rows, cols = entries
    return Entries(masked(keep, values), jnp.where(keep, rows, m), jnp.where(keep, cols, n))


def is_blank(rows: Array, cols: Array) -> Array:
    """For each matrix, whether it has only the place (0, 0), as a derivative has before it is aligned."""
    return jnp.all((rows[..., :2] | cols[..., :2]) == 0, axis=-1, keepdims=True)


def without_repeats(entries: Entries, m: int, n: int) -> Entries:
    """A gradient that nothing added to is blank, and so repeats its place. Make all of it padding."""
    if entries.rows.shape[-1] < 2:
        return entries
    values, rows, cols = entries
    blank = is_blank(rows, cols)
    return Entries(values, jnp.where(blank, m, rows), jnp.where(blank, n, cols))


def joined(*pieces: Entries) -> Entries:
    """The entries of matrices of one shape, which have no place in common."""
    return Entries(*(jnp.concatenate(fields, axis=-1) for fields in zip(*pieces)))


def resized(entries: Entries, m: int, n: int, capacity: int) -> Entries:
    """The entries in the same order, in `capacity` slots, which must be enough for them."""
    values, rows, cols = entries
    if capacity >= rows.shape[-1]:
        widths = [(0, 0)] * (rows.ndim - 1) + [(0, capacity - rows.shape[-1])]
        grown = lambda x, fill: jnp.pad(x, widths, constant_values=jnp.asarray(fill, x.dtype))
        return Entries(grown(values, 0), grown(rows, m), grown(cols, n))

    def one(values: Array, rows: Array, cols: Array) -> Entries:
        slots = jnp.where(rows < m, jnp.cumsum(rows < m, dtype=jnp.int32) - 1, capacity)
        placed = lambda index, size: size + scattered((capacity,), (slots,), index - size)
        return Entries(scattered((capacity,), (slots,), values), placed(rows, m), placed(cols, n))

    return each_matrix(one, rows)(values, rows, cols)


def every_entry(x: Array) -> Entries:
    """Those of a dense array, whose zeros cannot be told from the rest while it is traced."""
    places = (lax.broadcasted_iota(jnp.int32, x.shape, x.ndim + axis) for axis in (-2, -1))
    return Entries(*(lax.collapse(field, x.ndim - 2) for field in (x, *places)))


def check_capacity(capacity: int, what: str) -> None:
    if capacity > LARGEST:
        raise ValueError(
            f"{what} needs room for {capacity:,} entries, and a SparseMatrix holds {LARGEST:,} at most."
        )


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype in which numbers of this one are summed."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32 if is_narrow else np.int32 if dtype == np.bool_ else dtype)
