"""Records of the operations that combine the entries along an axis."""

import dataclasses
from typing import Literal

import jax
from jax import lax
from jax.typing import DTypeLike

from hijax.operations._base import Axes, Operation
from hijax.typing import Value


@dataclasses.dataclass(frozen=True)
class Reduce(Operation):
    """A reduction, which drops `axes`.

    "argmax" and "argmin" have one axis, and give indices of `dtype`. The others keep the dtype.
    """

    name: Literal["sum", "prod", "max", "min", "any", "all", "argmax", "argmin"]
    axes: Axes
    dtype: DTypeLike | None = None

    _keeps_entries = False

    def __call__(self, x: Value) -> jax.Array:
        if self.name in ("argmax", "argmin"):
            return getattr(lax, self.name)(x, self.axes[0], self.dtype or "int32")
        name = {"any": "or", "all": "and"}.get(self.name, self.name)
        return getattr(lax, f"reduce_{name}")(x, self.axes)


@dataclasses.dataclass(frozen=True)
class Accumulate(Operation):
    """A running reduction along `axis`, such as `jnp.cumsum`."""

    name: Literal["sum", "prod", "max", "min", "logsumexp"]
    axis: int
    reverse: bool = False

    def __call__(self, x: Value) -> jax.Array:
        return getattr(lax, f"cum{self.name}")(x, self.axis, self.reverse)
