"""Conformance checks for hijax types and primitives."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hijax_testing._case import Case
    from hijax_testing._collection import parametrize_with_checks
    from hijax_testing._compiling import (
        Compiled,
        check_fused_on_gpu,
        compile_for_gpu,
        described_gpu,
    )
    from hijax_testing._nox import nox_sessions
    from hijax_testing._runner import ConformanceError, check, check_names

__all__ = [
    "Case",
    "Compiled",
    "ConformanceError",
    "check",
    "check_fused_on_gpu",
    "check_names",
    "compile_for_gpu",
    "described_gpu",
    "nox_sessions",
    "parametrize_with_checks",
]

# pytest imports this package in every project that has it installed, so nothing here imports JAX.
_MODULES = {
    "Case": "_case",
    "ConformanceError": "_runner",
    "check": "_runner",
    "check_names": "_runner",
    **dict.fromkeys(
        ["Compiled", "check_fused_on_gpu", "compile_for_gpu", "described_gpu"], "_compiling"
    ),
    "nox_sessions": "_nox",
    "parametrize_with_checks": "_collection",
}


def __dir__() -> list[str]:
    return __all__


def _on_first_use(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


if not TYPE_CHECKING:  # A type checker would let any misspelt name through it.
    __getattr__ = _on_first_use
