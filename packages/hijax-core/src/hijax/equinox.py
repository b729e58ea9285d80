"""Equinox's filtered transformations, with filters that count a hi value as an array.

Equinox's own treat one as static: `filter_jit` compiles again for each, and `filter_grad` gives it
None. Only this module imports Equinox.
"""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar, overload

import equinox as eqx
import jax

from hijax._jax import values
from hijax._jax.lowering import is_hi
from hijax._jax.values import TreeDef
from hijax._jit.jitted import Jitted, jit
from hijax._training.parameters import has_derivatives
from hijax.typing import Tree

__all__ = ["filter_grad", "filter_jit", "filter_value_and_grad", "is_array", "is_inexact_array"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Donate = Literal["none", "all", "all-except-first", "warn", "warn-except-first"]
# Positions in `(fun, first argument, other arguments)`.
_DONATED = {
    "none": (),
    **dict.fromkeys(["all", "warn"], (0, 1, 2)),
    **dict.fromkeys(["all-except-first", "warn-except-first"], (0, 2)),
}


def is_array(element: object) -> bool:
    """Whether `element` is an array or a hi value."""
    return is_hi(element) or eqx.is_array(element)


def is_inexact_array(element: object) -> bool:
    """Whether `element` is a floating-point array, or a hi value that has derivatives."""
    return (
        has_derivatives(values.typeof(element)) if is_hi(element) else eqx.is_inexact_array(element)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class _Filtered:
    """A tree whose only leaves are its arrays. Each other leaf's class tells 1 from 1.0."""

    arrays: list[object]
    others: tuple[tuple[type, object] | None, ...] = dataclasses.field(metadata={"static": True})
    structure: TreeDef = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tree: object) -> "_Filtered":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if is_array(x) else (type(x), x) for x in leaves)
        return _Filtered([x for x, other in zip(leaves, others) if not other], others, structure)

    def whole(self) -> Tree:
        arrays = iter(self.arrays)
        return self.structure.unflatten(x[1] if x else next(arrays) for x in self.others)


@functools.lru_cache(maxsize=256)
def _compiler(name: str, donated: tuple[int, ...]) -> Jitted[..., _Filtered]:
    def run(fun: _Filtered, first: _Filtered, rest: _Filtered) -> _Filtered:
        args, kwargs = rest.whole()
        return _Filtered.of(fun.whole()(*first.whole(), *args, **kwargs))

    run.__name__ = run.__qualname__ = name
    return jit(run, donate_argnums=donated)


@overload
def filter_jit(fun: Callable[_P, _R], *, donate: _Donate = "none") -> Callable[_P, _R]: ...


@overload
def filter_jit(*, donate: _Donate = "none") -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...


def filter_jit(fun: Callable[..., Any] | None = None, *, donate: _Donate = "none") -> Any:
    """`eqx.filter_jit` on `hijax.jit`: arrays and hi values are traced, and the rest is static.

    Args:
        fun: A function, or a module, whose own arrays and hi values are traced too.
        donate: As for `eqx.filter_jit`.
    """
    if donate not in _DONATED:
        raise ValueError(f"`donate` must be one of {list(_DONATED)}, not {donate!r}.")
    if fun is None:
        return functools.partial(filter_jit, donate=donate)
    run = functools.partial(_run_jitted, inspect.signature(fun), donate)
    if any(map(is_array, jax.tree.leaves(fun))):
        return eqx.Partial(run, fun)  # A model may hold it, and filters must find its weights.
    return functools.wraps(fun, updated=())(lambda *args, **kwargs: run(fun, *args, **kwargs))


def _run_jitted(
    signature: inspect.Signature, donate: _Donate, fun: Tree, /, *args: Tree, **kwargs: Tree
) -> Tree:
    compiled = _compiler(getattr(fun, "__name__", type(fun).__name__), _DONATED[donate])
    bound = signature.bind(*args, **kwargs)
    parts = map(_Filtered.of, (fun, bound.args[:1], (bound.args[1:], bound.kwargs)))
    if not donate.startswith("all"):
        return compiled(*parts).whole()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return compiled(*parts).whole()


def _differentiating(
    transform: Callable[..., Any], fun: Callable[..., Any], **options: object
) -> Callable[..., Any]:
    if "argnums" in options:
        raise ValueError("Only the first argument is differentiated. Put several in a tuple there.")

    @functools.wraps(fun, updated=())
    def derivative(model: object, /, *args: Tree, **kwargs: Tree) -> Tree:
        params, rest = eqx.partition(model, is_inexact_array)
        of_params = lambda params: fun(eqx.combine(params, rest), *args, **kwargs)
        return transform(of_params, **options)(params)

    return derivative


def filter_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, **options: Tree
) -> Callable[..., Any]:
    """`eqx.filter_grad`, which also gives each hi value in the first argument its gradient."""
    if fun is None:
        return functools.partial(filter_grad, has_aux=has_aux, **options)
    return _differentiating(jax.grad, fun, has_aux=has_aux, **options)


def filter_value_and_grad(
    fun: Callable[..., Any] | None = None, *, has_aux: bool = False, **options: Tree
) -> Callable[..., Any]:
    """`eqx.filter_value_and_grad`, with the gradients of `filter_grad`."""
    if fun is None:
        return functools.partial(filter_value_and_grad, has_aux=has_aux, **options)
    return _differentiating(jax.value_and_grad, fun, has_aux=has_aux, **options)
