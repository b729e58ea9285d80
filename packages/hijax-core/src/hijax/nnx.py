"""Training Flax NNX models that hold hi values. Only this module imports Flax and Optax.

A variable that several layers share stays shared through `quantize_model`, adapters, steps,
`hijax.materialize`, `hijax.to_arrays`, `hijax.device_put`, `hijax.device_get` and checkpoints.
`nnx.grad` gives it the sum of the gradients of its uses. `jax.grad` gives one for each use, and
`hijax.apply_tangent` and `hijax.Optimizer` add those up.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from hijax._jax.lowering import is_hi
from hijax._training import optimize, parameters
from hijax._trees.graph import is_variable, path_name
from hijax._trees.select import Select
from hijax._types import stand_ins
from hijax.typing import Tree

__all__ = ["Optimizer"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, which keeps the type of each parameter. Flax's own makes each an array.

    It steps as `hijax.Optimizer` does. In place of the master copy of a quantized weight, it keeps
    the master's difference from the weight, in `residuals`.

    Args:
        model: The model, already quantized or adapted.
        tx: Any Optax optimizer. Or one that keeps types itself, with `init` and `step` as
            `hijax.Optimizer` has them. Then there are no residuals.
        wrt: The variables to train, as for `nnx.Optimizer`.
        frozen: As for `hijax.Optimizer`.
        graph: As for `nnx.Optimizer`.
    """

    def __init__(
        self,
        model: object,
        tx: Any,
        *,
        wrt: Any,
        frozen: Select | None = None,
        graph: bool | None = None,
    ) -> None:
        self.frozen = frozen
        variables = nnx.state(model, wrt, graph=graph)
        params = nnx.as_pure(variables)
        if not jax.tree.leaves(params):
            raise ValueError(
                f"wrt={wrt!r} matches no variable, so nothing would be trained. An adapter is part "
                "of its weight's nnx.Param, so pass wrt=nnx.Param, and name what must stay in "
                '`frozen`, as in frozen="base|bias|scale".'
            )
        parameters.check_frozen(params, frozen)
        parts = parameters.opened(params, frozen)
        if frozen is not None and not jax.tree.leaves(parts):
            raise ValueError(
                f"frozen={frozen!r} leaves nothing to train. Matching a weight's own path freezes "
                'its adapter too. To freeze only the weight under an adapter, match "base".'
            )
        seen = parts if hasattr(tx, "step") else optimize.as_arrays(parts)
        # The state of a whole variable takes its metadata, such as the names of its sharded axes.
        boxed = jax.tree.map(_boxed_like, variables, seen, is_leaf=is_variable)
        starter = optax.GradientTransformation(lambda _: tx.init(boxed), None)  # type: ignore[arg-type]
        super().__init__(variables, starter, wrt=wrt, graph=graph)
        self.tx = tx
        dense = {} if hasattr(tx, "step") else _dense_by_path(parts)
        self.residuals = nnx.data({at: nnx.OptState(jnp.zeros_like(x)) for at, x in dense.items()})

    def update(self, model: object, grads: object, /, **kwargs: object) -> Tree:
        """Take one step, in place. The keywords go to the Optax optimizer's `update`.

        Returns:
            The Optax optimizer's updates, or None if `tx` has a `step` of its own.
        """
        pure = lambda tree: nnx.as_pure(nnx.state(tree, self.wrt, graph=self.graph))
        params, state, kwargs = pure(model), nnx.as_pure(self.opt_state), nnx.as_pure(kwargs)
        if any(stand_ins.unlift(x) is not x for x in jax.tree.leaves(params)):
            raise TypeError(
                "Inside a lifted function, an optimizer sees each hi value as a dense array. Lift "
                "only the loss, and update the model outside it."
            )
        parts, slopes, extra = optimize.opened_arguments(params, pure(grads), kwargs, self.frozen)
        if hasattr(self.tx, "step"):
            updates, (parts, state) = None, self.tx.step(slopes, state, parts, **extra)
        else:
            paths = [path_name(keys) for keys, _ in jax.tree.leaves_with_path(parts)]
            dense = _dense_by_path(parts)
            kept = {
                at: dense[at] + x.get_value() for at, x in self.residuals.items() if at in dense
            }
            whole = optimize.OptimizerState(state, list(map(kept.get, paths)), None)
            parts, whole, updates = optimize.advance(self.tx, parts, slopes, whole, extra, {})
            state, pairs = whole.inner, zip(paths, whole.master or ())
            masters = {at: master for at, master in pairs if master is not None}
            for at, x in _dense_by_path(parts).items():
                self.residuals[at].set_value(masters[at] - x)
        nnx.update(model, parameters.closed(params, parts))
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return updates


def _dense_by_path(parts: Tree) -> dict[str, jax.Array]:
    """The array that each hi value stands for."""
    pairs = zip(jax.tree.leaves_with_path(parts), jax.tree.leaves(optimize.as_arrays(parts)))
    return {path_name(keys): dense for (keys, leaf), dense in pairs if is_hi(leaf)}


def _boxed_like(variable: object, value: object) -> object:
    is_whole = is_variable(variable) and jax.tree_util.all_leaves([value])
    return jax.tree.map(lambda _: value, variable) if is_whole else value
