"""Creating LoRA adapters for a tree of parameters, and attaching, detaching and merging them."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import hijax
from hijax_rank1._lora import LoRA, is_lora, lora, merged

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
    axis: Axis | Callable[[str, Any], Axis | None] | None = None,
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
            its output, and (0, 1, 2) for a two-dimensional convolution. A matrix needs none, nor
            does a weight whose type has `input_axes`, as a quantized one's has. For any other
            weight, None is an error.
    """
    if not isinstance(rank, int | np.integer) or rank < 1:
        raise ValueError(f"The rank must be a positive integer, not {rank!r}.")
    adapters: Adapters = {}

    def create(path: str, leaf: jax.Array) -> object:
        if len(getattr(leaf, "shape", ())) < 2 or not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(f"an adapter needs a floating-point matrix, not {jax.typeof(leaf)}.")
        if path in adapters:
            raise ValueError("two leaves have this path. Rename one of their keys.")
        given = axis(path, leaf) if callable(axis) else axis
        batch, inputs, outputs = _split(leaf.shape, _own_axes(leaf) if given is None else given)
        own_key = jax.random.fold_in(key, len(adapters))
        left = jax.random.normal(own_key, (*batch, *inputs, rank), dtype)
        right = jnp.zeros((*batch, rank, *outputs), dtype)
        adapters[path] = {"left": left / math.sqrt(math.prod(inputs)), "right": right}
        return leaf

    hijax.map_selected(create, tree, select)
    return adapters


def _own_axes(weight: jax.Array) -> Axis:
    """Where a weight divides between the two factors, if its type or its shape leaves no doubt."""
    if weight.ndim == 2:
        return 0
    inputs = sorted(getattr(jax.typeof(weight), "input_axes", None) or ())
    if not 0 < len(inputs) < weight.ndim or inputs[-1] - inputs[0] != len(inputs) - 1:
        raise ValueError(
            f"the shape {weight.shape} does not say which axes are inputs. Pass `axis`: -2 for a "
            "stack of matrices, 0 for Flax's query, key and value, (0, 1) for its attention output, "
            "or (0, 1, 2) for its convolution. It may be a function of the path and the weight."
        )
    # If the inputs come last, as in Equinox, the left factor takes the outputs before them.
    return inputs[0] - 1 if inputs[-1] == weight.ndim - 1 else inputs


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

    def attach(path: str, leaf: jax.Array) -> object:
        unused.discard(path)
        return lora(leaf, adapters[path]["left"], adapters[path]["right"], scale)

    # A shared weight that has an adapter for each use cannot stay one weight.
    attached = hijax.map_selected(
        attach, tree, lambda path, _: path in adapters, share_state=True, untie=True, required=False
    )
    if unused:
        raise ValueError(
            f"The tree has no leaves at {sorted(unused)}. Attach adapters to a tree with the "
            "structure that `init_adapters` was given."
        )
    return attached


def detach_adapters(tree: Tree) -> tuple[Tree, Adapters]:
    """Undo `attach_adapters`: the tree without its adapters, and their factors as they are now.

    The factors do not include the `scale`, so attach them again with the same one. From a stack of
    adapters, this takes the one that was attached last.
    """
    adapters: Adapters = {}
    scales: set[float] = set()

    def detach(path: str, leaf: LoRA) -> object:
        if path in adapters:
            raise ValueError("two leaves have this path. Rename one of their keys.")
        base, left, right = hijax.unpack(leaf)
        adapters[path] = {"left": left, "right": right}
        scales.add(jax.typeof(leaf).scale)
        return base

    bases = hijax.map_selected(detach, tree, lambda _, leaf: is_lora(leaf), required=False)
    if not adapters:
        raise ValueError("The tree has no adapters. Pass the one that `attach_adapters` returned.")
    if len(scales) > 1:
        raise ValueError(
            f"The adapters have the scales {sorted(scales)}, and `attach_adapters` could restore only "
            "one. Save the whole tree instead."
        )
    return bases, adapters


def merge_adapters(tree: Tree, *, convert: Callable[[jax.Array, Any], Any] | None = None) -> Tree:
    """Replace each `LoRA` in a tree, or stack of them, by one weight.

    That is a dense array, in the wider of the base's and the factors' dtypes, because rounding to
    the base's format would lose a small update. To round anyway, pass `convert(dense, base)`, such
    as `hijax_qarray.quantize_like`. It is called once, with the base under all the adapters,
    which may be a plain array.
    """

    def merge(_: str, leaf: object) -> object:
        if not is_lora(leaf):
            return leaf
        dense, base = merged(leaf)
        return dense if convert is None else convert(dense, base)

    return hijax.map_selected(merge, tree, lambda *_: True, required=False)
