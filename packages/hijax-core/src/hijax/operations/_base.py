"""What every record has."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import jax

from hijax.typing import Tree, Type, Value

Axes: TypeAlias = tuple[int, ...]


class Operation:
    """The base class of records. A rule for it is asked about every operation."""

    # Whether a result has an entry for each entry that it reads, so that an array is a dense copy.
    _keeps_entries: ClassVar[bool] = True

    if TYPE_CHECKING:
        __call__: Callable[..., Tree]

    def result_type(self, *types: Type) -> Tree:
        """The array type of the result, for operand types that are arrays' or stand for them."""
        arrays = tuple(ty.dense if ty.is_high else ty for ty in types)
        return _result_type(self, arrays, jax.sharding.get_abstract_mesh(), jax.enable_x64.value)


@functools.lru_cache(maxsize=4096)
def _result_type(operation: Operation, arrays: tuple[Type, ...], *settings: Hashable) -> Tree:
    # A new function each time, or JAX's cache would keep the record, and what it holds, alive.
    jaxpr, shapes = jax.make_jaxpr(lambda *xs: operation(*xs), return_shape=True)(*arrays)
    # In a `shard_map`, a result varies between devices wherever any operand does.
    varying = frozenset().union(*(ty.mat.varying for ty in arrays if hasattr(ty, "mat")))
    results = (ty.update(manual_axis_type=ty.mat.update(varying=varying)) for ty in jaxpr.out_avals)
    return jax.tree.structure(shapes).unflatten(results if varying else jaxpr.out_avals)


@dataclasses.dataclass(frozen=True)
class Function(Operation):
    """A call of a whole function, such as `jnp.linalg.solve`, that some type has a rule for.

    Attributes:
        function: The function.
        options: The call's options that are not arrays, such as `("axis", 0)`.
        keywords: The names of its options that are arrays, which are the last operands.
    """

    function: Callable[..., Tree]
    options: tuple[tuple[str, Hashable], ...] = ()
    keywords: tuple[str, ...] = ()

    _keeps_entries = False

    def __call__(self, *operands: Value) -> Tree:
        args, kwargs = self.arguments(*operands)
        return self.function(*args, **kwargs)

    def arguments(self, *operands: Value) -> tuple[tuple[Value, ...], dict[str, object]]:
        """The call's positional arguments, and its keyword arguments."""
        count = len(operands) - len(self.keywords)
        return operands[:count], dict([*self.options, *zip(self.keywords, operands[count:])])


@dataclasses.dataclass(frozen=True)
class Primitive(Operation):
    """A primitive that has no record of its own, such as `sort`.

    Calling it gives an array or, for a primitive that can have several results, a list of them.

    Attributes:
        name: What a jaxpr calls it.
        params: Its parameters. They are JAX's own, and may differ between its versions.
    """

    name: str
    params: Mapping[str, object] = dataclasses.field(hash=False)
    _bind: Callable[..., Tree] = dataclasses.field(repr=False)

    _keeps_entries = False

    def __call__(self, *operands: Value) -> Tree:
        return self._bind(*operands)
