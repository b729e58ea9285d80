"""`apply_tangent`: a gradient step that keeps each value's type."""

import functools
import inspect
import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from hijax._define.primitive import primitive
from hijax._jax import lowering, tracing, values
from hijax._jax.auxiliary import with_aux
from hijax._jax.values import fill
from hijax._primitives import autodiff, sharing
from hijax._transforms.control import stop_gradient
from hijax._transforms.vmap import vmap
from hijax._trees import graph
from hijax._types import facts, pack_unpack, retraction, split_join, stand_ins
from hijax._types.materialize import materialize_value
from hijax.typing import Tree, Type, Value

T = TypeVar("T")


class _Rounding(NamedTuple):
    """What each value that rounds its steps is given: a key of its own or None, and options."""

    keys: Iterator[jax.Array | None] = itertools.repeat(None)
    options: tuple[tuple[str, Hashable], ...] = ()


def apply_tangent(
    tree: T,
    tangents: Tree,
    step: ArrayLike = 1.0,
    *,
    key: jax.Array | None = None,
    **rounding: Hashable,
) -> T:
    """Move each value in a tree by `step` times its tangent or gradient, and keep its type.

    An array becomes `x + step * tangent`, rounded to its own dtype. A value whose tangent holds
    the tangents of its fields moves field by field. Any other hi value needs the method
    `apply_tangent(self, tangent, step)` on its class, or `(self, value, tangent, step)` on its
    type. Integers never move, but a value that is zero throughout, as the gradient of an unused
    one is, takes those of its tangent. So this also adds up gradients.

    A Flax NNX variable that several layers share stays shared. `jax.grad` gives it a gradient for
    each use, and it moves by their sum.

    The gradient of a `tangent="self"` value holds a derivative for each field. Unless `materialize`
    is linear in the fields, using it as an array is an error. `hijax.to_arrays` and the constructor
    forget that it is a gradient.

    Args:
        tree: Arrays and hi values.
        tangents: A tree of the same structure, such as a gradient or an optimizer's updates. None,
            a float0 array or a `Zero` leaves that part of `tree` as it is.
        step: A scalar, which may be traced. Gradient descent takes a negative one.
        key: A PRNG key. A value whose method takes `key`, as a quantized array's does, then rounds
            at random and without bias, so that small steps add up.
        **rounding: Further keywords for those methods.
    """
    if jnp.ndim(step):
        raise ValueError(f"The step must be a scalar, but has shape {jnp.shape(step)}.")

    keys = (None if key is None else jax.random.fold_in(key, n) for n in itertools.count())
    how, totals = _Rounding(keys, tuple(sorted(rounding.items()))), summed_over_uses(tree, tangents)
    moved: dict[graph.KeyPath, Value] = {}

    def visit(path: graph.KeyPath, tangent: Tree, value: Tree) -> Tree:
        value, tangent = stand_ins.unlift(value), stand_ins.unlift(totals.get(path, tangent))
        try:
            moved[path] = sharing.unshared(_moved(value, tangent, step, how), [value])
        except TypeError as error:
            if path:
                error.add_note(f"That is at tree{jax.tree_util.keystr(path)}.")
            raise
        return moved[path]

    result = jax.tree.map_with_path(visit, tangents, tree, is_leaf=lambda x: x is None)
    if not totals:
        return result
    # The use that has the sum may not be the first, if None stands for the part that holds that.
    whole = graph.Graph(tree)
    for place, paths in whole.places().items():
        found = (moved[path] for path in paths if path in moved and totals.get(path, 0) is not None)
        whole[place] = next(found, whole[place])
    return whole.build()


def summed_over_uses(tree: Tree, tangents: Tree) -> dict[graph.KeyPath, Value | None]:
    """For each shared leaf, the sum of its tangents at the first path that has one, and None at the rest."""
    if not (shared := graph.shared_paths(tree)):
        return {}
    given = dict(jax.tree.leaves_with_path(tangents))
    # A tree of tangents that shares a variable too has just one tangent for it.
    repeats = {path for paths in graph.shared_paths(tangents) for path in paths[1:]}
    totals: dict[graph.KeyPath, Value | None] = {}
    for paths in shared:
        totals |= dict.fromkeys(paths)
        if uses := [path for path in paths if path in given and path not in repeats]:
            terms = [given[path] for path in uses if not autodiff.is_zero(given[path])]
            add = lambda total, term: _moved(total, term, 1.0, _Rounding())
            totals[uses[0]] = functools.reduce(add, terms) if terms else None
    return totals


def _moved(value: Value, tangent: Value, step: ArrayLike, how: _Rounding) -> Value:
    if tangent is None or autodiff.is_zero(tangent):
        return value
    given = values.typeof(tangent)
    if lowering.is_float0(given):
        return value
    if not jax.tree_util.all_leaves([value]):
        raise TypeError(
            f"apply_tangent got the tangent {given} for a {type(value).__name__}, which is not one "
            "value. Give the tangents the structure of the tree."
        )
    ty = values.typeof(value)
    if not lowering.is_hi_type(ty):
        return _moved_array(value, tangent, step)
    _check_tangent(ty, given)
    if facts.of(ty).tangent_kind == "fields" and facts.of(ty).shares_integers:
        value = _completed(value, tangent)
    if takes_key(ty):
        return _by_method(value, tangent, step, next(how.keys), options=how.options)
    if retraction.step_method(ty, value_class(ty)):
        return _by_method(value, tangent, step, None, options=())
    if facts.of(ty).tangent_kind == "fields":
        pairs = zip(pack_unpack.unpack(value), pack_unpack.unpack(tangent))
        return pack_unpack.repack(ty, [_moved(x, t, step, how) for x, t in pairs])
    if facts.of(ty).is_transparent:
        pairs = zip(lowering.components_of(value), lowering.components_of(tangent))
        return split_join.join(ty, [_moved(x, t, step, how) for x, t in pairs])
    name = value_class(ty).__name__
    raise TypeError(
        f"Cannot move a {ty} along its tangent, a {given.str_short()}: {name} does not say how. "
        f"Give {name} a method `apply_tangent(self, tangent, step)`, or pass None as this tangent "
        "to leave the value as it is."
    )


def _completed(value: Value, tangent: Value) -> Value:
    """The gradient of an unused value has no integers. As the start of a sum, it takes the tangent's."""
    ty = values.typeof(value)
    pairs = zip(ty.components, values.typeof(tangent).components)
    marks = [lowering.is_integer(own) and lowering.is_integer(its) for own, its in pairs]
    if not any(marks):
        return value
    integers = _integers(marks, *stop_gradient((value, tangent)))
    return pack_unpack.repack(ty, fill(marks, integers, pack_unpack.unpack(value)))


def _integers(marks: list[bool], value: Value, tangent: Value) -> list[Value]:
    ty = values.typeof(value)
    if ty.ndim and ty.is_batch_axis(0) and all(0 in axes for axes in ty._layout.axes):
        return vmap(functools.partial(_integers, marks))(value, tangent)
    is_number = lambda aval: lowering.is_integer(aval) or lowering.is_inexact(aval)
    numbers = itertools.compress(lowering.components_of(value), map(is_number, ty.lo_ty()))
    nonzero = list(map(jnp.any, numbers))
    varying = lambda x: lowering.varying_axes(values.typeof(x))

    def choose(own: Value, its: Value) -> Value:
        # In a `shard_map`, a component that the devices share cannot depend on one that they split.
        known = [flag for flag in nonzero if varying(flag) <= varying(own)]
        return jnp.where(functools.reduce(operator.or_, known), own, its)

    pairs = zip(pack_unpack.unpack(value), pack_unpack.unpack(tangent))
    return list(itertools.starmap(choose, itertools.compress(pairs, marks)))


def _moved_array(array: Value, tangent: Value, step: ArrayLike) -> Value:
    ty, given = values.typeof(array), values.typeof(tangent)
    if lowering.is_integer(ty) and lowering.is_integer(given):
        return array
    _check_tangent(ty, given)
    if lowering.is_hi_type(given):
        tangent = materialize_value(tangent)
    # A small step must not be rounded away before it is added.
    dtypes = [ty.dtype, given.dtype, jnp.dtype(jnp.float32)]
    wide = np.result_type(*(dtype for dtype in dtypes if dtype.itemsize >= 4))
    moved = jnp.asarray(array, wide) + jnp.asarray(step, wide) * jnp.asarray(tangent, wide)
    return moved.astype(ty.dtype)


def _check_tangent(ty: Type, given: Type) -> None:
    expected = ty.to_tangent_aval()
    if lowering.is_hi_type(expected):
        fits = lowering.same_kind(expected, given)
    else:
        is_array = not lowering.is_hi_type(given) or lowering.stands_for_array(given)
        fits = is_array and lowering.is_inexact(expected) and lowering.is_inexact(given)
        fits = fits and given.shape == expected.shape
        fits = fits and (given.dtype.kind != "c" or expected.dtype.kind == "c")
    if not fits:
        raise TypeError(
            f"Cannot move a {ty.str_short()} along a {lowering.spelled_out(given)}. Its tangent is "
            f"a {lowering.spelled_out(expected)}. Pass None to leave a value as it is."
        )


@tracing.cache
def value_class(ty: Type) -> type:
    if lowering.is_declared(ty):
        return ty._declaration.value_class

    def build(*arrays: Value) -> tuple[list[Value], type]:
        return [], type(lowering.raise_all([ty], arrays)[0])

    return with_aux(tracing.trace, build, ty.lo_ty(), lower=True)[1]


@tracing.cache
def takes_key(ty: Type) -> bool:
    """Whether a type's `apply_tangent` can round at random, or passes its keywords on."""
    if (method := retraction.step_method(ty, value_class(ty))) is None:
        return False
    parameters = inspect.signature(method).parameters.values()
    return any(p.name == "key" or p.kind is p.VAR_KEYWORD for p in parameters)


@primitive(out_type=lambda ty, *_, options: ty, name="apply_tangent")
def _by_method(
    value: Value,
    tangent: Value,
    step: ArrayLike,
    key: jax.Array | None,
    *,
    options: tuple[tuple[str, Hashable], ...],
) -> Value:
    ty, keywords = values.typeof(value), dict(options) | ({} if key is None else {"key": key})
    moved = retraction.step_method(ty, value_class(ty))(value, tangent, step, **keywords)  # type: ignore[misc]
    if not lowering.same_type(ty, found := values.typeof(moved)):
        raise TypeError(
            f"{value_class(ty).__name__}.apply_tangent must keep the type "
            f"{lowering.spelled_out(ty)}, but returned a {lowering.spelled_out(found)}."
        )
    return moved
