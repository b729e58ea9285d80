"""The type: an array, and for each entry whether it is missing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import hijax


class MaskedArrayTy(hijax.DerivedType):
    def describe(self) -> hijax.Layout:
        entries, missing = self.components
        if missing.dtype not in (bool, jax.dtypes.float0):  # A tangent has no use for booleans.
            raise TypeError(
                f"A mask must hold booleans, True where an entry is missing, not {missing.dtype}."
            )
        return dataclasses.replace(super().describe(), dtype=entries.dtype)


# With the holes filled in, a mean or a minimum would be wrong. So an operation with no rule is an error.
@hijax.hitype("...", name="masked", tangent="self", implicit=False, type=MaskedArrayTy)
class MaskedArray(hijax.HiArray):
    """An array in which some entries are missing. Make one with `masked`.

    Whatever lies under the mask, a NaN included, reaches no other entry and no derivative.
    """

    entries: jax.Array = hijax.component("...")
    missing: jax.Array = hijax.component("...")

    # A tracer has no fields, so these go through `unpack`, and work under every transformation.
    @property
    def data(self) -> jax.Array:
        """Every entry. After an operation, those under the mask are arbitrary."""
        return hijax.unpack(self)[0]

    @property
    def mask(self) -> jax.Array:
        """Booleans of the array's shape, True where an entry is missing."""
        return hijax.unpack(self)[1]

    def filled(self, value: ArrayLike) -> jax.Array:
        """A plain array of the same dtype, with `value` in place of each missing entry.

        A Python or NumPy number that an array of integers or booleans cannot hold is an error.
        """
        data, mask = hijax.unpack(self)
        if isinstance(value, int | float | np.number) and not jnp.issubdtype(
            data.dtype, jnp.inexact
        ):
            value = _exactly(value, data.dtype)
        return jnp.where(mask, jnp.asarray(value).astype(data.dtype), data)

    def to_numpy(self) -> np.ma.MaskedArray:
        """A copy on the host."""
        return np.ma.MaskedArray(np.array(self.entries), np.array(self.missing))

    def materialize(self) -> jax.Array:
        return jnp.where(self.missing, jnp.zeros_like(self.entries), self.entries)

    @classmethod
    def promote(cls, array: jax.Array, like: MaskedArrayTy) -> "MaskedArray":
        return masked(array)

    def __repr__(self) -> str:
        if not isinstance(self.entries, jax.Array) or isinstance(self.entries, jax.core.Tracer):
            return f"MaskedArray({jax.typeof(self)})"
        shown = str(self.to_numpy()).replace("\n", "\n" + " " * len("MaskedArray("))
        return f"MaskedArray({shown}, dtype={self.dtype})"


def _exactly(number: float | np.number, dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        converted = np.asarray(number).astype(dtype)
    if converted.item() != number:
        raise ValueError(
            f"An array of {dtype} cannot hold the fill value {number}. Convert it first, as in "
            f"`x.astype(float).filled({number})`."
        )
    return converted


def masked(data: ArrayLike, mask: ArrayLike = False) -> MaskedArray:
    """`data`, without the entries where `mask` is True.

    Args:
        data: An array. If it is a `MaskedArray` or a `numpy.ma` array, its missing entries stay missing.
        mask: Booleans that broadcast to the shape of `data`. Where a masked one is missing, so is the result.
    """
    (entries, missing), (hidden, unknown) = parts(data), parts(mask)
    if hidden.dtype != bool:
        raise TypeError(
            f"A mask must hold booleans, True where an entry is missing, not {hidden.dtype}. "
            "Compare first, as in `mask != 0`."
        )
    sizes = zip(hidden.shape[::-1], entries.shape[::-1])
    if hidden.ndim > entries.ndim or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"A mask of shape {hidden.shape} does not fit data of shape {entries.shape}."
        )
    return hijax.pack(
        MaskedArray, entries, missing | jnp.broadcast_to(hidden | unknown, entries.shape)
    )


def parts(x: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The data and the mask of any array. A plain one misses nothing."""
    if isinstance(x, np.ma.MaskedArray):
        return jnp.asarray(x.data), jnp.asarray(np.ma.getmaskarray(x))
    if isinstance(x := hijax.unlift(x), MaskedArray | jax.core.Tracer) and isinstance(
        jax.typeof(x), MaskedArrayTy
    ):
        return hijax.unpack(x)
    data = jnp.asarray(hijax.materialize(x))
    return data, jnp.zeros_like(data, bool)


def filled(x: jax.Array, value: ArrayLike) -> jax.Array:
    """For a rule's operand, which may be a plain array."""
    return x.filled(value) if isinstance(x, MaskedArray) else x
