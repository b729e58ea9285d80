"""What the rules of `hijax.lift` ask about their operands."""

from collections.abc import Callable
from types import NotImplementedType
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp

import hijax
from hijax_qarray._array.qarray import QArray
from hijax_qarray._codec import rearranging

Operand: TypeAlias = QArray | jax.Array
Answer: TypeAlias = Operand | list[QArray] | NotImplementedType
R = TypeVar("R")


def is_array(x: Operand) -> bool:
    return isinstance(jax.typeof(x), hijax.ShapedArray)


def is_sharded(*xs: Operand) -> bool:
    return any(any(jax.typeof(x).sharding.spec.partitions) for x in xs)


def is_fixed(*xs: Operand) -> bool:
    """Whether these lie whole on each device, and have no symbolic size."""
    return not is_sharded(*xs) and all(isinstance(n, int) for x in xs for n in x.shape)


def is_real(*dtypes: jax.typing.DTypeLike | None) -> bool:
    return all(dtype is None or jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)


def if_fit(
    primitive: Callable[..., R], *operands: Operand, **params: object
) -> R | NotImplementedType:
    try:
        return primitive(*operands, **params)
    except rearranging.Unfit:
        return NotImplemented
