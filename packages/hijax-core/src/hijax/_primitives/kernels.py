"""Running a plugin's kernel in place of `expand`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from hijax._plugins import manager

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

# JAX puts this setting in the key of its caches, so a jitted function is traced once for each.
_enabled = jax.make_user_context(True)


def use_kernels(enabled: bool) -> AbstractContextManager[Any]:
    """A context manager that lets primitives use plugins' kernels, or keeps them to `expand`.

    Turn kernels off around `jax.export`, which refuses calls to native code, and around a
    `jax.jit` whose `in_shardings` split a hi value, which a kernel would gather onto each device.
    """
    return _enabled(bool(enabled))


def find(primitive: Any) -> dict[str, Callable[..., Any]]:
    """The first kernel on offer for each platform."""
    if not _enabled.value or not manager.is_implemented("hijax_kernel"):
        return {}
    found = {}
    for platform in PLATFORMS:
        for _, kernel in manager.answers("hijax_kernel", primitive=primitive, platform=platform):
            found[platform] = kernel
            break
    return found
