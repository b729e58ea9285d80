"""`lifting`: `hijax.jit` and `lift` for the calls of `jax.jit` that a library makes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from hijax._jax import interception
from hijax._jax.tracing import FlatFunction, Program
from hijax._jit.jitted import jit
from hijax._lift import interpreter
from hijax.typing import Value


@contextlib.contextmanager
def lifting() -> Iterator[None]:
    """A context manager, in which a `jax.jit` function that gets a hi value uses the type's rules.

    It is for code whose `jax.jit` you do not own, such as a library's sampler or `predict`. Each
    such call runs as `hijax.jit(hijax.lift(...))` would, with its own donation, shardings and static
    arguments, and is compiled once. The Python between the calls runs as usual. It holds for the
    current thread only.

    The library's function is traced on hi values, as under `hijax.jit`. So it may use operators and
    `jax.numpy`, but cannot pass a hi value straight to `jax.lax`. A `grad` or `vmap` outside the
    library's `jit` can still need the dense array. JAX refuses `jax.set_mesh` inside this context,
    so enter that first.
    """
    with interception.intercepting(_compile):
        yield


def _compile(
    program: Callable[[], Program], options: dict[str, object], keeps_signature: bool
) -> FlatFunction:
    def lifted(*args: Value) -> Sequence[Value]:
        return interpreter.evaluate_dense(program(), args) if keeps_signature else program()(*args)

    return jit(lifted, **options)  # type: ignore[call-overload]
