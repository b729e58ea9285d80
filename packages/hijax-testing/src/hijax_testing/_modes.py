"""One function, run in each of the ways that must not change its result."""

from collections.abc import Callable, Sequence

import jax

import hijax
from hijax.typing import Tree
from hijax_testing import _trees


class Modes:
    """Each attribute compiles once, for all the checks that share it. The last two take stacks."""

    def __init__(self, function: Callable[..., Tree], rows: int = 3) -> None:
        self._function, self._rows = function, rows
        call = lambda *args: function(*args)
        self.jit, self.hijax_jit = jax.jit(call), hijax.jit(call)
        self.vmap = jax.jit(hijax.vmap(call, axis_size=rows))
        step = lambda _, row: ((), call(*row))
        self.scan = jax.jit(lambda *stacks: hijax.scan(step, (), stacks, length=rows)[1])

    def results(
        self, first: Sequence[Tree], second: Sequence[Tree], can_map: bool = True
    ) -> dict[str, Tree]:
        """The result for `first` in each mode. In a stack, its neighbours are `second`."""
        stacks = _trees.stack([tuple(second)] * (self._rows - 1) + [tuple(first)])
        return {
            "eagerly": self._function(*first),
            "under jax.jit": self.jit(*first),
            "under hijax.jit": self.hijax_jit(*first),
            **({"under vmap": _trees.row(self.vmap(*stacks), -1)} if can_map else {}),
            "in a scan": _trees.row(self.scan(*stacks), -1),
        }
