"""The type, and the places of its entries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

import hijax
from hijax_sparse import _search

if TYPE_CHECKING:
    import scipy.sparse
    from jax.experimental.sparse import BCOO, BCSR

F = TypeVar("F", bound=Callable[..., Any])


class SparseMatrixTy(hijax.DerivedType):
    """The type of a `SparseMatrix`, such as `sparse[6,5]{capacity=9}`."""

    @property
    def capacity(self) -> int:
        """How many entries each matrix has room for."""
        return self.components[0].shape[-1]

    def describe(self) -> hijax.Layout:
        values, rows, cols = self.components
        if not isinstance(values, hijax.ShapedArray) or not rows.dtype == cols.dtype == jnp.int32:
            raise TypeError(
                "A SparseMatrix holds an array of values and int32 rows and columns, but got "
                f"{', '.join(c.str_short() for c in self.components)}. Make one with `from_coo`."
            )
        return dataclasses.replace(super().describe(), dtype=values.dtype)

    def align_tangent(self, value: "SparseMatrix", tangent: "SparseMatrix") -> "SparseMatrix":
        """The tangent's entries at the places of the value, in whatever order it stores them."""
        moved = tangent.values
        is_twin = tangent.rows is value.rows and tangent.cols is value.cols
        if not is_twin and self.capacity and jnp.issubdtype(self.dtype, jnp.inexact):
            moved = _reordered(moved, tangent.rows, tangent.cols, value.rows, value.cols)
        return SparseMatrix(moved, value.rows, value.cols, value.m, value.n)

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        dtype = "" if self.dtype == jnp.float32 else f"{self.dtype},"
        notes = f"{{{dtype}capacity={self.capacity}}}"
        return super().str_short(short_dtypes, mesh_axis_types) + notes


@hijax.hitype("... m n", name="sparse", tangent="self", type=SparseMatrixTy)
class SparseMatrix(hijax.HiArray):
    """An `m` x `n` matrix, or a stack of them, with `values` at `rows` and `cols` and zero elsewhere.

    `sparse` and `from_coo` make one. No place occurs twice, and the entries may be in any order.
    Room that is not used is padding, which has the row `m` and the column `n`.
    """

    values: Array = hijax.component("... k")
    rows: Array = hijax.component("... k")
    cols: Array = hijax.component("... k")
    m: int
    n: int

    @property
    def capacity(self) -> int:
        """How many entries each matrix has room for."""
        return jax.typeof(self).capacity

    def materialize(self) -> Array:
        def one(values: Array, rows: Array, cols: Array) -> Array:
            return scattered((self.m, self.n), (rows, cols), values)

        return each_matrix(one, self.rows)(self.values, self.rows, self.cols)

    def with_values(self, values: ArrayLike) -> "SparseMatrix":
        """The matrix with other values at the same places."""
        _, rows, cols = hijax.unpack(self)
        return hijax.pack(SparseMatrix, jnp.asarray(values), rows, cols, m=self.m, n=self.n)

    def apply_tangent(self, tangent: "SparseMatrix", step: ArrayLike) -> "SparseMatrix":
        """The step of `hijax.apply_tangent`. What `tangent` has outside this pattern is ignored."""
        change = entries_at(tangent, self.rows, self.cols)
        return self.with_values(hijax.apply_tangent(self.values, change, step))

    def to_coo(self) -> tuple[np.ndarray, ...]:
        """NumPy vectors of the entries' indices, one for each axis, and then of their values."""
        values, rows, cols = map(np.asarray, hijax.unpack(distinct(self)))
        stored = np.nonzero(rows < self.m)
        return *stored[:-1], rows[stored], cols[stored], values[stored]

    def to_scipy(self) -> "scipy.sparse.sparray":
        """A `csr_array`, or a `coo_array` if there are batch axes."""
        import scipy.sparse

        *indices, values = self.to_coo()
        matrix = scipy.sparse.coo_array((values, tuple(indices)), shape=self.shape)
        return matrix.tocsr() if self.ndim == 2 else matrix

    def to_bcoo(self) -> "BCOO":
        """A `BCOO` with the same batch axes and padding, sorted by row. It can be traced."""
        from jax.experimental.sparse import BCOO

        values, rows, cols = hijax.unpack(self)
        rows, cols, values = lax.sort((rows, cols, values), num_keys=2)
        arrays = masked(rows < self.m, values), jnp.stack([rows, cols], axis=-1)
        return BCOO(arrays, shape=self.shape, indices_sorted=True)

    def to_bcsr(self) -> "BCSR":
        """A `BCSR` with the same batch axes and padding. It can be traced."""
        from jax.experimental.sparse import BCSR

        coo = self.to_bcoo()
        starts = lambda rows: jnp.searchsorted(rows, jnp.arange(self.m + 1, dtype=rows.dtype))
        indptr = each_matrix(starts, coo.data)(coo.indices[..., 0])
        cols = masked(coo.indices[..., 0] < self.m, coo.indices[..., 1])
        return BCSR((coo.data, cols, indptr), shape=self.shape)


def is_sparse(x: object) -> TypeGuard[SparseMatrix]:
    """Whether an operand of a rule is a `SparseMatrix`."""
    return isinstance(jax.typeof(x), SparseMatrixTy)


def is_array(x: object) -> bool:
    return isinstance(jax.typeof(x), hijax.ShapedArray)


def each_matrix(f: F, field: Array) -> F:
    """`f`, mapped over the batch axes of the matrices that have this field."""
    return functools.reduce(lambda f, _: jax.vmap(f), field.shape[:-1], f)


def by_xla(f: Callable[..., Array], like: hijax.ShapedArray, *arrays: Array) -> Array:
    """`f(*arrays)`, sharded as `like`. Any axis may be sharded, and XLA plans the communication."""
    types = like, *map(jax.typeof, arrays)
    if not any(any(ty.sharding.spec.partitions) for ty in types):
        return f(*arrays)
    return jax.sharding.auto_axes(f, out_sharding=like.sharding)(*arrays)


def scattered(shape: tuple[int, ...], places: tuple[ArrayLike, ...], values: Array) -> Array:
    """Zeros, plus `values` at those of `places` that are in range. Booleans add as in NumPy."""
    at = jnp.zeros(shape, values.dtype).at[places]
    return (at.max if values.dtype == bool else at.add)(values, mode="drop")


def masked(keep: Array, values: Array) -> Array:
    return jnp.where(keep, values, jnp.zeros((), values.dtype))


def coordinates(rows: Array, cols: Array) -> tuple[Array, ...]:
    """Each entry's index along each axis."""
    batch = (lax.broadcasted_iota(jnp.int32, rows.shape, axis) for axis in range(rows.ndim - 1))
    return *batch, rows, cols


def keeping(keep: Array, values: Array, rows: Array, cols: Array, m: int, n: int) -> SparseMatrix:
    """The matrix of the entries where `keep` holds. The others become padding."""
    rows, cols = jnp.where(keep, rows, m), jnp.where(keep, cols, n)
    return SparseMatrix(masked(keep, values), rows, cols, m, n)


def _is_blank(rows: Array, cols: Array) -> Array:
    """For each matrix, whether it has only the place (0, 0), as a derivative has before it is aligned."""
    return jnp.all((rows[..., :2] | cols[..., :2]) == 0, axis=-1, keepdims=True)


def distinct(a: SparseMatrix) -> SparseMatrix:
    """A gradient that nothing added to is blank, and so repeats its place. Make all of it padding."""
    if a.capacity < 2:
        return a
    return keeping(~_is_blank(a.rows, a.cols), a.values, a.rows, a.cols, a.m, a.n)


@jax.jit
def _reordered(values: Array, rows: Array, cols: Array, to_rows: Array, to_cols: Array) -> Array:
    stays = _is_blank(rows, cols) | ((rows == to_rows) & (cols == to_cols))

    def looked_up() -> Array:
        find = each_matrix(_search.find_by_sorting, rows)
        slots = by_xla(find, jax.typeof(to_rows), rows, cols, to_rows, to_cols)
        return jnp.where(stays, values, _values_at(values, slots))

    return lax.cond(stays.all(), lambda: values, looked_up)


def slots_of(a: SparseMatrix, rows: Array, cols: Array) -> Array:
    """Where `a` stores each of these places, or its capacity where it does not."""
    slots = by_xla(each_matrix(_search.find, rows), jax.typeof(rows), a.rows, a.cols, rows, cols)
    return jnp.where(rows < a.m, slots, a.capacity)


def values_in(a: SparseMatrix, slots: Array) -> Array:
    if not a.capacity:
        return jnp.zeros_like(slots, a.dtype)
    return _values_at(a.values, slots)


def _values_at(values: Array, slots: Array) -> Array:
    read = lambda values, slots: values.at[slots].get(mode="fill", fill_value=0)
    return each_matrix(read, slots)(values, slots)


def entries_at(a: SparseMatrix, rows: Array, cols: Array) -> Array:
    """The entries of each matrix at its own vectors of places."""
    return values_in(a, slots_of(a, rows, cols))
