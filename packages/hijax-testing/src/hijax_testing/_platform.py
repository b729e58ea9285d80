"""The backend that the checks run on, and meshes that fit it."""

import contextlib
import os
from typing import Any

import jax

PLATFORM_VARIABLE = "HIJAX_PLATFORM"

# The relative error of a float32 matmul at default precision: TF32 on GPUs and bfloat16 on TPUs.
_MATMUL_ERROR = {"gpu": 1e-2, "tpu": 5e-2}


class NotApplicable(Exception):
    """A check has nothing to test in a case."""


def request_cpu_devices() -> None:
    """Ask for 8 CPU devices, unless the user chose a number or the backend has already started."""
    flagged = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not flagged and jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", 8)


def platform() -> str:
    """JAX's backend, which must be the one that `HIJAX_PLATFORM` names, if that is set."""
    found, wanted = jax.default_backend(), os.environ.get(PLATFORM_VARIABLE)
    if wanted and found != wanted:
        raise RuntimeError(
            f"{PLATFORM_VARIABLE} asks for {wanted}, but JAX is running on {found}. Install JAX "
            f"for {wanted}, and check that it can see the device."
        )
    return found


def matmul_error() -> float:
    exact = jax.config.jax_default_matmul_precision in ("highest", "float32")  # type: ignore[attr-defined]
    return 0.0 if exact else _MATMUL_ERROR.get(platform(), 0.0)


def mesh(size: int | None = None, axis_type: Any = jax.sharding.AxisType.Explicit) -> Any:
    """A mesh with one axis "i". By default it has 8 devices, or the largest power of two present."""
    available = jax.device_count()
    size = size or min(8, 1 << (available.bit_length() - 1))
    if size > available:
        raise NotApplicable(f"it needs {size} devices, and there are {available}")
    return jax.make_mesh((size,), ("i",), (axis_type,), devices=jax.devices()[:size])
