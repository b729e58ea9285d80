"""Loads the compiled library at first use, and chooses the instruction set."""

import ctypes
import functools
import os
import threading

import jax

# From narrowest to widest, in the order of `Isa` in csrc/isa.h.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")

_TARGET = "hijax_qarray_cpu_matmul"
_registration = threading.Lock()


@functools.cache
def _library() -> ctypes.CDLL:
    # An editable install keeps the library in another folder of the package than the sources.
    from hijax_qarray_cpu import __path__ as folders

    for folder in folders:
        path = os.path.join(folder, "libkernels.so")
        if os.path.exists(path):
            return ctypes.CDLL(path)
    raise ImportError(
        f"hijax-qarray-cpu has no compiled library in {', '.join(folders)}. "
        "Install the package with pip, which builds it, instead of importing its source folder."
    )


@functools.cache
def _register() -> None:
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_library().hijax_matmul), platform="cpu")


def matmul_target() -> str:
    """Returns the name of the product's FFI target, which the first call registers."""
    with _registration:
        _register()
    return _TARGET


def available_instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU can run, from narrowest to widest."""
    return INSTRUCTION_SETS[: _library().hijax_best_isa() + 1]


def instruction_set() -> str:
    """Returns the code that the kernels run: "avx512", "avx2" or "portable".

    This is the widest that the CPU has, unless the environment variable `HIJAX_CPU_ISA` names a
    narrower one. A function that is already traced keeps the choice that it was traced with.

    Raises:
        ValueError: if `HIJAX_CPU_ISA` is unknown, or names an instruction set that the CPU lacks.
    """
    available = available_instruction_sets()
    wanted = os.environ.get("HIJAX_CPU_ISA") or available[-1]
    if wanted not in available:
        problem = "this CPU lacks" if wanted in INSTRUCTION_SETS else "is not an instruction set"
        raise ValueError(
            f"HIJAX_CPU_ISA is {wanted!r}, which {problem}. "
            f"Unset it, or set it to one of: {', '.join(available)}."
        )
    return wanted
