"""Array operations, with operands, on which to try the rules of a type."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hijax
from hijax import operations as ops
from hijax.typing import Tree, Value
from hijax_testing import _trees

_UNARY = """
    abs acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil conj cos cosh digamma erf
    erf_inv erfc exp exp2 expm1 floor is_finite lgamma log log1p logistic neg round round_even rsqrt
    sign sin sinh sqrt square tan tanh
""".split()  # noqa: SIM905
_BINARY = "add", "sub", "mul", "pow", "atan2", "max", "min"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_COMBINATIONS = "set", "add", "subtract", "multiply", "min", "max"
# Each of these is, or holds, a primitive that has no record of its own.
_UNRECORDED = [
    ops.Function(jnp.sort),
    ops.Function(jnp.argsort),
    ops.Function(lax.top_k, (("k", 1),)),
    ops.Function(lax.reduce_precision, (("exponent_bits", 5), ("mantissa_bits", 2))),
]


class Example(NamedTuple):
    """An operation and its operands.

    A NumPy operand is a constant that the program spells out. It stays one under `jit`, where the
    others become tracers, since a rule may take only the one or only the other.
    """

    operation: ops.Operation
    operands: tuple[Value, ...]

    @property
    def variables(self) -> tuple[Value, ...]:
        return tuple(x for x in self.operands if not isinstance(x, np.ndarray))

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for examples that trace to the same program."""
        constants = [x.tobytes() if isinstance(x, np.ndarray) else None for x in self.operands]
        return self.operation, *map(jax.typeof, self.operands), *constants

    def on_arrays(self, *variables: Value) -> Tree:
        given = iter(variables)
        return self.operation(
            *(x if isinstance(x, np.ndarray) else next(given) for x in self.operands)
        )

    def lifted(self, *variables: Value) -> Tree:
        return hijax.lift(lambda *xs: self.on_arrays(*xs))(*variables)

    def __str__(self) -> str:
        types = " and ".join(jax.typeof(x).str_short() for x in self.operands)
        return f"{self.operation} on {types}"


Pairs = Iterator[tuple[ops.Operation, Sequence[Value]]]


class Examples:
    """The examples for a hi value that stands for an array, and another of its type."""

    def __init__(self, value: Value, other: Value) -> None:
        self.x, self.y, self.type = value, other, jax.typeof(value)
        dense = jax.eval_shape(hijax.materialize, value)
        self.shape, self.dtype, self.axes = dense.shape, dense.dtype, tuple(range(dense.ndim))

    def usual(self) -> Iterator[Example]:
        """A few of each record, and calls of each function that has a rule."""
        parts = self._entrywise, self._indexing, self._layout, self._products, self._functions
        return (Example(op, tuple(operands)) for part in parts for op, operands in part())

    def further(self) -> Iterator[Example]:
        """The other members of each family that the type has a rule for, since a rule may branch."""
        families = tuple(t for t in hijax.overloads_of(self.type) if isinstance(t, type))
        for op, operands in self._rest_of_families():
            types = tuple(map(jax.typeof, operands))
            hooks = lambda op=op, types=types: any(
                hijax.call_hook("hijax_overload", operation=op, operand_types=types)
            )
            if isinstance(op, families) or hooks():
                yield Example(op, tuple(operands))
        if any(issubclass(ops.Primitive, cls) for cls in families):
            yield from (Example(op, (self.x,)) for op in _UNRECORDED)

    def _array(self, *shape: int) -> jax.Array:
        return _trees.random_like(hijax.ShapedArray(shape, self.dtype), len(shape))

    def _constant(self, number: float) -> np.ndarray:
        return np.asarray(number).astype(self.dtype)

    def _resized(self, axis: int, size: int) -> tuple[int, ...]:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def _entrywise(self) -> Pairs:
        x, y, shape, zero = self.x, self.y, self.shape, self._constant(0)
        yield ops.Cast(jnp.dtype("float16" if self.dtype == "float32" else "float32")), (x,)
        yield ops.Scale(), (x, jnp.asarray(-1.5, self.dtype))
        for axis, size in enumerate(shape):
            yield ops.ScaleAxis(axis), (x, self._array(size))
        yield ops.Add(), (x, y)
        if len(shape) > 1 and shape[-1] == shape[-2]:
            yield ops.AddDiagonal(), (x, self._array(shape[-1]))
        for name in "neg", "abs", "tanh", "exp":
            yield ops.Elementwise(name), (x,)
        yield ops.Elementwise("integer_pow", 3), (x,)
        yield ops.Elementwise("max"), (x, zero)
        yield ops.Elementwise("sub"), (x, y)
        yield ops.Elementwise("mul"), (x, y)
        yield ops.Elementwise("mul"), (self._array(*shape), x)
        if len(shape) > 2:
            yield ops.Elementwise("mul"), (x, self._array(*shape[:-1], 1))
        yield ops.Compare("lt"), (x, y)
        yield ops.Compare("ge"), (x, zero)
        condition = self._array(*shape).real > 0
        yield ops.Where(), (condition, x, y)
        yield ops.Where(), (condition, x, zero)
        for axes in dict.fromkeys([*((axis,) for axis in self.axes), self.axes]):
            yield ops.Reduce("sum", axes), (x,)
        yield ops.Reduce("max", self.axes[-1:]), (x,)
        for axis in self.axes:
            yield ops.Accumulate("sum", axis, reverse=bool(axis % 2)), (x,)

    def _indexing(self) -> Pairs:
        x, shape, ndim = self.x, self.shape, len(self.shape)
        yield ops.Slice((0,) * ndim, tuple(n - n // 3 for n in shape), (1,) * ndim), (x,)
        yield ops.Slice(tuple(n // 3 for n in shape), shape, (2,) * ndim), (x,)
        if ndim > 1:
            yield ops.Gather(self.axes[-2:]), (x, *map(_indices, shape[-2:]))
        yield ops.UpdateSlice(), (x, self.y, *(jnp.int32(0) for _ in shape))
        for axis, size in enumerate(shape):
            yield ops.Take(axis), (x, _indices(size))
            starts = [np.asarray(size * (n == axis), np.int32) for n in self.axes]
            block = self._array(*self._resized(axis, max(size // 2, 1)))
            yield ops.UpdateSlice(), (x, block, *starts)
            yield from self._scatters(axis, _COMBINATIONS[:2])
            if size > 1:
                yield ops.Function(_overwritten, (("axis", axis),)), (x, self.y)

    def _scatters(self, axis: int, combinations: Sequence[Any]) -> Pairs:
        size = self.shape[axis]
        updates = self._array(2, *self.shape[:axis], *self.shape[axis + 1 :])
        for combine in combinations:
            yield ops.Scatter((axis,), combine), (self.x, updates, jnp.array([size, size // 2]))

    def _layout(self) -> Pairs:
        x, shape, axes = self.x, self.shape, self.axes
        if len(shape) > 1:
            yield ops.Transpose((*axes[:-2], axes[-1], axes[-2])), (x,)
        yield ops.Reshape((1, *shape)), (x,)
        if shape and shape[-1] % 2 == 0:
            yield ops.Reshape((*shape[:-1], 2, shape[-1] // 2)), (x,)
        if 1 in shape:
            yield ops.Broadcast(tuple(3 if size == 1 else size for size in shape)), (x,)
        none = (0,) * len(shape)
        for axis, size in enumerate(shape):
            yield ops.Reverse((axis,)), (x,)
            high = tuple(size * (n == axis) for n in axes)
            yield ops.Pad(none, high, none), (x, self._constant(0))
            yield ops.Concatenate(axis), (x, self.y)
            if size > 1:
                yield ops.Split(axis, (size // 2, size - size // 2)), (x,)
        for axis in dict.fromkeys((0, len(shape))):
            yield ops.Stack(axis), (x, self.y)

    def _products(self) -> Pairs:
        x, y, shape, axes, array = self.x, self.y, self.shape, self.axes, self._array
        for axis, size in enumerate(shape):
            yield ops.Dot(((1,), (axis,))), (array(3, size), x)
            yield ops.Dot(((axis,), (0,))), (x, array(size))
        yield ops.Dot((axes, axes)), (x, y)
        if len(shape) > 1:
            last, batch = axes[-1:], axes[:-2]
            yield ops.Dot(((0,), last), ((2,), (0,))), (array(shape[-1], 2, shape[0]), x)
            yield ops.Dot((last, last), (batch, batch)), (x, y)
        if len(shape) > 2:
            yield (
                ops.Function(_with_chosen),
                (array(3, *shape[1:-2], 2, shape[-2]), x, _indices(shape[0])),
            )
            ones = (1,) * (len(shape) - 2)
            for kernel, stride in (axes, 1), ((axes[-1], axes[-2], *axes[:-2]), 2):
                strides, padding = (stride,) * len(ones), ((1, 0),) * len(ones)
                signal = array(2, shape[kernel[1]], *(shape[a] + 2 for a in kernel[2:]))
                yield ops.Convolution(axes, kernel, axes, strides, padding, ones, ones), (signal, x)
        if len(shape) == 3:
            sizes = (jnp.arange(shape[0], dtype=jnp.int32) + 2) % 3
            for axis in 1, 2:
                yield ops.RaggedDot(((1,), (axis,))), (array(2 * shape[0], shape[axis]), x, sizes)

    def _functions(self) -> Pairs:
        x, is_matrix = self.x, len(self.shape) > 1
        rows = (1, *self.shape)[-2 if is_matrix else -1]
        vector, columns = self._array(rows), self._array(*self.shape[:-2], rows, 2)
        for target in hijax.overloads_of(self.type):
            if isinstance(target, type):
                continue
            for operands in (x,), (x, self.y), (x, vector), (x, columns), (vector, x):
                yield ops.Function(target), operands
            for options in _options_of(target):
                yield ops.Function(target, options), (x,)

    def _rest_of_families(self) -> Pairs:
        x, y, shape, axes = self.x, self.y, self.shape, self.axes
        dense, numbers = self._array(*shape), [self._constant(n) for n in (0, 2, -0.5)]
        yield from ((ops.Elementwise(name), (x,)) for name in _UNARY)
        yield from ((ops.Elementwise("integer_pow", power), (x,)) for power in (-1, 0, 2))
        partners = [(x, y), (x, dense), (dense, x), (numbers[1], x), *((x, n) for n in numbers)]
        for operands in partners:
            # Where it stores nothing, a type may keep a zero that a division by zero would make NaN.
            names = _BINARY + ("div", "rem") * (operands[1] is not numbers[0])
            yield from ((ops.Elementwise(name), operands) for name in names)
        for operands in (x, y), (x, numbers[0]), (numbers[2], x):
            yield from ((ops.Compare(name), operands) for name in _COMPARISONS)  # type: ignore[arg-type]
        for operands in (x, numbers[1]), (dense, x):
            yield ops.Where(), (dense.real < 0, *operands)
        for dtype in "bool", "int32", "bfloat16":
            yield ops.Cast(jnp.dtype(dtype)), (x,)
        name: Any
        for axis in dict.fromkeys(axes[:1] + axes[-1:]):
            for name in "prod", "max", "min", "any", "all", "argmax", "argmin":
                yield ops.Reduce(name, (axis,)), (x,)
            for name in "prod", "max", "min", "logsumexp":
                yield ops.Accumulate(name, axis, reverse=not axis), (x,)
            yield from self._scatters(axis, _COMBINATIONS[2:])
            one, none = tuple(int(n == axis) for n in axes), (0,) * len(axes)
            yield ops.Pad(one, none, none), (x, numbers[1])
            yield ops.Pad(tuple(-n for n in one), one, one), (x, numbers[0])
            yield ops.Take(axis), (x, np.asarray([shape[axis] - 1] * 2 + [0], np.int32))
            yield ops.Concatenate(axis), (dense, x)


def _indices(size: int) -> jax.Array:
    return jnp.array([size - 1, 0, size // 2])


def _with_chosen(x: jax.Array, stack: jax.Array, chosen: jax.Array) -> jax.Array:
    """What `lift` offers as a `TakenDot`."""
    return x @ stack[chosen]


def _overwritten(x: jax.Array, y: jax.Array, *, axis: int) -> jax.Array:
    """A write whose block is a hi value too, as a type that will not round an array needs."""
    half = x.shape[axis] // 2
    return lax.dynamic_update_slice_in_dim(x, lax.slice_in_dim(y, 0, half, axis=axis), half, axis)


def _options_of(function: Callable[..., Tree]) -> list[tuple[tuple[str, int], ...]]:
    """Ways to call a function such as `jnp.mean` along an axis."""
    try:
        names = set(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []
    ways = (("axis", 0),), (("axis", -1), ("keepdims", True))
    return [options for options in ways if set(dict(options)) <= names]
