"""Weights whose products round the other operand, and that rounding."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

import hijax
from hijax.operations import Dot
from hijax.typing import Value
from hijax_qarray._array.qarray import (
    QArray,
    QArrayTy,
    check_roundings,
    closed,
    is_quantized,
    opened,
)
from hijax_qarray._codec.axes import at_most, in_groups, replaced, ungrouped
from hijax_qarray._codec.decoding import Coded, Coding, wide_dtype

T = TypeVar("T")

BLOCK = 32
# A row has an outlier if one magnitude exceeds this share of their sum, and this many times their mean.
_OUTLIER_SHARE, _OUTLIER_TIMES = 1 / 16, 128


def with_activations(
    tree: T,
    activations: str | None,
    *,
    gradients: str | None = None,
    select: str | Callable[[str, Any], bool] = "",
) -> T:
    """Set `activations` and `gradients` on weights that are quantized already, as a file's are.

    The result shares its codes and scales with `tree`, so donating one deletes the other.

    For "int8", a dense operand is rounded in blocks of 32 along the contracted axes, whatever the
    weight's groups, or in whole rows if the weight has `gradients`. With `m` for a block's largest
    magnitude, `x` becomes `round(x / m * 127) * (m / 127)`. A NaN or an infinity makes its block
    NaN. Each shard of a contracted axis starts a new block. The weight's gradient uses the rounded
    operand.

    Without `gradients`, a row with an outlier is rounded twice: if one magnitude exceeds a
    sixteenth of the row's sum and 128 times its mean, what the first rounding left is rounded and
    multiplied too. A GPU's dot of 8-bit numbers rounds only once.

    Only dots and `ragged_dot` round. A convolution, a product with another quantized operand, and a
    weight that was made dense do not.

    Args:
        tree: A `QArray`, or a pytree with some. They may lie inside other hi values, as the base
            of a `LoRA` does.
        activations: As for `quantize`.
        gradients: As for `quantize`.
        select: Which leaves to change, as for `quantize_tree`. The default is all.
    """
    check_roundings(activations=activations, gradients=gradients)
    found = []

    def changed(value: Value) -> Value:
        if is_quantized(value):
            found.append(value)
            return relabel(value, activations=activations, gradients=gradients)
        if not isinstance(ty := jax.typeof(value), hijax.DerivedType) or not _holds_quantized(ty):
            return value
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"with_activations cannot open a traced {ty}. Call it beforehand.")
        return hijax.pack(type(value), *map(changed, hijax.unpack(value)), **ty.static)

    result = hijax.map_selected(lambda _, leaf: changed(leaf), tree, select)
    if not found:
        raise ValueError(
            "with_activations found no QArray to change. To quantize arrays, use "
            "quantize_tree(..., activations=...)."
        )
    return result


def _holds_quantized(ty: object) -> bool:
    parts = ty.components if isinstance(ty, hijax.DerivedType) else ()
    return isinstance(ty, QArrayTy) or any(map(_holds_quantized, parts))


@hijax.primitive(like=lambda q, **_: q, name="with_activations", aliases=True)
def relabel(q: QArray, *, activations: str | None, gradients: str | None = None) -> QArray:
    own = opened(q)
    coding = own.coding._replace(activations=activations, gradients=gradients)
    return closed(dataclasses.replace(own, coding=coding))


def exact(q: QArray) -> QArray:
    """The same weight, for a product that must round nothing."""
    ty = jax.typeof(q)
    return relabel(q, activations=None, gradients=None) if ty.activations or ty.gradients else q


def axes_of(dot: Dot, side: int) -> tuple[int, ...]:
    """The other operand's contracted axes, in the order in which the weight on `side` has them."""
    return tuple(axis for _, axis in sorted(zip(dot.contracting[side], dot.contracting[1 - side])))


def rounded(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`x` on a grid of 255 levels for each block that runs along `axes`, in at least float32.

    A language model's first token has a few huge activations, which leave no levels for the rest of
    their blocks. So in a row with an outlier, what the rounding has left is rounded too, and added.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating) or not axes or not x.size:
        return x
    last = range(x.ndim - len(axes), x.ndim)
    moved = jnp.moveaxis(x.astype(wide_dtype(x.dtype)), axes, last)
    size = math.prod(moved.shape[last[0] :])
    blocks = in_groups(moved.reshape(*moved.shape[: last[0]], size), last[0], BLOCK)
    codes, scale = _codes_and_scale(blocks, -1)
    values = codes * scale
    if not at_most(size, _OUTLIER_TIMES):
        sizes, row = jnp.abs(blocks), (-2, -1)
        limit = sizes.sum(row, keepdims=True) * jnp.maximum(_OUTLIER_SHARE, _OUTLIER_TIMES / size)
        codes, scale = _codes_and_scale(blocks - values, -1)
        values += jnp.where(sizes.max(row, keepdims=True) > limit, codes * scale, 0)
    values = ungrouped(values, last[0], size)
    return jnp.moveaxis(values.reshape(moved.shape), last, axes)


def encoded(x: jax.Array, axis: int) -> Coded:
    """What `rounded` gives along one axis if there is no outlier, as int8 codes and scales."""
    codes, scale = _codes_and_scale(in_groups(x.astype(jnp.float32), axis, BLOCK), axis + 1)
    blocks = replaced((1,) * x.ndim, axis, BLOCK)
    coding = Coding("int8", x.shape, blocks, None, True, scale.dtype)
    stored = ungrouped(codes, axis, x.shape[axis]).astype(jnp.int8)
    return Coded(stored, scale.squeeze(axis + 1), coding)


def _codes_and_scale(blocks: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    largest = jnp.max(jnp.abs(blocks), axis=axis, keepdims=True)
    return jnp.round(blocks / jnp.where(largest == 0, 1, largest) * 127), largest / 127


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def straight_through(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`rounded`, with the derivative of the identity. Each shard has its own blocks."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec.partitions[axis] for axis in axes):
        return rounded(x, axes)
    specs: dict[str, Any] = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        names = set(sharding.mesh.explicit_axes)
        return jax.shard_map(lambda x: rounded(x, axes), axis_names=names, **specs)(x)


@straight_through.defjvp
def _unchanged(
    axes: tuple[int, ...], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    result = straight_through(*primals, axes)
    return result, tangents[0].astype(result.dtype)
