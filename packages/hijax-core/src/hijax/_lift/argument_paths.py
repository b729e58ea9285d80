"""What a report calls each hi value among a function's arguments."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence

import jax


def by_leaf(
    f: Callable[..., object], owner: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[int, str]:
    """The path of each leaf of a call, such as "params['w']", by the leaf's `id`."""
    named = {f"args[{n}]": arg for n, arg in enumerate(args)} | dict(kwargs)
    with contextlib.suppress(TypeError, ValueError):
        named = dict(inspect.signature(f).bind(*args, **kwargs).arguments)
    found: dict[int, str] = {}
    for name, tree in {"self": owner, **named}.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            found.setdefault(id(leaf), name + jax.tree_util.keystr(path).removesuffix(".value"))
    return found
