"""The shape of a tuple whose elements have more axes than those that they share.

`jax.vmap` turns a negative axis into a positive one by the value's shape and rank. That would count
back from the last shared axis, where a Python tuple counts back from each element's own last axis.
JAX asks the type nothing else, so these two refuse to be counted back from.
"""

from typing import NoReturn, SupportsIndex


def _refuse() -> NoReturn:
    raise ValueError(
        "jax.vmap cannot map a tuple along a negative axis when its elements differ in shape. Use "
        "hijax.vmap, or an axis that counts from the front."
    )


class LeadingAxes(tuple[int, ...]):
    def __getitem__(self, index: SupportsIndex | slice) -> int | tuple[int, ...]:  # type: ignore[override]
        return _refuse() if isinstance(index, int) and index < 0 else super().__getitem__(index)


class LeadingRank(int):
    def __radd__(self, axis: int) -> int:
        return _refuse() if axis < 0 else axis + int(self)
