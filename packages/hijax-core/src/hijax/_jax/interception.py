"""Taking over the calls of `jax.jit` functions that hold hi values, and nothing else.

JAX hands every operation to the current trace. Ours stands in the place of the one that simply
evaluates, and differs from it only for those calls.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jax._src import core, pjit, sharding_impls, source_info_util
from jax.experimental.layout import Format

from hijax._jax.tracing import FlatFunction, Program, as_program
from hijax.typing import Value

# Makes what runs in the place of a call, from a function that gives the call's program, the options
# of `jax.jit`, and whether the results must have the types that the program declares.
Compiler = Callable[[Callable[[], Program], dict[str, object], bool], FlatFunction]

_is_on = contextvars.ContextVar("hijax_intercepting", default=False)
is_on = _is_on.get
_compiled: weakref.WeakKeyDictionary[Any, dict[Hashable, FlatFunction]] = (
    weakref.WeakKeyDictionary()
)


class _Intercepting(core.EvalTrace):
    def __init__(self, compiler: Compiler) -> None:
        super().__init__()
        self._compiler = compiler
        self.requires_low = False  # Or JAX would lower hi values before it told us of the call.
        # This is a trace's identity. Flax lets a model change only under the trace that made it,
        # and JAX keeps its fast dispatch of plain functions for each trace apart.
        self._weakref = core.eval_trace._weakref

    def process_primitive(self, primitive: Any, args: Sequence[Value], params: Any, /) -> Any:
        with core.set_current_trace(core.eval_trace):
            if primitive is not pjit.jit_p or not params["jaxpr"].is_high:
                return primitive.bind(*args, **params)
            return self._replacement(**params)(*args)

    def _replacement(self, jaxpr: Any, **params: Any) -> FlatFunction:
        # A `vmap` or a derivative outside the jit has planned for the types in the jaxpr.
        names = source_info_util.current_name_stack().stack
        is_transformed = any(isinstance(name, source_info_util.Transform) for name in names)
        known, key = _compiled.setdefault(jaxpr, {}), (is_transformed, *params.values())
        if (function := known.get(key)) is None:
            held = weakref.ref(jaxpr)  # A strong one would keep this entry's own key alive.
            program = lambda: as_program(held())
            function = known[key] = self._compiler(program, _options(params), is_transformed)
        return function


def _options(params: dict[str, Any]) -> dict[str, object]:
    options = {
        "donate_argnums": [
            n for n, is_donated in enumerate(params["donated_invars"]) if is_donated
        ],
        "keep_unused": params["keep_unused"],
        "compiler_options": dict(params["compiler_options_kvs"]) or None,
    }
    for side, container in ("in", tuple), ("out", list):
        pairs = list(zip(params[f"{side}_layouts"], params[f"{side}_shardings"]))
        if not all(isinstance(sharding, sharding_impls.UnspecifiedValue) for _, sharding in pairs):
            placed = (to if layout is None else Format(layout, to) for layout, to in pairs)
            options[f"{side}_shardings"] = container(placed)
    return options


@contextlib.contextmanager
def intercepting(compiler: Compiler) -> Iterator[None]:
    """Under a transformation no call is compiled by itself, so there is none to take over."""
    trace = _Intercepting(compiler) if core.trace_state_clean() else core.trace_ctx.trace
    token = _is_on.set(True)
    try:
        with core.set_current_trace(trace):
            yield
    finally:
        _is_on.reset(token)


def is_current() -> bool:
    return type(core.trace_ctx.trace) is _Intercepting


def suspended() -> contextlib.AbstractContextManager[object]:
    return core.set_current_trace(core.eval_trace)
