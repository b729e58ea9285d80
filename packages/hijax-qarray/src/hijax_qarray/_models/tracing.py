"""Finding a model's weights, and how it uses each, by tracing it. Nothing is computed."""

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.typing import Value
from hijax_qarray._models import probe, tokens
from hijax_qarray._models.batch import Batch, Form, split
from hijax_qarray._models.probe import Axes

T = TypeVar("T")
Select = str | Callable[[str, Any], bool]

_PRODUCTS = "dot_general", "ragged_dot_general", "conv_general_dilated"


@dataclasses.dataclass(frozen=True, eq=False)
class Found:
    """An array of floats with two or more axes, and what the model does with it.

    Attributes:
        path: Its first path in the tree.
        leaf: The array.
        inputs: The axes that products sum over, or else those of a row that is looked up. It is
            empty if the array is no weight.
        window: Those of the inputs that a convolution slides along.
        cuts: For each axis, a number that a group must divide so that no slice, reshape or shard
            cuts it, or 0 if there is none.
        is_multiplied: Whether it feeds a product.
        is_looked_up: Whether it is a table of embeddings.
        reason: Why it is no weight, if it is none.
    """

    path: str
    leaf: jax.Array | np.ndarray
    inputs: Axes = ()
    window: Axes = ()
    cuts: Axes = ()
    is_multiplied: bool = False
    is_looked_up: bool = False
    reason: str = ""


class Traced(Generic[T]):
    """A function and its tree. The tree is copied for each use, so that nothing changes it.

    Attributes:
        leaves: The tree's arrays and hi values, by their identity. One that is tied is here once.
        paths: The first path of each, without Flax's "/value".
    """

    def __init__(self, f: Callable[[T, Any], object], tree: T) -> None:
        self._f, self._tree = f, tree
        self.leaves: dict[int, Value] = {}
        self.paths: dict[int, str] = {}

        def note(path: str, leaf: Value) -> Value:
            self.paths.setdefault(id(leaf), path)
            return self.leaves.setdefault(id(leaf), leaf)

        hijax.map_selected(note, tree, lambda *_: True, required=False, short_paths=True)

    def selected(self, select: Select, *, required: bool = True) -> set[int]:
        """The leaves of which `select` chooses any path."""
        found: set[int] = set()
        note = lambda _, leaf: found.add(id(leaf)) or leaf  # type: ignore[func-returns-value]
        hijax.map_selected(note, self._tree, select, required=required)
        return found

    def tree_with(self, values: Mapping[int, Value]) -> T:
        replaced = lambda _, leaf: values.get(id(leaf), leaf)
        return hijax.map_selected(replaced, self._tree, lambda *_: True, required=False)

    def _call(self, form: Form) -> Callable[[Sequence[Value], Sequence[Value]], list[Value]]:
        def call(leaves: Sequence[Value], arrays: Sequence[Value]) -> list[Value]:
            result = self._f(self.tree_with(dict(zip(self.leaves, leaves))), form.filled(arrays))
            return [x for x in jax.tree.leaves(result) if isinstance(x, jax.core.Tracer)]

        return call

    def find(self, batch: Batch) -> list[Found]:
        state = _state(self._tree)
        keys = [key for key, leaf in self.leaves.items() if _is_float_matrix(leaf)]
        log, watched = probe.Log(), set(keys) - state

        def run(leaves: Sequence[Value], arrays: Sequence[Value]) -> None:
            pairs = zip(self.leaves, leaves)
            probes = [probe.probe(x, key, log) if key in watched else x for key, x in pairs]
            hijax.lift(self._call(batch[0]))(probes, arrays)

        leaves = list(self.leaves.values())
        program = jax.make_jaxpr(run)(leaves, batch[1])
        counts = [tokens.COMPUTED if _is_float(x) else 0 for x in leaves]
        lookups = tokens.lookups(program, counts + [math.prod(np.shape(x)) for x in batch[1]])
        rows: dict[int, dict[Axes, bool]] = {key: {} for key in keys}
        for (key, row), is_data in lookups.items():
            rows[key][row] = is_data
        return [
            _found(self.paths[key], self.leaves[key], log.of[key], rows[key])
            if key in watched
            else Found(self.paths[key], self.leaves[key], reason="it is state, not a parameter")
            for key in keys
        ]

    def made_dense(
        self, batch: Batch, changes: Mapping[int, Callable[[Value], Value]]
    ) -> dict[int, str]:
        """The leaves whose dense array `lift` would build once they are changed, and where."""
        explanations = []

        def run(leaves: Sequence[Value], arrays: Sequence[Value]) -> None:
            leaves = [changes[k](x) if k in changes else x for k, x in zip(self.leaves, leaves)]
            explanations.append(hijax.explanation(self._call(batch[0]), leaves, arrays))

        jax.make_jaxpr(run)(list(self.leaves.values()), batch[1])
        keys = {f"leaves[{n}]": key for n, key in enumerate(self.leaves) if key in changes}
        # For many rows, an accelerator's product decodes its weight by choice.
        is_chosen = lambda step: step.rule and step.operation in _PRODUCTS
        dense = [step for step in explanations[0] if not step.fused and not is_chosen(step)]
        return {
            keys[s.path]: f"`{s.operation}` at {s.source}" for s in dense[::-1] if s.path in keys
        }


def find_input_axes(
    f: Callable[[T, Any], object], tree: T, batch: object
) -> dict[str, tuple[int, ...]]:
    """For the path of each weight, the axes that products sum over or that an embedding's rows keep.

    The arguments are those of `quantize_model`. The weights may be hi values, or only their types,
    as `jax.eval_shape` gives them.
    """
    model = Traced(f, tree)
    types = {key: jax.typeof(x) for key, x in model.leaves.items()}
    plain = {k: ty.dense for k, ty in types.items() if ty.is_high and hasattr(ty, "dense")}
    twins = {key: jax.ShapeDtypeStruct(ty.shape, ty.dtype) for key, ty in plain.items()}
    found = Traced(f, model.tree_with(twins)).find(split(batch))
    return {w.path: w.inputs for w in found if w.inputs}


def _is_float(x: Value) -> bool:
    ty = jax.typeof(x)
    return ty.is_high or jnp.issubdtype(ty.dtype, jnp.floating)


def _is_float_matrix(x: Value) -> bool:
    return not jax.typeof(x).is_high and _is_float(x) and x.ndim > 1 and x.dtype.itemsize > 1


def _state(tree: object) -> set[int]:
    """The arrays of Flax NNX's caches, statistics and constants."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return set()
    variables = (x for _, x in nnx.iter_graph(tree) if isinstance(x, nnx.Variable))
    kept = [x for x in variables if not isinstance(x, nnx.Param)]
    return set(map(id, jax.tree.leaves(kept)))


def _found(path: str, leaf: jax.Array, uses: probe.Uses, rows: Mapping[Axes, bool]) -> Found:
    tables = [row for row, is_data in rows.items() if is_data and row]
    # Where products disagree, one that sums along the rows of a table suits both.
    inputs = min(uses.products or tables, key=lambda axes: axes not in tables, default=())
    if not inputs:
        return Found(path, leaf, reason=_why_not(uses, rows))
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else None
    sharding = sharding or getattr(leaf, "sharding", None)
    for axis, size in enumerate(sharding.shard_shape(leaf.shape) if sharding else ()):
        uses.cut(axis, size if size < leaf.shape[axis] else 0)
    cuts, window = tuple(uses.cuts[n] for n in range(leaf.ndim)), uses.products.get(inputs, ())
    return Found(path, leaf, inputs, window, cuts, bool(uses.products), bool(tables))


def _why_not(uses: probe.Uses, rows: Mapping[Axes, bool]) -> str:
    if rows:
        return "it is looked up, but not at indices from the batch"
    if uses.others:
        return f"it goes into {' and '.join(list(uses.others)[:2])}, not into a product"
    return "it feeds no product or lookup"
