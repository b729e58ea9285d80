"""Conformance cases. The references round in plain `jax.numpy`, and share no code with the codec."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import hijax
from hijax import operations
from hijax.typing import Value
from hijax_qarray._array import quantize as _quantize
from hijax_qarray._array import rescaling
from hijax_qarray._array.exchange import from_codes
from hijax_qarray._array.quantize import quantize
from hijax_qarray._conversions import dequantize
from hijax_qarray._products import activations as _activations
from hijax_qarray._products import convolution, lookup, taken
from hijax_qarray._products import ragged as _ragged
from hijax_qarray._products.dot import dot_q, matmul_q
from hijax_qarray._rules import moves
from hijax_qarray._transformed import matrix
from hijax_testing import Case

P = jax.P
SHAPE = (8, 6)


def _by_groups(x: jax.Array) -> jax.Array:
    """The round trip of a matrix through int4, with one scale for every four entries of a column."""
    groups = x.reshape(-1, 4, x.shape[1])
    scale = jnp.abs(groups).max(axis=1, keepdims=True) / 7.499
    return (jnp.round(groups / scale) * scale).reshape(x.shape)


def _by_rows(x: jax.Array) -> jax.Array:
    scale = jnp.abs(x).max(axis=-1, keepdims=True) / 127
    return jnp.round(x / scale) * scale


def _normal(
    key: jax.Array, shape: tuple[int, ...], salt: int = 0, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    return jax.random.normal(jax.random.fold_in(key, salt), shape, dtype)


def _grouped(x: jax.Array, format: str = "int4") -> Any:
    return quantize(x, format, axis=0, group_size=4)


def _uneven(key: jax.Array) -> Any:
    """An odd packed axis, a last group that is short, and zero points."""
    return quantize(_normal(key, (7, 6)), "int4", axis=0, group_size=4, symmetric=False)


def _identity(x: Value) -> Any:
    return x


def _written(x: Value, rows: jax.Array) -> Value:
    return x.at[jnp.array([5, 2])].set(rows)


def _product(format: str) -> Case:
    return Case(
        f"matmul_{format}",
        matmul_q,
        lambda key: (_normal(key, (4, 8), 1), _grouped(_normal(key, SHAPE), format)),
        jnp.matmul,
        primitive=dot_q,
        shardings=(P("i"), P()) if "8" in format else (P(), P(None, "i")),
    )


def _two_levels(key: jax.Array) -> Any:
    """Scales and offsets that are themselves quantized, as in GGUF's K-quants."""

    def random(salt: int, rows: int, scale: Any, format: str, **options: Any) -> Any:
        codes = jax.random.randint(jax.random.fold_in(key, salt), (rows, 8), 0, 32)
        return from_codes(codes, scale, format=format, blocks=(4, 1), **options)

    outer = (_normal(key, (1, 8)) / 500).astype(jnp.float16)
    scale, offset = random(1, 4, outer, "uint6"), random(2, 4, -16 * outer, "uint6")
    return random(3, 16, scale, "uint5", offset=offset)


def _flat_scales(key: jax.Array) -> Any:
    """Scales that are quantized in groups that run across rows, as by bitsandbytes."""
    scale = quantize(_normal(key, (18,)), group_size=4)
    return from_codes(jax.random.randint(key, (6, 6), 0, 16), scale, format="nf4", blocks=(1, 2))


def _general(name: str, make: Callable[[Any], Any], rows: int = 32) -> Case:
    return Case(
        f"matmul_{name}",
        matmul_q,
        lambda key: (_normal(key, (4, rows), 1), make(key)),
        jnp.matmul,
        primitive=dot_q,
        shardings=(P(), P(None, "i")),
    )


def _weight(format: str, **options: Any) -> Callable[[Any], Any]:
    return lambda key: quantize(_normal(key, (32, 8)), format, axis=0, **options)


# One case for each way of storing codes or scales. The package's tests go through every format.
_GENERAL = [
    _general("int3", _weight("int3", group_size=8, scale_dtype="float16", calibration="signed")),
    _general("mxfp4", _weight("mxfp4")),
    _general("nvfp4", _weight("nvfp4")),
    _general("two_levels", _two_levels, rows=16),
]

_FRAME = matrix.Frame("io", 0, 4)


def _transformed_parts(key: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
    exponents = jax.random.randint(key, SHAPE[:1], -16, 16).astype(jnp.int8)
    return _grouped(_normal(key, SHAPE)), exponents, jnp.array(True)


def _untransformed(base: jax.Array, exponents: jax.Array, rotated: jax.Array) -> jax.Array:
    signs = jnp.array([[1.0, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
    turned = jnp.einsum("ij,bjn->bin", signs / 2, base.reshape(-1, 4, base.shape[1]))
    scale = 2 ** (exponents.astype(base.dtype)[:, None] / 16)
    return scale * jnp.where(rotated, turned.reshape(base.shape), base)


_WRAP = functools.partial(matrix.wrap, frame=_FRAME)
_EXPONENTS = (0, 16, -16, 0, 32, 0, 0, -16)
_CONV_OF_CHANNELS = operations.Convolution(
    (0, 1, 2), (1, 0, 2), (0, 1, 2), (1,), ((0, 0),), (1,), (1,)
)
# JAX cannot map a convolution of two arrays along a sharded axis either. How it fails depends on
# the number of devices: on one, it only forgets the sharding.
_UNMAPPABLE = {"sharded_vmap": r"This reshape is not supported|`conv_general_dilated`|float32\[1@i"}


def _transformed_kernel(key: jax.Array) -> matrix.Transformed:
    base, frame = _grouped(_normal(key, (*SHAPE, 1))), matrix.Frame("ioo", 0, 4)
    return matrix.wrap(base, jnp.int8(_EXPONENTS), jnp.array(True), frame=frame)


_TRANSFORMED = [
    Case(
        "transformed",
        _WRAP,
        _transformed_parts,
        _untransformed,
        primitive=matrix.wrap,
        shardings=(P(None, "i"), P(), P()),
    ),
    Case(
        "transformed_convolution",
        hijax.lift(_CONV_OF_CHANNELS, strict=True),
        lambda key: (_normal(key, (2, 8, 3), 1), _transformed_kernel(key)),
        lambda x, w: jnp.einsum("nit,iok->not", x, w),
        unsupported=_UNMAPPABLE,
    ),
    Case(
        "transformed_base",
        matrix.base_of,
        lambda key: (_WRAP(_grouped(_normal(key, SHAPE)), jnp.int8(_EXPONENTS), jnp.array(False)),),
        lambda w: w / 2 ** (jnp.array(_EXPONENTS, w.dtype)[:, None] / 16),
        primitive=matrix.base_of,
        shardings=(P("i"),),
    ),
]

_CUT, _TAKE = operations.Slice((4, 1), (8, 4), (1, 1)), operations.Take(0)
_BY_MATRIX = operations.Dot(((2,), (1,)), ((0,), (0,)))
_RAGGED = operations.RaggedDot()
_CONV = operations.Convolution((0, 1, 2), (0, 1, 2), (0, 1, 2), (1,), ((0, 0),), (1,), (1,))

CASES = [
    Case(
        "quantize",
        quantize,
        lambda key: (_normal(key, SHAPE),),
        _by_rows,
        primitive=_quantize.quantize_p,
        surrogate=_identity,
        shardings=(P(None, "i"),),
    ),
    Case(
        "dequantize", dequantize, lambda key: (_uneven(key),), _identity, shardings=(P(None, "i"),)
    ),
    Case(
        "quantize_int4",
        _grouped,
        lambda key: (_normal(key, SHAPE),),
        _by_groups,
        primitive=_quantize.quantize_p,
        surrogate=_identity,
        shardings=(P("i"),),
    ),
    *map(_product, ("int8", "int4", "nf4", "fp8_e4m3")),
    *_GENERAL,
    *_TRANSFORMED,
    Case(
        "plain_scales",
        rescaling.with_plain_scales,
        lambda key: (_flat_scales(key),),
        _identity,
        primitive=rescaling.with_plain_scales,
    ),
    Case(
        "with_activations",
        # The suite would hold the products of a type that rounds to the dense ones.
        functools.partial(_activations.relabel, activations=None),
        lambda key: (_uneven(key),),
        _identity,
        primitive=_activations.relabel,
    ),
    Case(
        "matmul_two_quantized",
        matmul_q,
        lambda key: (quantize(_normal(key, SHAPE)), quantize(_normal(key, SHAPE, 1)).T),
        jnp.matmul,
        primitive=dot_q,
        shardings=(P("i"), P()),
    ),
    Case(
        "cast",
        functools.partial(rescaling.cast, dtype=jnp.dtype(jnp.bfloat16)),
        lambda key: (quantize(_normal(key, SHAPE)),),
        lambda x: x.astype(jnp.bfloat16 if x.dtype == jnp.float32 else x.dtype),
        primitive=rescaling.cast,
    ),
    Case(
        "scale",
        rescaling.scale,
        lambda key: (_uneven(key), _normal(key, (), 1)),
        jnp.multiply,
        primitive=rescaling.scale,
    ),
    Case(
        "slice",
        lambda q: dequantize(moves.slice_(q, cut=_CUT)),  # type: ignore[arg-type]
        lambda key: (_grouped(_normal(key, SHAPE)),),
        lambda x: x[4:, 1:4],
    ),
    Case(
        "slice_through_groups",
        functools.partial(moves.slice_, cut=operations.Slice((1, 0), (7, 6), (2, 1))),
        lambda key: (_uneven(key),),
        lambda x: x[1::2],
        primitive=moves.slice_,
    ),
    Case(
        "take",
        functools.partial(lookup.take, take=_TAKE),
        lambda key: (_uneven(key), jax.random.randint(key, (5,), 0, 7)),
        lambda x, rows: x[rows],
        primitive=lookup.take,
    ),
    Case(
        "concatenate",
        functools.partial(moves.move, op=operations.Concatenate(0)),
        lambda key: (_grouped(_normal(key, SHAPE)), _grouped(_normal(key, SHAPE, 1))),
        lambda *pieces: jnp.concatenate(pieces),
        primitive=moves.move,
    ),
    Case(
        "write_rows",
        lambda x, rows: dequantize(_written(quantize(x, round_writes=True), rows)),
        lambda key: (_normal(key, SHAPE), _normal(key, (2, SHAPE[1]), 1)),
        lambda x, rows: _by_rows(_written(x, rows)),
        surrogate=_written,
        # Nor can JAX map the gradient of this write to plain arrays along a sharded axis.
        unsupported={"sharded_vmap": "out_sharding"},
    ),
    Case(
        "ragged_dot",
        lambda x, q: _ragged.ragged_dot(x, q, jnp.array([3, 1]), ragged=_RAGGED),
        lambda key: (_normal(key, (4, 8), 1), quantize(_normal(key, (2, *SHAPE)), axis=1)),
        lambda x, w: jnp.concatenate([x[:3] @ w[0], x[3:] @ w[1]]),
        primitive=_ragged.ragged_dot,
    ),
    Case(
        "taken",
        lambda x, q: taken.dot_q_taken(x, q, q, jnp.array([0, 1]), dot=_BY_MATRIX, side=1),
        lambda key: (_normal(key, (2, 4, 8), 1), quantize(_normal(key, (2, *SHAPE)), axis=1)),
        jnp.matmul,
        primitive=taken.dot_q_taken,
    ),
    Case(
        "convolution",
        functools.partial(convolution.convolve, conv=_CONV),
        lambda key: (_normal(key, (2, 8, 7), 1), quantize(_normal(key, (2, *SHAPE)), axis=1)),
        lambda x, w: jnp.einsum("nikt,oik->not", jnp.stack([x[..., :-1], x[..., 1:]], -1), w),
        primitive=convolution.convolve,
        unsupported=_UNMAPPABLE,
    ),
]
