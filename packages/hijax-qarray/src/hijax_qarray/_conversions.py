"""Converting between arrays and any of the quantized types."""

from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.typing import Value
from hijax_qarray._array.qarray import QArray, checked, is_quantized
from hijax_qarray._array.quantize import as_floats, into_qarray
from hijax_qarray._codec.decoding import wide_dtype
from hijax_qarray._transformed.matrix import (
    Transformed,
    in_basis_of,
    is_transformed,
    put_together,
    taken_apart,
)

Q = TypeVar("Q")


def quantize_like(
    x: Value, like: Q, *, calibration: str = "absmax", key: jax.Array | None = None
) -> Q:
    """Round `x` into `like`, keeping its type: its format, blocks, kinds of scale and dtype.

    Each group keeps the scale that it has in `like` while its values fit that grid. A group that
    outgrows the grid, or leaves much of it unused, gets a new scale by `calibration`. Without
    `key`, the result is never further from `x` than `like` was.

    A group's values fit its grid if they lie within half a step of its ends. If they go beyond that
    and a new fit would be further from them than the old values were, the grid stays and clips
    them. If they would fit a grid that is at least an eighth finer, they get it if that lowers the
    squared error. With "mse", a group takes any new fit that lowers its error. Where scales are
    themselves quantized, the scale of the scales is kept by the same rule.

    With a `key` nothing is clipped, since that would be a bias. A value just beyond its grid goes
    to the end of the grid or one step further, at random, and only the second outcome gives the
    group a new scale.

    Args:
        x: An array of the shape of `like`.
        like: A `QArray`. Or a `Transformed`, which keeps its basis, or any other value that rounds
            its steps, such as hijax-hub's `Permuted`. For an array of floats, `x` is only cast.
        calibration: As for `quantize`.
        key: As for `quantize`.
    """
    like = hijax.unlift(like)
    if _is_floats(like) and _is_floats(hijax.unlift(x)) and jnp.shape(x) == jnp.shape(like):
        return cast(Q, jnp.asarray(x).astype(jax.typeof(like).dtype))
    return _rounded(as_floats(x), like, calibration, key)


def _is_floats(x: Value) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray) and not jax.typeof(x).is_high
    return is_array and jnp.issubdtype(x.dtype, jnp.floating)


def _rounded(x: jax.Array, like: Value, calibration: str, key: jax.Array | None) -> Value:
    if not hasattr(like, "apply_tangent"):
        like = checked("quantize_like", like)
    if x.shape != like.shape:
        raise ValueError(f"Cannot quantize an array of shape {x.shape} like {jax.typeof(like)}.")
    if is_quantized(like):
        return into_qarray(x, like, calibration, key)
    if is_transformed(like):
        base, basis = taken_apart(like)
        return put_together(into_qarray(in_basis_of(x, like), base, calibration, key), basis)
    wide = wide_dtype(x.dtype)
    change = x.astype(wide) - hijax.materialize(like).astype(wide)
    return hijax.apply_tangent(like, change, key=key, calibration=calibration)


def dequantize(q: QArray | Transformed) -> jax.Array:
    """The array that `q` stands for, in the dtype that it was quantized from."""
    q = hijax.unlift(q)
    return hijax.materialize(q if is_transformed(q) else checked("dequantize", q))
