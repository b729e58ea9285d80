"""Which arrays `calibrate` takes, and how it groups each, where the caller did not say."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import jax

from hijax_qarray._array.qarray import QArray
from hijax_qarray._array.quantize import Axis, quantize
from hijax_qarray._models import planning
from hijax_qarray._models.batch import Batch
from hijax_qarray._models.converting import quantized
from hijax_qarray._models.tracing import Found, Select, Traced

T = TypeVar("T")
AxisOf: TypeAlias = Axis | Callable[[str, jax.Array], Axis]


class Chooser(Generic[T]):
    """The model is traced only when something is asked that the caller left open."""

    def __init__(self, f: Callable[[T, Any], object], tree: T, batch: Batch) -> None:
        self._traced, self._batch = Traced(f, tree), batch

    @functools.cached_property
    def _weights(self) -> dict[int, Found]:
        return {id(w.leaf): w for w in self._traced.find(self._batch) if not w.reason}

    def inputs(self, leaf: object) -> tuple[int, ...]:
        return self._weights[id(leaf)].inputs if id(leaf) in self._weights else ()

    def vocabulary(self) -> int | None:
        """How many rows the largest table of embeddings has."""
        rows = lambda w: w.leaf.size // math.prod(w.leaf.shape[axis] for axis in w.inputs)
        return max((rows(w) for w in self._weights.values() if w.is_looked_up), default=None)

    def choose(
        self, select: Select | None, axis: AxisOf, format: str, options: Mapping[str, Any]
    ) -> tuple[Select, Callable[[str, jax.Array], QArray]]:
        """What to select, and the plain rounding of each path and array."""

        def as_given(path: str, leaf: Any) -> Mapping[str, Any]:
            return {"axis": axis(path, leaf) if callable(axis) else axis, **options}

        if select is not None and axis is not None:
            return select, lambda path, leaf: quantize(leaf, format, **as_given(path, leaf))
        keys = self._weights.keys() & (self._traced.selected(select) if select else self._weights)
        planned = (
            (key, planning.plan(w, format, options) if axis is None else as_given(w.path, w.leaf))
            for key, w in self._weights.items()
            if key in keys and w.leaf.size >= planning.LEAST_SIZE
        )
        plans = {
            key: functools.partial(quantized, self._weights[key], {**plan, "format": format})
            for key, plan in planned
            if plan is not None
        }
        # Leaving one weight can expose another that it is joined to.
        while plans and (dense := self._traced.made_dense(self._batch, plans)):
            plans = {key: plan for key, plan in plans.items() if key not in dense}
        if not plans:
            raise ValueError(
                "calibrate found no weight to quantize. `quantize_model(f, tree, batch)` says why "
                "each array is left. To name the arrays yourself, give both `select` and `axis`."
            )
        return lambda _, leaf: id(leaf) in plans, lambda _, leaf: plans[id(leaf)](leaf)
