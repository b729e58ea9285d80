"""Converting arrays and trees to quantized arrays, and back."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray import _codec, _formats
from hijax_qarray._codec import Coding
from hijax_qarray._type import QArray, assemble, check_piece, coding_of, is_quantized

Axis = int | Sequence[int] | None
CALIBRATIONS = ("absmax", "mse")


@hijax.primitive(name="quantize")
def quantize_p(x: jax.Array, noise: Any, *, coding: Coding, calibration: str) -> QArray:
    sharding = jax.typeof(x).sharding
    for axis, entry in enumerate(sharding.spec.partitions):
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        if (shards := math.prod(sharding.mesh.shape[name] for name in names)) > 1:
            check_piece(coding, axis, x.shape[axis] // shards)
    stored, affine = _codec.encode(x, noise, coding, calibration)
    return assemble(stored, affine, coding, x.dtype)


def _straight_through(primals: Any, tangents: Any, **params: Any) -> Any:
    return quantize_p(*primals, **params), tangents[0]


quantize_p.defjvp(_straight_through, symbolic_zeros=True)


@quantize_p.defbatch
def _quantize_batch(
    axis_data: Any, args: Any, dims: Any, *, coding: Coding, calibration: str
) -> Any:
    x, noise = (
        None if arg is None else hijax.move_batch_axis(axis_data, arg, dim)
        for arg, dim in zip(args, dims)
    )
    packed = None if coding.packed_axis is None else coding.packed_axis + 1
    stacked = coding._replace(shape=jnp.shape(x), blocks=(1, *coding.blocks), packed_axis=packed)  # type: ignore[arg-type]
    return quantize_p(x, noise, coding=stacked, calibration=calibration), 0


def quantize(
    x: Any,
    format: str = "int8",
    *,
    axis: Axis = -1,
    group_size: int | Sequence[int] | None = None,
    symmetric: bool = True,
    calibration: str = "absmax",
    key: jax.Array | None = None,
) -> QArray:
    """Quantize a floating-point array. Derivatives pass straight through.

    Args:
        x: The array.
        format: "int8", "int4", "nf4", "fp8_e4m3" or "fp8_e5m2".
        axis: The axis or axes along which values share a scale, or None for one scale in all.
            For a weight, this should be its input axis.
        group_size: Share a scale among this many consecutive values, not along the whole axis. It
            need not divide the axis. With several axes, give one size for all or one for each.
        symmetric: If False, each group also has a zero point.
        calibration: "absmax" fits each group's whole range. "mse" searches for the scale with the
            least squared error, which may clip the largest values.
        key: A PRNG key, to round stochastically and without bias.
    """
    x, grid = _as_floats(x), _formats.lookup(format)
    axes = _shared_axes(axis, x.ndim)
    sizes = dict(zip(axes, _group_sizes(group_size, axis, len(axes))))
    blocks = tuple(sizes.get(n, 1) for n in range(x.ndim))
    coding = Coding(format, x.shape, blocks, max(axes) if grid.bits == 4 else None, bool(symmetric))
    return _quantize(x, coding, calibration, key)


def quantize_like(
    x: Any, like: QArray, *, calibration: str = "absmax", key: jax.Array | None = None
) -> QArray:
    """Quantize `x` to the type of `like`: its format, blocks, zero points and dtype."""
    x, coding = _as_floats(x), coding_of(_checked("quantize_like", like))
    if x.shape != coding.shape:
        raise ValueError(f"Cannot quantize an array of shape {x.shape} like {jax.typeof(like)}.")
    # Casting afterwards keeps the low bits of a float32 master weight for the rounding to see.
    q = _quantize(x, coding, calibration, key)
    return q if q.dtype == like.dtype else cast(q, dtype=like.dtype)


@hijax.primitive(like=lambda q, *, dtype: q.astype(dtype), name="cast_q")
def cast(q: QArray, *, dtype: Any) -> QArray:
    return assemble(q.qvalue, q.affine.astype(_codec.scale_dtype(dtype)), coding_of(q), dtype)


def _quantize(x: jax.Array, coding: Coding, calibration: str, key: jax.Array | None) -> QArray:
    if calibration not in CALIBRATIONS:
        raise ValueError(f"Unknown calibration {calibration!r}. The choices are {CALIBRATIONS}.")
    noise = None
    if key is not None:
        if calibration == "mse":
            raise ValueError(
                'calibration="mse" clips large values, so rounding with `key` could not be '
                "unbiased. Use one or the other."
            )
        sharding = jax.typeof(x).sharding
        placed = sharding if any(sharding.spec.partitions) else None
        noise = jax.random.uniform(key, x.shape, _codec.scale_dtype(x.dtype), out_sharding=placed)
    return quantize_p(x, noise, coding=coding, calibration=calibration)


def _as_floats(x: Any) -> jax.Array:
    if is_quantized(x):
        raise TypeError(f"This {jax.typeof(x)} is already quantized. Dequantize it first.")
    x = jnp.asarray(x)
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


def _checked(function: str, q: Any) -> Any:
    if not is_quantized(q):
        raise TypeError(f"{function} takes a QArray, but got a {type(q).__name__}. Use `quantize`.")
    return q


def dequantize(q: QArray) -> jax.Array:
    """The array that `q` stands for, in the dtype that it was quantized from."""
    return hijax.materialize(_checked("dequantize", q))


def quantize_tree(
    tree: Any,
    format: str = "int8",
    *,
    select: str | Callable[[str, Any], bool],
    axis: Axis | Callable[[str, Any], Axis],
    **options: Any,
) -> Any:
    """Quantize the chosen arrays of a pytree, such as a model's parameters.

    Args:
        tree: Any pytree.
        format: As for `quantize`.
        select: A regular expression that is searched in each array's "a/b/c" path, or a function
            of that path and the array, as for `hijax.map_selected`.
        axis: The input axis of the weights, or a function of the path and array that gives it. It
            is -2 for Flax's `Dense` and -1 for Equinox's `Linear`.
        **options: Passed to `quantize`. A `key` is split among the arrays.
    """
    _formats.lookup(format)
    key, count = options.pop("key", None), itertools.count()

    def convert(path: str, leaf: Any) -> QArray:
        own = None if key is None else jax.random.fold_in(key, next(count))
        shared = axis(path, leaf) if callable(axis) else axis
        return quantize(leaf, format, axis=shared, key=own, **options)

    return hijax.map_selected(convert, tree, select)
