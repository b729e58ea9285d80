"""The record of attention, which is several operations that one kernel can replace."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from hijax.operations._base import Operation
from hijax.operations._products import Dot
from hijax.typing import Value


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    """`softmax(where(mask, queries @ keys.T + bias, fill)) @ values`, in float32.

    The operands are `queries, keys, values, bias, mask`, and the last two may be None. The queries,
    keys and values have their features last. The bias and the mask broadcast to the queries' other
    axes followed by the positions, and the result has those axes followed by the values' features.

    A type's rules are offered the single operations, and never this. `hijax_kernel` is asked about a
    primitive that has it as `params["operation"]`.

    Attributes:
        key_axes: For each of those axes of the queries, the axis of the keys that goes with it, or
            None. Then the keys' axis of positions. Where an axis of the keys is the shorter, each
            of its entries is repeated, as by `jnp.repeat`. Any axis that is left has size 1.
        value_axes: The same for the values.
        fill: The logit where the mask is false.
    """

    key_axes: tuple[int | None, ...]
    value_axes: tuple[int | None, ...]
    fill: float = -math.inf

    _keeps_entries = False

    def __call__(
        self, queries: Value, keys: Value, values: Value, bias: Value, mask: Value
    ) -> jax.Array:
        logits = _product(queries, keys, self.key_axes, keys.ndim - 1)
        logits = logits if bias is None else logits + bias
        logits = logits if mask is None else jnp.where(mask, logits, self.fill)
        return _product(jax.nn.softmax(logits), values, self.value_axes, self.value_axes[-1])


def _product(x: jax.Array, heads: jax.Array, axes: tuple[Any, ...], summed: Any) -> jax.Array:
    """Sum over the last axis of `x`. Its rows are grouped by their head, so no head is repeated."""
    counts = [1 if axis is None else heads.shape[axis] for axis in axes[:-1]]
    split = [n for size, count in zip(x.shape, counts) for n in (count, size // count)]
    own = tuple(2 * n for n, axis in enumerate(axes[:-1]) if axis is not None)
    theirs = tuple(axis for axis in axes[:-1] if axis is not None)
    dot = Dot(((len(split),), (summed,)), (own, theirs))
    result = dot(x.reshape(*split, -1), heads.astype(x.dtype))
    return jnp.moveaxis(result, range(len(own)), own).reshape(*x.shape[:-1], -1)
