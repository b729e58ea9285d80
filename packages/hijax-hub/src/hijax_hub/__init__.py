"""Other tools' model files in JAX, still quantized. `hijax.load` reads them through this plugin."""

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
