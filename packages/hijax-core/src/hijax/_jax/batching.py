"""Moving values in and out of a `vmap`, with their batch axes visible."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import core
from jax._src.interpreters import batching

from hijax.typing import AxisData, Spec, Type, Value


def current_axis() -> AxisData:
    """The `AxisData` of the innermost transformation, which must be a `vmap`."""
    return core.trace_ctx.trace.axis_data


def enter(value: Value, dim: Spec) -> Value:
    """One element of `value`, for the innermost `vmap`."""
    return value if dim is None else batching.BatchTracer(core.trace_ctx.trace, value, dim)


def leave(element: Value) -> tuple[Any, Any]:
    """The whole batch behind `element`, and its batch axis."""
    return core.trace_ctx.trace.to_batch_info(element)


def batch_of(element: object) -> tuple[Value, int, int] | None:
    """For an array inside any `vmap`: the whole batch, its batch axis, and the size of that."""
    if not isinstance(element, batching.BatchTracer) or type(element.batch_dim) is not int:
        return None
    return element.val, element.batch_dim, element._trace.axis_data.size


def run_batched(
    function: Callable[..., Sequence[Any]], axis: AxisData, args: Sequence[Any], dims: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Map a flat function along the axis of a batch rule, leaving batch axes where they fall."""
    with core.take_current_trace() as parent:
        trace = batching.BatchTrace(parent, core.TraceTag(), axis)
        with (
            core.set_current_trace(trace),
            core.extend_axis_env_nd([(axis.name, axis.size)]),
            core.add_spmd_axis_names(axis.spmd_name),
            core.add_explicit_mesh_axis_names(axis.explicit_mesh_axis),
        ):
            pairs = [leave(out) for out in function(*map(enter, args, dims))]
    return [value for value, _ in pairs], [dim for _, dim in pairs]


def move_axis(axis: AxisData, array: Value, source: int | None, destination: int | None) -> Value:
    """Move an array's batch axis: broadcast if it has none, and sum if it is to have none."""
    return batching.matchaxis(axis, source, destination, array, sum_match=True)


def stacked_array_type(axis: AxisData, aval: Type, dim: int | None) -> Type:
    return core.unmapped_aval(axis.size, dim, aval, axis.explicit_mesh_axis)
