"""What the writers share: conversions that change no number, and the refusal when none exists."""

import re
from typing import Any, NoReturn

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import hijax
from hijax_qarray import QArray, Transformed
from hijax_rank1 import LoRA


def refuse(name: str, value: Any, reason: str, advice: str) -> NoReturn:
    raise ValueError(
        f"{name!r} is a {jax.typeof(value).str_short()}, and {reason}. {advice}. To keep it as it "
        "is, use hijax.save."
    )


def check_is_array(name: str, value: Any, advice: str) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name!r} is a tracer. Save outside jit and other transformations.")
    if isinstance(value, LoRA):
        advice = f"Write its factors with save_adapters, or call merge_adapters first. {advice}"
    if isinstance(value, Transformed):
        advice = 'Calibrate with method="plain"'
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        refuse(name, value, "the format has no such type", advice)


def converted(numbers: ArrayLike, dtype: DTypeLike) -> np.ndarray | None:
    """The numbers in this dtype, or None if that would change any."""
    source = np.asarray(numbers)
    with np.errstate(over="ignore", invalid="ignore"):
        result = source.astype(dtype)
    same = np.array_equal(result.astype(np.float64), source.astype(np.float64), equal_nan=True)
    return result if same else None


def is_zero(value: ArrayLike) -> bool:
    """AutoGPTQ gives every layer a bias, of zeros if it had none, and a reader may ignore those."""
    return not np.asarray(hijax.materialize(value)).any()


def integer_range(q: QArray) -> tuple[int, int] | None:
    """The least and the greatest code, if the format is one of integers."""
    if not re.fullmatch(r"u?int\d", q.format_name):
        return None
    least = 0 if q.format_name.startswith("u") else -(2 ** (q.bits - 1))
    return least, least + 2**q.bits - 1


def spread(numbers: ArrayLike, q: QArray, group: int) -> np.ndarray:
    """From a number for each of the blocks of `q`, to one for each `group` entries of each row."""
    result = np.expand_dims(numbers, [axis for axis, block in enumerate(q.blocks) if block is None])
    for axis, (size, block) in enumerate(zip(q.shape, q.blocks)):
        step = group if axis == q.ndim - 1 else 1
        if block != step:
            result = result.take(np.arange(0, size, step) // (block or size), axis)
    return result
