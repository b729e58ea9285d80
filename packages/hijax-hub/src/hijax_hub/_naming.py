"""Moving weights between a file's flat names and a model that has other names and shapes."""

import difflib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.typing import Value
from hijax_hub._arranged import Arranged, Axes, as_matrix, as_weight, matrix_shape
from hijax_qarray import find_input_axes

T = TypeVar("T")
Names = Mapping[str, str | Sequence[str] | None]


class _Place(NamedTuple):
    """An array of the model, as one tensor or as a stack of `names`, each of the shape `sizes`."""

    path: str
    leaf: Value
    names: list[str]
    is_stack: bool
    sizes: Axes
    inputs: Axes


def into_model(
    f: Callable[[T, Any], object],
    model: T,
    batch: object,
    weights: Mapping[str, Value],
    names: Names,
) -> T:
    """A copy of `model` that holds a file's `weights`, which stay quantized.

    A file has each matrix as `[out, in]`. Tracing `f(model, batch)` shows which axes the model takes
    as inputs, so the transposes and the splitting of heads need not be given.

    Args:
        f: Runs the model on one batch, as for `hijax_qarray.quantize_model`.
        model: Any pytree. Its arrays may be only types, as `nnx.eval_shape` gives them.
        batch: An example of the input.
        weights: A flat dict, as from `load_model` or `hijax.load`. Every tensor must be used.
        names: For each array of floats in the model, a regular expression that matches its whole path,
            and the tensor's name, in which `\\1` is the expression's first group. A list of names is
            stacked along the array's first axis. None keeps the model's own array.
    """
    places = _places(f, model, batch, names)
    wanted = dict.fromkeys(name for place in places for name in place.names)
    for name in (name for name in wanted if name not in weights):
        nearest = difflib.get_close_matches(name, list(weights))
        raise ValueError(f"`names` asks for {name!r}, which `weights` lacks. It has {nearest}.")
    if unused := [name for name in weights if name not in wanted]:
        raise ValueError(
            f"The model has no place for {unused[:10]}, so it would compute something else. Name them "
            "in `names`, or take them out of `weights`."
        )
    values: dict[str, Value] = {}
    made: dict[object, Value] = {}  # So that an embedding and a head of one layout stay tied.
    for place in places:
        key = *place.names, *place[3:], place.leaf.dtype, getattr(place.leaf, "sharding", None)
        if key not in made:
            made[key] = _fitted(place, [weights[name] for name in place.names])
        values[place.path] = made[key]
    return hijax.map_selected(values.get, model, lambda *_: True, short_paths=True)


def from_model(
    f: Callable[[T, Any], object], model: T, batch: object, names: Names
) -> dict[str, Value]:
    """The inverse of `into_model`: a flat dict with matrices as `[out, in]`, as the writers take it."""
    found: dict[str, Value] = {}
    for place in _places(f, model, batch, names):
        for n, name in enumerate(place.names):
            value = _as_stored(place, place.leaf[n] if place.is_stack else place.leaf)
            if (first := found.setdefault(name, value)) is not value and not _same(first, value):
                raise ValueError(
                    f"{place.path!r} and another array are both named {name!r}, but they differ. Give "
                    "it a name of its own."
                )
    return found


def _places(f: Callable[[T, Any], object], model: T, batch: object, names: Names) -> list[_Place]:
    inputs, places, unnamed = find_input_axes(f, model, batch), [], []

    def visit(path: str, leaf: Value) -> Value:
        matches = ((m, to) for p, to in names.items() if (m := re.fullmatch(p, path)))
        match, target = next(matches, (None, None))
        if match is None and jnp.issubdtype(leaf.dtype, jnp.floating):
            unnamed.append(path)
        if match is not None and target is not None:
            is_stack = not isinstance(target, str)
            own = [match.expand(name) for name in ([target] if isinstance(target, str) else target)]
            if is_stack and leaf.shape[:1] != (len(own),):
                raise ValueError(f"its shape is {leaf.shape}, but it has {len(own)} names.")
            axes = tuple(axis - is_stack for axis in inputs.get(path, ()))
            places.append(_Place(path, leaf, own, is_stack, leaf.shape[is_stack:], axes))
        return leaf

    hijax.map_selected(visit, model, lambda *_: True, short_paths=True)
    if unnamed:
        raise ValueError(
            f"No expression in `names` matches the whole of {unnamed[:10]}. Give each a tensor's "
            "name, or None to leave it out."
        )
    return places


def _fitted(place: _Place, tensors: Sequence[Value]) -> Value:
    """The tensors in the shape, dtype and sharding of the model's array."""
    _, leaf, names, is_stack, sizes, inputs = place
    for name, tensor in zip(names, tensors):
        if tensor.shape != (expected := matrix_shape(sizes, inputs) if inputs else sizes):
            raise ValueError(
                f"{name!r} has the shape {tensor.shape}, but {place.path!r}, which is {leaf.shape}, "
                f"needs {expected}. Check `names`, and the model's config."
            )
    tensors = [_kept(lambda x: x.astype(leaf.dtype), x, default=x) for x in tensors]
    value = _kept(lambda *xs: jnp.stack(xs), *tensors) if is_stack else tensors[0]
    if value is None:
        raise ValueError(
            f"{place.path!r} is a stack, but the tensors from {names[0]!r} on are quantized in ways "
            "that cannot be stacked. Use a file with one format for them, or a model with separate layers."
        )
    if inputs and (len(sizes), inputs) != (2, (1,)):
        moved = _kept(functools.partial(as_weight, sizes=sizes, inputs=inputs), value)
        # Scales that are quantized themselves may not survive the move as they are.
        is_good = moved is not None and hijax.nbytes(moved) <= hijax.nbytes(value)
        value = moved if is_good else Arranged(value, sizes, inputs)
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        return value
    # A type's mesh names no devices, so the current one is meant.
    is_concrete = isinstance(sharding.mesh, jax.sharding.Mesh)
    return hijax.device_put(value, sharding if is_concrete else sharding.spec)


def _as_stored(place: _Place, value: Value) -> Value:
    if isinstance(value, Arranged):
        return value.base
    if not place.inputs:
        return value
    matrix = _kept(functools.partial(as_matrix, sizes=place.sizes, inputs=place.inputs), value)
    if matrix is None:
        raise ValueError(
            f"{place.path!r} is a {jax.typeof(value)}, which cannot become `[out, in]` as it is. Merge "
            "any adapter into it, and quantize it along its input axes."
        )
    return matrix


def _kept(change: Callable[..., jax.Array], *values: Value, default: Value = None) -> Value:
    """`change(*values)`, unless that would turn a hi value into an array."""
    steps = hijax.explanation(change, *values)
    return hijax.lift(change)(*values) if all(step.fused for step in steps) else default


def _same(first: Value, second: Value) -> bool:
    return np.array_equal(*map(hijax.materialize, (first, second)))
