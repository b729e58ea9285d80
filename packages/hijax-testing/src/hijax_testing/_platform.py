"""The backend that the checks run on, and meshes that fit it."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

import jax

PLATFORM_VARIABLE = "HIJAX_PLATFORM"

# The relative error of a float32 matmul at default precision: TF32 on GPUs and bfloat16 on TPUs.
_MATMUL_ERROR = {"gpu": 1e-2, "tpu": 5e-2}
_PRODUCT = re.compile(r"hlo\.(dot_general|convolution|ragged_dot)\b.*[x<]f32>.* -> ")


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


def product_error(function: Callable[..., object], *args: object) -> float:
    """`matmul_error` if the function has a product that this platform rounds, and otherwise 0."""
    if not (error := matmul_error()):
        return 0.0
    lines = jax.jit(lambda *args: function(*args)).lower(*args).as_text().splitlines()
    return error if any(_PRODUCT.search(line) and "HIGHEST" not in line for line in lines) else 0.0


def mesh(
    size: int | None = None, axis_type: Any = jax.sharding.AxisType.Explicit
) -> jax.sharding.Mesh:
    """A mesh with one axis "i". By default it has 8 devices, or the largest power of two present."""
    available = jax.device_count()
    size = size or min(8, 1 << (available.bit_length() - 1))
    if size > available:
        raise NotApplicable(f"it needs {size} devices, and there are {available}")
    return jax.make_mesh((size,), ("i",), (axis_type,), devices=jax.devices()[:size])
