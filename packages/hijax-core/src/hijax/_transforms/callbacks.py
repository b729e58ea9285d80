"""Calls back to Python. Hi values cross to the host and back as their components."""

from collections.abc import Callable
from typing import Any

import jax
from jax import experimental

from hijax._jax import lowering, values
from hijax._jax.lowering import is_hi
from hijax._transforms.control import stop_gradient
from hijax._trees.arrays import from_arrays, to_arrays
from hijax._types.parts import Parts
from hijax._types.stand_ins import unlift
from hijax.typing import Tree, Value


def on_arrays(
    callback: Callable[..., Tree], args: Tree, kwargs: Tree, is_observer: bool = False
) -> tuple[Callable[..., Tree], list[Tree]]:
    """`callback` as a function that JAX can call, and the arguments to give it.

    Args:
        is_observer: The callback gives nothing back, so no derivative can depend on it.
    """
    if not callable(callback):
        raise TypeError(f"Expected a function to call back, but got {callback!r}.")
    leaves, tree = jax.tree.flatten((args, kwargs))
    leaves = list(map(unlift, leaves))
    marks = list(map(is_hi, leaves))
    opened = lambda x: to_arrays(stop_gradient(x) if is_observer else x)

    def call(*parts: Tree) -> Tree:
        args, kwargs = tree.unflatten(from_arrays(x) if hi else x for x, hi in zip(parts, marks))
        return callback(*args, **kwargs)

    return call, [opened(x) if hi else x for x, hi in zip(leaves, marks)]


def _expected(like: Value) -> Tree:
    ty = values.typeof(like) if is_hi(like) else like
    return to_arrays(lowering.unplaced(ty)) if lowering.is_hi_type(ty) else like


def _with_results(
    call_back: Callable[..., Tree],
    callback: Callable[..., Tree],
    results: Tree,
    args: Tree,
    kwargs: Tree,
    **options: Any,
) -> Tree:
    call, parts = on_arrays(callback, args, kwargs)
    declared, tree = jax.tree.flatten(results)
    expected = [_expected(unlift(like)) for like in declared]

    def checked(*parts: Tree) -> list[Tree]:
        found = jax.tree.leaves(call(*parts))
        if len(found) != len(expected):
            raise TypeError(
                f"The callback must give {len(expected)} values, but gave {len(found)}."
            )
        for value, wanted in zip(found, expected):
            # JAX compares only the arrays, and two types can have arrays of one shape.
            if jax.tree.structure(to_arrays(value)) != jax.tree.structure(wanted):
                kind = wanted.type if isinstance(wanted, Parts) else "array"
                raise TypeError(
                    f"The callback must give the {kind} that result_shape_dtypes declares, but gave "
                    f"a {lowering.spelled_out(values.typeof(value))}."
                )
        return list(map(to_arrays, found))

    return tree.unflatten(map(from_arrays, call_back(checked, expected, *parts, **options)))


def pure_callback(
    callback: Callable[..., Tree],
    result_shape_dtypes: Tree,
    *args: Tree,
    sharding: jax.sharding.Sharding | None = None,
    vmap_method: str | None = None,
    **kwargs: Tree,
) -> Tree:
    """`jax.pure_callback`, with hi arguments. A hi result is declared by its type, or a value."""
    options = {"sharding": sharding, "vmap_method": vmap_method}
    return _with_results(jax.pure_callback, callback, result_shape_dtypes, args, kwargs, **options)


def io_callback(
    callback: Callable[..., Tree],
    result_shape_dtypes: Tree,
    *args: Tree,
    sharding: jax.sharding.Sharding | None = None,
    ordered: bool = False,
    **kwargs: Tree,
) -> Tree:
    """`jax.experimental.io_callback`, with hi arguments and results as for `pure_callback`."""
    call_back, options = experimental.io_callback, {"sharding": sharding, "ordered": ordered}
    return _with_results(call_back, callback, result_shape_dtypes, args, kwargs, **options)
