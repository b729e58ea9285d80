"""Finding places in a pattern, which may be traced. Sorting is slow, so it is done only if needed."""

import jax
import jax.numpy as jnp
from jax import Array, lax

Places = tuple[Array, ...]


def _precedes(first: Places, second: Places) -> Array:
    return (first[0] < second[0]) | ((first[0] == second[0]) & (first[1] < second[1]))


def _read(column: Array, at: Array) -> Array:
    return column.at[at].get(mode="clip", wrap_negative_indices=False)


def in_order(rows: Array, cols: Array) -> tuple[Array, Array, Array]:
    """The places by row and then column, and where each was before."""
    is_sorted = ~jnp.any(_precedes((rows[1:], cols[1:]), (rows[:-1], cols[:-1])))
    table = rows, cols, jnp.zeros_like(rows) + jnp.arange(len(rows), dtype=rows.dtype)
    return lax.cond(is_sorted, lambda: table, lambda: tuple(lax.sort(table, num_keys=2)))


def first_of_each(rows: Array, cols: Array) -> Array:
    """For each place, the first position at which it occurs."""
    rows, cols, origin = in_order(rows, cols)
    is_new = (rows != jnp.roll(rows, 1)) | (cols != jnp.roll(cols, 1))
    starts = lax.cummax(jnp.where(is_new, jnp.arange(len(rows), dtype=rows.dtype), 0))
    return jnp.zeros_like(origin).at[origin].set(origin[starts])


def find(rows: Array, cols: Array, wanted_rows: Array, wanted_cols: Array, m: int) -> Array:
    """The position of each wanted place among `rows` and `cols`, or their length if it is absent.

    No row is greater than `m`.
    """
    count, wanted = len(rows), (wanted_rows, wanted_cols)
    zeros = jnp.zeros_like(wanted_rows) + jnp.zeros_like(rows, shape=())
    if not count:
        return zeros

    def bisect() -> Array:
        *table, origin = in_order(rows, cols)
        read = lambda at: tuple(_read(column, at) for column in table)

        def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
            at, step = state
            is_later = (step < count - at) & _precedes(read(at + step - 1), wanted)
            return jnp.where(is_later, at + step, at), step >> 1

        starts, longest = _bands(table[0], wanted_rows, m)
        first_step = jnp.int32(1 << 30) >> (lax.clz(longest) - 1)
        at, _ = lax.while_loop(lambda state: state[1] > 0, advance, (zeros + starts, first_step))
        row, col = read(at)
        return jnp.where((row == wanted_rows) & (col == wanted_cols), _read(origin, at), count)

    if wanted_rows.shape != rows.shape:
        return bisect()
    is_same = jnp.all((rows == wanted_rows) & (cols == wanted_cols))
    return lax.cond(is_same, lambda: zeros + jnp.arange(count, dtype=zeros.dtype), bisect)


def _bands(rows: Array, wanted_rows: Array, m: int) -> tuple[Array, Array]:
    """Where the search for each wanted row can start in the sorted `rows`, and how far it may go.

    Rows are counted in bands, so that there are no more counts than places, however great `m` is.
    """
    is_few = not jax.export.is_symbolic_dim(wanted_rows.size) and 16 * wanted_rows.size < len(rows)
    if is_few:  # Counting would take longer than it saves.
        return jnp.int32(0), jnp.int32(len(rows))
    shift = (m // len(rows)).bit_length()
    counts = jnp.zeros_like(rows, shape=(m >> shift) + 1).at[rows >> shift].add(jnp.int32(rows < m))
    starts = jnp.cumsum(counts, dtype=jnp.int32) - counts
    return _read(starts, wanted_rows >> shift), counts.max()


def find_by_sorting(rows: Array, cols: Array, wanted_rows: Array, wanted_cols: Array) -> Array:
    """`find`, for places that are each wanted once. It is slower, but has no loop and little code."""
    count = len(rows)
    both = jnp.concatenate([rows, wanted_rows]), jnp.concatenate([cols, wanted_cols])
    numbers = jnp.arange(len(both[0]), dtype=rows.dtype)
    # A stored place comes just before its wanted twin.
    row, col, origin = lax.sort((*both, numbers), num_keys=3)
    is_twin = (row == jnp.roll(row, 1)) & (col == jnp.roll(col, 1))
    found = jnp.where(is_twin, jnp.minimum(jnp.roll(origin, 1), count), count)
    return lax.sort((origin, found))[1][count:]
