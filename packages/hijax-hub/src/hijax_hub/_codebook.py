"""`Codebook`: an array whose every eight entries are a word of a code book, with signs and a scale.

This is GGUF's IQ2_XXS. Its relatives load as a `QArray` with a table of levels, which every kernel
and rule knows. But six levels take three bits, and that would make this type 1.55 times its size in
the file. So it keeps the words' numbers, and expands to such a `QArray` only inside an operation.
"""

import functools
from types import NotImplementedType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import hijax
from hijax import operations
from hijax_qarray import QArray, from_codes

WORD, GROUP, BLOCK = 8, 32, 256
_WORDS_AT_ONCE = 2**14


@functools.cache
def book(name: str) -> np.ndarray:
    """The words of one of GGML's code books, as rows."""
    import gguf  # Importing it takes longer than most programs can spare.

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape)


class CodebookTy(hijax.DerivedType):
    """The type of a `Codebook`. Its tangents are dense."""

    def describe(self) -> hijax.Layout:
        words, signs, scales = self.components
        *rows, count = words.shape
        wanted = (words.shape, np.uint8), (words.shape, np.uint8), (*rows, count * WORD // GROUP)
        found = (words.shape, words.dtype), (signs.shape, signs.dtype), scales.shape
        if found != wanted or count * WORD % BLOCK:
            raise TypeError(
                f"A Codebook needs a byte of `words` and of `signs` for each {WORD} entries, a scale "
                f"for each {GROUP}, and rows that are a multiple of {BLOCK} long, but got "
                f"{list(self.components)}."
            )
        axes, shape = tuple(range(words.ndim)), (*rows, count * WORD)
        dtype = jnp.dtype(self.stands_for)
        return hijax.Layout(shape, dtype, (axes,) * 3, len(rows), frozenset(axes[:-1]))

    def check_piece(self, axis: int, size: int) -> None:
        if axis == self.ndim - 1 and size % BLOCK:
            raise ValueError(f"A Codebook's rows can be cut only at multiples of {BLOCK}.")

    def type_name(self) -> str:
        return "iq2_xxs" if self.stands_for == "float32" else f"iq2_xxs<{self.stands_for}>"


@hijax.hitype("... n", type=CodebookTy)
class Codebook(hijax.HiArray):
    """A weight in GGUF's IQ2_XXS, at 2.2 bits an entry.

    A product first expands it to 3-bit codes.

    Attributes:
        words: For each eight entries of a row, the number of their magnitudes in the code book.
        signs: For the same eight, a bit for each one that is negative, the first lowest.
        scales: One for each 32 entries.
        stands_for: The name of its dtype.
    """

    words: jax.Array = hijax.component("... k")
    signs: jax.Array = hijax.component("... k")
    scales: jax.Array = hijax.component("... g")
    stands_for: str = "float32"

    def expanded(self) -> QArray:
        """The same numbers with a code for each, at 3.2 bits an entry."""
        sizes, ranks = np.unique(book("IQ2_XXS"), return_inverse=True)
        # A word's eight ranks fit in 16 bits, so one lookup of a number fetches them all.
        shifts = np.arange(WORD, dtype=np.uint16).reshape((1,) * self.words.ndim + (WORD,))
        table = (ranks.reshape(-1, WORD) << 2 * shifts.reshape(1, WORD)).sum(1).astype(np.uint16)
        word = _looked_up(table, self.words)[..., None] >> 2 * shifts & 3
        sign = self.signs.astype(jnp.uint16)[..., None] >> shifts & 1
        codes = (word | sign << 2).astype(jnp.uint8).reshape(self.shape)
        levels = [*sizes, sizes[-1], *-sizes, -sizes[-1]]
        return from_codes(
            codes, self.scales, format="table", levels=levels, blocks=(GROUP,), dtype=self.dtype
        )

    def materialize(self) -> jax.Array:
        return hijax.materialize(self.expanded())

    def apply_tangent(self, tangent: jax.Array, step: ArrayLike, **rounding: object) -> "Codebook":
        """Each eight entries take the nearest word under their scale, which stays as it is."""
        old = hijax.materialize(self).astype(jnp.float32)
        target = old + jnp.asarray(step, jnp.float32) * tangent.astype(jnp.float32)
        by_word = lambda x: x.reshape(-1, WORD)
        scales = hijax.materialize(self.scales).repeat(GROUP // WORD, axis=-1).reshape(-1)
        current = self.words.reshape(-1), self.signs.reshape(-1)
        operands = by_word(target), by_word(old), scales, current
        words, signs = jax.lax.map(lambda xs: _nearer(*xs), operands, batch_size=_WORDS_AT_ONCE)
        shape = self.words.shape
        return Codebook(words.reshape(shape), signs.reshape(shape), self.scales, self.stands_for)


def _looked_up(table: np.ndarray, index: jax.Array) -> jax.Array:
    sharding = jax.typeof(index).sharding
    placed = sharding if any(sharding.spec.partitions) else None
    # Under `vmap` over a sharded axis, JAX can place a lookup only if the table is mapped too.
    mapped = table + jnp.zeros((), table.dtype) * index.max().astype(table.dtype)
    return mapped.at[index.astype(jnp.int32)].get(mode="clip", out_sharding=placed)


def _nearer(
    target: jax.Array, old: jax.Array, scale: jax.Array, current: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The best word and signs for eight entries, or the current ones if those are as good."""
    words = jnp.asarray(book("IQ2_XXS")) * jnp.abs(scale)
    sizes, negative = jnp.abs(target)[None], (target < 0) != (scale < 0)
    # A file stores seven signs, and the eighth makes their number even. If it is odd here, the
    # entry for which that costs least gets the wrong sign: (w + s)^2 - (w - s)^2 = 4 w s.
    is_odd, flips = negative.sum() % 2 == 1, 4 * words * sizes
    errors = ((words - sizes) ** 2).sum(1) + jnp.where(is_odd, flips.min(1), 0)
    best = errors.argmin()
    negative ^= is_odd & (jnp.arange(WORD) == flips[best].argmin())
    signs = jnp.packbits(negative, bitorder="little")[0]
    is_better = errors[best] < ((old - target) ** 2).sum()
    word = jnp.where(is_better, best.astype(jnp.uint8), current[0])
    return word, jnp.where(is_better, signs, current[1])


@hijax.overload(Codebook, (operations.Dot, operations.RaggedDot))
def _product(op: operations.Operation, *operands: jax.Array | Codebook) -> jax.Array:
    expanded = (x.expanded() if isinstance(x, Codebook) else x for x in operands)
    return hijax.materialize(hijax.lift(op)(*expanded))


@hijax.overload(Codebook, operations.Cast)
def _cast(cast: operations.Cast, w: Codebook) -> Codebook | NotImplementedType:
    # Rounding to 16 bits is only a change of label. `lift` leaves a cast up to the next product.
    if w.stands_for != "float32" or jnp.dtype(cast.dtype).name not in ("float16", "bfloat16"):
        return NotImplemented
    return Codebook(w.words, w.signs, w.scales, jnp.dtype(cast.dtype).name)
