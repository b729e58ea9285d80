"""Tuning the scale of each output of each matrix, so that the model's own outputs come closer.

Rounding sees one matrix at a time, and cannot know which errors add up later or cancel. There are few
steps, so no learning rate could be found by trial. Each step instead has Polyak's length: the one that
would remove a set share of the batch's divergence, if that were linear.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from hijax_qarray._array.qarray import QArray, opened
from hijax_qarray._calibration.assembly import Assembly
from hijax_qarray._calibration.batches import spread
from hijax_qarray._calibration.divergence import Divergence
from hijax_qarray._calibration.weights import Weight
from hijax_qarray._codec.decoding import Coded
from hijax_qarray._transformed.matrix import Basis, Frame, Transformed

Values = dict[Weight, QArray | Transformed]

_SHARE = 0.3
# A step moves a scale by about this share of its matrix's relative error at most.
_LONGEST = 0.1
_MOST_HELD_OUT = 2


def tuned(results: Mapping[Weight, Assembly], divergence: Divergence, steps: int) -> Values:
    """The results, with new scales if those do better on batches that the steps did not see."""
    weights, numbers = divergence.model.weights, range(len(divergence.batches))
    parts, before = [results[w] for w in weights], {w: results[w].result() for w in weights}
    held = spread(numbers, min(-(-len(numbers) // 8), _MOST_HELD_OUT))
    lessons = spread([number for number in numbers if number not in held] or numbers, steps)
    zeros = [np.zeros(own.output_shape or (1,) * len(own.weight.shape), "f") for own in parts]
    reaches = [own.error if own.output_shape else 0 for own in parts]

    def on_held_out(dense: Sequence[jax.Array]) -> float:
        checks = divergence.progress(held, "checking", "batch")
        return sum(divergence.with_gradient(dense, zeros, number)[0] for number in checks)

    dense = _dense(before)
    untuned = on_held_out(dense)
    logarithms = _descended(dense, zeros, reaches, lessons, divergence)
    del dense
    after = {
        own.weight: own.result(np.exp(x) if own.output_shape else None)
        for own, x in zip(parts, logarithms)
    }
    return after if on_held_out(_dense(after)) < untuned else before


def _dense(values: Values) -> list[jax.Array]:
    """In at least float32, since a small factor would not move an entry that has 16 bits."""
    return [
        _wide(opened(w.base), w.exponents, w.rotated, jax.typeof(w)._frame)
        if isinstance(w, Transformed)
        else _wide(opened(w), None, None, None)
        for w in values.values()
    ]


@functools.partial(jax.jit, static_argnums=3)
def _wide(base: Coded, exponents: jax.Array, rotated: jax.Array, frame: Frame | None) -> jax.Array:
    return base.wide() if frame is None else Basis(exponents, rotated, frame).out_of(base.wide())


def _descended(
    dense: Sequence[jax.Array],
    start: Sequence[np.ndarray],
    reaches: Sequence[float],
    lessons: Sequence[int],
    divergence: Divergence,
) -> list[np.ndarray]:
    """The logarithm of a factor for each output."""
    logarithms, squares = [x.copy() for x in start], [np.zeros(x.shape) for x in start]
    for step, number in enumerate(divergence.progress(lessons, "tuning", "batch")):
        value, gradients = divergence.with_gradient(dense, logarithms, number)
        directions = []
        for gradient, total, reach in zip(gradients, squares, reaches):
            total += np.square(gradient, dtype=float)
            # As in Adagrad, but an output that has hardly been seen does not leap.
            typical = np.sqrt((total + total.mean() / 10) / (step + 1)) + np.finfo(float).tiny
            directions.append(reach * gradient / typical)
        slope = sum(float(np.vdot(*pair)) for pair in zip(gradients, directions))
        if not 0 < slope < np.inf or not np.isfinite(value):
            break
        length = min(_SHARE * value / slope, _LONGEST) * (1 - step / len(lessons))
        for x, direction in zip(logarithms, directions):
            x -= length * direction
    return logarithms
