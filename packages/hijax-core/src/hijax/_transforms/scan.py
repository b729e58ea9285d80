"""`scan` and `map`. They cut the leading axis, so a value's type differs inside and outside."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from hijax._jax import tracing, values
from hijax._jax.lowering import is_hi
from hijax._transforms.through import Boundary, compiled_once, has_explicit_axes
from hijax._types import batch_dims, facts
from hijax._types.derived import DerivedType
from hijax._types.parts import close_tree, is_opened
from hijax.typing import Tree, Type

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")


def _needs_opening_in_loop(ty: Type) -> bool:
    # An opened value is joined anew at each step, and a gradient would save every step's copy.
    return not isinstance(ty, DerivedType) or has_explicit_axes() or tracing.is_jit_disabled()


def _needs_opening_as_constant(ty: Type) -> bool:
    # A constant's cotangent is a carry of the backward loop, which vmap may have to broadcast.
    return _needs_opening_in_loop(ty) or facts.of(ty).has_hi_tangent


def _retyped(tree: Tree, change: Callable[[Type], Type]) -> Tree:
    visit = lambda x: dataclasses.replace(x, type=change(x.type)) if is_opened(x) else x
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
    if not callable(f):
        raise TypeError(f"Expected a function, but got {f!r}.")
    length = _length(xs, length)
    boundary = Boundary(_needs_opening_as_constant)
    xs = boundary.open(xs, _needs_opening_in_loop)
    xs = _retyped(xs, lambda ty: ty.dec_rank(length, ty.leading_axis_spec()))
    body, init = boundary.wrap(f), boundary.open(init)
    carry, ys = compiled_once(lax.scan, body, init, xs, length, reverse, unroll, _split_transpose)
    ys = _retyped(ys, lambda ty: ty.inc_rank(length, ty.leading_axis_spec()))
    return close_tree((carry, ys))


def _length(xs: Tree, length: int | None) -> int | None:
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


def map(f: Callable[[Tree], Tree], xs: Tree, *, batch_size: int | None = None) -> Tree:
    """`jax.lax.map`, over the leading axis of hi values and arrays."""
    length, boundary = _length(xs, None), Boundary(_needs_opening_as_constant)
    opened = xs if batch_size is None else boundary.open(xs)
    if batch_size is None or not length or any(is_hi(x) for x in jax.tree.leaves(opened)):
        # Only arrays can be regrouped into batches, and the result is the same without.
        return scan(lambda _, x: ((), f(x)), (), xs)[1]

    rows = _retyped(opened, lambda ty: ty.dec_rank(length, ty.leading_axis_spec()))
    ys = compiled_once(lax.map, boundary.wrap(f), rows, batch_size=batch_size)
    return close_tree(_retyped(ys, lambda ty: ty.inc_rank(length, ty.leading_axis_spec())))
