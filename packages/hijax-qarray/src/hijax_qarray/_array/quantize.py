"""`quantize`, its arguments, and the primitive behind it."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import hijax
from hijax.typing import AxisData, Spec, Tree, Value
from hijax_qarray._array.qarray import (
    QArray,
    QuantizedTy,
    check_roundings,
    closed,
    opened,
    recipe_of,
)
from hijax_qarray._codec import encoding, formats, rerounding, underflow
from hijax_qarray._codec.decoding import Coded, Coding
from hijax_qarray._codec.recipes import HALVES, Recipe, Storage, check_piece

Axis = int | Sequence[int] | None


@hijax.primitive(name="quantize")
def quantize_p(
    x: jax.Array,
    noise: jax.Array | None,
    like: QArray | None,
    *,
    recipe: Recipe,
    calibration: str,
    checked_ndim: int = 0,
) -> QArray:
    """Each array along the last `checked_ndim` axes is NaN if it is too small for its scales."""
    sharding = jax.typeof(x).sharding
    for axis, entry in enumerate(sharding.spec.partitions):
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        if (shards := math.prod(sharding.mesh.shape[name] for name in names)) > 1:
            check_piece(recipe, axis, x.shape[axis] // shards)
    if like is None:
        q = encoding.encode(x, noise, recipe, calibration)
    else:
        q = rerounding.round_into(x, noise, opened(like), recipe, calibration)
    return closed(underflow.spoiled_if_lost(q, x, checked_ndim) if checked_ndim else q)


def _straight_through(
    primals: Sequence[Tree], tangents: Sequence[Tree], *, recipe: Recipe, **params: Any
) -> tuple[Tree, Tree]:
    q, tangent = quantize_p(*primals, recipe=recipe, **params), tangents[0]
    if isinstance(tangent, hijax.Zero):
        return q, hijax.Zero(jax.typeof(q).to_tangent_aval())
    return q, tangent.astype(recipe.coding.dtype)


quantize_p.defjvp(_straight_through, symbolic_zeros=True)


@quantize_p.defbatch
def _quantize_batch(
    axis_data: AxisData,
    args: Sequence[Tree],
    dims: Sequence[Spec],
    *,
    recipe: Recipe,
    **params: Any,
) -> tuple[Tree, Spec]:
    stacked: Iterator[Any] = (
        None if arg is None else hijax.move_batch_axis(axis_data, arg, dim)
        for arg, dim in zip(args, dims)
    )
    return quantize_p(*stacked, recipe=recipe.stacked(axis_data.size), **params), 0


def quantize(
    x: Value,
    format: str = "int8",
    *,
    axis: Axis = -1,
    group_size: int | Sequence[int] | None = None,
    symmetric: bool = True,
    calibration: str = "absmax",
    key: jax.Array | None = None,
    scale_dtype: DTypeLike | None = None,
    activations: str | None = None,
    gradients: str | None = None,
    round_writes: bool = False,
) -> QArray:
    """Quantize a floating-point array. Derivatives pass straight through.

    Scales are float32 by default, or float64 for a float64 array. A group that holds a NaN or an
    infinity dequantizes to NaN, and the other groups are unaffected.

    A float16 scale lies between 6e-8 and 65,504. It is an error if any group is too large for that,
    or if all are too small. Under `jit` or another transformation, those groups are NaN instead.

    "mxfp4", "mxfp8" and "nvfp4" take no `group_size`, `symmetric`, `scale_dtype` or "signed". A
    `key` cannot be combined with "mse", which clips. With `round_writes`, "nvfp4" has its float32
    scale for each row, so that rows share nothing.

    For one scale for each output channel of a Flax convolution kernel, give every axis but the
    last.

    With `gradients`, a cotangent is rounded at random, with scales along the axis that each
    backward product sums over. A zero cotangent gives a zero gradient, and `jax.jvp` and second
    derivatives pass straight through the rounding. The noise is a hash of the weight, the input and
    the cotangent. For other noise, pass a new `key` at each step, which also rounds the weights at
    random.

    Args:
        x: The array.
        format: "int2" to "int8"; "uint2" to "uint8", which give each group an offset; the tables
            "nf4" and "iq4_nl"; the floats "fp4", "fp8_e4m3" and "fp8_e5m2"; or "mxfp4", "mxfp8"
            and "nvfp4", whose specifications fix their groups and scales.
        axis: The axis or axes along which values share a scale, or None for one scale in all.
            For a weight, this should be its input axis.
        group_size: Share a scale among this many consecutive values, not along the whole axis. It
            need not divide the axis. With several axes, give one size for all or one for each.
        symmetric: If False, each group also has a zero point.
        calibration: "absmax" fits each group's whole range. "signed" gives the scale a sign, so
            that the largest magnitude lands on the most negative code. "mse" searches for the scale
            with the least squared error, which may clip the largest values.
        key: A PRNG key, to round stochastically and without bias.
        scale_dtype: "float16" or "bfloat16", to store scales, zero points and offsets in 16 bits.
        activations: "int8", "fp8_e4m3" or "mxfp8". A product with the result rounds its dense
            operand to this format, and can then multiply in 8 bits. Derivatives pass straight
            through.
        gradients: "int8", "fp8_e5m2", "fp8_e4m3" or "mxfp8". Both backward products round the
            cotangent to this format, at random and without bias, and multiply in 8 bits. The
            input that they need is saved in 8 bits too. With a weight in groups, the forward product
            may be in floats. "mxfp8" uses floats for that of a `ragged_dot`, and for all three on a
            TPU.
        round_writes: Quantize the dense values that are later written into the result or appended
            to it, as for a KV cache. Otherwise such a write is refused.
    """
    x, definition = as_floats(x), formats.lookup(format)
    grid, axes = definition.grid, _shared_axes(axis, x.ndim)
    if size := definition.group_size:
        if len(axes) > 1 or group_size not in (None, size) or not symmetric or scale_dtype:
            raise ValueError(
                f"{format} has groups of {size} along one axis, its own kind of scale and no zero "
                f"points. Leave out group_size, scale_dtype and symmetric, or use {definition.plain}."
            )
        sizes = {axes[0]: size}
    else:
        sizes = dict(zip(axes, _group_sizes(group_size, axis, len(axes))))  # type: ignore[arg-type]
    blocks, additive = tuple(sizes.get(n, 1) for n in range(x.ndim)), grid.low >= 0
    packed, symmetric = max(axes) if grid.bits < 8 else None, bool(symmetric) and not additive
    coding = Coding(
        format, x.shape, blocks, packed, symmetric, x.dtype, additive, None, bool(round_writes)
    )
    check_roundings(activations=activations, gradients=gradients)
    coding = coding._replace(activations=activations, gradients=gradients)
    storage = _scale_storage(coding, scale_dtype)
    recipe = Recipe(coding, storage, None if symmetric else storage)
    return _quantize(x, None, recipe, calibration, key)


def _scale_storage(coding: Coding, scale_dtype: DTypeLike | None) -> Storage:
    if (fixed := coding.definition.scales) == "e8m0":
        return jnp.dtype(jnp.uint8)
    if fixed:
        # One scale for all the scales of each matrix, so that a stack of layers can be scanned.
        ndim, grouped = len(coding.shape), coding.packed_axis or 0
        # Where rows are written, each has its own.
        stack = grouped if coding.round_writes else max(min(grouped, ndim - 2), 0)
        blocks = (1,) * stack + (None,) * (ndim - stack)
        inner = Coding(fixed, coding.scale_shape, blocks, None, True, coding.wide)
        return Recipe(inner, coding.wide, None)
    for dtype in coding.wide, *HALVES:
        if scale_dtype is None or dtype.name == getattr(scale_dtype, "__name__", str(scale_dtype)):
            return dtype
    raise ValueError(
        f'scale_dtype must be "float16", "bfloat16" or None for {coding.wide}, not {scale_dtype!r}.'
    )


def into_qarray(x: jax.Array, like: QArray, calibration: str, key: jax.Array | None) -> QArray:
    # `x` is not cast first, so that the rounding sees the low bits of a float32 master weight.
    return _quantize(x, _placed_as(x, like), recipe_of(like), calibration, key)


def _placed_as(x: jax.Array, like: QArray) -> QArray | None:
    """The template where `x` is, or None if it is only an outline of a value."""
    arrays = jax.tree.leaves(opened(like)) if isinstance(like, QArray) else []
    concrete = [a for a in arrays if not isinstance(a, jax.core.Tracer)]
    if any(isinstance(a, jax.ShapeDtypeStruct) for a in concrete):
        return None
    if any(isinstance(a, jax.Array) and a.is_deleted() for a in concrete):
        return None
    placed = [a for a in concrete if isinstance(a, jax.Array) and a.committed]
    is_placed = not isinstance(x, jax.core.Tracer) and x.committed
    if is_placed and any(a.devices() != x.devices() for a in placed):
        return hijax.device_put(like, x.sharding)
    wanted, own = jax.typeof(x).sharding, jax.typeof(like).sharding
    if own.spec.partitions == wanted.spec.partitions:
        return like
    # Outside a trace, the mesh must name its devices, which that of a type does not.
    found = [a.sharding for a in (x, *placed) if not isinstance(a, jax.core.Tracer)]
    meshes = [s.mesh for s in (*found, wanted, own) if isinstance(s, jax.NamedSharding)]
    mesh = next(mesh for mesh in meshes if not mesh.empty)
    return hijax.reshard(like, jax.NamedSharding(mesh, wanted.spec))


def _quantize(
    x: jax.Array, like: QArray | None, recipe: Recipe, calibration: str, key: jax.Array | None
) -> QArray:
    encoding.check_calibration(calibration, recipe.coding, is_random=key is not None)
    noise = encoding.noise_for(key, x, recipe.coding)
    ndim = x.ndim if underflow.is_possible(recipe) else 0
    q = quantize_p(x, noise, like, recipe=recipe, calibration=calibration, checked_ndim=ndim)
    if ndim and not isinstance(q, jax.core.Tracer):
        _check_scales(x, q)
    return q


def _check_scales(x: jax.Array, q: QArray) -> None:
    """Raise if float16 could not hold the scales that `x` needs. A trace has no numbers to check."""
    is_spoiled = _is_spoiled(x, opened(q))
    if isinstance(is_spoiled, jax.core.Tracer) or not is_spoiled:
        return
    is_large = jnp.abs(x).max() > 1
    fault = (
        "A group of this array is too large" if is_large else "This array's values are too small"
    )
    raise ValueError(
        f'{fault} for the float16 scales of a {jax.typeof(q)}. Use scale_dtype="bfloat16", or None.'
    )


@jax.jit
def _is_spoiled(x: jax.Array, q: Coded) -> jax.Array:
    return jnp.isfinite(x).all() & jnp.isnan(q.numbers()[0]).any()


def as_floats(x: Value) -> jax.Array:
    if isinstance(x, hijax.HiValue | jax.core.Tracer) and isinstance(jax.typeof(x), QuantizedTy):
        raise TypeError(f"This {jax.typeof(x)} is already quantized. Dequantize it first.")
    x = jnp.asarray(hijax.materialize(x) if isinstance(x, hijax.HiValue) else x)
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
        raise TypeError(
            f"quantize takes float32, bfloat16, float16 or float64, but got {x.dtype}. Convert it "
            "with `.astype(jnp.float32)` if it holds real numbers."
        )
    if x.ndim == 0:
        raise ValueError("quantize takes an array with at least one axis, but got a scalar.")
    return x


def _shared_axes(axis: Axis, ndim: int) -> list[int]:
    if axis is None:
        return list(range(ndim))
    given = list(axis) if isinstance(axis, Sequence) else [axis]
    if not all(isinstance(n, int | np.integer) and -ndim <= n < ndim for n in given):
        raise ValueError(
            f"axis={axis!r} does not fit an array with {ndim} axes. Give an integer from {-ndim} to "
            f"{ndim - 1}, a tuple of them, or None."
        )
    axes = [operator.index(n) % ndim for n in given]
    if not axes or len(set(axes)) != len(axes):
        raise ValueError(f"axis={axis!r} must name at least one axis, and none twice.")
    return axes


def _group_sizes(group_size: Any, axis: Axis, count: int) -> list[int | None]:
    if group_size is None:
        return [None] * count
    if axis is None:
        raise ValueError("axis=None means one scale in all. With group_size, name the axis.")
    sizes = list(group_size) if isinstance(group_size, Sequence) else [group_size] * count
    if len(sizes) != count or not all(isinstance(n, int | np.integer) and n > 0 for n in sizes):
        raise ValueError(
            f"group_size={group_size!r} must be a positive integer, or one for each of axis={axis}."
        )
    return [int(size) for size in sizes]
