"""Settings shared by every test in the repository."""

import os
import zlib

import jax
import pytest

import quick_compilation
from helpers import turned_on

# The sessions for a platform run JAX as it comes.
if "HIJAX_PLATFORM" not in os.environ:
    quick_compilation.add_xla_flags("--xla_force_host_platform_device_count=8")
    quick_compilation.turn_on()

# Users turn these on, so nothing of ours may rely on a silent promotion.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_collection_modifyitems(config, items):
    """With HIJAX_THIN=2, about half of each conformance case's checks run, always the same half."""
    thin = int(os.environ.get("HIJAX_THIN", 1))

    def is_kept(item):
        is_for_a_case = item.get_closest_marker("hijax") and "-rule_" not in item.name
        return not is_for_a_case or zlib.crc32(item.name.encode()) % thin == 0

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)


@pytest.fixture(autouse=True)
def _promotion(request):
    if request.node.get_closest_marker("promotes") is None:
        yield
        return
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(params=[False, True], ids=["today", "hi primitives"])
def defaults(request):
    """Also with the flags that make JAX's checkpoints and custom derivatives hi primitives."""
    with turned_on(*["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"] * request.param):
        yield
