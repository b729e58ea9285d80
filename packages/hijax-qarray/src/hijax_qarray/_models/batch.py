"""A batch of inputs, as the arrays that are traced and the rest, which is passed as it is."""

import dataclasses
from collections.abc import Hashable, Iterable

import jax
import numpy as np

from hijax.typing import Value


@dataclasses.dataclass(frozen=True)
class Form:
    """All of a batch but its arrays, which stand as `...` among the leaves."""

    tree: jax.tree_util.PyTreeDef
    leaves: tuple[object, ...]

    def filled(self, arrays: Iterable[object]) -> object:
        remaining = iter(arrays)
        return self.tree.unflatten(next(remaining) if x is ... else x for x in self.leaves)


Batch = tuple[Form, list[Value]]


def _is_array(x: object) -> bool:
    """Whether `x` is an array, a number or a hi value. A flag stays as it is, for `if`."""
    try:
        return not isinstance(x, bool) and jax.typeof(x) is not None
    except TypeError:
        return False


def _known(x: object) -> object:
    """A leaf as something that JAX traces, or else that can be a key of its cache."""
    if _is_array(x):
        return x
    x = np.asarray(x) if hasattr(x, "__array__") else x
    if not _is_array(x) and not isinstance(x, Hashable):
        kind = f"an array of {x.dtype}" if isinstance(x, np.ndarray) else f"a {type(x).__name__}"
        raise TypeError(
            f"A batch holds {kind}, which can be neither traced nor hashed. Leave it out, or turn it "
            "into an array of numbers."
        )
    return x


def split(batch: object) -> Batch:
    leaves, tree = jax.tree.flatten(jax.tree.map(_known, batch))
    form = Form(tree, tuple(... if _is_array(x) else x for x in leaves))
    return form, list(filter(_is_array, leaves))
