"""Creating LoRA adapters for a tree of parameters, attaching them, and merging them."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import hijax
from hijax_rank1._lora import is_lora, lora, merged

Tree = TypeVar("Tree")
Adapters = dict[str, dict[str, jax.Array]]
Axis = int | Sequence[int]


def init_adapters(
    key: jax.Array,
    tree: object,
    *,
    select: str | Callable[[str, Any], bool],
    rank: int,
    dtype: DTypeLike = jnp.float32,
    axis: Axis | Callable[[str, Any], Axis] = -2,
) -> Adapters:
    """Factors for the chosen weights of a tree, as `{path: {"left": ..., "right": ...}}`.

    `left` is random and `right` is zero, so attaching them changes nothing until they are trained.
    A weight that a Flax NNX model shares gets one adapter.

    Args:
        key: A PRNG key.
        tree: Any pytree, whose leaves may be hi values.
        select: A regular expression or a function, as for `hijax.map_selected`.
        rank: The rank of each update.
        dtype: The dtype of the factors.
        axis: A weight's input axes, which are adjacent, or a function of its path and itself that
            gives them. Axes before them are batch axes, such as a stack of layers, and those after
            them are outputs. For Flax, that is 0 for attention's query, key and value, (0, 1) for
            its output, and (0, 1, 2) for a two-dimensional convolution.
    """
    if not isinstance(rank, int | np.integer) or rank < 1:
        raise ValueError(f"The rank must be a positive integer, not {rank!r}.")
    adapters: Adapters = {}

    def create(path: str, leaf: jax.Array) -> object:
        if len(getattr(leaf, "shape", ())) < 2 or not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(f"an adapter needs a floating-point matrix, not {jax.typeof(leaf)}.")
        if path in adapters:
            raise ValueError("two leaves have this path. Rename one of their keys.")
        batch, inputs, outputs = _split(leaf.shape, axis(path, leaf) if callable(axis) else axis)
        own_key = jax.random.fold_in(key, len(adapters))
        left = jax.random.normal(own_key, (*batch, *inputs, rank), dtype)
        right = jnp.zeros((*batch, rank, *outputs), dtype)
        adapters[path] = {"left": left / math.sqrt(math.prod(inputs)), "right": right}
        return leaf

    hijax.map_selected(create, tree, select)
    return adapters


def _split(shape: tuple[int, ...], axis: Axis) -> tuple[tuple[int, ...], ...]:
    """The sizes of a weight's batch, input and output axes."""
    try:
        given = list(map(operator.index, axis if isinstance(axis, Sequence) else [axis]))
    except TypeError:
        raise TypeError(
            f"`axis` must be an integer or a tuple of integers, not {axis!r}."
        ) from None
    if not given or not all(-len(shape) <= a < len(shape) for a in given):
        raise ValueError(f"axis={axis} must name one or more axes of the shape {shape}.")
    axes = sorted(a % len(shape) for a in given)
    first, stop = axes[0], axes[0] + len(axes)
    if axes != list(range(first, stop)):
        raise ValueError(f"axis={axis} must name adjacent axes of the shape {shape}, once each.")
    if stop == len(shape):
        raise ValueError(
            f"axis={axis} leaves no output axis after it in the shape {shape}. For a weight that is "
            "stored with its outputs first, as in Equinox and PyTorch, name the output axes instead."
        )
    return shape[:first], shape[first:stop], shape[stop:]


def attach_adapters(
    tree: Tree, adapters: Mapping[str, Mapping[str, ArrayLike]], *, scale: float = 1.0
) -> Tree:
    """The tree with a `LoRA` in place of each leaf that has an adapter. Run it with `hijax.lift`.

    For a Flax NNX model, the result holds the model's own statistics, caches and random streams, so
    running it moves them. Its parameters are copies.
    """
    unused = set(adapters)

    def select(path: str, _: object) -> bool:
        return path in adapters or not adapters

    def attach(path: str, leaf: jax.Array) -> object:
        if path not in adapters:
            return leaf
        unused.discard(path)
        return lora(leaf, adapters[path]["left"], adapters[path]["right"], scale)

    if missing := unused - _paths(tree):
        raise ValueError(
            f"The tree has no leaves at {sorted(missing)}. Attach adapters to a tree with the "
            "structure that `init_adapters` was given."
        )
    attached = hijax.map_selected(attach, tree, select, share_state=True)
    if unused:  # A shared weight has an adapter for each use, so those cannot stay one weight.
        return hijax.map_selected(attach, _unshared(tree, set(unused)), select, share_state=True)
    return attached


def _paths(tree: Tree) -> set[str]:
    """Every path that leads to an array or hi value, in a model that may hold cycles."""
    found: set[str] = set()

    def note(path: str, _: object) -> bool:
        found.add(path)
        return True

    # The second array spares a tree without any the error for choosing nothing.
    hijax.map_selected(lambda _, leaf: leaf, (tree, np.zeros(())), note)
    return {path[2:] for path in found - {"1"}}


def _text(keys: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _unshared(tree: Tree, paths: Collection[str]) -> Tree:
    """The tree with new nodes on the way to each of these paths, and its own nodes elsewhere."""

    def is_elsewhere(keys: jax.tree_util.KeyPath, _: object) -> bool:
        return bool(keys) and not any(f"{path}/".startswith(f"{_text(keys)}/") for path in paths)

    return jax.tree.map_with_path(
        lambda _, node: node, tree, is_leaf=is_elsewhere, is_leaf_takes_path=True
    )


def merge_adapters(tree: Tree, *, convert: Callable[[jax.Array, Any], Any] | None = None) -> Tree:
    """Replace each `LoRA` in a tree, or stack of them, by one weight.

    That is a dense array, in the wider of the base's and the factors' dtypes, because rounding to
    the base's format would lose a small update. To round anyway, pass `convert(dense, base)`, such
    as `hijax_qarray.quantize_like`. It is called once, with the base under all the adapters.
    """

    def merge(_: str, leaf: object) -> object:
        if not is_lora(leaf):
            return leaf
        dense, base = merged(leaf)
        return dense if convert is None else convert(dense, base)

    return hijax.map_selected(merge, tree, lambda *_: True) if _paths(tree) else tree
