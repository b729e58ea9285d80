"""Arrays with each kind of scale that other tools' files have, and their values by NumPy."""

import functools

import ml_dtypes
import numpy as np

from helpers import host_normal as normal
from hijax_qarray import from_codes

F32, F16 = np.float32, np.float16
ROWS, COLUMNS = 24, 256
IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
FP4_OF_BITSANDBYTES = F32([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3]) / 12
E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn


def integers(low, high, columns=COLUMNS, rows=ROWS):
    return np.random.default_rng(abs(low) + high + columns).integers(low, high, (rows, columns))


def spread(x, block):
    return np.repeat(F32(x), block, axis=-1)


def plain(bits):
    codes, scale = integers(-(2 ** (bits - 1)), 2 ** (bits - 1)), F16(normal(ROWS, 8))
    q = from_codes(codes, scale, format=f"int{bits}", blocks=(1, 32))
    return q, F32(codes) * spread(scale, 32)


def with_offsets():
    codes, scale, offset = integers(0, 8), normal(ROWS, 4), normal(ROWS, 4, seed=1)
    scale[0, 0] = 0
    q = from_codes(codes, scale, offset=offset, format="uint3", blocks=(1, 64))
    return q, F32(codes) * spread(scale, 64) + spread(offset, 64)


def two_levels():
    codes, sub, mins = integers(0, 16), integers(0, 64, 8), integers(1, 64, 8)
    d, dmin = F16(normal(ROWS, 1) / 99), F16(normal(ROWS, 1, seed=1) / 9)
    inner = functools.partial(from_codes, format="uint6", blocks=(1, 8))
    q = from_codes(codes, inner(sub, d), offset=inner(mins, -dmin), format="uint4", blocks=(1, 32))
    return q, spread(F32(d) * F32(sub), 32) * F32(codes) - spread(F32(dmin) * F32(mins), 32)


def table_with_quantized_scales():
    codes, sub, d = integers(0, 16), integers(-32, 32, 8), F16(normal(ROWS, 1) / 999)
    scale = from_codes(sub, d, format="int6", blocks=(1, 8))
    q = from_codes(codes, scale, format="iq4_nl", blocks=(1, 32))
    return q, spread(F32(d) * F32(sub), 32) * F32(IQ4)[codes]


def whole_zero_points(packed):
    codes, zeros, scale = integers(0, 4), integers(0, 4, 16), F16(np.abs(normal(ROWS, 16)))
    zero_point = np.uint8(zeros + 1)
    if packed:
        zero_point = from_codes(zeros, 1.0, zero_point=-1.0, format="uint2", blocks=(None, None))
    q = from_codes(codes, scale, zero_point=zero_point, format="uint2", blocks=(1, 16))
    return q, (F32(codes) - spread(zeros + 1, 16)) * spread(scale, 16)


def flat_scales():
    codes, sub = integers(0, 16), integers(0, 256, 4).ravel()
    table, outer = F32(np.linspace(-1, 1, 256) ** 3), np.abs(normal(10)) / 4
    options = {"format": "table", "levels": table, "blocks": (10,)}
    scale = from_codes(sub, outer, offset=np.full(10, 0.7, F32), **options)
    q = from_codes(codes, scale, format="table", levels=FP4_OF_BITSANDBYTES, blocks=(1, 64))
    scales = table[sub] * spread(outer, 10)[: sub.size] + F32(0.7)
    return q, FP4_OF_BITSANDBYTES[codes] * spread(scales.reshape(ROWS, 4), 64)


def partial_blocks():
    values, scale = (normal(ROWS, COLUMNS) * 50).astype(E4M3), normal(2, 3)
    q = from_codes(values.view(np.uint8), scale, format="fp8_e4m3", blocks=(16, 96))
    return q, F32(values) * spread(np.repeat(scale, 16, 0), 96)[:ROWS, :COLUMNS]


def powers_of_two():
    codes, exponents = np.uint8(integers(0, 16)), np.uint8(integers(120, 130, 8))
    q = from_codes(codes, exponents, format="mxfp4", blocks=(1, 32))
    return q, F32(codes.view(E2M1)) * spread(2.0 ** (exponents - 127.0), 32)


FROM_CODES = {
    **{f"int{bits}": functools.partial(plain, bits) for bits in (2, 3, 5, 6, 7, 8)},
    "offsets": with_offsets,
    "two_levels": two_levels,
    "quantized_scales": table_with_quantized_scales,
    "byte_zero_points": functools.partial(whole_zero_points, False),
    "packed_zero_points": functools.partial(whole_zero_points, True),
    "flat_scales": flat_scales,
    "partial_blocks": partial_blocks,
    "mxfp4": powers_of_two,
}
