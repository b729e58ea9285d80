"""Branches, loops that cut no axis, checkpoints and `stop_gradient`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax

from hijax._jax import tracing, values
from hijax._jax.lowering import is_hi
from hijax._transforms.through import Boundary, with_bodies
from hijax._trees import graph
from hijax._types import facts
from hijax._types.materialize import StopGradient
from hijax._types.parts import close_tree
from hijax.typing import Tree, Value

P = ParamSpec("P")
R = TypeVar("R")
X = TypeVar("X")

cond = with_bodies(lax.cond, "true_fun", "false_fun")
switch = with_bodies(lax.switch, "branches")
while_loop = with_bodies(lax.while_loop, "cond_fun", "body_fun")
fori_loop = with_bodies(lax.fori_loop, "body_fun")


def checkpoint(
    fun: Callable[P, R],
    *,
    prevent_cse: bool | Sequence[bool] = True,
    policy: Callable[..., Any] | None = None,
    static_argnums: int | tuple[int, ...] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[P, R]:
    """`jax.checkpoint`, for functions that return hi values on every supported JAX."""

    @functools.wraps(fun, updated=())
    def checkpointed(*args: Tree, **kwargs: Any) -> Tree:
        # Before JAX 0.12 no hi value can be a result, and cotangents are the backward pass's.
        must_open = lambda ty: facts.of(ty).has_hi_tangent
        boundary = Boundary(must_open)
        body, (args, kwargs) = boundary.wrap(fun), boundary.open((args, kwargs), must_open)
        names: dict[str, Any] = {"static_argnames": static_argnames} if static_argnames else {}
        rematerialized = jax.checkpoint(
            body, prevent_cse=prevent_cse, policy=policy, static_argnums=static_argnums, **names
        )
        return close_tree(rematerialized(*args, **kwargs))

    return checkpointed


def stop_gradient(x: X) -> X:
    """`jax.lax.stop_gradient`, for trees with hi leaves."""

    def visit(leaf: Value) -> Value:
        if not is_hi(leaf):
            return lax.stop_gradient(leaf)
        return StopGradient(values.typeof(leaf))(leaf) if not tracing.at_top_level() else leaf

    return graph.map_leaves(visit, x)
