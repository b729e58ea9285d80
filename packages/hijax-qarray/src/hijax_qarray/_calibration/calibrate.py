"""`calibrate`."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray._array.qarray import recipe_of
from hijax_qarray._calibration import budget, ladder, tuning
from hijax_qarray._calibration.assembly import Assembly
from hijax_qarray._calibration.batches import repeatable
from hijax_qarray._calibration.choosing import AxisOf, Chooser
from hijax_qarray._calibration.divergence import KINDS, Divergence, NoDerivative
from hijax_qarray._calibration.model import Model
from hijax_qarray._calibration.observation import Observation
from hijax_qarray._calibration.progress import Progress
from hijax_qarray._calibration.report import Costs
from hijax_qarray._calibration.solving import Problem
from hijax_qarray._calibration.statistics import Collector
from hijax_qarray._calibration.weights import Weight
from hijax_qarray._codec import formats
from hijax_qarray._codec.recipes import Recipe
from hijax_qarray._models.tracing import Select

T = TypeVar("T")
B = TypeVar("B")

_STEPS = ("search", "gptq", "awq", "rotation")
_METHODS = {"best": "gptq+awq+rotation", "plain": "gptq"}
_TUNING_STEPS = 14


def calibrate(
    f: Callable[[T, B], object],
    tree: T,
    batches: Iterable[B],
    format: str | Sequence[str] | None = None,
    *,
    bits: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    select: Select | None = None,
    axis: AxisOf = None,
    method: str = "best",
    tuning_steps: int | None = None,
    divergence: str | None = None,
    max_bytes: int = 2**31,
    report: Callable[[Costs], object] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Quantize a model to one format or to a budget, guided by what `f(tree, batch)` computes.

    Each layer of a scanned stack, and each routed expert, gets its own statistics. The same inputs
    give the same result.

    A budget is spent in three steps:

    1. Eight backward passes measure how much each matrix's rounding errors move the outputs.
    2. Each array gets the format that makes the sum of those effects least. All the layers of a
       stack get the same format, and so do weights that the model concatenates. Most groups of 32
       get a 4-bit scale, which multiplies a 16-bit scale for each output.
    3. After rounding, gradient descent tunes the 16-bit scales against the float model's outputs.
       They are kept only if they do better on batches that the descent did not see.

    A weight stays a `QArray` if a `Transformed` would add over 0.1 bit to each entry, if it has
    `round_writes=True`, or if the model would otherwise make it dense, as by joining it to another.

    If no input reaches a weight, as with an expert that is never chosen, it is rounded plainly and
    a warning names it. A matrix also keeps plain rounding if calibrating does no better on the
    samples. A NaN or an infinity among the activations is an error.

    Args:
        f: Runs the model on one batch. It is traced, as under `jax.jit`, on a copy of `tree`.
        tree: Any pytree, or a Flax NNX or Equinox model.
        batches: Any iterable of sample inputs. One that is not a sequence is read once, and kept
            in a temporary file.
        format: As for `quantize`, and "int8" by default. With a budget, the formats to choose
            among, which by default have 2 to 8 bits.
        bits: A budget: the most bits that the chosen weights may average, scales included. Each
            gets the format that serves the outputs best. With a list, the result is a list of
            trees, which share most of the work.
        size: A budget as the most bytes for the whole tree, as `hijax.nbytes` counts them.
        select: Narrows the weights, which are those that `quantize_model` finds. Together with
            `axis` it names them, as for `quantize_tree`.
        axis: As for `quantize_tree`. By default, axes and groups are as `quantize_model` has them.
        method: "best" gives `Transformed` values. "plain" is the best that keeps to `QArray`s, which
            other tools' files can hold. Or join any of "search", "gptq", "awq" and "rotation" with
            "+". Each includes the search for scales, and the last two give `Transformed` values.
        tuning_steps: How many steps of gradient descent, of one batch each, tune the scales against
            the float model's outputs. The default is 14 with a budget, and otherwise 0.
        divergence: What a budget and tuning lower: "kl" if the outputs are logits along their last
            axis, or "squared" for their squared error. The default is "kl" if an output has an
            entry for each row of the model's embedding.
        max_bytes: The most that the statistics may take at once, at 4 n**2 bytes for a matrix of n
            inputs. If they need more, `f` runs on the batches again for each further share. A
            share has at least one matrix.
        report: Is called with the `Costs`, a table of each matrix's bits, error and effect on the
            outputs. Try `print`.
        progress: Whether to show progress bars. By default they show on a terminal.
        **options: Passed to `quantize`. `calibration` affects only what is rounded plainly.

    Returns:
        A copy of `tree` with a `QArray` or a `Transformed` for each chosen weight.
    """
    budgets, steps, bars = budget.budgets(bits, size), _steps_of(method), Progress(progress)
    names = _formats_of(format, bool(budgets), options)
    tuning_steps = _TUNING_STEPS * bool(budgets) if tuning_steps is None else tuning_steps
    _check(f, tuning_steps, divergence, max_bytes, options)
    if budgets and axis is not None:
        options = {"group_size": 32} | options

    with repeatable(batches) as samples:
        chooser = Chooser(f, tree, samples[0])
        # With a budget, this format only stands in until each weight has its own.
        first = "int4" if budgets else names[0]
        model = Model(f, tree, *chooser.choose(select, axis, first, options))
        vocabulary = chooser.vocabulary() if budgets or tuning_steps or report else None
        measure = Divergence(model, samples, divergence, vocabulary, bars)
        if budgets:
            # Other tools' files hold only scales that are plain floats.
            is_plain = method == "plain" or "scale_dtype" in options
            ladders = _ladders(model, chooser, names, is_plain, "scale_dtype" in options)
            planner = budget.Planner(model, ladders, budgets)

        with contextlib.closing(Collector(model.weights, max_bytes)) as collector:
            seen = Observation(model, samples, steps, collector, bars)
            as_given = {weight: recipe_of(weight.plain) for weight in model.weights}
            assemblies = _rounded(seen, planner.plans(seen, measure) if budgets else [as_given])
        _warn_of_unreached(assemblies[0].values())

        trees = []
        for results in assemblies:
            if tuning_steps:
                values = tuning.tuned(results, measure, tuning_steps)
            else:
                values = {weight: result.result() for weight, result in results.items()}
            if report is not None:
                report(_costs(results, values, measure))
            trees.append(model.tree_with(values))
    return trees if isinstance(bits or size, list | tuple) else trees[0]


def _check(
    f: object, tuning_steps: object, divergence: object, max_bytes: int, options: Mapping[str, Any]
) -> None:
    if not callable(f):
        raise TypeError(f"calibrate first takes a function f(tree, batch), but got {type(f)}.")
    if options.get("key") is not None:
        raise ValueError("calibrate chooses each code, so it cannot round at random. Drop `key`.")
    if not max_bytes > 0:
        raise ValueError(f"max_bytes must be positive, but is {max_bytes}.")
    if not isinstance(tuning_steps, int | np.integer) or tuning_steps < 0:
        raise ValueError(f"tuning_steps must be 0 or a positive integer, not {tuning_steps!r}.")
    if divergence not in KINDS:
        raise ValueError(f'divergence must be "kl", "squared" or None, not {divergence!r}.')


def _formats_of(
    format: str | Sequence[str] | None, has_budget: bool, options: Mapping[str, Any]
) -> Sequence[str]:
    is_several = isinstance(format, list | tuple)
    if not has_budget:
        if is_several:
            raise ValueError("To choose among several formats, give a budget: `bits` or `size`.")
        formats.lookup(name := "int8" if format is None else format)
        return [str(name)]
    if not options.get("symmetric", True):
        raise ValueError("A budget uses only symmetric formats. Leave out `symmetric`.")
    names = [format] if isinstance(format, str) else list(format or ladder.FORMATS)
    ladder.check_formats(names)
    return names


def _steps_of(method: str) -> Collection[str]:
    steps = _METHODS.get(method, method).split("+") if isinstance(method, str) else [method]
    if not all(step in _STEPS for step in steps):
        raise ValueError(
            f'Unknown method {method!r}. Give "best", "plain", or any of {", ".join(_STEPS)} '
            'joined by "+".'
        )
    return steps


def _ladders(
    model: Model, chooser: Chooser, names: Sequence[str], is_plain: bool, keeps_dtype: bool
) -> budget.Ladders:
    given = recipe_of(model.weights[0].plain).scale
    dtype = (
        given
        if keeps_dtype and not isinstance(given, Recipe)
        else ladder.scale_dtype(model.weights)
    )
    inputs = lambda weight: None if is_plain else chooser.inputs(model.sources[weight])
    return {w: list(ladder.recipes(w, inputs(w), names, dtype)) for w in model.weights}


def _rounded(
    seen: Observation, plans: Sequence[Mapping[Weight, Recipe]]
) -> list[dict[Weight, Assembly]]:
    """A weight that has the same recipe in several plans is rounded once."""

    def assembly(w: Weight, recipe: Recipe) -> Assembly:
        return Assembly(w, ladder.rounded_plainly(w, recipe), seen.uses.get(w), seen.frames.get(w))

    found = {w: {r: assembly(w, r) for r in {plan[w] for plan in plans}} for w in plans[0]}

    def solve(problem: Problem) -> None:
        for own in found[problem.matrix.weight].values():
            own.solve(problem)

    seen.visit("rounding", solve)
    return [{weight: found[weight][recipe] for weight, recipe in plan.items()} for plan in plans]


def _costs(results: Mapping[Weight, Assembly], values: tuning.Values, measure: Divergence) -> Costs:
    uses = {weight: result.use for weight, result in results.items()}
    errors = {w: (hijax.materialize(q) - w.values).astype(jnp.bfloat16) for w, q in values.items()}
    try:
        effects = measure.effects(errors, uses)
    except NoDerivative:
        effects = {w: np.full([w.shape[n] for n in use.stack], np.nan) for w, use in uses.items()}
    return Costs((c for w, own in results.items() for c in own.costs(effects[w])), measure.kind)


def _warn_of_unreached(results: Iterable[Assembly]) -> None:
    if names := [matrix.name for result in results for matrix in result.unsolved()]:
        warnings.warn(
            f"No input reached {', '.join(names)} in a product or a convolution, so plain rounding "
            "was used there. Add batches that reach each, or leave it out of `select`. A product is "
            "not seen if the weight first goes through something other than a move, a cast, a "
            "scaling or a sum, or is joined to others along both of its axes.",
            stacklevel=3,
        )
