"""Other tools' model files in JAX, still quantized. `hijax.load` reads them through this plugin."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hijax_hub._arranged import Arranged
    from hijax_hub._codebook import Codebook
    from hijax_hub._gguf.writing import save_gguf
    from hijax_hub._models import Model, load_model
    from hijax_hub._naming import from_model, into_model
    from hijax_hub._peft.loading import load_adapters
    from hijax_hub._peft.saving import save_adapters
    from hijax_hub._permuted import Permuted
    from hijax_hub._save_compressed import save_compressed_tensors
    from hijax_hub._scaled import Scaled

__all__ = [
    "Arranged",
    "Codebook",
    "Model",
    "Permuted",
    "Scaled",
    "from_model",
    "into_model",
    "load_adapters",
    "load_model",
    "save_adapters",
    "save_compressed_tensors",
    "save_gguf",
]

# Every program that uses hijax imports this package to find its plugin, and few of them read a
# model. So each name is imported when it is first used, and with it pydantic and gguf.
_HOMES = {
    "Arranged": "_arranged",
    "Codebook": "_codebook",
    "Model": "_models",
    "Permuted": "_permuted",
    "Scaled": "_scaled",
    "from_model": "_naming",
    "into_model": "_naming",
    "load_adapters": "_peft.loading",
    "load_model": "_models",
    "save_adapters": "_peft.saving",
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
