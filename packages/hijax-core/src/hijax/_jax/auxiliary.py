"""Getting something besides arrays out of a function that JAX traces."""

from collections.abc import Callable
from typing import Any, TypeVar

from hijax.typing import Tree

Aux = TypeVar("Aux")
R = TypeVar("R")


def with_aux(
    transform: Callable[..., R],
    function: Callable[..., tuple[object, Aux]],
    /,
    *args: Tree,
    **options: Any,
) -> tuple[R, Aux]:
    """`transform(f, *args, **options)`, and `aux`, where `function` returns `f`'s result and `aux`.

    The transformation never sees `aux`, so it may be any object. It must call `f` exactly once.
    """
    found: list[Aux] = []

    def without_aux(*inputs: object) -> object:
        result, aux = function(*inputs)
        found.append(aux)
        return result

    transformed = transform(without_aux, *args, **options)
    (aux,) = found
    return transformed, aux
