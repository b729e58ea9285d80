"""The caller's function and tree, with other values in place of the selected weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

import hijax
from hijax_qarray._array.qarray import QArray
from hijax_qarray._calibration.weights import Weight
from hijax_qarray._models.batch import Batch, Form
from hijax_qarray._models.tracing import Select

T = TypeVar("T")


class Model(Generic[T]):
    """Copies of the tree are made as they are needed, so that nothing changes the original.

    Attributes:
        weights: The selected arrays. One that is selected at several places is here once.
        sources: For each of those, the tree's own leaf.
    """

    def __init__(
        self,
        f: Callable[[T, Any], object],
        tree: T,
        select: Select,
        plainly: Callable[[str, jax.Array], QArray],
    ) -> None:
        self._f, self._compiled = f, hijax.jit(self._run, static_argnums=2)
        found: dict[tuple[int, object], Weight] = {}
        self.sources: dict[Weight, object] = {}

        def register(path: str, leaf: jax.Array) -> QArray:
            if isinstance(leaf, jax.core.Tracer):
                raise TypeError("calibrate needs the numbers. Call it outside jit, grad and vmap.")
            plain = plainly(path, leaf)
            if (key := (id(leaf), jax.typeof(plain))) not in found:
                values = jnp.asarray(leaf)
                if not jnp.isfinite(values).all():
                    raise ValueError("this weight holds a NaN or an infinity, so no scale fits it.")
                first = next(reversed(found.values())).end if found else 0
                found[key] = Weight(path, values, plain, first)
                self.sources[found[key]] = leaf
            return found[key].plain

        # In this copy each selected array is known by the identity of its plain rounding.
        self._tree = hijax.map_selected(register, tree, select)
        self.weights = list(found.values())
        self._leaves: list[object] = []

        def note(leaf: object) -> object:
            self._leaves.append(leaf)
            return leaf

        self._mapped(note)
        numbers = {id(weight.plain): n for n, weight in enumerate(self.weights)}
        self._numbers = [numbers.get(id(leaf)) for leaf in self._leaves]

    def places(self, weight: Weight) -> int:
        """How many times `hijax.nbytes` counts a weight."""
        return sum(leaf is weight.plain for leaf in self._leaves)

    @property
    def others(self) -> list[object]:
        """The tree's leaves, with None for each weight."""
        return [leaf if n is None else None for leaf, n in zip(self._leaves, self._numbers)]

    def outputs(
        self,
        weights: Sequence[jax.Array],
        others: Sequence[object],
        arrays: Sequence[object],
        form: Form,
    ) -> list[jax.Array]:
        """What the function returns with these dense weights. It is for use under `jit`."""
        leaves = [leaf if n is None else weights[n] for leaf, n in zip(others, self._numbers)]
        return hijax.materialize(self._lifted(leaves, arrays, form))

    def _mapped(self, change: Callable[[object], object]) -> T:
        return hijax.map_selected(lambda _, leaf: change(leaf), self._tree, lambda *_: True)

    def _leaves_with(self, values: Mapping[Weight, object]) -> list[object]:
        by_id = {id(weight.plain): value for weight, value in values.items()}
        return [by_id.get(id(leaf), leaf) for leaf in self._leaves]

    def _built(self, leaves: Sequence[object]) -> T:
        remaining = iter(leaves)
        return self._mapped(lambda _: next(remaining))

    def tree_with(self, values: Mapping[Weight, object]) -> T:
        """The tree with these values, and plain rounding for the other weights."""
        return self._built(self._leaves_with(values))

    def _call(self, leaves: Sequence[object], arrays: Sequence[object], form: Form) -> list[object]:
        results = jax.tree.leaves(self._f(self._built(leaves), form.filled(arrays)))
        if not results:
            raise TypeError(
                "f(tree, batch) returned nothing. It must return the model's outputs, since what "
                "they do not depend on is never computed."
            )
        return [x for x in results if isinstance(x, jax.core.Tracer)]

    def _run(self, leaves: Sequence[object], arrays: Sequence[object], form: Form) -> None:
        self._lifted(leaves, arrays, form)

    def _lifted(
        self, leaves: Sequence[object], arrays: Sequence[object], form: Form
    ) -> list[object]:
        return hijax.lift(lambda leaves, arrays: self._call(leaves, arrays, form))(leaves, arrays)

    def run(self, values: Mapping[Weight, object], batch: Batch) -> None:
        """Run the function for its effects, and wait for them."""
        jax.block_until_ready(self._compiled(self._leaves_with(values), batch[1], batch[0]))
        jax.effects_barrier()

    def made_dense(self, values: Mapping[Weight, object], batch: Batch) -> set[Weight]:
        """The weights whose dense array `lift` would build, if they had these values."""
        call = lambda leaves, arrays: self._call(leaves, arrays, batch[0])
        steps = hijax.explanation(call, self._leaves_with(values), hijax.device_put(batch[1]))
        places = (re.fullmatch(r"leaves\[(\d+)\]", step.path) for step in steps if not step.fused)
        dense = {id(self._leaves[int(place[1])]) for place in places if place}
        return {weight for weight in self.weights if id(weight.plain) in dense}
