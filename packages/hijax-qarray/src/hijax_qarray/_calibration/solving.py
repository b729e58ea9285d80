"""Quantizing one matrix, from the moments of its inputs."""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np

from hijax_qarray._array.qarray import recipe_of
from hijax_qarray._calibration import bases, rounding
from hijax_qarray._calibration.bases import HostBasis
from hijax_qarray._calibration.statistics import Moments
from hijax_qarray._calibration.weights import Matrix
from hijax_qarray._codec.decoding import Coded
from hijax_qarray._codec.recipes import Recipe
from hijax_qarray._transformed.matrix import Frame

# How many outputs a basis is judged on.
_SAMPLE = 256


class Solution(NamedTuple):
    """A matrix's codes, or None if plain rounding is as good; its basis; and the squared errors."""

    coded: Coded | None
    basis: HostBasis
    plain_error: float
    error: float


def expected(moments: Moments, is_also_read: bool) -> np.ndarray:
    """The moments to expect of other inputs, in units of their mean square.

    Feedback pushes error into the directions that the samples leave empty, and other data fills
    some of those. So each input gets noise of its own: as large a share of it as the other inputs
    typically fail to predict, which is the geometric mean of the correlations' eigenvalues. Inputs
    that truly lie near a subspace then keep that advantage.
    """
    size, count = len(moments.gram), moments.count
    found = moments.gram.astype(np.float64)
    found /= max(found.trace() / size, np.finfo(np.float64).tiny)
    squares = found.diagonal() + 1e-6
    # Few samples show correlations that are not there, and sizes that are not typical.
    found *= 0.997 * count / (count + size / 8)
    np.fill_diagonal(found, squares)
    unpredicted = np.exp(np.log(np.linalg.cholesky(found).diagonal() ** 2 / squares).mean())
    typical = np.median(squares) + 1e-3
    # Whatever reads the entries themselves needs them all alike.
    floor = unpredicted * (squares + typical) + 8 / count * typical + is_also_read
    np.fill_diagonal(found, squares + floor)
    return found


def solve(
    matrix: Matrix,
    plain: Coded,
    moments: Moments,
    frame: Frame | None,
    steps: Collection[str],
    is_also_read: bool,
) -> Solution:
    """`plain` is the matrix as plain rounding leaves it."""
    weight, use, coding = matrix.weight, matrix.use, plain.coding
    as_matrix = lambda x: use.as_matrix(np.asarray(x, coding.wide))
    w = as_matrix(np.asarray(weight.values)[matrix.slices(range(len(coding.shape)))])
    likely, identity = expected(moments, is_also_read), bases.identity(coding.shape, use, frame)

    def planned(basis: HostBasis) -> tuple[float, HostBasis, np.ndarray, rounding.Feedback | None]:
        own = basis.moments(likely)
        plan = rounding.feedback(own, coding, use.inputs) if "gptq" in steps else None
        importance = own.diagonal().copy() if plan is None else plan.importance
        sample = basis.into(w[:, :: -(-w.shape[1] // _SAMPLE)])
        return (
            bases.predicted_error(sample, importance, coding, use.inputs),
            basis,
            importance,
            plan,
        )

    choices = bases.choices(identity, frame.block if frame else 1, w, likely)
    _, basis, importance, plan = min(map(planned, choices), key=lambda found: found[0])
    recipe: Recipe = recipe_of(weight.plain)
    for axis in use.stack:
        recipe = recipe.resized(axis, 1)
    importance = (importance / importance.mean()).astype(np.float32)
    stored = use.as_stored(basis.into(w), coding.shape)
    coded, values = rounding.rounded(stored, importance, plan, recipe, use)

    unit = float(np.abs(w).max()) or 1.0
    gram = moments.gram / max(moments.gram.diagonal().max(), np.finfo(np.float32).tiny)

    def energy(x: np.ndarray) -> float:
        x = (x / unit).astype(np.float32, copy=False)
        return max(float(np.einsum("ij,ij->j", gram @ x, x).sum(dtype=float)), 0)

    with np.errstate(all="ignore"):
        total, before = energy(w) or math.inf, energy(as_matrix(_wide(plain)) - w)
        values = as_matrix(values)
        is_finite = np.isfinite(values.astype(coding.dtype)).all()
        after = energy(basis.out_of(values) - w) if is_finite else math.inf
    if not after < before:
        return Solution(None, identity, before / total, before / total)
    return Solution(coded, basis, before / total, after / total)


_wide = jax.jit(Coded.wide)
