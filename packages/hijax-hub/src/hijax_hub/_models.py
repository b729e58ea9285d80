"""`load_model`: a language model under the Hub's conventions, whichever format it is in."""

import json
import pathlib
from typing import Any, NamedTuple

import jax
import numpy as np

import hijax
from hijax_hub import _files
from hijax_hub._files import Json, PathLike
from hijax_hub._gguf import architectures, reading, vocabulary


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

    A GGUF file of the Llama family (Llama, Mistral, Qwen2 or Qwen3) comes back as its folder would:
    with the Hub's names, and the Hub's order of the rows of q and k. So one model's code serves
    every format, and PEFT's adapters fit. For a file's own names, or `like=`, use `hijax.load`.
    """
    path = pathlib.Path(path)
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {path.absolute()}. Check the path. If it is a name on the "
            "Hub, download it first, as with huggingface_hub.snapshot_download(name), and pass its folder."
        )
    metadata = hijax.read_contents(path).metadata
    if reading.is_gguf(path):
        with _files.naming("load", path):
            if "general.architecture" not in metadata:
                raise ValueError(
                    "it is no GGUF file of a model, since it names no architecture. hijax.load "
                    "reads its tensors, and save_gguf writes a model."
                )
            architectures.known(metadata["general.architecture"])
            return _from_gguf(hijax.load(path), dict(metadata))
    if not path.is_dir() and path.suffix != ".json":
        raise ValueError(f"Cannot load {path}: it has no config. Give the folder that holds it.")
    file = (path if path.is_dir() else path.parent) / "tokenizer.json"
    return Model(
        hijax.load(path), dict(metadata), file.read_text("utf-8") if file.exists() else None
    )


def _from_gguf(tensors: dict[str, Any], metadata: dict[str, Any]) -> Model:
    config = architectures.to_config(metadata, tensors)
    tensors.pop(architectures.ROPE_FACTORS, None)
    if config["num_hidden_layers"] > len(tensors):
        raise ValueError("it has fewer tensors than its block_count calls for. Download it again.")
    ours = {theirs: name for name, theirs in architectures.names(config).items()}
    if unknown := [name for name in tensors if name not in ours]:
        raise ValueError(f"the Hub's model has no place for {unknown[0]!r}. Use hijax.load.")
    weights = {ours[name]: tensors.pop(name) for name in list(tensors)}
    for name, theirs in architectures.gguf_names(config, weights).items():
        if not isinstance(order := architectures.row_order(config, theirs), slice):
            weights[name] = _take_rows(weights[name], np.argsort(order))
    tokenizer = vocabulary.to_tokenizer(metadata)
    return Model(weights, config, None if tokenizer is None else json.dumps(tokenizer))


def _take_rows(value: Any, rows: np.ndarray) -> Any:
    """Every component of a tensor from GGUF has the tensor's rows."""
    take = lambda array: jax.device_put(np.asarray(array)[rows])
    return hijax.from_arrays(jax.tree.map(take, hijax.to_arrays(value)))
