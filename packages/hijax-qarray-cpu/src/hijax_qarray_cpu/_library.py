"""Loads the compiled library at first use, and chooses the instruction set."""

import ctypes
import functools
import os
import threading

import jax
import numpy as np

# In the order of `Isa` in csrc/isa.h, where a later one is the better.
INSTRUCTION_SETS = "portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "amx", "neon_dot"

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
def _register(call: str) -> str:
    name, handler = f"hijax_qarray_cpu_{call}", getattr(_library(), f"hijax_{call}")
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def target(call: str) -> str:
    """Returns the name of the FFI target for "matmul" or "attention", and registers it at first."""
    with _registration:
        return _register(call)


def isa() -> np.int64:
    """Returns the instruction set, as a call's attribute."""
    return np.int64(INSTRUCTION_SETS.index(instruction_set()))


def knows(format: str) -> bool:
    """Returns whether the library's table of formats has this one."""
    return _library().hijax_is_whole(format.encode()) >= 0


def is_whole(format: str) -> bool:
    """Returns whether the levels of a format can be multiplied as integers."""
    return _library().hijax_is_whole(format.encode()) > 0


def available_instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU can run, with the best one last."""
    return tuple(name for n, name in enumerate(INSTRUCTION_SETS) if _library().hijax_has_isa(n))


def instruction_set() -> str:
    """Returns the code that the kernels run.

    On x86 that is "amx", "avx512_vnni", "avx512", "avx_vnni" or "avx2", on Arm "neon_dot",
    and otherwise "portable". It is the best that the CPU has, unless the environment variable
    `HIJAX_CPU_ISA` names another. A function that is already traced keeps the choice that it was
    traced with.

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
