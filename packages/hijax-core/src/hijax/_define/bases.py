"""Base classes that tell a type checker what `@hitype` adds to a class. They add nothing themselves.

`operators.py` has the code. Were it inherited from here, a dataclass would take a method as the
default of a field with the same name.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from hijax._types.derived import DerivedType
from hijax.typing import Value

if TYPE_CHECKING:
    _Array = jax.Array
else:
    _Array = object


class HiValue:
    """An optional base for a `@hitype` class, which shows a type checker what its values have.

    That is `Type`, `shape`, `ndim`, `size`, `dtype`, `nbytes`, `transpose` and `block_until_ready`.
    """

    if TYPE_CHECKING:
        Type: ClassVar[type[DerivedType]]

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...
        @property
        def dtype(self) -> np.dtype: ...
        @property
        def nbytes(self) -> int: ...
        def transpose(self, *axes: int | Sequence[int] | None) -> Value: ...
        def block_until_ready(self) -> Self: ...


class HiArray(HiValue, _Array):
    """`HiValue`, for a class that has `materialize`.

    A type checker takes it for a kind of `jax.Array`, so its values have an array's operators, and
    can be passed to a lifted function whose parameters are arrays. At run time it is not one.

    A field that is named like one of an array's methods needs `# type: ignore`.
    """

    if TYPE_CHECKING:
        # Each gives a hi value if the type has a rule, and otherwise an array.
        @property
        def T(self) -> Value: ...
        @property
        def mT(self) -> Value: ...
        @property
        def at(self) -> Value: ...
        def astype(
            self, dtype: DTypeLike | None = None, copy: bool = False, device: object = None
        ) -> Value: ...
        def reshape(
            self, *shape: int | Sequence[int], order: str = "C", out_sharding: object = None
        ) -> Value: ...
        def __getitem__(self, index: object) -> Value: ...
        def __neg__(self) -> Value: ...
        def __add__(self, other: ArrayLike) -> Value: ...
        def __sub__(self, other: ArrayLike) -> Value: ...
        def __mul__(self, other: ArrayLike) -> Value: ...
        def __rmul__(self, other: ArrayLike) -> Value: ...
        def __truediv__(self, other: ArrayLike) -> Value: ...
        def __matmul__(self, other: ArrayLike) -> Value: ...
