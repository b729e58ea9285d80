"""`map`: a function applied to each row of a stack, or to a batch of rows at a time."""

from collections.abc import Callable

import jax
from jax import lax

from hijax._jax.lowering import is_hi
from hijax._jax.values import Tree
from hijax._transforms import control
from hijax._transforms.closures import Boundary, compiled_once
from hijax._types.parts import close_tree


def map(f: Callable[[Tree], Tree], xs: Tree, *, batch_size: int | None = None) -> Tree:
    """`jax.lax.map`, over the leading axis of hi values and arrays."""
    length = control.scan_length(xs, None)
    boundary = Boundary(control.needs_opening_as_constant)
    opened = xs if batch_size is None else boundary.open(xs)
    if batch_size is None or not length or any(is_hi(x) for x in jax.tree.leaves(opened)):
        # Only arrays can be regrouped into batches, and the result is the same without.
        return control.scan(lambda _, x: ((), f(x)), (), xs)[1]
    rows = control.retemplate(opened, lambda ty: ty.dec_rank(length, ty.leading_axis_spec()))
    ys = compiled_once(lax.map, control.wrap(boundary, f), rows, batch_size=batch_size)
    stacked = control.retemplate(ys, lambda ty: ty.inc_rank(length, ty.leading_axis_spec()))
    return close_tree(stacked)
