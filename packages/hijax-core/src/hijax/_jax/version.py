"""The range of JAX versions that the adapter knows."""

import os
import re

import jax

OLDEST = (0, 10, 2)
FIRST_UNSUPPORTED = (0, 13, 0)


def parse(version: str) -> tuple[int, ...]:
    """Return a supported version as numbers, or raise `ImportError`."""
    numbers = tuple(int(part) for part in re.findall(r"\d+", version)[:3])
    is_on_trial = os.environ.get("HIJAX_TRY_NEWER_JAX") == "1"  # For `nox -s upcoming`.
    if numbers < OLDEST or (numbers >= FIRST_UNSUPPORTED and not is_on_trial):
        raise ImportError(
            f"hijax supports JAX 0.10.2 to 0.12.x, but JAX {version} is installed. "
            "Run: pip install 'jax>=0.10.2,<0.13'"
        )
    return numbers


JAX_VERSION: str = jax.__version__
JAX = parse(JAX_VERSION)
