"""A model that is ready to run: downloaded, checked, quantized and adapted."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import NamedTuple

import jax

import hijax
from hijax_hub import _files, _tokenizer, _usage
from hijax_hub._described import Section
from hijax_hub._family import EMBEDDING, Config
from hijax_hub._gguf import reading, vocabulary
from hijax_hub._models import model_in
from hijax_hub._peft.loading import load_adapters
from hijax_hub._run import download
from hijax_hub._run.budget import Budget, calibrated
from hijax_hub._run.text import Text
from hijax_hub._usage import Usage
from hijax_hub.llama import Llama
from hijax_qarray import quantize, quantize_tree, with_activations

Weights = Mapping[str, jax.Array]
_GROUPS = {"group_size": 32, "scale_dtype": "float16"}


class Loaded(NamedTuple):
    model: Llama
    weights: Weights
    text: Text
    usage: Usage

    @property
    def vocabulary_size(self) -> int:
        return self.weights[EMBEDDING].shape[0]


def load(name: str, adapter: str | None, format: str | Budget | None, activations: str) -> Loaded:
    if isinstance(format, str) and format != "none":
        # A mistyped format should not wait for the download.
        jax.eval_shape(lambda w: quantize(w, format), jax.ShapeDtypeStruct((32, 32), "float32"))
    path = download.model(name, _config_of)
    adapted = None if adapter is None else download.adapter(adapter)
    if not (is_gguf := reading.is_gguf(path)):
        if path.is_file() and not path.with_name("config.json").is_file():
            raise ValueError(
                f"{path} is no GGUF file, and has no config.json beside it to say what model it is. "
                "Give a model's folder, or one GGUF file."
            )
        path = path if path.is_dir() else path.parent
        _config_of(path / "config.json")
    stored, config, source = model_in(path, contents := hijax.read_contents(path))
    with _files.naming("run", path):
        names = Config.read(Section(config, "config.json")).check(stored)
        weights: Weights = {name: stored.pop(name) for name in names}
        # An adapter that adds tokens comes with its own tokenizer.
        if adapted is not None and (adapted / _tokenizer.FILE).is_file():
            source = _files.read_text(adapted / _tokenizer.FILE)
        if source is None:
            raise ValueError("it has no tokenizer that hijax-hub can read. Use the model's folder.")
        text = Text(source)
        usage = (
            vocabulary.to_usage(contents.metadata)
            if is_gguf
            else _usage.of_folder(path, text.number_of)
        )
        if adapted is not None:
            usage = _updated(usage, _usage.of_folder(adapted, text.number_of))
        model = Llama.from_config(config)
        weights = _prepared(model, weights, text, format, activations)
    if adapted is not None:
        weights = load_adapters(adapted, weights)
    return Loaded(model, weights, text, usage)


def _config_of(file: pathlib.Path) -> Config:
    """Another architecture is refused before its weights are read."""
    if not file.is_file():
        raise FileNotFoundError(f"There is no {file}. Give a model's folder, or one GGUF file.")
    return Config.read(Section(_files.read_json(file), str(file)))


def _updated(base: Usage, adapter: Usage) -> Usage:
    return dataclasses.replace(
        base,
        roles=base.roles | adapter.roles,
        stops=adapter.stops + base.stops,
        templates=adapter.templates or base.templates,
    )


def _prepared(
    model: Llama, weights: Weights, text: Text, format: str | Budget | None, activations: str
) -> Weights:
    is_plain = not any(isinstance(jax.typeof(w), hijax.HiType) for w in weights.values())
    if is_plain and format == "none":
        return weights
    if is_plain:
        weights = (
            calibrated(model, weights, text, format)
            if isinstance(format, Budget)
            else quantized(weights, format or "int8")
        )
    elif format not in (None, "none"):
        raise ValueError("it is quantized already. Leave out --format, --bits and --size.")
    return with_activations(weights, "int8") if activations == "int8" else weights


def quantized(weights: Weights, format: str) -> Weights:
    """Projections in groups of 32, as llama.cpp has them, and the embedding and head in int8."""
    options = {} if format.startswith(("mx", "nv")) else _GROUPS  # Those formats fix their own.
    if format.startswith(("int", "iq")):
        options = options | {"calibration": "signed"}
    weights = quantize_tree(weights, format, select=r"_proj\.weight$", axis=-1, **options)
    return quantize_tree(
        weights, "int8", select=r"(embed_tokens|lm_head)\.weight$", axis=-1, **_GROUPS
    )
