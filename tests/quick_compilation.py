"""Settings under which the tests' thousands of tiny programs compile in a fraction of the time."""

import functools
import gc
import importlib.metadata
import os

import jax
from jax._src.interpreters import mlir

# Optimizing the machine code for such small arrays would take far longer than running it.
FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if importlib.metadata.version("jaxlib").startswith("0.10."):
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")  # The older code generator is quicker.


def add_xla_flags(*flags):
    """XLA reads its flags once, when its backend starts. Those that are already set stay."""
    for flag in flags:
        if flag.partition("=")[0] not in os.environ.get("XLA_FLAGS", ""):
            os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}".strip()


def turn_on():
    add_xla_flags(*FLAGS)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # JAX loads MLIR's dialects into a new context for each program, which is a tenth of a run.
    mlir.make_ir_context = functools.cache(mlir.make_ir_context)
    # Tracing fills caches, which the collector would otherwise walk again and again.
    gc.set_threshold(50_000, 20, 100)
