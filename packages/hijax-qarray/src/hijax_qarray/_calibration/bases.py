"""Choosing the input scales and the rotation under which a matrix rounds best.

Scaling a large input down moves its size into the weights, whose group then has a scale that suits
it (AWQ: Lin et al., 2023). A rotation spreads what is left of the outliers, of inputs and weights
alike, over a block (QuIP: Chee et al., 2023).
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hijax_qarray._calibration.weights import Use, Weight
from hijax_qarray._codec.decoding import Coding
from hijax_qarray._transformed.matrix import OTHER, SCALED, STACK, STEPS, Frame, hadamard

# What the exponents and flags may add to each weight.
_MOST_BITS = 0.1
_LARGEST_BLOCK = 32
# An input is multiplied by `its mean square ** -a * that of its weights ** b`. Each is (a, b).
_POWERS, _POWERS_IF_ROTATED = (0.1, 0.4), (0.05, 0.45)


def frame_for(weight: Weight, use: Use, steps: Collection[str]) -> Frame | None:
    """The transform that a weight can have. It depends on shapes alone, so like layers stack."""
    if not use.channels or weight.plain.round_writes:
        return None
    shape, axis = weight.shape, use.channels[-1]
    entries = math.prod(size for n, size in enumerate(shape) if n not in use.stack)
    fits = lambda exponents: 8 * (exponents + 1) <= _MOST_BITS * entries
    choices = (use.channels, (axis,)) if "awq" in steps else ()
    scaled = next((own for own in choices if fits(math.prod(shape[n] for n in own))), ())
    # Rotating costs `block` products for each input, and the matrix one for each of its outputs.
    outputs = entries // math.prod(shape[n] for n in use.channels)
    block = math.gcd(_piece(weight, axis), _LARGEST_BLOCK) if "rotation" in steps else 1
    while block > max(outputs // 4, 1):
        block //= 2
    if not fits(0) or (block == 1 and not scaled):
        return None
    roles = (
        STACK if n in use.stack else SCALED if n in scaled else OTHER for n in range(len(shape))
    )
    return Frame("".join(roles), axis, block)


def _piece(weight: Weight, axis: int) -> int:
    """How much of an axis each device holds."""
    return weight.values.sharding.shard_shape(weight.shape)[axis]


class HostBasis(NamedTuple):
    """A `Basis` in NumPy, for one matrix `[inputs, outputs]`, whose inputs have the shape `sizes`.

    Attributes:
        exponents: They have the rank of `sizes`, and broadcast.
        axis: The one of `sizes` that is rotated.
        block: 1 for no rotation.
    """

    sizes: tuple[int, ...]
    exponents: np.ndarray
    axis: int
    block: int

    def _applied(self, x: np.ndarray, power: int) -> np.ndarray:
        factors = np.exp2(self.exponents * (power / STEPS)).astype(x.dtype)
        x = (x.reshape(*self.sizes, -1) * factors[..., None]).reshape(x.shape)
        return self._rotated(x)

    def _rotated(self, x: np.ndarray) -> np.ndarray:
        if self.block == 1:
            return x
        after = math.prod(self.sizes[self.axis + 1 :]) * x.shape[1]
        turn = hadamard(self.block).astype(x.dtype)
        return (turn @ x.reshape(-1, self.block, after)).reshape(x.shape)

    def into(self, w: np.ndarray) -> np.ndarray:
        return self._applied(w, -1)

    def out_of(self, b: np.ndarray) -> np.ndarray:
        return self._replace(block=1)._applied(self._rotated(b), 1)

    def moments(self, moments: np.ndarray) -> np.ndarray:
        """Those of the transformed inputs."""
        if self.block == 1 and not self.exponents.any():
            return moments
        return self._applied(np.ascontiguousarray(self._applied(moments, 1).T), 1)


def identity(shape: tuple[int, ...], use: Use, frame: Frame | None) -> HostBasis:
    scaled = [bool(frame and frame.roles[axis] == SCALED) for axis in use.inputs]
    sizes = tuple(shape[axis] for axis in use.inputs)
    exponents = np.zeros([size if own else 1 for size, own in zip(sizes, scaled)], np.int8)
    return HostBasis(sizes, exponents, use.inputs.index(frame.axis) if frame else 0, 1)


def choices(plain: HostBasis, block: int, w: np.ndarray, moments: np.ndarray) -> list[HostBasis]:
    """The bases that are worth a look. Inputs that share one exponent get 0."""
    shared = tuple(axis for axis, size in enumerate(plain.exponents.shape) if size == 1)

    def logarithm(squares: np.ndarray) -> np.ndarray:
        squares = squares.reshape(plain.sizes).mean(shared, keepdims=True)
        found = np.log2(squares + 1e-4 * squares.mean() + np.finfo(np.float64).tiny)
        return found - found.mean()

    inputs, weights = logarithm(moments.diagonal()), logarithm(np.square(w, dtype=float).mean(1))

    def scaled(a: float, b: float) -> HostBasis:
        exponents = np.clip(np.round(STEPS * (b * weights - a * inputs)), -127, 127)
        return plain._replace(exponents=exponents.astype(np.int8))

    if block > 1:
        return [scaled(*_POWERS), scaled(*_POWERS_IF_ROTATED)._replace(block=block)]
    return [plain, scaled(*_POWERS)] if plain.exponents.size > 1 else [plain]


def group_starts(coding: Coding, inputs: tuple[int, ...]) -> np.ndarray:
    """The rows of a matrix `[inputs, outputs]` at which a group begins."""
    length, count = coding.shape[inputs[-1]], math.prod(coding.shape[axis] for axis in inputs)
    size = min(coding.blocks[inputs[-1]] or length, length)
    return (np.arange(0, count, length)[:, None] + np.arange(0, length, size)).ravel()


def predicted_error(
    b: np.ndarray, importance: np.ndarray, coding: Coding, inputs: tuple[int, ...]
) -> float:
    """Up to a factor. Rounding adds to each entry a noise in proportion to its group's scale."""
    starts = group_starts(coding, inputs)
    largest = np.maximum.reduceat(np.abs(b), starts)
    return float(np.square(largest, dtype=float).sum(axis=1) @ np.add.reduceat(importance, starts))
