"""Moving values in and out of a `vmap`, with their batch axes visible."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import core
from jax._src.interpreters import batching

AxisData = batching.AxisData


def current_axis() -> Any:
    """The `AxisData` of the innermost transformation, which must be a `vmap`."""
    return core.trace_ctx.trace.axis_data


def enter(value: Any, dim: Any) -> Any:
    """One element of `value`, for the innermost `vmap`."""
    return value if dim is None else batching.BatchTracer(core.trace_ctx.trace, value, dim)


def leave(element: Any) -> tuple[Any, Any]:
    """The whole batch behind `element`, and its batch axis."""
    return core.trace_ctx.trace.to_batch_info(element)


def run_batched(
    function: Callable[..., Sequence[Any]], axis: Any, args: Sequence[Any], dims: Sequence[Any]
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


def move_axis(axis: Any, array: Any, source: int | None, destination: int | None) -> Any:
    """Move an array's batch axis: broadcast if it has none, and sum if it is to have none."""
    return batching.matchaxis(axis, source, destination, array, sum_match=True)


def stacked_array_type(axis: Any, aval: Any, dim: int | None) -> Any:
    return core.unmapped_aval(axis.size, dim, aval, axis.explicit_mesh_axis)
