"""Plain arrays that are made from little: constants, broadcasts and diagonal matrices.

Each is computed only if something needs it whole. A rule gets the little instead, so that
`jnp.where(a > 0, a, 0)` and `k + s * jnp.eye(n)` build no array of the matrix's size.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from hijax import operations
from hijax._jax import matching, records, values
from hijax._jax.equations import Equation
from hijax._jax.lowering import is_hi
from hijax.typing import Value

Thunk = Callable[[], Value]
# Index arrays are constants of at most one entry for each axis.
MOST_CONSTANT_ENTRIES = 32


@dataclasses.dataclass(eq=False)
class Deferred:
    """The result of an equation that has not run. At least one of the optional fields is set.

    Attributes:
        constant: The array, if it is small and known.
        compact: Gives a scalar, or an array of the same rank, that broadcasts to it.
        iota: The axis along which each entry is its own index.
        diagonal: Gives the diagonal, if it is one square matrix that is zero elsewhere.
        joined: The axis along which it joins its operands, if some of them are mostly zeros.
    """

    equation: Equation
    operands: Sequence[Any]
    constant: np.ndarray | None = None
    compact: Thunk | None = None
    iota: int | None = None
    diagonal: Thunk | None = None
    joined: int | None = None
    _whole: Value = None

    def whole(self) -> Value:
        if self._whole is None:
            with self.equation.context():
                (self._whole,) = self.equation.bind(list(map(whole, self.operands)))
        return self._whole


def whole(x: Value) -> Value:
    return x.whole() if isinstance(x, Deferred) else x


def constant(x: Value) -> np.ndarray | None:
    """The entries of `x`, if the program spells them out."""
    if isinstance(x, Deferred):
        return x.constant
    is_literal = hasattr(x, "__array__") or isinstance(x, int | float | complex)
    if not is_literal or isinstance(x, jax.Array | values.Tracer) or is_hi(x):
        return None
    return np.asarray(x, values.typeof(x).dtype)


def plain(x: Value) -> Value:
    """`x` whole, and as NumPy's if it is a small constant."""
    return x.constant if isinstance(x, Deferred) and x.constant is not None else whole(x)


def compact(x: Value) -> Value:
    """`x` before it was broadcast."""
    return x.compact() if isinstance(x, Deferred) and x.compact else plain(x)


def diagonal_of(x: Value) -> Thunk | None:
    return x.diagonal if isinstance(x, Deferred) else None


def is_zero(x: Value) -> bool:
    """Whether `x` is a zero that the program spells out, repeated."""
    known = constant(compact(x)) if isinstance(x, Deferred) and x.compact else None
    return known is not None and not known.any()


def is_mostly_zeros(x: Value) -> bool:
    return isinstance(x, Deferred) and (bool(x.diagonal) or x.joined is not None or is_zero(x))


def defer(equation: Equation, operands: Sequence[Any]) -> Deferred | None:
    """The equation's result, not computed, if it is of one of the three kinds."""
    if len(equation.out_types) != 1 or not isinstance(equation.out_types[0], values.ShapedArray):
        return None
    facts = _facts(equation, operands)
    known = {name: fact for name, fact in facts.items() if fact is not None}
    return Deferred(equation, operands, **known) if known else None


def _facts(equation: Equation, operands: Sequence[Any]) -> dict[str, Any]:
    (out,), first = equation.out_types, operands[0] if operands else None
    if not isinstance(out.dtype, np.dtype) or any(values.partitions(out)):
        return {}
    match records.read(equation):
        case records.Iota(axis) if out.ndim == 2 and out.shape[0] == out.shape[1]:
            return {"iota": axis}
        case records.Spread(axes):
            return _broadcast(equation, first, axes)
        case operations.Cast(dtype):
            known, diagonal = constant(first), diagonal_of(first)
            is_exact = known is not None and _survives(known, dtype)
            return {
                "constant": known.astype(dtype) if known is not None and is_exact else None,
                "diagonal": diagonal and (lambda: lax.convert_element_type(diagonal(), dtype)),
            }
        case operations.Concatenate(axis) if all(constant(x) is not None for x in operands):
            return {"constant": np.concatenate(list(map(plain, operands)), axis)}
        case operations.Concatenate(axis) if out.ndim == 2 and any(map(is_mostly_zeros, operands)):
            return {"joined": axis}
        case operations.Dot() as op:
            return _diagonal_product(op, equation, operands)
        case records.Move(kind="vary"):
            return {"diagonal": diagonal_of(first)}
        case operations.Elementwise(name) if out.ndim == 2:
            return _square(name, operands, equation)
        case None if _is_diag(equation):
            return {"diagonal": lambda: whole(first)}
    return {}


def _survives(scalar: np.ndarray, dtype: DTypeLike) -> bool:
    """Whether a cast of a real scalar is sure to mean the same in NumPy as in XLA."""
    if scalar.shape or np.iscomplexobj(scalar) or scalar.dtype == jax.dtypes.float0:
        return False
    with np.errstate(all="ignore"):
        return bool(scalar.astype(dtype).real.astype(scalar.dtype) == scalar)


def _broadcast(equation: Equation, operand: Value, axes: tuple[int, ...]) -> dict[str, Any]:
    (source,), (out,) = equation.in_types, equation.out_types
    known, sizes = constant(operand), dict(zip(axes, source.shape))
    shape = tuple(sizes.get(axis, 1) for axis in range(out.ndim))

    def little() -> Value:
        array = compact(operand)
        return (
            lax.reshape(array, _padded(np.shape(array), axes, out.ndim))
            if np.ndim(array)
            else array
        )

    is_small = type(out.size) is int and out.size <= MOST_CONSTANT_ENTRIES
    keeps_matrix = shape == out.shape and axes == (out.ndim - 2, out.ndim - 1)
    grows = shape != out.shape or not source.shape or getattr(operand, "compact", None)
    return {
        "constant": np.broadcast_to(known.reshape(shape), out.shape)
        if known is not None and is_small
        else None,
        "compact": little if grows else None,
        "diagonal": diagonal_of(operand) if keeps_matrix else None,
    }


def _padded(shape: Sequence[int], axes: Sequence[int], ndim: int) -> list[int]:
    sizes = dict(zip(axes, shape))
    return [sizes.get(axis, 1) for axis in range(ndim)]


def _square(name: str, operands: Sequence[Any], equation: Equation) -> dict[str, Any]:
    """`jnp.eye` compares two iotas. Sums and multiples of diagonal matrices are diagonal."""
    iotas = [x.iota if isinstance(x, Deferred) else None for x in operands]
    diagonals, size = list(map(diagonal_of, operands)), equation.out_types[0].shape[0]
    if name == "add" and iotas[0] is not None and np.array_equal(constant(operands[1]), 0):  # type: ignore[arg-type]
        return {"iota": iotas[0]}
    if name == "eq" and set(iotas) == {0, 1}:
        return {"diagonal": lambda: jnp.ones(size, bool)}
    is_thin = [1 in ty.shape or not ty.shape for ty in equation.in_types]
    scales = [diagonal or thin for diagonal, thin in zip(diagonals, is_thin)]
    keeps_zeros = (
        (name in ("add", "sub", "neg") and all(diagonals))
        or (name == "mul" and any(diagonals) and all(scales))
        or (name == "div" and diagonals[0] and is_thin[1])
    )
    is_grown = any(d and ty.shape != (size, size) for d, ty in zip(diagonals, equation.in_types))
    if not keeps_zeros or is_grown:
        return {}

    def entries() -> Value:
        parts = [d() if d else jnp.ravel(whole(x)) for d, x in zip(diagonals, operands)]
        return operations.Elementwise(name)(*parts)

    return {"diagonal": entries}


class Scaling(NamedTuple):
    """A product with a diagonal matrix: `operand * factor`, transposed by `order`."""

    operand: Value
    factor: Value
    order: list[int]


def as_scaling(op: operations.Dot, equation: Equation, operands: Sequence[Any]) -> Scaling | None:
    types = *equation.in_types, *equation.out_types
    is_plain = all(ty.dtype == types[0].dtype and not any(values.partitions(ty)) for ty in types)
    if not is_plain or len(op.contracting[0]) != 1 or op.batch[0] or types[0].dtype == bool:
        return None
    for side in 0, 1:
        if (diagonal := diagonal_of(operands[side])) and types[side].ndim == 2:
            (axis,), free = op.contracting[1 - side], op.free(1 - side, types[1 - side].ndim)
            order = [*free, axis] if side else [axis, *free]
            return Scaling(operands[1 - side], jnp.expand_dims(diagonal(), free), order)
    return None


def _diagonal_product(
    op: operations.Dot, equation: Equation, operands: Sequence[Any]
) -> dict[str, Any]:
    if (found := as_scaling(op, equation, operands)) is None:
        return {}
    if (other := diagonal_of(found.operand)) and len(found.order) == 2:
        return {"diagonal": lambda: found.factor.ravel() * other()}
    return {"_whole": lax.transpose(lax.mul(whole(found.operand), found.factor), found.order)}


def _is_diag(equation: Equation) -> bool:
    types = tuple(equation.in_types)
    if not records.builds_from_little(equation) or len(types) != 1 or types[0].ndim != 1:
        return False
    return matching.single_call(equation, jnp.diag, ()) is not None
