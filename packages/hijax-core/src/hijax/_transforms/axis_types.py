"""Running a function with some of the mesh's axes Auto, or Explicit."""

import dataclasses
import functools
from collections.abc import Callable

import jax

from hijax._jax import tracing
from hijax._transforms.placement import reshard
from hijax._types.parts import close_tree, open_tree
from hijax.typing import Tree

Axes = str | tuple[str, ...] | None


def auto_axes(
    f: Callable[..., Tree] | None = None, /, *, axes: Axes = None, out_sharding: Tree = None
) -> Callable[..., Tree]:
    """`jax.sharding.auto_axes`, with hi arguments and results on every supported JAX."""
    if f is None:
        return functools.partial(auto_axes, axes=axes, out_sharding=out_sharding)

    @functools.wraps(f, updated=())
    def automatic(*args: Tree, **kwargs: Tree) -> Tree:
        target = _chosen("out_sharding", out_sharding, kwargs)
        # JAX moves the arguments to the new mesh, and leaves a result that has no arrays alone.
        inner = lambda *args: [_Hidden(f(*close_tree(args), **kwargs))]
        unmoved = jax.sharding.auto_axes(inner, axes=axes, out_sharding=[_any_of(target)])
        (result,) = unmoved(*open_tree(args, tracing.may_be_differentiated()))
        return reshard(result.tree, target) if _has_mesh(target) else result.tree

    return automatic


def explicit_axes(
    f: Callable[..., Tree] | None = None, /, *, axes: Axes = None, in_sharding: Tree = None
) -> Callable[..., Tree]:
    """`jax.sharding.explicit_axes`, with hi arguments and results on every supported JAX."""
    if f is None:
        return functools.partial(explicit_axes, axes=axes, in_sharding=in_sharding)

    @functools.wraps(f, updated=())
    def explicit(*args: Tree, **kwargs: Tree) -> Tree:
        target = _chosen("in_sharding", in_sharding, kwargs)
        carry = tracing.may_be_differentiated()

        def inner(_: object) -> Tree:
            moved = reshard(args, target) if _has_mesh(target) else args
            return open_tree(f(*moved, **kwargs), carry)

        unmoved = jax.sharding.explicit_axes(inner, axes=axes, in_sharding=(_any_of(target),))
        return close_tree(unmoved(()))

    return explicit


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Hidden:
    tree: Tree


def _chosen(name: str, given: Tree, kwargs: dict[str, Tree]) -> Tree:
    if given is None and name not in kwargs:
        raise TypeError(f"Give `{name}`, either when wrapping the function or when calling it.")
    return kwargs.pop(name) if given is None else given


def _any_of(shardings: Tree) -> jax.NamedSharding | jax.P:
    """A sharding from which JAX can learn the mesh."""
    named = (s for s in jax.tree.leaves(shardings) if isinstance(s, jax.NamedSharding))
    return next(named, jax.P())


def _has_mesh(shardings: Tree) -> bool:
    is_named = isinstance(_any_of(shardings), jax.NamedSharding)
    return is_named or not jax.sharding.get_abstract_mesh().empty
