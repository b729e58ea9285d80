"""Running the model on the batches, and turning what each matrix is fed into a `Problem`."""

import collections
import math
from collections.abc import Callable, Collection, Mapping

import jax
import numpy as np

from hijax_qarray._calibration import bases, watching
from hijax_qarray._calibration.assembly import untransformed
from hijax_qarray._calibration.batches import Batches
from hijax_qarray._calibration.model import Model
from hijax_qarray._calibration.progress import Progress
from hijax_qarray._calibration.solving import Problem, posed
from hijax_qarray._calibration.statistics import Collector, Moments, bytes_for
from hijax_qarray._calibration.weights import Matrix, Use, Weight
from hijax_qarray._models.batch import Batch
from hijax_qarray._transformed.matrix import Frame


class Observation:
    """Making one runs the model on every batch.

    Attributes:
        uses: For each weight that met a product or a lookup, the use that it is fitted to.
        frames: The transform of each weight that can have one.
        joined: Sets of weights that the model joins into one array.
    """

    def __init__(
        self,
        model: Model,
        batches: Batches,
        steps: Collection[str],
        collector: Collector,
        progress: Progress,
    ) -> None:
        self._model, self._batches, self._steps = model, batches, steps
        self._collector, self._progress = collector, progress
        matrices = (weight for weight in model.weights if len(weight.shape) > 1)
        self._watched = {w: watching.watched(w.values, w.first, collector) for w in matrices}
        self._watch()
        self.uses, self._also_read = _uses(model.weights, collector)
        # What is done with a dense copy is not seen, and may depend on each entry.
        self._also_read |= model.made_dense(self._watched, batches[0]) & self._watched.keys()
        self.frames = _frames(model, self.uses, steps, batches[0])
        self.joined = set(collector.together)
        self._seen = {matrix for matrix in collector.seen if matrix.use == self.uses[matrix.weight]}
        tables = (w for w in model.weights if w in collector.read and w not in self.uses)
        self._tables = [w for w in tables if len(w.grouped) == 1]
        self.uses |= {w: Use(w.grouped, (), ()) for w in self._tables}
        self._kept: list[Problem] = []

    def _watch(self) -> None:
        for number in self._progress(range(len(self._batches)), "watching", "batch"):
            self._model.run(self._watched, self._batches[number])
            self._collector.end_batch(number)

    def visit(self, title: str, take: Callable[[Problem], object], *, keep: bool = False) -> None:
        """Pass on a problem for each matrix that was reached, and hold it no longer than is needed.

        With `keep`, the next visit needs no new pass over the batches, if the problems fit.
        """
        if self._kept:
            for _ in self._progress(range(len(self._kept)), title, "matrix"):
                take(self._kept.pop())
            return
        # A problem holds a factor of its moments as well.
        keep = keep and 2 * sum(map(bytes_for, self._seen)) <= self._collector.max_bytes

        def pass_on(problem: Problem) -> None:
            self._kept += [problem] * keep
            take(problem)

        waiting = set(self._seen)
        while waiting:
            if not len(self._collector):
                self._collector.start(waiting)
                self._watch()
            if not len(self._collector):
                break
            self._visit_share(title, pass_on, waiting)
        for weight in self._tables:
            # Whoever reads a row needs all of its entries alike.
            matrix = Matrix(weight, self.uses[weight], ())
            rows = math.prod(weight.shape) // matrix.inputs
            pass_on(posed(matrix, Moments(np.eye(matrix.inputs, dtype="f"), rows), None, (), True))

    def _visit_share(
        self, title: str, take: Callable[[Problem], None], waiting: set[Matrix]
    ) -> None:
        share = self._collector
        for matrix, moments in self._progress(share.results(), title, "matrix", len(share)):
            if matrix in waiting:
                waiting.remove(matrix)
                frame, is_read = self.frames.get(matrix.weight), matrix.weight in self._also_read
                take(posed(matrix, moments, frame, self._steps, is_read))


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
