"""Keras models on the JAX backend with hi values as weights. Only this module imports Keras."""

from collections.abc import Callable, Mapping

import jax
import keras

from hijax._errors import MaterializationError
from hijax._jax import interception, tracing
from hijax._jax.lowering import is_hi
from hijax._jit.lifting import lifting
from hijax.typing import Tree, Value

__all__ = ["functional", "get_weights", "set_weights"]


def _variables(model: keras.Layer) -> dict[str, keras.Variable]:
    if (backend := keras.backend.backend()) != "jax":
        raise RuntimeError(f"Keras runs on {backend}. Set KERAS_BACKEND=jax before importing it.")
    if not model.weights:
        raise ValueError(f"{model.name} has no weights yet. Build it, or call it once.")
    found: dict[str, keras.Variable] = {}
    for number, variable in enumerate(model.weights):  # Keras lets two layers have one name.
        found[f"{variable.path}/{number}" if variable.path in found else variable.path] = variable
    return found


def _paired(model: keras.Layer, weights: Mapping[str, Value]) -> list[tuple[keras.Variable, Value]]:
    variables = _variables(model)
    for path, value in weights.items():
        if path not in variables:
            raise ValueError(
                f"{model.name} has no weight {path!r}. Its paths begin {list(variables)[:5]}. Keras "
                "numbers unnamed layers anew for each model, so give the layers names."
            )
        if value.shape != (shape := tuple(variables[path].shape)):
            raise ValueError(f"The weight {path!r} has the shape {shape}, not {value.shape}.")
    return [(variables[path], value) for path, value in weights.items()]


def get_weights(model: keras.Layer) -> dict[str, Value]:
    """The model's weights by their paths, as a tree to quantize, adapt or save."""
    with lifting():
        return {path: variable.value for path, variable in _variables(model).items()}


def functional(model: keras.Layer) -> Callable[..., Tree]:
    """The function `f(weights, *args, **kwargs)` that calls the model with other weights.

    Changes that a call makes to the model's state, such as its statistics, are dropped.
    """

    def call(weights: Mapping[str, Value], *args: Tree, **kwargs: Tree) -> Tree:
        with keras.StatelessScope(_paired(model, weights)):
            return model(*args, **kwargs)

    return call


def set_weights(model: keras.Layer, weights: Mapping[str, Value]) -> None:
    """Put these weights into the model. Run its `predict`, `generate` or `fit` in `hijax.lifting()`.

    A variable that gets a hi value is no longer trainable, since Keras' optimizers move only arrays.
    """
    for variable, value in _paired(model, weights):
        if is_hi(value):
            _let_hold_hi_values(variable)
        variable.assign(value)


def _let_hold_hi_values(variable: keras.Variable) -> None:
    """Keras has no hook for this, so two private methods are overridden on the one variable."""
    cls = type(variable)

    # Keras converts whatever is assigned to an array, and it assigns every weight after `predict`.
    def written(value: Value, dtype: str | None = None) -> Value:
        return value if _is_held(value) else cls._convert_to_tensor(variable, value, dtype)

    # A plain `jax.jit` would return the dense weight, which Keras would then keep.
    def read(value: Value) -> Value:
        if _is_held(value) and not interception.is_on() and not tracing.is_under_staging():
            raise MaterializationError(
                f"The weight {variable.path!r} is a {jax.typeof(value)}, which Keras would make dense. "
                "Run the model inside `with hijax.lifting():`. To read or save its weights, use "
                "hijax.keras.get_weights and hijax.save."
            )
        return cls._maybe_autocast(variable, value)

    variable._convert_to_tensor, variable._maybe_autocast = written, read
    variable.trainable = False


def _is_held(value: Value) -> bool:
    return is_hi(value) and not isinstance(value, jax.core.Tracer)
