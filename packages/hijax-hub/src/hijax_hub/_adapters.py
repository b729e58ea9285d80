"""LoRA adapters in PEFT's format."""

import collections
import math
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_hub import _exact, _files
from hijax_hub._files import PathLike
from hijax_hub._schemes.layer import Settings, is_embedding, matches
from hijax_rank1 import LoRA, lora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# The names of the factors A and B, for a linear layer and for an embedding.
_LINEAR, _EMBEDDING = (
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_embedding_A", ".lora_embedding_B"),
)
# With any of these, a layer is something other than its base plus a product of two factors.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("trainable_token_indices", "target_parameters", "arrow_config", "kasa_config"),
)
_MERGE = "Merge it into the model with PEFT's merge_and_unload, and load that."


def load_adapters(path: PathLike, tree: Mapping[str, Any]) -> dict[str, Any]:
    """The model with a PEFT adapter applied, to be run with `hijax.lift`.

    Each adapted weight becomes a `hijax_rank1.LoRA` on top of what it was, quantized or not, with
    that layer's own scale. Tensors that the adapter holds whole, such as its `modules_to_save` and
    biases, replace the model's.

    Args:
        path: The folder with adapter_config.json and adapter_model.safetensors.
        tree: A flat dict under the names that Transformers uses, as `hijax.load` gives for a folder
            and `load_model` for GGUF too. It is not changed.

    Raises:
        ValueError: The adapter is no plain LoRA, or does not fit the model or its own config.
    """
    _files.check_arguments("load_adapters", path, tree)
    folder = pathlib.Path(path).parent if pathlib.Path(path).is_file() else pathlib.Path(path)
    with _files.naming("load", path):
        settings = _settings(folder)
        stored = {k.removeprefix(_PREFIX): x for k, x in hijax.load(folder / WEIGHTS).items()}
        pairs = {
            key.removesuffix(names[0]): names
            for key in stored
            for names in (_LINEAR, _EMBEDDING)
            if key.endswith(names[0]) and key.removesuffix(names[0]) + names[1] in stored
        }
        factors = {name: [stored.pop(name + x) for x in names] for name, names in pairs.items()}
        biases = {name: stored.pop(f"{name}.lora_B.bias", None) for name in pairs}
        result = dict(tree)
        _untie(result, [*pairs, *stored], settings)
        _replace(result, stored)
        for module, (a, b) in factors.items():
            name, scale = _find(result, f"{module}.weight"), _scale(settings, module, a, b)
            flipped = settings.get("fan_in_fan_out", bool, False) and module != "lm_head"
            left, right = (a.T, b.T) if flipped or pairs[module] == _EMBEDDING else (b, a)
            if (len(left), right.shape[1]) != result[name].shape:
                raise ValueError(
                    f"the factors of {module!r} make a matrix of {[len(left), right.shape[1]]}, but "
                    f"the model's is {list(result[name].shape)}. Check that the adapter is for this "
                    "model, and that fan_in_fan_out is true only if its weights are [in, out]."
                )
            result[name] = lora(result[name], left, right, scale)
            if (bias := biases[module]) is not None:
                name = name.removesuffix("weight") + "bias"
                own = result.get(name, jnp.zeros_like(bias))
                result[name] = own.astype(jnp.float32) + scale * bias.astype(jnp.float32)
        return result


def _settings(folder: pathlib.Path) -> Settings:
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).is_file():
            raise ValueError(
                f"it has no {file}. Give a folder that PEFT's save_pretrained wrote, with "
                "safe_serialization=True, since a .bin file cannot be read without running code."
            )
    settings = Settings(_files.read_json(folder / CONFIG))
    if (kind := settings.values.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {kind!r}, and hijax-hub reads only LORA. {_MERGE}")
    for key in filter(settings.values.get, _VARIANTS):
        raise ValueError(f"its config has {key}, which makes it more than a LoRA. {_MERGE}")
    start = settings.values.get("init_lora_weights", True)
    if start not in (True, False, "gaussian", "eva", "orthogonal"):
        raise ValueError(
            f"its init_lora_weights, {start!r}, changes the base model as well. Save it again with "
            f"PEFT's path_initial_model_for_weight_conversion, or: {_MERGE}"
        )
    return settings


def _scale(settings: Settings, module: str, a: jax.Array, b: jax.Array) -> float:
    def for_module(key: str, patterns: str) -> Any:
        found = settings.get(patterns, dict, {})
        own = (found[p] for p in found if matches(rf"(.*\.)?({p})$", module))
        return next(own, settings.values.get(key, 8))

    rank, alpha = for_module("r", "rank_pattern"), for_module("lora_alpha", "alpha_pattern")
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"the factors of {module!r} are not matrices. {_MERGE}")
    if not len(a) == b.shape[1] == rank or not rank or not isinstance(alpha, int | float):
        raise ValueError(
            f"its config gives {module!r} rank {rank!r} and alpha {alpha!r}, but the factors are "
            f"{list(a.shape)} and {list(b.shape)}. Restore the config that came with them."
        )
    return alpha / (math.sqrt(rank) if settings.get("use_rslora", bool, False) else rank)


def _find(tree: Mapping[str, Any], name: str) -> str:
    """Some checkpoints, such as GPT-2's, leave out the first part of every name."""
    for candidate in (name, name.partition(".")[2]):
        if candidate in tree:
            return candidate
    raise ValueError(
        f"it adapts {name!r}, and the tree has no such tensor, only ones like {list(tree)[:2]}. Pass "
        "the model that it was trained on, and read GGUF with load_model, which gives these names."
    )


def _untie(tree: dict[str, Any], touched: Sequence[str], settings: Settings) -> None:
    """PEFT changes an embedding without the output layer that is tied to it, and the reverse."""
    embeddings = [name for name in tree if re.search(r"\b(embed_tokens|wte)\.weight$", name)]
    if "lm_head.weight" in tree or len(embeddings) != 1:
        return
    names = " ".join(touched)
    is_language_model = settings.values.get("task_type") in (None, "CAUSAL_LM")
    apart = is_language_model and not settings.values.get("ensure_weight_tying")
    if re.search(r"\blm_head\b", names) or (apart and re.search(r"\b(embed_tokens|wte)\b", names)):
        tree["lm_head.weight"] = tree[embeddings[0]]


def _replace(tree: dict[str, Any], stored: Mapping[str, jax.Array]) -> None:
    for key, value in stored.items():
        if "lora_" in key:
            raise ValueError(f"the tensor {key!r} is not one of a pair of LoRA factors. {_MERGE}")
        name = key.replace(".base_layer.", ".")
        if name not in tree and (short := name.partition(".")[2]) in tree:
            name = short
        own = tree.get(name, value).shape
        # A head or an embedding may have gained rows, for new tokens or labels.
        free = int(value.ndim == 2 or name.endswith("bias"))
        if (len(own), own[free:]) != (value.ndim, value.shape[free:]):
            raise ValueError(
                f"its tensor {key!r} is {list(value.shape)}, but the model's is {list(own)}. Check "
                "that the adapter is for this model."
            )
        tree[name] = value


def save_adapters(
    path: PathLike,
    tree: Mapping[str, Any],
    *,
    modules_to_save: Sequence[str] = (),
    fan_in_fan_out: bool = False,
    prefix: str = "",
    config: Mapping[str, Any] | None = None,
) -> None:
    """Write the factors of a model's `LoRA` values as an adapter that PEFT loads.

    A failure leaves any earlier adapter as it was, and other files in the folder stay.

    Args:
        path: The folder.
        tree: A flat dict with `LoRA` values, from `load_adapters` or `hijax_rank1.attach_adapters`.
        modules_to_save: Modules, such as "lm_head", whose tensors are to be written whole.
        fan_in_fan_out: Whether the model's weights are `[in, out]`, as GPT-2's are.
        prefix: What Transformers puts before the tree's names, such as "transformer." for GPT-2.
        config: More entries for adapter_config.json, such as `base_model_name_or_path`. With
            `"bias": "all"` the model's biases are written too, and with "lora_only" those of the
            adapted layers.
    """
    _files.check_arguments("save_adapters", path, tree)
    with _files.naming("save", path):
        tensors: dict[str, np.ndarray] = {}
        layers: dict[str, tuple[int, float]] = {}
        full = lambda name: name if name.startswith("lm_head.") else prefix + name
        for name, value in tree.items():
            if isinstance(value, LoRA):
                module = full(name).removesuffix(".weight")
                factors = _factors(name, value, fan_in_fan_out and module != "lm_head")
                tensors |= {_PREFIX + module + suffix: x for suffix, x in factors.items()}
                layers[module] = (rank := value.left.shape[1]), value.scale * rank
        if not layers:
            raise ValueError("the tree has no LoRA values. Call hijax_rank1.attach_adapters first.")
        for module in modules_to_save:
            names = [name for name in tree if f".{module}." in f".{full(name)}"]
            if not names:
                raise ValueError(f"the tree has no module {module!r}. Correct modules_to_save.")
            for name in names:
                _exact.check_is_array(name, tree[name], "Leave such a module in floats")
                tensors[_PREFIX + full(name)] = np.asarray(tree[name])
        biases = Settings(dict(config or {})).choice("bias", ("none", "lora_only", "all"), "none")
        for name in (name for name in tree if name.endswith(".bias") and biases != "none"):
            module = full(name).removesuffix(".bias")
            if module in layers:
                tensors[f"{_PREFIX}{module}.base_layer.bias"] = np.asarray(tree[name])
            elif biases == "all":
                tensors[_PREFIX + full(name)] = np.asarray(tree[name])
        [((rank, alpha), _)] = collections.Counter(layers.values()).most_common(1)
        # PEFT matches a pattern at the end of a name, unless it is anchored.
        exactly = lambda module: f"^{re.escape(module)}"
        settings = dict(config or {}) | {
            "peft_type": "LORA",
            "r": rank,
            "lora_alpha": alpha,
            "use_rslora": False,
            "rank_pattern": {exactly(m): r for m, (r, _) in layers.items() if r != rank},
            "alpha_pattern": {exactly(m): a for m, (_, a) in layers.items() if a != alpha},
            "target_modules": sorted(layers),
            "modules_to_save": list(modules_to_save) or None,
            "fan_in_fan_out": fan_in_fan_out,
        }
        with _files.replacing_files(path, CONFIG) as staged:
            _files.write_json(staged / CONFIG, settings)
            _files.write_tensors(staged / WEIGHTS, tensors)


def _factors(name: str, value: LoRA, flipped: bool) -> dict[str, np.ndarray]:
    is_matrix = len(value.shape) == value.left.ndim == value.right.ndim == 2
    if not is_matrix or not name.endswith(".weight") or isinstance(value.base, LoRA):
        raise ValueError(
            f"{name!r} is a {jax.typeof(value)}, and PEFT has one LoRA on each matrix named "
            "NAME.weight. Give each layer its own entry, under the name that Transformers uses."
        )
    left, right = np.asarray(value.left), np.asarray(value.right)
    if is_embedding(name):
        return dict(zip(_EMBEDDING, (left.T, right.T)))
    return dict(zip(_LINEAR, (left.T, right.T) if flipped else (right, left)))
