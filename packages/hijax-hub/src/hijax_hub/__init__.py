"""Other tools' model files in JAX, still quantized. `hijax.load` reads them through this plugin.

A setting that changes the numbers is applied or refused. For each scheme there is a list of the
keys that are applied, and of those that are harmless, such as a record of the calibration. Any
other key is refused by name, unless it is null, false or empty. That holds for config.json, for
adapter_config.json, and in `load_model` for a GGUF file's metadata.

- Settings in quantize_config.json, quant_config.json, quantization_config.json and
  hf_quant_config.json count too. One that contradicts config.json is refused.
- A lone .safetensors file is decoded by the config beside it. With none there, it loads as its raw
  tensors.
- From a folder, only tensors are read, as a flat dict. For a tree that `hijax.save` wrote, give
  `hijax.load` the file itself.
- A model's own activation scales, such as `input_scale`, load as plain tensors and are not applied.

A weight equals what its makers' decoder gives, in that decoder's dtype, and takes at most 5% more
memory than in the file. These are the exceptions, and the other things to know of each format:

- GGUF: the IQ1, IQ2, IQ3 and TQ1 types take up to 1.5 times their size in the file.
- GPTQ has two ways to store zero points, and many files name the wrong one. Where the config says
  `sym`, the stored zeros decide.
- compressed-tensors divides by NVFP4's global scale, and hijax multiplies by its inverse, so a rare
  weight rounds to the neighbouring bfloat16. The same goes for GPTQModel's FP8.
- bitsandbytes' blocks run on from one row into the next. Where a row is not a whole number of them,
  scales are repeated, which takes more memory than the file.
- MLX: a folder opens from its numbered shards, since its index is often the source model's. With
  16-bit scales, MLX's CPU decoder rounds both the product and the sum, and hijax only the sum.
- FP8 may have a scale for each block, row or tensor. A stack of experts keeps its own name.
- gpt-oss's `NAME_blocks` and `NAME_scales` load as `NAME.weight`, of shape `[experts, out, in]`.

The writers check that the vocabulary, the number of layers and, for the Llama family, every shape
agree with the config. After an adapter has added tokens, give a `source` with the new config and
tokenizer. If `lm_head.weight` differs from the embedding, the written config unties them. No writer
replaces its `source`, or a file whose tokenizer or config the new one would lack.

A file or a new folder appears in one step. In a folder that exists, other files stay, and the
config is absent while several files change. So a kill never leaves new weights under old settings.
"""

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
