"""Whether a config.json that is about to be written describes the tensors that go with it."""

import re
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
import pydantic

import hijax
from hijax_hub._described import Described, Section, Size, either, refuse
from hijax_hub._exact import is_zero
from hijax_hub._family import HEAD, Config, Kind
from hijax_hub._files import Json

_ADVICE = "Pass the source that the weights came from, or the right value in `config`."
_EMBEDDING = re.compile(r"\b(embed_tokens|wte|embed_in|word_embeddings)\.weight$")
_LAYER = re.compile(r"^(?:\w+\.)?(?:layers|h)\.(\d+)\.")


class _Sizes(Described):
    """What most of Transformers' language models state."""

    vocab_size: Size | None = None
    num_hidden_layers: Size | None = pydantic.Field(
        None, validation_alias=either("num_hidden_layers", "n_layer")
    )
    num_nextn_predict_layers: int = 0
    tie_word_embeddings: bool | None = None
    architectures: list[str] = pydantic.Field(default_factory=list)


def reconciled(config: Section, tree: Mapping[str, Any]) -> Json:
    """The config, untied if the head has left the embedding. Any other difference is refused."""
    values, sizes = dict(config.values), _Sizes.read(config)
    embeddings = [name for name in tree if _EMBEDDING.search(name)]
    heads = [name for name in tree if name.endswith(HEAD)]
    # Transformers ties most models that do not say otherwise.
    if values and sizes.tie_word_embeddings is not False and len(embeddings) == len(heads) == 1:
        embedding, head = hijax.materialize((tree[embeddings[0]], tree[heads[0]]))
        if not np.array_equal(embedding, head):
            values["tie_word_embeddings"] = False
            if isinstance(text := values.get("text_config"), dict):
                values["text_config"] = text | {"tie_word_embeddings": False}
    for name in embeddings + heads if len(embeddings) == 1 else ():
        if sizes.vocab_size not in (None, rows := tree[name].shape[0]):
            refuse(config, "vocab_size", f"{name!r} has {rows} rows", _ADVICE)
    layers = {int(found[1]) for name in tree if (found := _LAYER.match(name))}
    if layers and (count := sizes.num_hidden_layers):
        is_whole = len(layers) == max(layers) + 1
        if not is_whole or len(layers) not in (count, count + sizes.num_nextn_predict_layers):
            key = "num_hidden_layers" if "num_hidden_layers" in values else "n_layer"
            refuse(config, key, f"the tree has {len(layers)}, up to number {max(layers)}", _ADVICE)
    is_language_model = all(name.endswith("ForCausalLM") for name in sizes.architectures)
    if values.get("model_type") in get_args(Kind) and sizes.num_hidden_layers and is_language_model:
        _check_family(config._replace(values=values), tree)
    return values


def _check_family(section: Section, tree: Mapping[str, Any]) -> None:
    # Transformers reads its own rope scaling and activations, whether or not hijax-hub runs them.
    beside = "rope_scaling", "rope_parameters", "hidden_act", "partial_rotary_factor"
    values = {key: value for key, value in section.values.items() if key not in beside}
    config = Config.read(section._replace(values=values))
    for name in config.check(tree):
        if name.endswith(".bias") and not config.has_bias(name) and not is_zero(tree[name]):
            key = "mlp_bias" if ".mlp." in name else "attention_bias"
            refuse(
                section, key, f"Transformers' {config.model_type} would ignore {name!r}", _ADVICE
            )
