"""Other tools' model files in JAX, still quantized. `hijax.load` reads them through this plugin."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hijax_hub._adapters import load_adapters, save_adapters
    from hijax_hub._gguf.writing import save_gguf
    from hijax_hub._models import Model, load_model
    from hijax_hub._permuted import Permuted
    from hijax_hub._save_compressed import save_compressed_tensors

__all__ = [
    "Model",
    "Permuted",
    "load_adapters",
    "load_model",
    "save_adapters",
    "save_compressed_tensors",
    "save_gguf",
]

# Every program that uses hijax imports this package to find its plugin, and few of them read a
# model. So each name is imported when it is first used, and with it pydantic and gguf.
_HOMES = {
    "Model": "_models",
    "Permuted": "_permuted",
    "load_adapters": "_adapters",
    "load_model": "_models",
    "save_adapters": "_adapters",
    "save_compressed_tensors": "_save_compressed",
    "save_gguf": "_gguf.writing",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
