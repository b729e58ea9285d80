"""Codes in a little-endian stream of bits, which is how most safetensors schemes pack them."""

import math

import numpy as np


def words(count: int, bits: int) -> int:
    """How many 32-bit words hold `count` codes."""
    return -(-count * bits // 32)


def _straddles(bits: int) -> tuple[int, int]:
    """The shortest run of whole codes and whole bytes: how many codes, and how many bytes."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def unpack(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes along the last axis, as uint8. The packed dtype may be any."""
    codes, width = _straddles(bits)
    data = _in_runs(packed.copy().view(np.uint8), width)
    found = []
    for index in range(codes):
        byte, shift = divmod(index * bits, 8)
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code = code | data[..., byte + 1] << 8 - shift
        found.append(code & 2**bits - 1)
    xp = data.__array_namespace__()
    return xp.stack(found, axis=-1).reshape(*packed.shape[:-1], -1)[..., :count]


def pack(values: np.ndarray, bits: int) -> np.ndarray:
    """Undo `unpack`, into int32 words."""
    codes, width = _straddles(bits)
    padded = _in_runs(values.astype(np.uint8), 32).reshape(*values.shape[:-1], -1, codes)
    data = np.zeros((*padded.shape[:-1], width), np.uint8)
    for index in range(codes):
        byte, shift = divmod(index * bits, 8)
        data[..., byte] |= padded[..., index] << shift
        if shift + bits > 8:
            data[..., byte + 1] |= padded[..., index] >> 8 - shift
    stream = data.reshape(*values.shape[:-1], -1).view(np.int32)
    return np.ascontiguousarray(stream[..., : words(values.shape[-1], bits)])


def _in_runs(data: np.ndarray, length: int) -> np.ndarray:
    """Split the last axis into runs, of which the last is filled up with zeros."""
    if short := -data.shape[-1] % length:
        data = data.__array_namespace__().pad(data, [(0, 0)] * (data.ndim - 1) + [(0, short)])
    return data.reshape(*data.shape[:-1], -1, length)


def signed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes that were stored with half their range added."""
    return (codes - np.uint8(2 ** (bits - 1))).view(np.int8)
