"""The array operations that a plugin can take over through `hijax_overload`.

Each record is callable on arrays, and that call defines what it means. Axes are never negative.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hijax._protocol.lowering import result_type
from hijax._protocol.specs import padded

__all__ = ["Add", "Cast", "Dot", "Reshape", "Scale", "Slice", "Take", "Transpose"]

_Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Dot:
    """A product of two operands, as `jax.lax.dot_general` defines it.

    `contracting` and `batch` hold the left operand's axes, then the right operand's. The result
    has the batch axes, the left operand's other axes and the right operand's other axes.
    """

    contracting: tuple[_Axes, _Axes]
    batch: tuple[_Axes, _Axes] = ((), ())
    dtype: Any = None
    precision: Any = None
    out_sharding: Any = None

    def __call__(self, left: Any, right: Any) -> jax.Array:
        return lax.dot_general(
            left,
            right,
            (self.contracting, self.batch),
            precision=self.precision,
            preferred_element_type=self.dtype,
            out_sharding=self.out_sharding,
        )

    def free(self, side: int, ndim: int) -> _Axes:
        """The axes of operand `side` (0 or 1) that are neither contracted nor batch axes."""
        used = (*self.contracting[side], *self.batch[side])
        return tuple(axis for axis in range(ndim) if axis not in used)

    def result_type(self, left: Any, right: Any) -> Any:
        """The array type of the result, for operand types that are arrays' or stand for them."""
        return result_type(self, (left, right))

    def batched(
        self, axis_data: Any, args: Sequence[Any], dims: Sequence[Any]
    ) -> tuple["Dot", int]:
        """For a batch rule: the product of the batched operands, and its result's batch axis."""

        def shifted(pair: Any) -> Any:
            return tuple(
                tuple(axis + (dim is not None and axis >= dim) for axis in axes)
                for axes, dim in zip(pair, dims)
            )

        dot = dataclasses.replace(
            self, contracting=shifted(self.contracting), batch=shifted(self.batch)
        )
        left, right = (dot.free(side, args[side].ndim) for side in (0, 1))
        if None not in dims:
            out_dim, batch = 0, ((dims[0], *dot.batch[0]), (dims[1], *dot.batch[1]))
            dot = dataclasses.replace(dot, batch=batch)
        elif dims[0] is not None:
            out_dim = len(dot.batch[0]) + left.index(dims[0])
        else:
            out_dim = len(dot.batch[0]) + len(left) + right.index(dims[1])
        if (target := dot.out_sharding) is not None:
            entries = list(padded(target.spec, out_dim))
            entries.insert(out_dim, axis_data.explicit_mesh_axis)
            dot = dataclasses.replace(dot, out_sharding=target.update(spec=jax.P(*entries)))
        return dot, out_dim

    @classmethod
    def for_matmul(
        cls, left: Any, right: Any, *, precision: Any = None, out_sharding: Any = None
    ) -> "Dot | None":
        """`jnp.matmul` on operands of these types, or None if it must broadcast their batch axes.

        Raises `TypeError` if the shapes do not fit, or if the contracted axis is sharded and there
        is no `out_sharding`.
        """
        types, axes = (
            f"{left.str_short()} @ {right.str_short()}",
            (left.ndim - 1, max(right.ndim - 2, 0)),
        )
        if not left.ndim or not right.ndim or left.shape[-1] != right.shape[axes[1]]:
            raise TypeError(f"The operands of {types} must agree on the contracted axis.")
        if out_sharding is None and any(ty.sharding.spec[a] for ty, a in zip((left, right), axes)):
            raise TypeError(
                f"The contracted axis of {types} is sharded, so the result could be sharded in "
                "several ways. Pass `out_sharding`."
            )
        if isinstance(out_sharding, jax.P):
            out_sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), out_sharding)
        batch = tuple(range(right.ndim - 2)) if left.ndim > 1 else ()
        if batch and left.shape[:-2] != right.shape[:-2]:
            return None
        strong = [ty.dtype for ty in (left, right) if not ty.weak_type] or [left.dtype]
        dtype = jnp.result_type(*strong)
        return cls(((axes[0],), (axes[1],)), (batch, batch), dtype, precision, out_sharding)


@dataclasses.dataclass(frozen=True)
class Transpose:
    """Axis `i` of the result is axis `permutation[i]` of the operand."""

    permutation: _Axes

    def __call__(self, x: Any) -> jax.Array:
        return lax.transpose(x, self.permutation)


@dataclasses.dataclass(frozen=True)
class Cast:
    """A conversion to `dtype`."""

    dtype: Any

    def __call__(self, x: Any) -> jax.Array:
        return lax.convert_element_type(x, self.dtype)


@dataclasses.dataclass(frozen=True)
class Reshape:
    """The same elements in row-major order, in a new shape."""

    shape: _Axes

    def __call__(self, x: Any) -> jax.Array:
        return lax.reshape(x, self.shape)


@dataclasses.dataclass(frozen=True)
class Slice:
    """`x[start:stop:step]` on every axis, with `0 <= start <= stop <= size` and `step > 0`."""

    start: _Axes
    stop: _Axes
    step: _Axes

    def __call__(self, x: Any) -> jax.Array:
        return lax.slice(x, self.start, self.stop, self.step)


@dataclasses.dataclass(frozen=True)
class Take:
    """A lookup along `axis`. The second operand is a vector of indices, all within bounds."""

    axis: int

    def __call__(self, x: Any, indices: Any) -> jax.Array:
        return jnp.take(x, indices, axis=self.axis, mode="clip")


@dataclasses.dataclass(frozen=True)
class Scale:
    """A product with the second operand, a scalar of the same dtype."""

    def __call__(self, x: Any, factor: Any) -> jax.Array:
        return lax.mul(x, factor)


@dataclasses.dataclass(frozen=True)
class Add:
    """The sum of two operands of the same shape and dtype."""

    def __call__(self, left: Any, right: Any) -> jax.Array:
        return lax.add(left, right)
