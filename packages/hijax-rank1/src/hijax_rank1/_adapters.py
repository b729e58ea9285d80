"""Creating LoRA adapters for a tree of parameters, attaching them, and merging them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax_rank1._lora import LoRA, LoRATy, lora, merged

Adapters = dict[str, dict[str, jax.Array]]


def init_adapters(
    key: jax.Array,
    tree: Any,
    *,
    select: str | Callable[[str, Any], bool],
    rank: int,
    dtype: Any = jnp.float32,
) -> Adapters:
    """Factors for the chosen matrices of a tree, as `{path: {"left": ..., "right": ...}}`.

    `left` is random and `right` is zero, so attaching them changes nothing until they are trained.
    Axes before a leaf's last two are batch axes, such as a stack of layers.

    Args:
        key: A PRNG key.
        tree: Any pytree, whose leaves may be hi values.
        select: A regular expression or a function, as for `hijax.map_selected`.
        rank: The rank of each update.
        dtype: The dtype of the factors.
    """
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"The rank must be a positive integer, not {rank!r}.")
    adapters: Adapters = {}

    def create(path: str, leaf: Any) -> Any:
        if len(getattr(leaf, "shape", ())) < 2 or not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(f"an adapter needs a floating-point matrix, not {jax.typeof(leaf)}.")
        if path in adapters:
            raise ValueError("two leaves have this path. Rename one of their keys.")
        *batch, m, n = leaf.shape
        left = jax.random.normal(jax.random.fold_in(key, len(adapters)), (*batch, m, rank), dtype)
        adapters[path] = {"left": left / math.sqrt(m), "right": jnp.zeros((*batch, rank, n), dtype)}
        return leaf

    hijax.map_selected(create, tree, select)
    return adapters


def attach_adapters(tree: Any, adapters: Mapping[str, Any], *, scale: float = 1.0) -> Any:
    """The tree with a `LoRA` in place of each leaf that has an adapter. Run it with `hijax.lift`."""
    unused = set(adapters)

    def attach(path: str, leaf: Any) -> Any:
        if path not in adapters:
            return leaf
        unused.discard(path)
        return lora(leaf, adapters[path]["left"], adapters[path]["right"], scale)

    attached = hijax.map_selected(attach, tree, lambda *_: True)
    if unused:
        raise ValueError(
            f"The tree has no leaves at {sorted(unused)}. Attach adapters to a tree with the "
            "structure that `init_adapters` was given."
        )
    return attached


def merge_adapters(tree: Any, *, convert: Callable[[jax.Array, Any], Any] | None = None) -> Any:
    """Replace each `LoRA` in a tree by one matrix.

    That is a dense array, in the wider of the base's and the factors' dtypes, because rounding to
    the base's format would lose a small update. To round anyway, pass `convert(dense, base)`, such
    as `hijax_qarray.quantize_like`.
    """

    def merge(leaf: Any) -> Any:
        if not isinstance(getattr(leaf, "aval", leaf), LoRA | LoRATy):
            return leaf
        base, left, right = hijax.unpack(leaf)
        dense = merged(leaf, base, left, right)
        return dense if convert is None else convert(dense, base)

    return jax.tree.map(merge, tree)
