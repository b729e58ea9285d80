"""`jax.jit`'s own reading of the options that choose arguments."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jax._src import api_util

Numbers = int | Sequence[int] | None
Names = str | Iterable[str] | None


class Choice(NamedTuple):
    """Some of a function's arguments. Before JAX 0.12, a negative number is left negative."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]


def static_and_donated(
    function: Callable[..., object],
    static_argnums: Numbers,
    static_argnames: Names,
    donate_argnums: Numbers,
    donate_argnames: Names,
) -> tuple[Choice, Choice]:
    """Check the options against the function, and complete numbers from names or the reverse."""
    signature = api_util.fun_signature(function)
    found = api_util.resolve_argnums(
        function, signature, donate_argnums, donate_argnames, static_argnums, static_argnames
    )

    def choice(numbers: tuple[int, ...], names: tuple[str, ...], given: Names) -> Choice:
        if given is None and (count := arity(function)):
            # Before 0.12, JAX finds no name for a negative number.
            positions = [n % count for n in numbers]
            _, names = api_util.infer_argnums_and_argnames(signature, positions, None)
        return Choice(numbers, names)

    return choice(*found[2:], static_argnames), choice(*found[:2], donate_argnames)


def arity(function: Callable[..., object]) -> int | None:
    """How many arguments the function takes by position, or None if that is open or unknown."""
    if (signature := api_util.fun_signature(function)) is None:
        return None
    parameters = signature.parameters.values()
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)


def static_options(function: Callable[..., object]) -> tuple[Numbers, Names]:
    """`static_argnums` and `static_argnames`, if this is a result of `jax.jit`."""
    info = getattr(function, "_jit_info", None)
    return (info.static_argnums, info.static_argnames) if info else ((), ())
