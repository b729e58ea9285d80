"""Reading and re-applying the equations of a jaxpr, without exposing JAX's parameters."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax._src import core, source_info_util

from hijax import operations
from hijax._adapter.binding import rules_of

Literal = core.Literal


@contextlib.contextmanager
def context_of(equation: Any) -> Iterator[None]:
    """Attribute new equations to the source line and settings of `equation`."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with (
        source_info_util.user_context(equation.source_info.traceback, name_stack=names),
        equation.ctx.manager,
    ):
        yield


def name_of(equation: Any) -> str:
    rules = rules_of(equation)
    return rules.name if rules else equation.primitive.name


def source_of(equation: Any) -> str:
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return f"{frame.file_name}:{frame.start_line}" if frame else "unknown line"


def rebind(equation: Any, args: Sequence[Any], **changes: Any) -> list[Any]:
    primitive = equation.primitive
    result = primitive.bind(*args, **primitive.get_bind_params({**equation.params, **changes}))
    return list(result) if primitive.multiple_results else [result]


def sub_jaxprs(equation: Any) -> Iterator[Any]:
    return core.jaxprs_in_params(equation.params)


def searcher(matches: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """A memoized test of whether a jaxpr has a matching equation at any depth."""
    known: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def search(jaxpr: Any) -> bool:
        if jaxpr not in known:
            known[jaxpr] = jaxpr.is_high and any(
                matches(e) or any(map(search, sub_jaxprs(e))) for e in jaxpr.eqns
            )
        return known[jaxpr]

    return search


def has_backward_pass(jaxpr: Any) -> bool:
    """Whether any equation, at any depth, came from reverse-mode differentiation."""
    return any(
        "transpose(" in str(equation.source_info.name_stack)
        or any(map(has_backward_pass, sub_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


def operation_of(equation: Any) -> Any:
    """The record from `hijax.operations` that equals an equation on the same operands, or None."""
    if not equation.outvars:
        return None
    params, out = equation.params, equation.outvars[0].aval
    match equation.primitive.name:
        case "dot_general" if not params.get("reduction_order"):
            contracting, batch = (
                (tuple(map(int, left)), tuple(map(int, right)))
                for left, right in params["dimension_numbers"]
            )
            return operations.Dot(
                contracting, batch, out.dtype, params["precision"], params["out_sharding"]
            )
        case "transpose":
            return operations.Transpose(tuple(map(int, params["permutation"])))
        case "convert_element_type" if params["sharding"] is None:
            return operations.Cast(out.dtype)
        case "reshape" if params["dimensions"] is None:
            return operations.Reshape(out.shape)
        case "squeeze":
            return operations.Reshape(out.shape)
        case "broadcast_in_dim" if out.size == equation.invars[0].aval.size:
            axes = params["broadcast_dimensions"]
            return operations.Reshape(out.shape) if list(axes) == sorted(axes) else None
        case "slice":
            step = params["strides"] or (1,) * out.ndim
            bounds = params["start_indices"], params["limit_indices"], step
            return operations.Slice(*(tuple(map(int, bound)) for bound in bounds))
        case "add" | "add_any" if all(v.aval.shape == out.shape for v in equation.invars):
            return operations.Add()
    return None


def placement_of(equation: Any) -> tuple[str, Any] | None:
    """For an equation that only labels or moves its operand: its kind and its one parameter."""
    params = equation.params
    match equation.primitive.name:
        case "copy" | "stop_gradient" as kind:
            return kind, None
        case "pvary":
            return "pvary", params["axes"]
        case "reshard":
            return "reshard", params["dst_sharding"]
        case "sharding_constraint" if not params["unconstrained_dims"]:
            return "constraint", params["sharding"]
    return None


class Lookup(NamedTuple):
    """An indexing equation, as a `Take` of `indices` and a last step on what was taken."""

    axis: int
    indices: Any
    finish: Callable[[Any], Any] | None


def lookup_of(equation: Any, index_operands: Sequence[Any]) -> Lookup | None:
    """Recognise a gather or dynamic slice that cuts exactly one axis."""
    name, params = equation.primitive.name, equation.params
    if name not in ("gather", "dynamic_slice"):
        return None
    shape, sizes = equation.invars[0].aval.shape, params["slice_sizes"]
    cut = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
    if len(cut) != 1 or not equation.outvars[0].aval.size:
        return None
    (axis,) = cut
    if name == "dynamic_slice":
        start = jnp.clip(_widen(index_operands[axis]), 0, shape[axis] - sizes[axis])
        return Lookup(axis, start + jnp.arange(sizes[axis], dtype=start.dtype), None)

    numbers = params["dimension_numbers"]
    sharded = any(any(v.aval.sharding.spec.partitions) for v in equation.invars)
    if sizes[axis] != 1 or axis not in numbers.start_index_map:
        return None
    if numbers.operand_batching_dims or sharded:
        return None
    # The original gather runs again on the rows that were taken, with each index replaced by its
    # row's position. So its layout and its treatment of indices out of bounds carry over.
    indices, column = _widen(index_operands[0]), numbers.start_index_map.index(axis)
    wanted = indices[..., column]
    position = jnp.arange(wanted.size, dtype=wanted.dtype).reshape(wanted.shape)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        position = jnp.where((wanted >= 0) & (wanted < shape[axis]), position, wanted.size)
    finish = functools.partial(_gather, equation, indices.at[..., column].set(position))
    return Lookup(axis, jnp.clip(wanted, 0, shape[axis] - 1).ravel(), finish)


def _widen(indices: Any) -> Any:
    indices = jnp.asarray(indices)
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices


def _gather(equation: Any, indices: Any, rows: Any) -> Any:
    return rebind(equation, [rows, indices], indices_are_sorted=False)[0]
