"""The accelerator that a product is being compiled for."""

import re
from typing import NamedTuple

import jax

ACCELERATORS = "cuda", "rocm", "tpu"

# An abstract device has only a name.
_CAPABILITIES = {
    r"\bA(100|800|30)\b": 80,
    r"\bA(10G?|40|\d000)\b|RTX 30": 86,
    r"\bL(4|40S?)\b|RTX 40|\bAda\b": 89,
    r"\bG?H(100|200|800|20)\b": 90,
    r"\bG?B[123]00\b": 100,
}


class Chip(NamedTuple):
    """What is known of an accelerator. A number is None where it is unknown or does not apply.

    Attributes:
        platform: "cuda", "rocm" or "tpu".
        capability: NVIDIA's compute capability, as 90 for 9.0.
        cores: How many multiprocessors it has.
        is_present: Whether it is this process's device, and not only described.
    """

    platform: str
    capability: int | None = None
    cores: int | None = None
    is_present: bool = False


def find_chip(platform: str) -> Chip:
    """The abstract mesh's device if it is of this platform, or else the default device if it is."""
    if platform != "cuda":
        return Chip(platform)
    device, described = jax.devices()[0], jax.sharding.get_abstract_mesh().abstract_device
    if described is not None and described.device_kind != device.device_kind:
        known = [n for name, n in _CAPABILITIES.items() if re.search(name, described.device_kind)]
        return Chip(platform, known[-1], described.num_cores) if known else Chip(platform)
    # An AMD GPU has a name, such as gfx942, in this place.
    if version := re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", "")):
        return Chip(platform, int("".join(version.groups())), device.core_count, is_present=True)
    return Chip(platform)
