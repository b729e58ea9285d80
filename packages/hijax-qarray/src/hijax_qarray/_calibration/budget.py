"""Spending a budget of bits where they change the model's outputs least.

An error E in the weights moves the outputs by a divergence of about `E.T F E / 2`, where F is the
Fisher information. The errors of different matrices are independent, so their effects add up. Each
matrix's effect is measured once, with a made-up error of the right pattern, and scaled to each format.
"""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray._calibration import knapsack, ladder, solving
from hijax_qarray._calibration.assembly import transform_bytes
from hijax_qarray._calibration.divergence import Divergence
from hijax_qarray._calibration.model import Model
from hijax_qarray._calibration.observation import Observation
from hijax_qarray._calibration.weights import Use, Weight
from hijax_qarray._codec.recipes import Recipe

Ladders = Mapping[Weight, Sequence[Recipe]]


class Budget(NamedTuple):
    """`unit` is "bits" or "size", as the argument was named."""

    unit: str
    limit: float

    def room(self, entries: int, rest: int) -> int:
        """The bytes for weights with this many entries, if all other arrays take `rest`."""
        if self.unit == "size":
            return int(self.limit) - rest
        numerator, denominator = self.limit.as_integer_ratio()
        return numerator * entries // (8 * denominator)

    def check(self, least: int, entries: int, rest: int) -> None:
        """Raise unless there is room for `least` bytes."""
        if self.room(entries, rest) >= least:
            return
        if self.unit == "size":
            raise ValueError(
                f"size={int(self.limit):,} cannot be met. The least is size={least + rest:,} bytes, "
                f"of which {rest:,} are in arrays that are not quantized."
            )
        bits = (8000 * least // entries + 1) / 1000
        raise ValueError(f"bits={self.limit:g} cannot be met. The least is bits={bits:g}.")


def budgets(bits: object, size: object) -> list[Budget]:
    if bits is not None and size is not None:
        raise ValueError("A budget is given as `bits` or as `size`, but not as both.")
    unit, given = ("size", size) if bits is None else ("bits", bits)
    limits: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    is_number = lambda x: isinstance(x, numbers.Real) and not isinstance(x, bool)
    if given is not None and not (
        limits and all(is_number(x) and 0 < x < math.inf for x in limits)
    ):
        example = "bits=4.5" if unit == "bits" else "size=2 * 10**9, in bytes"
        raise ValueError(
            f"{unit}={given!r} is no budget. Give a positive number, such as {example}."
        )
    return [] if given is None else [Budget(unit, float(limit)) for limit in limits]


class Planner:
    """Making one refuses a budget that cannot be met, before the model is run."""

    def __init__(self, model: Model, ladders: Ladders, budgets: Sequence[Budget]) -> None:
        self._model, self._ladders, self._budgets = model, dict(ladders), budgets
        for weight in (weight for weight, own in ladders.items() if not own):
            raise ValueError(
                f"The shards of {weight.path!r} would cut through the bytes of every format. Make "
                "each shard a multiple of 8 long, or shard another axis."
            )
        # `size` is what `hijax.nbytes` says, and that may count a tied array at each of its places.
        is_size = budgets[0].unit == "size"
        self._counts = {w: model.places(w) if is_size else 1 for w in model.weights}
        counted = sum(n * hijax.nbytes(w.plain) for w, n in self._counts.items())
        self._rest = hijax.nbytes(model.tree_with({})) - counted if is_size else 0
        self._entries = sum(weight.values.size for weight in model.weights)
        self._check(self._least([[weight] for weight in model.weights]))

    def _options(self, unit: Sequence[Weight]) -> list[tuple[int, ...]]:
        """For each way of storing that suits all of these weights, where it is on their ladders."""
        kind = lambda recipe: (recipe.coding.format, isinstance(recipe.scale, Recipe))
        places = [{kind(r): n for n, r in enumerate(self._ladders[weight])} for weight in unit]
        shared = (kind for kind in places[0] if all(kind in own for own in places))
        return [tuple(own[kind] for own in places) for kind in shared]

    def _sizes(self, unit: Sequence[Weight]) -> np.ndarray:
        size = lambda weight, n: self._counts[weight] * ladder.nbytes(self._ladders[weight][n])
        return np.array([sum(map(size, unit, option)) for option in self._options(unit)])

    def _least(self, units: Iterable[Sequence[Weight]]) -> int:
        return sum(int(self._sizes(unit).min()) for unit in units)

    def _check(self, least: int) -> None:
        for budget in self._budgets:
            budget.check(least, self._entries, self._rest)

    def plans(self, seen: Observation, divergence: Divergence) -> list[dict[Weight, Recipe]]:
        """For each budget, each weight's recipe. If transforms do not fit, `seen` loses them."""
        for weight, use in seen.uses.items():
            own = self._ladders[weight]
            self._ladders[weight] = [r for r in own if ladder.keeps_apart(r, use.stack)]
        units = _units(self._model.weights, seen.joined)
        self._check(least := self._least(units))
        rooms = [budget.room(self._entries, self._rest) for budget in self._budgets]
        extra = sum(self._counts[w] * transform_bytes(w, own) for w, own in seen.frames.items())
        if least + extra > min(rooms):
            seen.frames, extra = {}, 0
        effects = _effects(self._ladders, seen, divergence)
        options, sizes = list(map(self._options, units)), list(map(self._sizes, units))
        losses = [
            np.array([sum(effects[w][n] for w, n in zip(unit, option)) for option in own])
            for unit, own in zip(units, options)
        ]
        choices = (knapsack.best(sizes, losses, room - extra) for room in rooms)
        return [
            {
                weight: self._ladders[weight][n]
                for unit, own, choice in zip(units, options, chosen)
                for weight, n in zip(unit, own[choice])
            }
            for chosen in choices
        ]


def _units(weights: Sequence[Weight], joined: Iterable[Collection[Weight]]) -> list[list[Weight]]:
    """Weights that the model joins stay quantized only if they share a format."""
    leaders = {weight: weight for weight in weights}
    for together in joined:
        merged = {leaders[weight] for weight in together}
        first = next(iter(merged), None)
        leaders |= {w: first for w, leader in leaders.items() if first and leader in merged}
    units: dict[Weight, list[Weight]] = {}
    for weight in weights:
        units.setdefault(leaders[weight], []).append(weight)
    return list(units.values())


def _effects(
    ladders: Ladders, seen: Observation, divergence: Divergence
) -> dict[Weight, np.ndarray]:
    """The divergence that each recipe of each weight should cause."""
    uses = {w: seen.uses.get(w) or Use(w.grouped, (), ()) for w in ladders}
    stack = lambda w: [w.shape[axis] for axis in uses[w].stack]
    shares = {w: np.tile(ladder.guessed_errors(own), (*stack(w), 1)) for w, own in ladders.items()}
    trials = {w: np.zeros(w.shape, jnp.bfloat16) for w in ladders}
    reached, random = set(), np.random.default_rng(0)

    def survey(problem: solving.Problem) -> None:
        weight, use, place = matrix = problem.matrix
        error = solving.typical_error(problem, random)
        trials[weight][matrix.region] = use.as_stored(error, matrix.coding.shape)
        shares[weight][place] = ladder.errors(
            matrix, problem.basis, problem.importance, ladders[weight]
        )
        reached.add(weight)

    seen.visit("trying formats", survey, keep=True)
    for weight in (weight for weight in ladders if weight not in reached):
        # The largest entry of a group is about 2.3 standard deviations.
        trials[weight][...] = 2.3 * random.permuted(np.asarray(weight.values, np.float32))
    found = divergence.effects(trials, uses)
    # A matrix that the samples do not show to matter, such as an idle expert, counts as typical.
    each = lambda w: w.values.size / found[w].size
    known = np.concatenate([found[w][found[w] > 0] / each(w) for w in ladders])
    if not known.size:
        raise ValueError(
            "The outputs of f(tree, batch) have no derivative with respect to the weights, so a "
            "budget cannot be shared out. Return floats, such as logits, without stop_gradient."
        )
    filled = {w: np.where(found[w] > 0, found[w], np.median(known) * each(w)) for w in ladders}
    return {w: np.tensordot(filled[w], shares[w], filled[w].ndim) for w in ladders}
