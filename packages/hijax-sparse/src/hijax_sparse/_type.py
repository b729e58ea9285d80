"""The type, and the places of its entries."""

import dataclasses
import functools
import operator
from typing import TYPE_CHECKING, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

import hijax
from hijax_sparse import _host, _search
from hijax_sparse._entries import (
    Entries,
    by_xla,
    check_capacity,
    dense,
    each_matrix,
    is_blank,
    kept,
    masked,
    resized,
    without_repeats,
)

if TYPE_CHECKING:
    import scipy.sparse
    from jax.experimental.sparse import BCOO, BCSR


class SparseMatrixTy(hijax.DerivedType):
    """The type of a `SparseMatrix`, such as `sparse[6,5]{capacity=9}`."""

    @property
    def capacity(self) -> int:
        """How many entries each matrix has room for."""
        return self.components[0].shape[-1]

    @property
    def input_axes(self) -> tuple[int]:
        """The axis of the rows. An adapter takes those before it for batch axes."""
        return (self.ndim - 2,)

    def from_diagonal(self, entries: Array, shape: tuple[int, int]) -> "SparseMatrix":
        """The matrix whose diagonal starts with `entries`, and which is zero elsewhere.

        `lift` calls this for a `jnp.eye`, `jnp.diag` or `jnp.zeros` beside a sparse matrix.
        """
        places = jnp.arange(len(entries), dtype=jnp.int32)
        return hijax.pack(SparseMatrix, entries, places, places, m=shape[0], n=shape[1])

    def describe(self) -> hijax.Layout:
        values, rows, cols = self.components
        if not isinstance(values, hijax.ShapedArray) or not rows.dtype == cols.dtype == jnp.int32:
            raise TypeError(
                "A SparseMatrix holds an array of values and int32 rows and columns, but got "
                f"{', '.join(c.str_short() for c in self.components)}. Make one with `from_coo`."
            )
        return dataclasses.replace(super().describe(), dtype=values.dtype)

    def align_tangent(self, value: "SparseMatrix", tangent: "SparseMatrix") -> "SparseMatrix":
        """The tangent's entries at the places of the value, in whatever order it stores them.

        No derivative follows an entry outside those places. If it is known it is refused. In
        compiled code the tangent becomes NaN, since an error there would put a call to the host in
        every gradient.
        """
        moved = tangent.values
        is_twin = have_one_pattern(value, tangent)
        if not is_twin and self.capacity and jnp.issubdtype(self.dtype, jnp.inexact):
            moved, is_lost = _reordered(
                moved, tangent.rows, tangent.cols, value.rows, value.cols, value.m
            )
            if _host.are_known(is_lost) and is_lost.any():
                _refuse_outside()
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

    Values may be floats, complex numbers, integers or booleans. If a function does not use the
    matrix, the gradient is zero and stores nothing. A tangent for `jax.jvp`, or a cotangent for
    `jax.vjp`, must lie within the pattern and have the same capacity: make it with `with_values`.
    One that lies outside is an error, or under `jit` gives NaN.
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
        return dense(Entries(self.values, self.rows, self.cols), self.m, self.n)

    def with_values(self, values: ArrayLike) -> "SparseMatrix":
        """The matrix with other values at the same places."""
        _, rows, cols = hijax.unpack(self)
        values = jnp.asarray(values)
        if values.shape == rows.shape:  # `pack` explains any other.
            values = masked(rows < self.m, values)
        return hijax.pack(SparseMatrix, values, rows, cols, m=self.m, n=self.n)

    def with_capacity(self, capacity: int) -> "SparseMatrix":
        """The same matrix with room for `capacity` entries. It is an error if it has more."""
        capacity, entries = checked_capacity(capacity), entries_of(self)
        if capacity == self.capacity:
            return self
        values, rows, cols = resized(entries, self.m, self.n, capacity)
        if capacity < self.capacity:
            counts = jnp.sum(entries.rows < self.m, axis=-1, dtype=jnp.int32)

            def refuse(counts: np.ndarray) -> None:
                raise ValueError(
                    f"The matrix has {counts.max():,} entries, which do not fit in capacity={capacity}."
                )

            counts = _host.checked(counts, counts > capacity, refuse, counts)
            is_entry = (
                lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1) < counts[..., None]
            )
            values, rows, cols = kept(is_entry, Entries(values, rows, cols), self.m, self.n)
        return hijax.pack(SparseMatrix, values, rows, cols, m=self.m, n=self.n)

    def apply_tangent(self, tangent: "SparseMatrix", step: ArrayLike) -> "SparseMatrix":
        """The step of `hijax.apply_tangent`. It keeps the pattern, so `tangent` must lie within it."""
        change = tangent.values
        if not have_one_pattern(self, tangent):
            slots = slots_of(tangent, self.rows, self.cols)
            if self.capacity > 1:  # A blank tangent has no places of its own, and takes these.
                in_order = lax.broadcasted_iota(jnp.int32, slots.shape, slots.ndim - 1)
                slots = jnp.where(is_blank(tangent.rows, tangent.cols), in_order, slots)
            wanted = masked(tangent.rows < self.m, tangent.values)
            is_lost = _count(values_in(tangent, slots)) < _count(wanted)
            change = values_in(tangent, _host.checked(slots, is_lost, _refuse_outside))
        return self.with_values(hijax.apply_tangent(self.values, change, step))

    def to_coo(self) -> tuple[np.ndarray, ...]:
        """NumPy vectors of the entries' indices, one for each axis, and then of their values."""
        values, rows, cols = map(np.asarray, entries_of(self))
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

    # The rest have the names and the meanings of SciPy's.

    @property
    def nnz(self) -> int | Array:
        """How many entries are stored, zeros among them. In traced code it is an array."""
        return _total(entries_of(self).rows < self.m)

    def count_nonzero(self) -> int | Array:
        """How many entries are not zero. In traced code it is an array."""
        return _total(entries_of(self).values.astype(bool))

    def nonzero(self) -> tuple[np.ndarray, ...]:  # type: ignore[override]
        """NumPy vectors of the indices of the entries that are not zero, one for each axis."""
        *indices, values = self.to_coo()
        return tuple(index[values != 0] for index in indices)

    def toarray(self) -> Array:
        """The dense array."""
        return hijax.materialize(self)

    todense = toarray

    def tocsr(self) -> "scipy.sparse.csr_array":
        """The matrix as SciPy's."""
        return self.to_scipy().tocsr()

    def tocsc(self) -> "scipy.sparse.csc_array":
        """The matrix as SciPy's."""
        return self.to_scipy().tocsc()

    def tocoo(self) -> "scipy.sparse.coo_array":
        """The matrix as SciPy's."""
        return self.to_scipy().tocoo()

    def multiply(self, other: ArrayLike) -> "SparseMatrix":
        """The product of each entry with that of `other`."""
        return hijax.lift(operator.mul)(self, other)

    def power(self, exponent: float) -> "SparseMatrix":
        """Each entry to a power."""
        return hijax.lift(operator.pow)(self, exponent)

    def maximum(self, other: ArrayLike) -> "SparseMatrix | Array":
        """The greater of each entry and that of `other`."""
        return hijax.lift(jnp.maximum)(self, other)

    def minimum(self, other: ArrayLike) -> "SparseMatrix | Array":
        """The lesser of each entry and that of `other`."""
        return hijax.lift(jnp.minimum)(self, other)


def is_sparse(x: object) -> TypeGuard[SparseMatrix]:
    """Whether an operand of a rule is a `SparseMatrix`."""
    return isinstance(jax.typeof(x), SparseMatrixTy)


def is_array(x: object) -> bool:
    return isinstance(jax.typeof(x), hijax.ShapedArray)


def have_one_pattern(a: SparseMatrix, b: SparseMatrix) -> bool:
    """Whether they are sure to, because one was made from the other or both from a third."""
    return a.rows is b.rows and a.cols is b.cols


def entries_of(a: SparseMatrix) -> Entries:
    """The entries of a value or a tracer, with no place twice."""
    is_open = isinstance(a, SparseMatrix)
    entries = Entries(a.values, a.rows, a.cols) if is_open else Entries(*hijax.unpack(a))
    is_sound = _host.are_known(entries.rows, entries.cols) and np.all(
        np.any(np.asarray(entries.rows)[..., :2] | np.asarray(entries.cols)[..., :2], axis=-1)
    )
    return entries if is_sound else without_repeats(entries, a.m, a.n)


def matrix_of(entries: Entries, m: int, n: int) -> SparseMatrix:
    """A rule's result. It never has more slots than places, however many operations made it."""
    if entries.rows.shape[-1] > m * n:
        entries = resized(entries, m, n, m * n)
    return SparseMatrix(*entries, m, n)


def checked_capacity(capacity: int) -> int:
    if not isinstance(capacity, int | np.integer) or capacity < 0:
        raise ValueError(f"A capacity is a Python integer, 0 or more, but got {capacity!r}.")
    check_capacity(capacity, "This matrix")
    return int(capacity)


def _total(flags: Array) -> int | Array:
    return int(np.count_nonzero(flags)) if _host.are_known(flags) else jnp.count_nonzero(flags)


def _count(values: Array) -> Array:
    return jnp.sum(values.astype(bool), axis=-1, keepdims=True, dtype=jnp.int32)


def _refuse_outside() -> None:
    raise ValueError(
        "A step or tangent of a SparseMatrix has an entry at a place that the matrix does not "
        "store. To add the place, write `a + step * tangent`. To leave the entry out, pass "
        "`a.with_values(tangent[a.rows, a.cols])`."
    )


@jax.jit
def _reordered(
    values: Array, rows: Array, cols: Array, to_rows: Array, to_cols: Array, m: int
) -> tuple[Array, Array]:
    """The values in the slots of another pattern, and for each matrix whether any found none."""
    # In a derivative of a derivative, the value that a tangent belongs to can be blank as well.
    is_unplaced = is_blank(rows, cols) | is_blank(to_rows, to_cols)
    stays = is_unplaced | ((rows == to_rows) & (cols == to_cols))

    def looked_up() -> tuple[Array, Array]:
        find = each_matrix(_search.find_by_sorting, rows)
        slots = by_xla(find, jax.typeof(to_rows), rows, cols, to_rows, to_cols)
        moved = jnp.where(stays, values, _values_at(values, slots))
        is_lost = _count(masked(to_rows < m, moved)) < _count(masked(rows < m, values))
        return moved * jnp.where(is_lost, jnp.nan, 1).astype(moved.dtype), is_lost

    return lax.cond(stays.all(), lambda: (values, _count(values) < 0), looked_up)


def slots_of(a: SparseMatrix, rows: Array, cols: Array) -> Array:
    """Where `a` stores each of these places, or its capacity where it does not."""
    find = each_matrix(functools.partial(_search.find, m=a.m), rows)
    slots = by_xla(find, jax.typeof(rows), a.rows, a.cols, rows, cols)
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
