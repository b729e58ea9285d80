"""Conformance cases. The references round in plain `jax.numpy`, and share no code with the codec."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from hijax import operations
from hijax_qarray import _overloads, _quantize
from hijax_qarray._dot import dot_q, matmul_q
from hijax_qarray._formats import FORMATS, NF4_LEVELS
from hijax_qarray._quantize import dequantize, quantize
from hijax_testing import Case

P = jax.P
SHAPE = (8, 6)

# For each format: where the largest magnitude goes, and the nearest grid point to a number.
_GRIDS: dict[str, Any] = {
    "int8": (127, jnp.round),
    "int4": (7.499, jnp.round),
    "nf4": (1, lambda y: _nearest(y, jnp.array(NF4_LEVELS))),
    "fp8_e4m3": (448, lambda y: jnp.clip(y, -448, 448).astype(jnp.float8_e4m3fn).astype(y.dtype)),
    "fp8_e5m2": (
        57344,
        lambda y: jnp.clip(y, -57344, 57344).astype(jnp.float8_e5m2).astype(y.dtype),
    ),
}


def _nearest(y: jax.Array, levels: jax.Array) -> jax.Array:
    return levels[jnp.argmin(jnp.abs(y[..., None] - levels[None, None, None]), axis=-1)]


def _rounded(x: jax.Array, format: str) -> jax.Array:
    """The round trip of a matrix, with one scale for every four entries of a column."""
    reach, nearest = _GRIDS[format]
    groups = x.reshape(-1, 4, x.shape[1])
    scale = jnp.abs(groups).max(axis=1, keepdims=True) / reach
    return (nearest(groups / scale) * scale).reshape(x.shape)


def _by_rows(x: jax.Array) -> jax.Array:
    scale = jnp.abs(x).max(axis=-1, keepdims=True) / 127
    return jnp.round(x / scale) * scale


def _normal(key: Any, shape: tuple[int, ...], salt: int = 0, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.fold_in(key, salt), shape, dtype)


def _grouped(x: jax.Array, format: str = "int4") -> Any:
    return quantize(x, format, axis=0, group_size=4)


def _uneven(key: Any) -> Any:
    """An odd packed axis, a last group that is short, and zero points."""
    return quantize(_normal(key, (7, 6)), "int4", axis=0, group_size=4, symmetric=False)


def _identity(x: Any) -> Any:
    return x


def _for_format(format: str) -> list[Case]:
    product = Case(
        f"matmul_{format}",
        matmul_q,
        lambda key: (_normal(key, (4, 8), 1), _grouped(_normal(key, SHAPE), format)),
        jnp.matmul,
        primitive=dot_q,
        shardings=(P("i"), P()) if FORMATS[format].bits == 8 else (P(), P(None, "i")),
    )
    if format not in _GRIDS:
        return [product]
    conversion = Case(
        f"quantize_{format}",
        functools.partial(_grouped, format=format),
        lambda key: (_normal(key, SHAPE),),
        functools.partial(_rounded, format=format),
        primitive=_quantize.quantize_p,
        surrogate=_identity,
        shardings=(P("i"),),
    )
    return [conversion, product]


_CUT, _TAKE = operations.Slice((4, 1), (8, 4), (1, 1)), operations.Take(0)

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
    *(case for format in FORMATS for case in _for_format(format)),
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
        functools.partial(_quantize.cast, dtype=jnp.dtype(jnp.bfloat16)),
        lambda key: (quantize(_normal(key, SHAPE)),),
        lambda x: x.astype(jnp.bfloat16 if x.dtype == jnp.float32 else x.dtype),
        primitive=_quantize.cast,
    ),
    Case(
        "scale",
        _overloads.scale,
        lambda key: (_uneven(key), _normal(key, (), 1)),
        jnp.multiply,
        primitive=_overloads.scale,
    ),
    Case(
        "slice",
        lambda q: dequantize(_overloads.slice_(q, cut=_CUT)),
        lambda key: (_grouped(_normal(key, SHAPE)),),
        lambda x: x[4:, 1:4],
    ),
    Case(
        "slice_through_groups",
        functools.partial(_overloads.slice_, cut=operations.Slice((1, 0), (7, 6), (2, 1))),
        lambda key: (_uneven(key),),
        lambda x: x[1::2],
        primitive=_overloads.slice_,
    ),
    Case(
        "take",
        functools.partial(_overloads.take, take=_TAKE),
        lambda key: (_uneven(key), jax.random.randint(key, (5,), 0, 7)),
        lambda x, rows: x[rows],
        primitive=_overloads.take,
    ),
]
