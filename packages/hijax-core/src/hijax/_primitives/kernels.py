"""Running a plugin's kernel in place of `expand`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from hijax._jax import lowering
from hijax._jax.late_choices import Purpose
from hijax._plugins import manager

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

# JAX puts this setting in the key of its caches, so a jitted function is traced once for each.
_enabled = jax.make_user_context(True)


def use_kernels(enabled: bool) -> AbstractContextManager[Any]:
    """A context manager that lets primitives use plugins' kernels, or keeps them to `expand`.

    Kernels are never used by `jax.export`, nor on values that only `in_shardings` puts on a mesh.
    """
    return _enabled(bool(enabled))


def is_unfit(purpose: Purpose) -> bool:
    """An export must run without a kernel's library, and the compiler cannot partition a kernel."""
    return purpose.is_exported or purpose.is_placed_late


def likely_platform() -> str:
    """The default backend, unless a mesh or its abstract device may ask for another."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.default_backend() if mesh.empty and mesh.abstract_device is None else ""


def find(primitive: Any) -> dict[str, Callable[..., Any]]:
    """The first kernel on offer for each platform."""
    if not _enabled.value or not manager.is_implemented("hijax_kernel"):
        return {}
    try:
        arrays = [a for ty in jax.tree.leaves(primitive.in_avals) for a in lowering.lo_types(ty)]
    except NotImplementedError:
        return {}  # The type cannot be lowered yet, and a kernel works on components.
    if any(jax.export.is_symbolic_dim(n) for aval in arrays for n in getattr(aval, "shape", ())):
        return {}  # Only an export has symbolic shapes.
    found = {}
    for platform in PLATFORMS:
        for _, kernel in manager.answers("hijax_kernel", primitive=primitive, platform=platform):
            found[platform] = kernel
            break
    return found


def why_none(primitive: Any, platform: str) -> str | None:
    """Why a primitive that could have a kernel on this platform runs without one."""
    about = {"primitive": primitive, "platform": platform}
    if any(manager.answers("hijax_kernel", **about)):
        return None if _enabled.value else "use_kernels(False) has turned kernels off"
    return next((reason for _, reason in manager.answers("hijax_why_no_kernel", **about)), None)
