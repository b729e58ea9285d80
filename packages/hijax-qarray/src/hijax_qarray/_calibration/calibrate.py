"""`calibrate`."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from typing import Any, TypeVar

import jax
from tqdm import tqdm

from hijax_qarray._array.qarray import QArray
from hijax_qarray._array.quantize import Axis, quantize
from hijax_qarray._calibration import bases, solving, watching
from hijax_qarray._calibration.assembly import Assembly, untransformed
from hijax_qarray._calibration.batches import Batch, repeatable
from hijax_qarray._calibration.model import Model, Select
from hijax_qarray._calibration.report import Costs
from hijax_qarray._calibration.statistics import Collector
from hijax_qarray._calibration.weights import Use, Weight
from hijax_qarray._codec import formats
from hijax_qarray._transformed.matrix import Frame

T = TypeVar("T")
B = TypeVar("B")
Item = TypeVar("Item")

_STEPS = ("search", "gptq", "awq", "rotation")
_METHODS = {"best": "gptq+awq+rotation", "plain": "gptq"}


def calibrate(
    f: Callable[[T, B], object],
    tree: T,
    batches: Iterable[B],
    format: str = "int8",
    *,
    select: Select,
    axis: Axis | Callable[[str, jax.Array], Axis],
    method: str = "best",
    max_bytes: int = 2**31,
    report: Callable[[Costs], object] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> T:
    """`quantize_tree`, guided by what `f(tree, batch)` feeds each weight.

    Args:
        f: Runs the model on one batch. It is traced, as under `jax.jit`, on a copy of `tree`.
        tree: Any pytree, or a Flax NNX or Equinox model.
        batches: Any iterable of sample inputs. One that is not a sequence is read once, and kept
            in a temporary file.
        format: As for `quantize`.
        select: As for `quantize_tree`.
        axis: As for `quantize_tree`.
        method: "best" gives `Transformed` values. "plain" is the best that keeps to `QArray`s, which
            other tools' files can hold. Or join any of "search", "gptq", "awq" and "rotation" with
            "+". Each includes the search for scales, and the last two give `Transformed` values.
        max_bytes: The most that the statistics may take at once, at 4 n**2 bytes for a matrix of n
            inputs. If they need more, `f` runs on the batches again for each further share. A
            share has at least one matrix.
        report: Is called with the `Costs`, a table of each matrix's error and bits. Try `print`.
        progress: Whether to show progress bars. By default they show on a terminal.
        **options: Passed to `quantize`. `calibration` affects only what is rounded plainly.

    Returns:
        A copy of `tree` with a `QArray` or a `Transformed` for each selected weight.
    """
    formats.lookup(format)
    steps = _steps_of(method)
    if not callable(f):
        raise TypeError(f"calibrate first takes a function f(tree, batch), but got {type(f)}.")
    if options.get("key") is not None:
        raise ValueError("calibrate chooses each code, so it cannot round at random. Drop `key`.")
    if not max_bytes > 0:
        raise ValueError(f"max_bytes must be positive, but is {max_bytes}.")

    def plainly(path: str, leaf: jax.Array) -> QArray:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("calibrate needs the numbers. Call it outside jit, grad and vmap.")
        return quantize(leaf, format, axis=axis(path, leaf) if callable(axis) else axis, **options)

    def bar(items: Iterable[Item], title: str, unit: str, total: int | None) -> Iterable[Item]:
        hidden = None if progress is None else not progress
        return tqdm(items, title, total, leave=False, unit=unit, disable=hidden)

    with contextlib.ExitStack() as stack:
        again = stack.enter_context(repeatable(batches))
        model = Model(f, tree, select, plainly)
        collector = stack.enter_context(contextlib.closing(Collector(model.weights, max_bytes)))
        matrices = (weight for weight in model.weights if len(weight.shape) > 1)
        watched = {w: watching.watched(w.values, w.first, collector) for w in matrices}

        def watch() -> Batch:
            batch, count = None, len(batches) if isinstance(batches, Sized) else None
            for number, batch in enumerate(bar(again, "watching", "batch", count)):
                model.run(watched, batch)
                collector.end_batch(number)
            if batch is None:
                raise ValueError(
                    "`batches` is empty, so there is nothing to calibrate on. If it is a generator, "
                    "it may have been used up. To quantize without data, use quantize_tree."
                )
            return batch

        example = watch()
        uses, also_read = _uses(model.weights, collector)
        # What is done with a dense copy is not seen, and may depend on each entry.
        also_read |= model.made_dense(watched, example) & watched.keys()
        frames = _frames(model, uses, steps, example)
        results = {w: Assembly(w, uses.get(w), frames.get(w)) for w in model.weights}
        waiting = {matrix for matrix in collector.seen if matrix.use == uses[matrix.weight]}

        def solve() -> None:
            for matrix, moments in bar(collector.results(), "rounding", "matrix", len(collector)):
                if matrix in waiting:
                    waiting.remove(matrix)
                    own, is_read = results[matrix.weight], matrix.weight in also_read
                    found = solving.solve(
                        matrix, own.plain(matrix), moments, own.frame, steps, is_read
                    )
                    own.put(matrix, found, moments.count)

        solve()
        while waiting:
            collector.start(waiting)
            watch()
            if not len(collector):
                break
            solve()

    _warn_of_unreached(results.values())
    if report is not None:
        report(Costs(cost for result in results.values() for cost in result.costs()))
    return model.tree_with({weight: result.result() for weight, result in results.items()})


def _steps_of(method: str) -> Collection[str]:
    steps = _METHODS.get(method, method).split("+") if isinstance(method, str) else [method]
    if not all(step in _STEPS for step in steps):
        raise ValueError(
            f'Unknown method {method!r}. Give "best", "plain", or any of {", ".join(_STEPS)} '
            'joined by "+".'
        )
    return steps


def _uses(
    weights: Collection[Weight], collector: Collector
) -> tuple[dict[Weight, Use], set[Weight]]:
    """The use that each weight is fitted to, and the weights that have others too."""
    counts: dict[Weight, collections.Counter[Use]] = collections.defaultdict(collections.Counter)
    for matrix, count in collector.seen.items():
        counts[matrix.weight][matrix.use] += count
    uses = dict(collector.met)
    for weight, own in counts.items():
        uses[weight] = max(own, key=lambda use: (use.inputs[-1] in weight.grouped, own[use], use))
    # An expert in a branch that never ran gets the type of those that did.
    by_type = {jax.typeof(w.plain): uses[w] for w in weights if w in uses}
    for weight in weights:
        if weight not in collector.read and (use := by_type.get(jax.typeof(weight.plain))):
            uses.setdefault(weight, use)
    return uses, collector.read | {weight for weight, own in counts.items() if len(own) > 1}


def _frames(
    model: Model, uses: Mapping[Weight, Use], steps: Collection[str], batch: Batch
) -> dict[Weight, Frame]:
    """The transforms, but none that would have `lift` build an array that a `QArray` spares it."""
    frames = {w: frame for w, use in uses.items() if (frame := bases.frame_for(w, use, steps))}
    dense_anyway = None
    while frames:
        dense = model.made_dense({w: untransformed(w, own) for w, own in frames.items()}, batch)
        if dense and dense_anyway is None:
            dense_anyway = model.made_dense({}, batch)
        # Of weights that are joined only the first is named, and like weights should stay alike.
        unfit = {jax.typeof(w.plain) for w in dense - (dense_anyway or set())}
        kept = {w: frame for w, frame in frames.items() if jax.typeof(w.plain) not in unfit}
        if len(kept) == len(frames):
            break
        frames = kept
    return frames


def _warn_of_unreached(results: Iterable[Assembly]) -> None:
    if names := [matrix.name for result in results for matrix in result.unsolved()]:
        warnings.warn(
            f"No input reached {', '.join(names)} in a product or a convolution, so plain rounding "
            "was used there. Add batches that reach each, or leave it out of `select`. A product is "
            "not seen if the weight first goes through something other than a move, a cast, a "
            "scaling or a sum, or is joined to others along both of its axes.",
            stacklevel=3,
        )
