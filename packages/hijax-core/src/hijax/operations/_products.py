"""Records of products. An operand of one may have a narrower dtype than the other."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from hijax.operations._base import Axes, Operation
from hijax.typing import AxisData, Type, Value


def _promoted(left: Value, right: Value) -> list[jax.Array]:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(left.dtype, right.dtype)
    return [lax.convert_element_type(x, dtype) for x in (left, right)]


@dataclasses.dataclass(frozen=True)
class Dot(Operation):
    """A product of two operands, as `jax.lax.dot_general` defines it.

    `contracting` and `batch` hold the left operand's axes, then the right operand's. The result
    has the batch axes, the left operand's other axes and the right operand's other axes.
    """

    contracting: tuple[Axes, Axes]
    batch: tuple[Axes, Axes] = ((), ())
    dtype: Any = None
    precision: Any = None
    out_sharding: Any = None

    _keeps_entries = False

    def __call__(self, left: Value, right: Value) -> jax.Array:
        return lax.dot_general(
            left,
            right,
            (self.contracting, self.batch),
            precision=self.precision,
            preferred_element_type=self.dtype,
            out_sharding=self.out_sharding,
        )

    def free(self, side: int, ndim: int) -> Axes:
        """The axes of operand `side` (0 or 1) that are neither contracted nor batch axes."""
        used = (*self.contracting[side], *self.batch[side])
        return tuple(axis for axis in range(ndim) if axis not in used)

    def places(
        self, side: int, ndim: int, other_ndim: int
    ) -> tuple[dict[int, int], dict[int, int]]:
        """Where the axes of operand `side` are in the other operand, and where in the result."""
        own, theirs = ((*self.contracting[n], *self.batch[n]) for n in (side, 1 - side))
        first = len(self.batch[side]) + side * len(self.free(0, other_ndim))
        kept = *enumerate(self.batch[side]), *enumerate(self.free(side, ndim), first)
        return dict(zip(own, theirs)), {axis: place for place, axis in kept}

    def result_type(self, left: Type, right: Type) -> Type:  # type: ignore[override]
        """The array type of the result, for operand types that are arrays' or stand for them."""
        return super().result_type(left, right)

    def batched(
        self, axis_data: AxisData, args: Sequence[Any], dims: Sequence[Any]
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
            entries = [*target.spec.partitions, *[None] * (out_dim - len(target.spec.partitions))]
            entries.insert(out_dim, axis_data.explicit_mesh_axis)
            dot = dataclasses.replace(dot, out_sharding=target.update(spec=jax.P(*entries)))
        return dot, out_dim

    @classmethod
    def for_matmul(
        cls,
        left: Type,
        right: Type,
        *,
        precision: lax.PrecisionLike = None,
        out_sharding: Any = None,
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
class MatMul(Operation):
    """`matrix @ columns`, for two matrices of one dtype.

    It is the simplest product to write a rule for. The first operand is the hi value and the second
    an array. A `Dot` of such a value along one of its axes, on either side, is offered in this form
    or as a `TransposedMatMul`, if no rule takes it as it is.
    """

    precision: lax.PrecisionLike = None

    _keeps_entries = False

    def __call__(self, matrix: Value, columns: Value) -> jax.Array:
        return Dot(((1,), (0,)), precision=self.precision)(matrix, columns)


@dataclasses.dataclass(frozen=True)
class TransposedMatMul(Operation):
    """`matrix.T @ columns`, with the operands of `MatMul`.

    An `@overload` for `MatMul` gives one for this too, if JAX can transpose it in `columns`.
    """

    precision: lax.PrecisionLike = None

    _keeps_entries = False

    def __call__(self, matrix: Value, columns: Value) -> jax.Array:
        return Dot(((0,), (0,)), precision=self.precision)(matrix, columns)


@dataclasses.dataclass(frozen=True)
class TakenDot(Operation):
    """`dot(left, right)`, with the operands `left, right, stack, indices`.

    The operand on `side` is `stack[indices]`, once the leading axes of `stack` are flattened into
    one: a layer in a scan, say, or some experts. A rule may read the stack in its place, and so
    spare a copy. The indices are in bounds, and no derivative goes through `stack`. Only a type with
    a rule for this very class is offered it.
    """

    dot: Dot
    side: int

    _keeps_entries = False

    def __call__(self, left: Value, right: Value, stack: Value, indices: Value) -> jax.Array:
        return self.dot(left, right)


@dataclasses.dataclass(frozen=True)
class RaggedDot(Operation):
    """`jax.lax.ragged_dot_general`, with the operands `left, right, group_sizes`.

    The defaults are `jax.lax.ragged_dot`: each run of rows of `left` meets one matrix of `right`.

    Attributes:
        contracting: As for `Dot`.
        batch: As for `Dot`.
        ragged: The axis of `left` that `group_sizes` cuts into runs.
        group: The axis of `right` that has an entry for each run, if there is one.
    """

    contracting: tuple[Axes, Axes] = ((1,), (1,))
    batch: tuple[Axes, Axes] = ((), ())
    ragged: int = 0
    group: int | None = 0
    dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None

    _keeps_entries = False

    def __call__(self, left: Value, right: Value, group_sizes: Value) -> jax.Array:
        groups = () if self.group is None else (self.group,)
        numbers = lax.RaggedDotDimensionNumbers(
            (self.contracting, self.batch), (self.ragged,), groups
        )
        left, right = _promoted(left, right)
        return lax.ragged_dot_general(left, right, group_sizes, numbers, self.precision, self.dtype)


@dataclasses.dataclass(frozen=True)
class Convolution(Operation):
    """`jax.lax.conv_general_dilated`, with the operands `x, kernel`.

    Attributes:
        input_axes: The batch axis of `x`, its feature axis, then its spatial axes.
        kernel_axes: The kernel's output axis, its input axis, then its spatial axes.
        output_axes: The result's batch axis, its feature axis, then its spatial axes.
    """

    input_axes: Axes
    kernel_axes: Axes
    output_axes: Axes
    strides: Axes
    padding: tuple[tuple[int, int], ...]
    input_dilation: Axes
    kernel_dilation: Axes
    feature_groups: int = 1
    batch_groups: int = 1
    dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None

    _keeps_entries = False

    def __call__(self, x: Value, kernel: Value) -> jax.Array:
        x, kernel = _promoted(x, kernel)
        return lax.conv_general_dilated(
            x,
            kernel,
            self.strides,
            self.padding,
            self.input_dilation,
            self.kernel_dilation,
            lax.ConvDimensionNumbers(self.input_axes, self.kernel_axes, self.output_axes),
            self.feature_groups,
            self.batch_groups,
            self.precision,
            self.dtype,
        )
