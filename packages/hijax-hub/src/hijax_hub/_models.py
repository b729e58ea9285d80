"""`load_model`: a language model under the Hub's conventions, whichever format it is in."""

import json
import pathlib
from typing import Any, NamedTuple

import jax
import numpy as np

import hijax
from hijax_hub import _files, _tokenizer
from hijax_hub._described import Section
from hijax_hub._family import Config
from hijax_hub._files import Json, PathLike
from hijax_hub._gguf import architectures, reading, settings, vocabulary


class Model(NamedTuple):
    """What `load_model` returns.

    Attributes:
        weights: A flat dict of arrays and hi values, under the names that Transformers uses.
        config: The contents of a config.json.
        tokenizer: The text of a tokenizer.json, for `tokenizers.Tokenizer.from_str`. It is None if
            the model has none, or one that cannot be converted.
    """

    weights: dict[str, Any]
    config: Json
    tokenizer: str | None


def load_model(path: PathLike) -> Model:
    """Read a model's folder, its index or a GGUF file, with its config and its tokenizer.

    A GGUF file of the Llama family (Llama, Mistral, Qwen2, Qwen3 or SmolLM) comes back as its folder
    would: with the Hub's names, and the Hub's order of the rows of q and k. So one model's code serves
    every format, and PEFT's adapters fit. For a file's own names, or `like=`, use `hijax.load`.
    """
    path = pathlib.Path(path)
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {path.absolute()}. Check the path. If it is a name on the "
            "Hub, download it first, as with huggingface_hub.snapshot_download(name), and pass its folder."
        )
    return model_in(path, hijax.read_contents(path))


def model_in(path: pathlib.Path, contents: hijax.Contents) -> Model:
    with _files.naming("load", path):
        if reading.is_gguf(path):
            return _from_gguf(path, contents)
        if not path.is_dir() and path.suffix != ".json":
            raise ValueError("it has no config. Give the folder that holds it.")
        file = (path if path.is_dir() else path.parent) / _tokenizer.FILE
        tokenizer = _files.read_text(file) if file.exists() else None
    return Model(hijax.load(path), dict(contents.metadata), tokenizer)


def _from_gguf(path: pathlib.Path, contents: hijax.Contents) -> Model:
    values = settings.of_file(contents)
    config = Config.read(Section(values, path.name))
    ours = {theirs: name for name, theirs in architectures.modules(config).items()}
    names, factors = {}, {}
    for name in contents.entries:
        module, _, kind = name.rpartition(".")
        if module in ours and kind in ("weight", "bias"):
            names[f"{ours[module]}.{kind}"] = name
        elif module in ours and kind == "scale" and contents.entries[name].type.size == 1:
            factors[f"{ours[module]}.weight"] = name  # An NVFP4 block has no room for this one.
        elif name != architectures.ROPE_FACTORS and not (module in ours and kind == "input_scale"):
            raise ValueError(f"the Hub's model has no place for {name!r}. Use hijax.load.")
    config.check({name: contents.entries[theirs].type for name, theirs in names.items()})
    tokenizer = vocabulary.to_tokenizer(contents.metadata)

    tensors, weights = hijax.load(contents), {}
    for name, theirs in names.items():
        value = tensors.pop(theirs)
        if not isinstance(order := architectures.row_order(config, theirs), slice):
            value = _take_rows(value, np.argsort(order))
        if name in factors:
            value = _times(value, np.asarray(tensors[factors[name]]).item())
        weights[name] = value
    return Model(weights, values, None if tokenizer is None else json.dumps(tokenizer))


def _times(value: Any, factor: float) -> Any:
    if getattr(value, "format_name", None) != "nvfp4":
        return hijax.lift(lambda w: w * factor)(value)
    # Its one component with no axes is the factor for the whole tensor, which was read as 1.
    scale = lambda array: array if array.ndim else array * factor
    return hijax.from_arrays(jax.tree.map(scale, hijax.to_arrays(value)))


def _take_rows(value: Any, rows: np.ndarray) -> Any:
    """Every component of a tensor from GGUF has the tensor's rows, or is one number."""
    take = lambda array: jax.device_put(np.asarray(array)[rows]) if array.ndim else array
    return hijax.from_arrays(jax.tree.map(take, hijax.to_arrays(value)))
