"""`Arranged`: a matrix in the shape that a model wants, which leaves it as it is stored."""

import dataclasses
import math
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import hijax
from hijax import operations
from hijax.typing import Value

Axes = tuple[int, ...]


def _order(ndim: int, inputs: Axes, batch: int = 0) -> list[int]:
    """The axes of a weight: any batch axes, its outputs and its inputs."""
    outputs = [axis for axis in range(ndim) if axis not in inputs]
    return [*range(batch), *(batch + axis for axis in (*outputs, *inputs))]


def as_weight(matrix: Value, sizes: Axes, inputs: Axes) -> jax.Array:
    """`[..., out, in]` in the shape `[..., *sizes]`, of which `inputs` are the input axes."""
    batch = matrix.shape[:-2]
    split = jnp.reshape(matrix, (*batch, *(sizes[axis] for axis in _order(len(sizes), inputs))))
    return jnp.transpose(split, np.argsort(_order(len(sizes), inputs, len(batch))).tolist())


def as_matrix(weight: Value, sizes: Axes, inputs: Axes) -> jax.Array:
    """The inverse."""
    batch = weight.shape[: weight.ndim - len(sizes)]
    moved = jnp.transpose(weight, _order(len(sizes), inputs, len(batch)))
    return jnp.reshape(moved, (*batch, *matrix_shape(sizes, inputs)))


def matrix_shape(sizes: Axes, inputs: Axes) -> tuple[int, int]:
    outputs = (size for axis, size in enumerate(sizes) if axis not in inputs)
    return math.prod(outputs), math.prod(sizes[axis] for axis in inputs)


class ArrangedTy(hijax.DerivedType):
    """The type of an `Arranged`. It has the dtype of its base, and its tangents are dense."""

    @property
    def input_axes(self) -> Axes:
        return tuple(self.ndim - len(self.sizes) + axis for axis in self.inputs)

    def describe(self) -> hijax.Layout:
        (base,), sizes, inputs = self.components, self.sizes, self.inputs
        is_valid = list(inputs) == [axis for axis in range(len(sizes)) if axis in inputs]
        if not is_valid or base.shape[-2:] != matrix_shape(sizes, inputs):
            raise TypeError(
                f"{base} cannot be arranged as {sizes} with the input axes {inputs}. Those must be in "
                "order and hold its columns, and the other axes its rows."
            )
        batch = range(base.ndim - 2)
        shape, axes = (*base.shape[:-2], *sizes), ((*batch, None, None),)
        return hijax.Layout(shape, base.dtype, axes, len(batch), frozenset(batch))

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        base = self.components[0].str_short(short_dtypes, mesh_axis_types)
        marked = (f"{size}{'i' * (axis in self.inputs)}" for axis, size in enumerate(self.sizes))
        return f"arranged({base},{'x'.join(marked)})"


@hijax.hitype(type=ArrangedTy)
class Arranged(hijax.HiArray):
    """The matrix `base` of `[out, in]`, as a weight of the shape `sizes` with the input axes `inputs`.

    `into_model` makes one of a value that cannot be transposed or reshaped itself. Under `hijax.lift`,
    a product reshapes its other operand and its result instead.

    It cannot be sharded.
    """

    base: jax.Array = hijax.component()
    sizes: tuple[int, ...]
    inputs: tuple[int, ...]

    def materialize(self) -> jax.Array:
        return as_weight(hijax.materialize(self.base), self.sizes, self.inputs)

    def apply_tangent(self, tangent: jax.Array, step: ArrayLike, **rounding: Any) -> "Arranged":
        own = as_matrix(tangent, self.sizes, self.inputs)
        return dataclasses.replace(self, base=hijax.apply_tangent(self.base, own, step, **rounding))

    def reconciled(self, master: jax.Array) -> tuple[jax.Array, ...]:
        """An optimizer's float copy without what has gone stale, and its distance from this value."""
        if not hasattr(self.base, "reconciled"):
            return self.materialize().astype(master.dtype), jnp.zeros_like(master)
        found = self.base.reconciled(as_matrix(master, self.sizes, self.inputs))
        return tuple(as_weight(x, self.sizes, self.inputs) for x in found)


@hijax.overload(Arranged, operations.Dot)
def _dot(dot: operations.Dot, *operands: jax.Array) -> jax.Array | NotImplementedType:
    """A product over all of the inputs, or as in a backward pass over all of the outputs."""
    side = 0 if isinstance(operands[0], Arranged) else 1
    w, x = operands[side], operands[1 - side]
    if not isinstance(w, Arranged) or w.base.ndim != 2 or jax.typeof(x).is_high or dot.batch[0]:
        return NotImplemented
    summed, kept = sorted(dot.contracting[side]), dot.free(side, w.ndim)
    if w.inputs not in (tuple(summed), kept) or any(jax.typeof(x).sharding.spec.partitions):
        return NotImplemented
    theirs, rows = dict(zip(*dot.contracting[:: 1 - 2 * side])), dot.free(1 - side, x.ndim)
    flat = jax.lax.collapse(x.transpose(*rows, *(theirs[axis] for axis in summed)), len(rows))
    axes = (len(rows),), (0 if w.inputs == kept else 1,)
    dtype = dot.result_type(*map(jax.typeof, operands)).dtype
    product = operations.Dot(axes, dtype=dtype, precision=dot.precision)
    result = hijax.materialize(hijax.lift(product)(flat, w.base))
    result = result.reshape((*flat.shape[:-1], *(w.shape[axis] for axis in kept)))
    result = result if side else jnp.moveaxis(result, range(-len(kept), 0), range(len(kept)))
    return result if dot.out_sharding is None else jax.reshard(result, dot.out_sharding)


@hijax.overload(Arranged, operations.Cast)
def _cast(cast: operations.Cast, w: Arranged) -> Arranged | NotImplementedType:
    # `lift` leaves a cast up to the next product.
    if jnp.dtype(cast.dtype).itemsize > w.dtype.itemsize:
        return NotImplemented
    base = hijax.lift(cast)(w.base)
    return dataclasses.replace(w, base=base) if jax.typeof(base).is_high else NotImplemented
