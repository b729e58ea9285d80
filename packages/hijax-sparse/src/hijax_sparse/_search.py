"""Finding places in a pattern, which may be traced. Sorting is slow, so it is done only if needed."""

import jax.numpy as jnp
from jax import Array, lax

Places = tuple[Array, ...]


def _precedes(first: Places, second: Places) -> Array:
    return (first[0] < second[0]) | ((first[0] == second[0]) & (first[1] < second[1]))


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


def find(rows: Array, cols: Array, wanted_rows: Array, wanted_cols: Array) -> Array:
    """The position of each wanted place among `rows` and `cols`, or their length if it is absent."""
    count, wanted = len(rows), (wanted_rows, wanted_cols)
    zeros = jnp.zeros_like(wanted_rows) + jnp.zeros_like(rows, shape=())
    if not count:
        return zeros

    def bisect() -> Array:
        *table, origin = in_order(rows, cols)
        read = lambda at: tuple(column.at[at].get(mode="clip") for column in table)
        steps = jnp.array([1 << bit for bit in reversed(range(count.bit_length()))], jnp.int32)

        def advance(at: Array, step: Array) -> tuple[Array, None]:
            is_later = (step < count - at) & _precedes(read(at + step - 1), wanted)
            return jnp.where(is_later, at + step, at), None

        at, _ = lax.scan(advance, zeros, steps)
        row, col = read(at)
        return jnp.where((row == wanted_rows) & (col == wanted_cols), origin[at], count)

    if wanted_rows.shape != rows.shape:
        return bisect()
    is_same = jnp.all((rows == wanted_rows) & (cols == wanted_cols))
    return lax.cond(is_same, lambda: zeros + jnp.arange(count, dtype=zeros.dtype), bisect)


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
