"""Matching what a rule gives for each argument or result to the structure of those."""

from collections.abc import Callable
from typing import Any

import jax

from hijax._jax.values import TreeDef
from hijax.typing import Tree


def _is_leaf(x: object) -> bool:
    return x is None or jax.tree_util.all_leaves([x])


def spread(prefix: Tree, tree: TreeDef, covers: Callable[[object], bool] = _is_leaf) -> list[Any]:
    """One entry of `prefix` for each leaf of the structure `tree`, or a `ValueError`.

    An entry that `covers` accepts stands for all the leaves below it. As in JAX's own hi
    primitives, a tuple may take the place of any container with as many children.
    """
    if covers(prefix) or (_is_leaf(prefix) and tree.node_data() is None):
        return [prefix] * tree.num_leaves
    if not _is_leaf(prefix) and tree.node_data() is not None:
        children = jax.tree.leaves(prefix, is_leaf=lambda x: x is not prefix)
        kind, keys = tree.node_data()
        has_its_keys = not (type(prefix) is dict is kind) or sorted(prefix) == list(keys)
        if has_its_keys and len(children) == len(tree.children()):
            return [x for pair in zip(children, tree.children()) for x in spread(*pair, covers)]
    raise ValueError(f"{jax.tree.structure(prefix)} does not fit the structure {tree}.")
