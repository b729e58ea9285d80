"""Training quantized parameters with an Optax optimizer."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import hijax
from hijax.typing import Tree, Value
from hijax_qarray._array.qarray import QArray, is_quantized
from hijax_qarray._array.quantize import quantize_like
from hijax_qarray._array.rescaling import cast
from hijax_qarray._codec.decoding import wide_dtype
from hijax_qarray._transformed.matrix import is_transformed, taken_apart

T = TypeVar("T")


class OptimizerState(NamedTuple):
    """The wrapped optimizer's state, and either master weights or the next PRNG key."""

    inner: Any
    master: Any
    key: Any


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedOptimizer:
    """Applies an Optax optimizer to a tree in which some leaves are quantized.

    Requantizing after each step would lose every update smaller than half a quantization step. So
    by default this keeps a float32 master copy of each quantized leaf. Given a key, it keeps none,
    and rounds stochastically instead.

    Attributes:
        inner: An Optax optimizer, or anything else with its `init` and `update`.
        key: A PRNG key, to choose stochastic rounding.
        calibration: How a group that has moved gets its new scale, as for `quantize`.
    """

    inner: Any
    key: jax.Array | None = dataclasses.field(default=None, kw_only=True)
    calibration: str = dataclasses.field(default="absmax", kw_only=True)

    def init(self, params: Any) -> OptimizerState:
        """The state for these parameters. It shares no array with them, so each can be donated."""
        params = jax.tree.map(hijax.unlift, params)
        dense = jax.tree.map(_dense, params)
        inner = _copied(self.inner.init(dense))
        if self.key is not None:
            return OptimizerState(inner, None, _copied(self.key))
        pairs = zip(jax.tree.leaves(params), jax.tree.leaves(dense))
        master = [weight if _is_rounded(leaf) else None for leaf, weight in pairs]
        return OptimizerState(inner, master, None)

    def step(
        self, grads: Tree, state: OptimizerState, params: Any, **extra: Any
    ) -> tuple[Any, OptimizerState]:
        """Return the new parameters and state. `extra` goes to the optimizer's `update`."""
        leaves, tree = jax.tree.flatten(jax.tree.map(hijax.unlift, params))
        master = state.master or [None] * len(leaves)
        dense = [_dense(leaf) if kept is None else kept for leaf, kept in zip(leaves, master)]
        grads = [g.astype(jnp.result_type(w)) for g, w in zip(tree.flatten_up_to(grads), dense)]
        updates, inner = self.inner.update(
            tree.unflatten(grads), state.inner, tree.unflatten(dense), **extra
        )
        pairs = zip(dense, tree.flatten_up_to(updates))
        dense = [w if u is None else (w + u).astype(jnp.result_type(w)) for w, u in pairs]
        key, *keys = (
            [None] * (len(leaves) + 1)
            if state.key is None
            else jax.random.split(state.key, len(leaves) + 1)
        )
        new = [
            quantize_like(weight, leaf, calibration=self.calibration, key=own)
            if _is_rounded(leaf)
            else weight
            for leaf, weight, own in zip(leaves, dense, keys)
        ]
        kept = state.master and [None if old is None else w for old, w in zip(master, dense)]
        return tree.unflatten(new), OptimizerState(inner, kept, key)


def moved(q: QArray, tangent: jax.Array, step: ArrayLike) -> QArray:
    dense = _dense(q)
    change = jnp.asarray(step, dense.dtype) * jnp.asarray(tangent, dense.dtype)
    return quantize_like(dense + change, q)


def _copied(tree: T) -> T:
    return jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, tree)


def _is_rounded(leaf: object) -> bool:
    return is_quantized(leaf) or is_transformed(leaf)


def _dense(leaf: Value) -> Value:
    if is_transformed(leaf):
        base, basis = taken_apart(leaf)
        return basis.out_of(_dense(base))
    if not is_quantized(leaf):
        return leaf
    return hijax.materialize(cast(leaf, dtype=wide_dtype(leaf.dtype)))
