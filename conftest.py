"""Settings shared by every test in the repository."""

import importlib.metadata
import os

import jax
import pytest

# Mesh tests need several devices, and the arrays are so small that optimizing their machine code
# would take far longer than running it.
FLAGS = [
    "--xla_force_host_platform_device_count=8",
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if importlib.metadata.version("jaxlib").startswith("0.10."):
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")  # The older code generator is quicker.

# XLA reads its flags once, when its backend starts. The sessions for a platform run without ours.
for flag in () if "HIJAX_PLATFORM" in os.environ else FLAGS:
    if flag.partition("=")[0] not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}".strip()

# Users turn these on, so nothing of ours may rely on a silent promotion.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _promotion(request):
    if request.node.get_closest_marker("promotes") is None:
        yield
        return
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
