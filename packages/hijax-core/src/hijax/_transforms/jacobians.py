"""Jacobians and Hessians. JAX builds them from array tangents, so it is shown each value's coordinates.

The coordinates of a hi value are the arrays whose tangents make up its own: its carriers or, for a
transparent type, its floating-point components.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hijax._jax import lowering, values
from hijax._jax.lowering import is_hi
from hijax._jax.values import fill
from hijax._transforms.control import stop_gradient
from hijax._transforms.vmap import vmap
from hijax._types import facts, split_join, tangents
from hijax._types.parts import open_value
from hijax.typing import Tree, Type, Value

Argnums = int | Sequence[int]


def jacfwd(
    fun: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Tree]:
    """`jax.jacfwd`, for hi arguments and results whatever their tangents are.

    In the place of a hi argument comes a stack of its gradients, with the result's axes in front.
    A result whose tangent is a hi value is a tuple, with a Jacobian for each component of that
    tangent, or None for one that holds no floats.
    """
    return _jacobian(functools.partial(jax.jacfwd, holomorphic=holomorphic), fun, argnums, has_aux)


def jacrev(
    fun: Callable[..., Tree],
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Tree]:
    """`jax.jacrev`, with results of the form that `hijax.jacfwd` gives."""
    of_arrays = functools.partial(jax.jacrev, holomorphic=holomorphic, allow_int=allow_int)
    return _jacobian(of_arrays, fun, argnums, has_aux)


def hessian(
    fun: Callable[..., Tree], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Tree]:
    """`jax.hessian`: `hijax.jacfwd` of `hijax.jacrev`.

    It is the Jacobian of a gradient. So if the gradient is a hi value, the result is a tuple, as
    `jacfwd` describes.
    """
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def _jacobian(
    of_arrays: Callable[..., Any], fun: Callable[..., Tree], argnums: Argnums, has_aux: bool
) -> Callable[..., Tree]:
    if not callable(fun):
        raise TypeError(f"Expected a function, but got {fun!r}.")

    @functools.wraps(fun, updated=())
    def jacobian(*args: Tree, **kwargs: Tree) -> Tree:
        positions = _positions(argnums, len(args))
        chosen = tuple(args[n] for n in positions)
        leaves, tree = jax.tree.flatten(chosen if isinstance(argnums, Sequence) else chosen[0])
        charts = [_Chart(leaf) for leaf in leaves]

        def of_coordinates(coordinates: list[list[Value]]) -> tuple[Tree, Tree]:
            moved = tree.unflatten(chart.at(own) for chart, own in zip(charts, coordinates))
            new = dict(zip(positions, moved if isinstance(argnums, Sequence) else [moved]))
            result = fun(*(new.get(n, arg) for n, arg in enumerate(args)), **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("With has_aux=True, the function must return a pair (result, aux).")
            result, aux = result if has_aux else (result, None)
            outputs = jax.tree.map(lambda leaf: _Chart(leaf).as_result(), result)
            # The empty arrays tell the shapes of results that meet no coordinate.
            empty = jax.tree.map(lambda y: jnp.zeros((0, *jnp.shape(y))), outputs)
            return outputs, (empty, aux)

        at = [chart.coordinates for chart in charts]
        blocks, (empty, aux) = of_arrays(of_coordinates, has_aux=True)(at)

        def row(like: jax.Array, own: list[list[Value]]) -> Tree:
            pairs = zip(charts, own)
            return tree.unflatten(chart.gradients(parts, like.shape[1:]) for chart, parts in pairs)

        found = jax.tree.map(row, empty, blocks)
        return (found, aux) if has_aux else found

    return jacobian


def _positions(argnums: Argnums, count: int) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-count <= n < count for n in numbers):
        raise TypeError(f"argnums is {argnums}, but there are {count} positional arguments.")
    if len(set(positions := [n % count for n in numbers])) < len(positions):
        raise ValueError(f"argnums is {argnums}, which names an argument twice.")
    return positions


class _Chart:
    """An array or a hi value, as a function of its coordinates."""

    def __init__(self, value: Value) -> None:
        self._value, self.coordinates = value, [value]
        if not is_hi(value):
            return
        ty = values.typeof(value)
        self._tangent = ty.to_tangent_aval()
        if not split_join.can_carry(ty):
            raise TypeError(
                f"A {ty} has no Jacobian matrix, since its tangent, a {self._tangent}, does not add "
                "by components. Use jax.jvp or jax.vjp, or differentiate with respect to the arrays "
                "that the value is built from."
            )
        self._opened = open_value(value, carry=True)
        self._floats = list(map(lowering.is_inexact, lowering.lo_types(self._tangent)))
        self._is_transparent = facts.of(ty).is_transparent
        own = [x for x, is_float in zip(self._opened.components, self._floats) if is_float]
        self.coordinates = own if self._is_transparent else list(self._opened.carriers or ())

    def at(self, coordinates: list[Value]) -> Value:
        if not is_hi(self._value):
            return coordinates[0]
        components = self._opened.components
        if self._is_transparent:
            return self._opened.holding(fill(self._floats, coordinates, components)).close()
        return self._opened.holding([*components, *coordinates]).close()

    def as_result(self) -> Tree:
        if not is_hi(self._value) or not lowering.is_hi_type(self._tangent):
            return self.coordinates[0] if self.coordinates else None
        return tuple(fill(self._floats, self.coordinates, [None] * len(self._floats)))

    def gradients(self, blocks: list[Value], shape: tuple[int, ...]) -> Value:
        """The stack of gradients that has these derivatives with respect to the coordinates."""
        if not is_hi(self._value):
            return blocks[0]
        ty = values.typeof(self._value)
        one: Callable[[list[Value]], Value] = functools.partial(self._gradient, ty)
        for size in reversed(shape):
            one = vmap(one, axis_size=size)
        return one(blocks)

    def _gradient(self, ty: Type, parts: list[Value]) -> Value:
        target = ty.to_ct_aval()
        avals = lowering.lo_types(target)
        parts = fill(self._floats, parts, list(map(values.Zero, avals)))
        made = split_join.from_components(target, list(map(values.instantiate_zeros, parts)))
        if facts.of(ty).shares_integers:
            return tangents.align(stop_gradient(self._value), made)
        return made
