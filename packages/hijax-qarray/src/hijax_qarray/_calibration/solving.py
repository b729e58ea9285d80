"""Quantizing one matrix, from the moments of its inputs."""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import numpy as np
import scipy  # It imports `linalg` at first use, which spares other programs a third of a second.

from hijax_qarray._calibration import bases, rounding
from hijax_qarray._calibration.bases import HostBasis
from hijax_qarray._calibration.statistics import Moments
from hijax_qarray._calibration.weights import Matrix
from hijax_qarray._codec.decoding import Coded
from hijax_qarray._codec.recipes import Recipe
from hijax_qarray._transformed.matrix import Frame

# How many outputs a basis is judged on.
_SAMPLE = 256


class Problem(NamedTuple):
    """All that rounding a matrix needs, which is the same for every format.

    Attributes:
        identity: The basis that changes nothing.
        basis: The one in which the matrix should round best.
        importance: What a squared error costs at each input of that basis.
        plan: How errors are fed to later inputs, if they are.
    """

    matrix: Matrix
    moments: Moments
    identity: HostBasis
    basis: HostBasis
    importance: np.ndarray
    plan: rounding.Feedback | None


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
    unpredicted = np.exp(np.log(rounding.cholesky(found).diagonal() ** 2 / squares).mean())
    typical = np.median(squares) + 1e-3
    # Whatever reads the entries themselves needs them all alike.
    floor = unpredicted * (squares + typical) + 8 / count * typical + is_also_read
    np.fill_diagonal(found, squares + floor)
    return found


def posed(
    matrix: Matrix,
    moments: Moments,
    frame: Frame | None,
    steps: Collection[str],
    is_also_read: bool,
) -> Problem:
    w, use, coding = matrix.values(), matrix.use, matrix.coding
    likely, identity = expected(moments, is_also_read), bases.identity(coding.shape, use, frame)

    def in_basis(basis: HostBasis) -> Problem:
        own = basis.moments(likely)
        plan = rounding.feedback(own, coding, use.inputs) if "gptq" in steps else None
        importance = own.diagonal().copy() if plan is None else plan.importance
        return Problem(matrix, moments, identity, basis, importance, plan)

    def predicted_error(problem: Problem) -> float:
        sample = problem.basis.into(w[:, :: -(-w.shape[1] // _SAMPLE)])
        return bases.predicted_error(sample, problem.importance, coding, use.inputs)

    choices = bases.choices(identity, frame.block if frame else 1, w, likely)
    return min(map(in_basis, choices), key=predicted_error)


def typical_error(problem: Problem, random: np.random.Generator) -> np.ndarray:
    """An error like those that rounding leaves, if each entry is off by its group's largest."""
    matrix, plan = problem.matrix, problem.plan
    b = problem.basis.into(matrix.values())
    starts = bases.group_starts(matrix.coding, matrix.use.inputs)
    noise = np.maximum.reduceat(np.abs(b), starts).repeat(np.diff(starts, append=len(b)), axis=0)
    noise *= 2 * random.integers(2, size=b.shape, dtype=np.int8) - 1
    if plan is not None:
        order = plan.runs.ravel()
        noise = np.pad(noise, ((0, 1), (0, 0)))
        noise[order] = scipy.linalg.solve_triangular(
            plan.upper, noise[order], trans="T", unit_diagonal=True, check_finite=False
        )
    return problem.basis.out_of(noise[: len(b)])


def solve(problem: Problem, recipe: Recipe, plain: Coded) -> Solution:
    """`recipe` is the whole weight's, and `plain` is the matrix as plain rounding leaves it."""
    matrix, moments, identity, basis, importance, plan = problem
    w, use, coding = matrix.values(), matrix.use, plain.coding
    as_matrix = lambda x: use.as_matrix(np.asarray(x, coding.wide))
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
