"""Which arguments of a `hijax.jit` call are static, donated or given shardings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hijax._jax import argnums
from hijax._jax.lowering import is_hi
from hijax._jax.values import TreeDef
from hijax._transforms import placement

# Each static argument's position or name, its class, which tells 1 from 1.0, and its value.
Static = tuple[tuple[int | str, type, object], ...]


class Arguments(NamedTuple):
    """The form of a call: the structure of `(args, kwargs)`, with None for each static position."""

    tree: TreeDef
    static: Static

    def filled(self, leaves: Iterable[object]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self.tree.unflatten(leaves)
        args = list(args)
        for where, _, value in self.static:
            if isinstance(where, int):
                args[where] = value
            else:
                kwargs[where] = value
        return args, kwargs

    def without_static(self, args: Sequence[object]) -> tuple[object, ...]:
        fixed = {where for where, _, _ in self.static}
        return tuple(arg for n, arg in enumerate(args) if n not in fixed)

    def plain_jit(self, fun: Callable[..., object]) -> Any:
        """`jax.jit` of the function, with these static arguments."""
        places = [where for where, _, _ in self.static]
        return jax.jit(
            fun,
            static_argnums=[where for where in places if isinstance(where, int)],
            static_argnames=[where for where in places if isinstance(where, str)],
        )

    def shardings(self, in_shardings: object) -> list[Any]:
        """The entry of `in_shardings` for each leaf."""
        args, kwargs = self.tree.unflatten(range(self.tree.num_leaves))
        if kwargs:
            raise ValueError("With in_shardings, pass every argument by position.")
        given = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
        return placement.per_leaf("in_shardings", given, self.without_static(args))


class Choices:
    """A function's static and donated parameters."""

    def __init__(self, fun: Callable[..., object], **options: Any) -> None:
        self._static, self._donated = argnums.static_and_donated(fun, **options)
        self._arity = argnums.arity(fun)
        self.has_static = any(self._static)

    def take_static(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Static, tuple[object, ...], dict[str, object]]:
        """The static arguments, and the others."""
        numbers, names = self._static
        positions = sorted({n % len(args) for n in numbers if self._is_static(n, args)})
        taken: list[tuple[int | str, object]] = [(n, args[n]) for n in positions]
        taken += [(name, kwargs[name]) for name in names if name in kwargs]
        static = tuple((where, type(value), value) for where, value in taken)
        try:
            hash(static)
        except TypeError as error:
            raise ValueError(f"Non-hashable static arguments are not supported: {error}.") from None
        dynamic = tuple(None if n in positions else arg for n, arg in enumerate(args))
        return static, dynamic, {name: arg for name, arg in kwargs.items() if name not in names}

    def _is_static(self, number: int, args: Sequence[object]) -> bool:
        if not -len(args) <= number < len(args):
            return False
        if number >= 0 or self._arity in (None, len(args)):
            return True
        # An older JAX counts back from the last argument passed, which may not be the one meant.
        leaves = jax.tree.leaves(args[number])
        return not any(is_hi(x) or isinstance(x, jax.Array | np.ndarray) for x in leaves)

    def donated(self, arguments: Arguments) -> tuple[int, ...]:
        """The indices of the donated leaves."""
        args, kwargs = arguments.tree.children()
        count = len(args.children())
        numbers = [n + (self._arity or count) if n < 0 else n for n in self._donated.numbers]
        marks = [n in numbers for n in range(count)]
        marks += [name in self._donated.names for name in kwargs.node_data()[1]]
        trees = [*args.children(), *kwargs.children()]
        flags = [marked for marked, tree in zip(marks, trees) for _ in range(tree.num_leaves)]
        return tuple(index for index, marked in enumerate(flags) if marked)
