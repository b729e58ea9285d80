"""The table of operations: for each of JAX's primitives, the record that equals it.

A row is a function of an equation. It returns a record that takes the equation's operands and gives
its results, one of the readings below where the two differ, or None where no record fits.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax._src import ad_checkpoint

from hijax import operations as ops
from hijax._jax import windows
from hijax._jax.equations import Equation, walk
from hijax._jax.tracing import Program
from hijax.typing import Tree, Value


class Iota(NamedTuple):
    """Each entry is its own index along `axis`."""

    axis: int


class Spread(NamedTuple):
    """A broadcast, in which the operand's axes become `axes` of the result, in order."""

    axes: tuple[int, ...]


class Unstack(NamedTuple):
    """One result for each index along `axis`, without that axis."""

    axis: int


class Tile(NamedTuple):
    """Each axis repeated whole, `counts` times."""

    counts: tuple[int, ...]


class Select(NamedTuple):
    """A `Where`, whose operands are the condition, the false case and the true case."""


class Move(NamedTuple):
    """Only labels or moves each operand.

    Attributes:
        kind: "label" applies `argument`, a function of a list of arrays, to components. Any other
            names hijax's function, for which `argument` is the last argument.
    """

    kind: str
    argument: Any = None


Row = Callable[[Equation], object]
_TABLE: dict[str, Row] = {}


def _row(*kinds: str) -> Callable[[Row], Row]:
    def add(row: Row) -> Row:
        _TABLE.update(dict.fromkeys(kinds, row))
        return row

    return add


def read(equation: Equation) -> object:
    row = _TABLE.get(equation.kind)
    return None if row is None or not equation.raw.outvars else row(equation)


@dataclasses.dataclass(frozen=True)
class _Bind:
    """A primitive with its parameters. Equal ones share what was traced for a rule."""

    primitive: Any
    params: tuple[tuple[str, object], ...]

    def __call__(self, *operands: Value) -> Tree:
        return self.primitive.bind(*operands, **self.primitive.get_bind_params(dict(self.params)))


def as_primitive(e: Equation) -> ops.Primitive:
    """The record that every equation has."""
    shown = e.params if e.rules is None else e.rules.params
    return ops.Primitive(e.name, shown, _Bind(e.raw.primitive, tuple(e.params.items())))


def is_entrywise(body: Program) -> bool:
    """Whether each entry of a program's results depends only on the entries at the same place."""
    readings = (read(e) for e in walk(body) if not any(e.bodies()))
    return all(isinstance(x, ops.Elementwise | ops.Cast | Select | Spread | Move) for x in readings)


def builds_from_little(equation: Equation) -> bool:
    """A quick test for the equations that can start a constant, a broadcast or a diagonal."""
    name = equation.raw.primitive.name
    if name == "jit":
        return equation.params["name"] == "_diag"
    if name == "convert_element_type":
        return not equation.raw.outvars[0].aval.shape
    return name in ("iota", "broadcast_in_dim")


def _ints(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Python's integers for NumPy's. A symbolic size stays as it is."""
    return tuple(int(size) if isinstance(size, np.integer) else size for size in sizes)


def _pairs(numbers: Any) -> Any:
    return tuple(tuple(map(_ints, pair)) for pair in numbers)


# Products


@_row("dot_general")
def _dot(e: Equation) -> ops.Dot | None:
    p = e.params
    if p.get("reduction_order"):
        return None
    contracting, batch = _pairs(p["dimension_numbers"])
    return ops.Dot(contracting, batch, e.out_types[0].dtype, p["precision"], p["out_sharding"])


@_row("ragged_dot_general")
def _ragged_dot(e: Equation) -> ops.RaggedDot | None:
    p, numbers = e.params, e.params["ragged_dot_dimension_numbers"]
    if p["group_offset"] is not None or p.get("out_sharding") or p.get("reduction_order"):
        return None
    contracting, batch = _pairs(numbers.dot_dimension_numbers)
    (ragged,), (group,) = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions or (None,)
    return ops.RaggedDot(contracting, batch, ragged, group, e.out_types[0].dtype, p["precision"])


@_row("conv_general_dilated")
def _convolution(e: Equation) -> ops.Convolution | None:
    p = e.params
    if p.get("out_sharding") or p.get("reduction_order"):
        return None
    input_axes, kernel_axes, output_axes = map(_ints, p["dimension_numbers"])
    return ops.Convolution(
        input_axes,
        kernel_axes,
        output_axes,
        strides=_ints(p["window_strides"]),
        padding=tuple(map(_ints, p["padding"])),  # type: ignore[misc]
        input_dilation=_ints(p["lhs_dilation"]),
        kernel_dilation=_ints(p["rhs_dilation"]),
        feature_groups=p["feature_group_count"],
        batch_groups=p["batch_group_count"],
        dtype=e.out_types[0].dtype,
        precision=p["precision"],
    )


# Entry by entry

_ELEMENTWISE = """abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
complex conj cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor igamma igammac imag is_finite
lgamma log log1p logistic max min mul neg nextafter polygamma pow real rem rsqrt sign sin sinh sqrt
square sub tan tanh zeta""".split()  # noqa: SIM905
_RENAMED = {"add_any": "add", **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}}


@_row(*_ELEMENTWISE, *_RENAMED)
def _elementwise(e: Equation) -> ops.Elementwise | None:
    if e.params.get("accuracy") is not None or e.params.get("out_dtype") is not None:
        return None
    return ops.Elementwise(_RENAMED.get(e.kind, e.kind))


@_row("integer_pow")
def _integer_pow(e: Equation) -> ops.Elementwise:
    return ops.Elementwise("integer_pow", int(e.params["y"]))


@_row("round")
def _round(e: Equation) -> ops.Elementwise:
    is_even = e.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return ops.Elementwise("round_even" if is_even else "round")


@_row("eq", "ne", "lt", "le", "gt", "ge")
def _compare(e: Equation) -> ops.Compare:
    return ops.Compare(e.kind)


@_row("select_n")
def _select(e: Equation) -> Select | None:
    return Select() if len(e.in_types) == 3 and e.in_types[0].dtype == bool else None


@_row("convert_element_type")
def _cast(e: Equation) -> ops.Cast | None:
    return ops.Cast(e.out_types[0].dtype) if e.params["sharding"] is None else None


@_row("iota")
def _iota(e: Equation) -> Iota:
    return Iota(e.params["dimension"])


# Reductions


@_row("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_or", "reduce_and")
def _reduce(e: Equation) -> ops.Reduce | None:
    name = e.kind.removeprefix("reduce_")
    if e.params.get("out_sharding") or e.params.get("reduction_order"):
        return None
    return ops.Reduce({"or": "any", "and": "all"}.get(name, name), _ints(e.params["axes"]))


@_row("argmax", "argmin")
def _arg_reduce(e: Equation) -> ops.Reduce:
    return ops.Reduce(e.kind, _ints(e.params["axes"]), e.out_types[0].dtype)


@_row("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _accumulate(e: Equation) -> ops.Accumulate:
    return ops.Accumulate(e.kind.removeprefix("cum"), e.params["axis"], e.params["reverse"])


# Layout


@_row("transpose")
def _transpose(e: Equation) -> ops.Transpose:
    return ops.Transpose(_ints(e.params["permutation"]))


@_row("reshape", "squeeze")
def _reshape(e: Equation) -> ops.Reshape | None:
    is_plain = e.kind == "squeeze" or e.params["dimensions"] is None
    return ops.Reshape(e.out_types[0].shape) if is_plain else None


@_row("broadcast_in_dim")
def _broadcast(e: Equation) -> Spread | None:
    axes = _ints(e.params["broadcast_dimensions"])
    return Spread(axes) if list(axes) == sorted(axes) else None


@_row("tile")
def _tile(e: Equation) -> Tile:
    return Tile(_ints(e.params["reps"]))


@_row("rev")
def _reverse(e: Equation) -> ops.Reverse:
    return ops.Reverse(_ints(e.params["dimensions"]))


@_row("pad")
def _pad(e: Equation) -> ops.Pad | None:
    config = e.params["padding_config"]
    return ops.Pad(*map(_ints, zip(*config))) if config else None


@_row("split")
def _split(e: Equation) -> ops.Split:
    return ops.Split(e.params["axis"], _ints(e.params["sizes"]))


@_row("unstack")
def _unstack(e: Equation) -> Unstack:
    return Unstack(e.params["axis"])


@_row("concatenate")
def _concatenate(e: Equation) -> ops.Concatenate:
    return ops.Concatenate(e.params["dimension"])


@_row("stack")
def _stack(e: Equation) -> ops.Stack:
    return ops.Stack(e.params["axis"])


# Indexing


@_row("slice")
def _slice(e: Equation) -> ops.Slice:
    p = e.params
    step = p["strides"] or (1,) * len(p["start_indices"])
    return ops.Slice(*map(_ints, (p["start_indices"], p["limit_indices"], step)))


@_row("dynamic_slice")
def _dynamic_slice(e: Equation) -> windows.DynamicSlice:
    return windows.DynamicSlice(e.out_types[0].shape)


@_row("dynamic_update_slice")
def _update_slice(e: Equation) -> ops.UpdateSlice:
    return ops.UpdateSlice()


@_row("gather")
def _gather(e: Equation) -> windows.Lookup | None:
    return None if 0 in e.out_types[0].shape else windows.Lookup.of(e)


_COMBINE = {"": "set", "-sub": "subtract", "-mul": "multiply"}


@_row("scatter", *(f"scatter-{name}" for name in ("add", "sub", "mul", "min", "max")))
def _scatter(e: Equation) -> windows.Write | None:
    suffix = e.kind.removeprefix("scatter")
    if 0 in e.in_types[2].shape or (not suffix and e.params["update_jaxpr"]):
        return None
    return windows.Write.of(e, _COMBINE.get(suffix, suffix[1:]))


# Labels and placement


@_row("copy")
def _copy(e: Equation) -> Move:
    return Move("label")


@_row("stop_gradient")
def _stop_gradient(e: Equation) -> Move:
    return Move("stop_gradient")


@_row("pvary")
def _pvary(e: Equation) -> Move:
    return Move("vary", e.params["axes"])


@_row("reshard")
def _reshard(e: Equation) -> Move:
    return Move("reshard", [e.params["dst_sharding"]])


@_row("sharding_constraint")
def _constraint(e: Equation) -> Move:
    return Move("with_sharding_constraint", [e.params["sharding"]])


@_row("device_put")
def _device_put(e: Equation) -> Move:
    return Move("device_put", list(e.params["devices"]))


@_row("name", "CheckpointName")
def _name(e: Equation) -> Move:
    name = e.params["name"] if e.kind == "name" else e.params["_prim"].name
    label = functools.partial(ad_checkpoint.checkpoint_name, name=name)
    return Move("label", label)


@_row("optimization_barrier")
def _barrier(e: Equation) -> Move:
    return Move("label", lax.optimization_barrier)
