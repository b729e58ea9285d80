"""Loops, branches and checkpoints.

Each opens hi values into arrays around JAX's own function, which can then broadcast and select
them under `vmap`. Bodies still see hi values.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.typing import ArrayLike

from hijax._jax import lowering, tracing, values
from hijax._jax.lowering import is_hi
from hijax._jax.values import Tree, Type, Value
from hijax._transforms.closures import Boundary, compiled_once, has_explicit_axes
from hijax._types import batch_dims
from hijax._types.derived import DerivedType
from hijax._types.materialize import StopGradient
from hijax._types.parts import close_tree, is_opened

P = ParamSpec("P")
R = TypeVar("R")
Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")


def _needs_opening_in_loop(ty: Type) -> bool:
    # An opened value is joined anew at each step, and a gradient would save every step's copy.
    return not isinstance(ty, DerivedType) or has_explicit_axes() or tracing.is_jit_disabled()


def needs_opening_as_constant(ty: Type) -> bool:
    # A constant's cotangent is a carry of the backward loop, which vmap may have to broadcast.
    return _needs_opening_in_loop(ty) or lowering.has_hi_tangent(ty)


def wrap(
    boundary: Boundary, body: Callable[..., Any], is_branch: bool = False
) -> Callable[..., Any]:
    if not callable(body):
        raise TypeError(f"Expected a function, but got {body!r}.")

    @functools.wraps(body, updated=())
    def wrapped(*args: Tree) -> Tree:
        # vmap turns a batched branch into a select, of its residuals too.
        return boundary.run(body, *args, saves_arrays=is_branch)

    return wrapped


def retemplate(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    visit = lambda x: dataclasses.replace(x, ty=change(x.ty)) if is_opened(x) else x
    return jax.tree.map(visit, tree, is_leaf=is_opened)


def scan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, with hi values in the carry, inputs and outputs, and no need for `length`."""
    length = scan_length(xs, length)
    boundary = Boundary(needs_opening_as_constant)
    xs = boundary.open(xs, _needs_opening_in_loop)
    xs = retemplate(xs, lambda ty: ty.dec_rank(length, ty.leading_axis_spec()))
    body, init = wrap(boundary, f), boundary.open(init)
    carry, ys = compiled_once(lax.scan, body, init, xs, length, reverse, unroll, _split_transpose)
    ys = retemplate(ys, lambda ty: ty.inc_rank(length, ty.leading_axis_spec()))
    return close_tree((carry, ys))


def scan_length(xs: Tree, length: int | None) -> int | None:
    sizes = {}
    for leaf in jax.tree.leaves(xs):
        ty = values.typeof(leaf)
        if is_hi(leaf):
            size = batch_dims.mapped_size(ty, ty.leading_axis_spec())
        else:
            size = ty.shape[0] if ty.shape else None
        if size is not None:
            sizes[size] = ty.str_short()
    if length is not None:
        sizes.setdefault(length, "`length`")
    if len(sizes) > 1:
        listed = ", ".join(f"{size} from {source}" for size, source in sizes.items())
        raise ValueError(f"scan got leading axes of different sizes: {listed}.")
    return next(iter(sizes), None)


def _with_keyword(operands: tuple[Any, ...], operand: Tree) -> tuple[Any, ...]:
    if operand is ...:
        return operands
    if operands:
        raise TypeError("Pass the operands by position, or one as `operand=`, but not both.")
    return (operand,)


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., R],
    false_fun: Callable[..., R],
    *operands: Tree,
    operand: Tree = ...,
) -> R:
    """`jax.lax.cond`, with hi values even when `vmap` batches the predicate."""
    operands = _with_keyword(operands, operand)
    boundary = Boundary()
    branches = [wrap(boundary, branch, is_branch=True) for branch in (true_fun, false_fun)]
    return close_tree(compiled_once(lax.cond, pred, *branches, *boundary.open(operands)))


def switch(
    index: ArrayLike, branches: Sequence[Callable[..., R]], *operands: Tree, operand: Tree = ...
) -> R:
    """`jax.lax.switch`, with hi values even when `vmap` batches the index."""
    operands = _with_keyword(operands, operand)
    boundary = Boundary()
    wrapped = [wrap(boundary, branch, is_branch=True) for branch in branches]
    return close_tree(compiled_once(lax.switch, index, wrapped, *boundary.open(operands)))


def while_loop(
    cond_fun: Callable[[Carry], ArrayLike], body_fun: Callable[[Carry], Carry], init_val: Carry
) -> Carry:
    """`jax.lax.while_loop`, with a hi carry even when `vmap` batches it or the condition."""
    boundary = Boundary(needs_opening_as_constant)
    functions = wrap(boundary, cond_fun), wrap(boundary, body_fun)
    return close_tree(compiled_once(lax.while_loop, *functions, boundary.open(init_val)))


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[jax.Array, Carry], Carry],
    init_val: Carry,
    *,
    unroll: int | bool | None = None,
) -> Carry:
    """`jax.lax.fori_loop`, with a hi carry even when `vmap` batches it or the bounds."""
    boundary = Boundary(needs_opening_as_constant)
    body, init = wrap(boundary, body_fun), boundary.open(init_val)
    return close_tree(compiled_once(lax.fori_loop, lower, upper, body, init, unroll=unroll))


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
        boundary = Boundary(lowering.has_hi_tangent)

        @functools.wraps(fun, updated=())
        def body(*args: Tree, **kwargs: Any) -> Tree:
            return boundary.run(lambda args, kwargs: fun(*args, **kwargs), args, kwargs)

        args, kwargs = boundary.open((args, kwargs), lowering.has_hi_tangent)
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

    return jax.tree.map(visit, x)
