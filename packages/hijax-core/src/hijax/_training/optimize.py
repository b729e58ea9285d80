"""`Optimizer`: an optimizer for arrays, such as Optax's, applied to values of any type.

The optimizer sees only arrays, and `apply_tangent` applies its updates. A value with a dense
gradient may be unable to hold a small update, so its *master* adds them up in at least float32,
and the value is moved toward that.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from hijax._define.primitive import primitive
from hijax._jax import lowering, values
from hijax._jax.lowering import is_hi
from hijax._training import parameters
from hijax._training.step import apply_tangent, takes_key
from hijax._trees import graph
from hijax._trees.select import Select
from hijax._types import stand_ins
from hijax._types.materialize import materialize_value
from hijax.typing import Tree, Value

T = TypeVar("T")


class Transformation(Protocol):
    """An Optax optimizer, or anything with its two functions."""

    @property
    def init(self) -> Any: ...
    @property
    def update(self) -> Any: ...


class OptimizerState(NamedTuple):
    """The fields' names and order are in users' checkpoints.

    Attributes:
        inner: The state of the optimizer for arrays.
        master: For each leaf that it sees, a master or None. It is None if a key made all needless.
        key: The next PRNG key, when rounding at random.
    """

    inner: Tree
    master: list[jax.Array | None] | None
    key: jax.Array | None


class Optimizer:
    """Applies an Optax optimizer to a tree of arrays and hi values, and keeps each one's type.

    Optax sees a value whose gradient has fields, such as a LoRA, as a dict of those. It sees a value
    with a dense gradient, such as a quantized one, as a float32 master copy, in which small updates
    add up. Weights that are restored or edited between steps replace their part of the master.

    Optax sees a plain array as it is, and never sees integers. The state is a pytree of arrays,
    which `hijax.save` and Orbax can store.

    A type of your own needs only what `hijax.apply_tangent` asks for. If the type rounds, two
    additions help:

    - The keyword `key` on its `apply_tangent` method. The method then gets a PRNG key to round at
      random, and any further keywords of `hijax.apply_tangent`. A type that wraps another takes
      `**rounding` and passes that on.
    - A method `reconciled(self, master)`, which returns two arrays. The first is `master`, with the
      value's own entries wherever the value is not a rounding of it. The second is the first minus
      the value. Without the method, the optimizer rounds the master again and replaces the entries
      that come out differently.

    Args:
        inner: An Optax optimizer, or anything else with its `init` and `update`.
        key: A PRNG key. Values that can round at random then do, and have no master.
        frozen: Parameters, or fields of them, that stay as they are and get no state: a regular
            expression or a function, as for `hijax.map_selected`. A field's path is like
            "layer/kernel/base".
        rounding: Further keywords for `hijax.apply_tangent`.
    """

    State = OptimizerState

    def __init__(
        self,
        inner: Transformation,
        *,
        key: jax.Array | None = None,
        frozen: Select | None = None,
        rounding: Mapping[str, Hashable] | None = None,
    ) -> None:
        self.inner, self.key, self.frozen = inner, key, frozen
        self.rounding = dict(rounding or {})

    def init(self, params: Tree) -> OptimizerState:
        """The state for these parameters. It shares no array with them, so each can be donated."""
        params = graph.map_leaves(stand_ins.unlift, params)
        parameters.check_frozen(params, self.frozen)
        parts = parameters.opened(params, self.frozen)
        seen = as_arrays(parts)
        pairs = zip(jax.tree.leaves(parts), jax.tree.leaves(seen))
        master = [dense if _needs_master(x, self.key) else None for x, dense in pairs]
        is_needless = self.key is not None and all(x is None for x in master)
        state = OptimizerState(self.inner.init(seen), None if is_needless else master, self.key)
        return jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, state)

    def step(
        self, grads: Tree, state: OptimizerState, params: T, **extra: object
    ) -> tuple[T, OptimizerState]:
        """Return the new parameters and state. `extra` goes to the optimizer's `update`."""
        params = graph.map_leaves(stand_ins.unlift, params)
        parts, slopes, extra = opened_arguments(params, grads, extra, self.frozen)
        parts, state, _ = advance(self.inner, parts, slopes, state, extra, self.rounding)
        return parameters.closed(params, parts), state


def opened_arguments(
    params: Tree, grads: Tree, extra: Mapping[str, Any], frozen: Select | None
) -> tuple[Tree, Tree, dict[str, Any]]:
    """The arguments of a step, opened. Those of a line search are among the `extra` ones."""
    keywords = dict(extra)
    if "grad" in extra:
        keywords["grad"] = parameters.opened(params, frozen, extra["grad"])
    if "value_fn" in extra:
        value_fn = extra["value_fn"]
        keywords["value_fn"] = lambda new, **more: value_fn(parameters.closed(params, new), **more)
        # Optax reads the signature, to learn which of the other keywords to pass on.
        keywords["value_fn"].__wrapped__ = value_fn
    return parameters.opened(params, frozen), parameters.opened(params, frozen, grads), keywords


def advance(
    tx: Transformation,
    parts: Tree,
    slopes: Tree,
    state: OptimizerState,
    extra: Mapping[str, Any],
    rounding: Mapping[str, Hashable],
) -> tuple[Tree, OptimizerState, Tree]:
    """One step for opened parameters: their new values, the new state, and the updates of `tx`."""
    named, tree = jax.tree.flatten_with_path(parts)
    masters = state.master or [None] * len(named)
    if len(masters) != len(named):
        raise ValueError(
            f"The optimizer's state is for {len(masters)} parameters, but there are {len(named)}. "
            "Call `init` on the tree that is trained. If NNX layers share a variable, compile the "
            "step with nnx.jit, since other kinds of jit give each layer a copy."
        )
    dense = jax.tree.leaves(as_arrays(parts))
    found = [
        _seen(keys, leaf, own, master, state.key)
        for (keys, leaf), own, master in zip(named, dense, masters)
    ]
    seen = [array for array, _ in found]

    def widened(grads: Tree) -> Tree:
        pairs = zip(tree.flatten_up_to(grads), seen)
        return tree.unflatten(g.astype(jnp.result_type(w)) for g, w in pairs)

    extra = {name: widened(x) if name == "grad" else x for name, x in extra.items()}
    updates, inner = tx.update(widened(slopes), state.inner, tree.unflatten(seen), **extra)
    changes, kept = tree.flatten_up_to(updates), list(masters)
    for n, (array, dropped) in enumerate(found):
        if masters[n] is not None:
            kept[n] = apply_tangent(array, changes[n])
        if dropped is not None:
            changes[n] = dropped + (kept[n] - array)
    key, own = (None, None) if state.key is None else jax.random.split(state.key)
    moved = apply_tangent(parts, tree.unflatten(changes), 1.0, key=own, **rounding)
    return moved, OptimizerState(inner, state.master and kept, key), updates


def as_arrays(parts: Tree) -> Tree:
    """Opened parameters, with the array that each hi value stands for, in at least float32."""

    def visit(keys: graph.KeyPath, leaf: Value) -> Value:
        if is_hi(leaf) and not lowering.stands_for_array(ty := values.typeof(leaf)):
            raise TypeError(
                f"Cannot train the {ty} at {graph.path_name(keys)!r}, because it stands for no "
                "array. Give its class a `materialize` method, or name it in `frozen`."
            )
        return _wide(leaf) if is_hi(leaf) else leaf

    return jax.tree.map_with_path(visit, parts)


def _wide(value: Value) -> jax.Array:
    dense = materialize_value(value)
    if jnp.finfo(dense.dtype).bits >= 32:
        return dense
    # XLA may drop a conversion that another one undoes, and then in one program but not the next.
    return jax.lax.optimization_barrier(dense).astype(jnp.float32)


def _needs_master(leaf: Value, key: jax.Array | None) -> bool:
    return is_hi(leaf) and (key is None or not takes_key(values.typeof(leaf)))


def _seen(
    keys: graph.KeyPath, leaf: Value, dense: Value, master: jax.Array | None, key: jax.Array | None
) -> tuple[Value, jax.Array | None]:
    """What a parameter would be, had it never been rounded, and what rounding has dropped."""
    if not _needs_master(leaf, key):
        return dense, None
    if master is None or master.shape != dense.shape:
        raise ValueError(
            f"The parameter at {graph.path_name(keys)!r} became a {values.typeof(leaf)} after its "
            "optimizer was made. Make the optimizer once the model has its final types."
        )
    return _reconciled(leaf, master.astype(dense.dtype))


@primitive(out_type=lambda ty, master: (master, master), name="reconciled")
def _reconciled(value: Value, master: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`master`, except where `value` was edited or restored, and its difference from `value`."""
    if hasattr(value, "reconciled"):
        return value.reconciled(master)
    # Rounding the master a second time changes nothing, unless the value came from elsewhere.
    dense = _wide(value)
    master = jnp.where(_wide(apply_tangent(value, master - dense)) == dense, master, dense)
    return master, master - dense
