"""Training Flax NNX models that hold hi values. Only this module imports Flax and Optax."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from hijax._jax.lowering import Value, is_hi
from hijax._jax.values import Tree
from hijax._training import parameters as _parameters
from hijax._trees.graph import is_variable
from hijax._trees.select import is_selected

__all__ = ["Optimizer"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, which keeps the type of each parameter. Flax's own makes each an array.

    Optax sees a value that stands for an array, such as a quantized one, as a float32 array. What
    rounding drops from an update is kept in `residuals` and added to the next, which trains as master
    weights do. It sees a value that is its own tangent, such as a LoRA, as a dict of its fields.

    Args:
        model: The model, already quantized or adapted.
        tx: Any Optax optimizer. Or an object that rounds in its own way, and so needs no residuals,
            with `init(params)` and `step(grads, state, params)`, which returns the new parameters
            and state.
        wrt: The variables to train, as for `nnx.Optimizer`.
        frozen: Parameters, or fields of them, that stay as they are and get no state: a regular
            expression or a function, as for `hijax.map_selected`. A field's path is like
            "layer/kernel/base".
        graph: As for `nnx.Optimizer`.
    """

    def __init__(
        self,
        model: object,
        tx: Any,
        *,
        wrt: Any,
        frozen: str | Callable[[str, Value], bool] | None = None,
        graph: bool | None = None,
    ) -> None:
        self.frozen = frozen
        variables = nnx.state(model, wrt, graph=graph)
        params = nnx.as_pure(variables)
        self._check_frozen(params)
        parts = _parameters.opened(params, self._is_frozen)
        residuals = {} if hasattr(tx, "step") else _parameters.residuals(parts)
        seen = parts if hasattr(tx, "step") else _parameters.unrounded(parts, residuals)
        # The state of a whole variable takes its metadata, such as the names of its sharded axes.
        boxed = jax.tree.map(_boxed_like, variables, seen, is_leaf=is_variable)
        starter = optax.GradientTransformation(lambda _: tx.init(boxed), None)  # type: ignore[arg-type]
        super().__init__(variables, starter, wrt=wrt, graph=graph)
        self.tx = tx
        self.residuals = nnx.data({path: nnx.OptState(x) for path, x in residuals.items()})

    def _is_frozen(self, path: str, value: Value) -> bool:
        return self.frozen is not None and is_selected(self.frozen, path, value)

    def _check_frozen(self, params: object) -> None:
        if self.frozen is None:
            return
        seen: dict[str, bool] = {}
        _parameters.opened(params, lambda path, x: seen.setdefault(path, self._is_frozen(path, x)))
        if not any(seen.values()):
            raise ValueError(
                f"frozen={self.frozen!r} matches no parameter. The paths begin {list(seen)[:20]}."
            )

    def update(self, model: object, grads: object, /, **kwargs: object) -> Tree:
        """Take one step, in place. The keywords go to the Optax optimizer's `update`.

        Returns:
            The Optax optimizer's updates, or None if `tx` has a `step` of its own.
        """
        pure = lambda tree: nnx.as_pure(nnx.state(tree, self.wrt, graph=self.graph))
        params, state, kwargs = pure(model), nnx.as_pure(self.opt_state), nnx.as_pure(kwargs)
        parts = _parameters.opened(params, self._is_frozen)
        slopes = _parameters.opened(params, self._is_frozen, pure(grads))
        if hasattr(self.tx, "step"):
            updates, (parts, state) = None, self.tx.step(slopes, state, parts, **kwargs)
        else:
            kept = {path: x.get_value() for path, x in self.residuals.items()}
            seen = _parameters.unrounded(parts, kept)
            extra = self._for_line_search(params, seen, kwargs)
            updates, state = self.tx.update(_widened(slopes, parts, seen), state, seen, **extra)
            parts, residuals = _parameters.rounded(parts, optax.apply_updates(seen, updates))
            for path, residual in residuals.items():
                self.residuals[path].set_value(residual)
        nnx.update(model, _parameters.closed(params, parts))
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return updates

    def _for_line_search(self, params: Tree, seen: Tree, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords, with Optax's `grad` and `value_fn` turned to the form of `seen`."""
        extra = dict(kwargs)
        if "grad" in kwargs:
            parts = _parameters.opened(params, self._is_frozen)
            slopes = _parameters.opened(params, self._is_frozen, kwargs["grad"])
            extra["grad"] = _widened(slopes, parts, seen)
        if "value_fn" in kwargs:
            value_fn = kwargs["value_fn"]
            extra["value_fn"] = lambda new: value_fn(_parameters.closed(params, new))
        return extra


def _widened(slopes: Tree, parts: Tree, seen: Tree) -> Tree:
    """The gradients, with that of each hi value in the dtype in which Optax sees the value."""
    return jax.tree.map(lambda g, x, y: g.astype(y.dtype) if is_hi(x) else g, slopes, parts, seen)


def _boxed_like(variable: object, value: object) -> object:
    is_whole = is_variable(variable) and jax.tree_util.all_leaves([value])
    return jax.tree.map(lambda _: value, variable) if is_whole else value
