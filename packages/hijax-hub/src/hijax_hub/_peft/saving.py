"""`save_adapters`."""

import collections
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

import hijax
from hijax_hub import _exact, _files
from hijax_hub._described import Section
from hijax_hub._family import HEAD
from hijax_hub._files import Json, PathLike
from hijax_hub._peft import names
from hijax_hub._peft.config import CONFIG, WEIGHTS, Config
from hijax_hub._peft.loading import lengths
from hijax_hub._peft.names import Key, Origin
from hijax_hub._scaled import Scaled
from hijax_hub._schemes.layer import is_embedding
from hijax_rank1 import LoRA

# What stays true of an adapter that is loaded, trained further and saved.
_CARRIED = (
    "task_type",
    "base_model_name_or_path",
    "revision",
    "bias",
    "lora_dropout",
    "auto_mapping",
)


class _Written(Config):
    advice = "Leave it out of `config`."

    bias: Literal["none", "lora_only", "all"] = "none"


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

    A tree from `load_adapters` is written as it was read: under PEFT's names, and with its head,
    biases and other whole tensors. A failure leaves any earlier adapter as it was, and other files in
    the folder stay.

    An adapter on an embedding that is also the head is written for both, because PEFT treats them
    as two layers.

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
    if isinstance(modules_to_save, str):
        raise TypeError(f"modules_to_save takes a list of names, such as [{modules_to_save!r}].")
    with _files.naming("save", path):
        earlier = next((key.origin.config for key in tree if isinstance(key, Key)), {})
        settings = {key: earlier[key] for key in _CARRIED if key in earlier} | dict(config or {})
        settings["peft_type"] = "LORA"
        given = _Written.read(Section(settings, "`config`"))
        entries = {
            name: (_origin(name, prefix, fan_in_fan_out), value) for name, value in tree.items()
        }
        for module in modules_to_save:
            if not any(names.is_copied(origin.name, [module]) for origin, _ in entries.values()):
                raise ValueError(f"the tree has no module {module!r}. Correct modules_to_save.")
        copied = list(dict.fromkeys([*modules_to_save, *(earlier.get("modules_to_save") or ())]))
        _add_head(entries, copied, given)
        layers = {
            origin.name.removesuffix(".weight"): (origin, _checked(name, value))
            for name, (origin, value) in entries.items()
            if isinstance(value, LoRA)
        }
        if not layers:
            raise ValueError("the tree has no LoRA values. Call hijax_rank1.attach_adapters first.")
        is_dora = any(isinstance(value.base, Scaled) for _, value in layers.values())
        tensors = _whole(entries, layers, copied, given.bias)
        for module, (origin, value) in layers.items():
            tensors |= {module + end: x for end, x in _factors(origin, value, is_dora).items()}
        _check_nothing_is_lost(pathlib.Path(path, WEIGHTS), tensors, entries)
        settings |= _sizes({module: value for module, (_, value) in layers.items()}) | {
            "modules_to_save": copied or None,
            "fan_in_fan_out": any(origin.is_flipped for origin, _ in layers.values()),
            "use_dora": is_dora,
            "lora_bias": any(name.endswith(names.BIAS) for name in tensors),
            "ensure_weight_tying": False,
            "megatron_core": "megatron.core",
        }
        with _files.replacing_files(path, CONFIG) as staged:
            _files.write_json(staged / CONFIG, settings)
            _files.write_tensors(
                staged / WEIGHTS, {names.PREFIX + k: x for k, x in tensors.items()}
            )


Entries = dict[str, tuple[Origin, Any]]


def _origin(name: str, prefix: str, fan_in_fan_out: bool) -> Origin:
    if isinstance(name, Key):
        return name.origin
    module = name.rpartition(".")[0]
    is_flipped = fan_in_fan_out and not names.is_head(module) and not is_embedding(name)
    is_outside = "." not in module and names.is_head(module)
    return Origin(name if is_outside else prefix + name, {}, is_flipped=is_flipped)


def _add_head(entries: Entries, copied: list[str], config: Config) -> None:
    """PEFT adapts or copies an embedding and its tied head apart, so it must be told of both."""
    name = names.tied_embedding(entries)
    if name is not None and config.task_type == "CAUSAL_LM" and "score.weight" not in entries:
        origin, value = entries[name]
        if isinstance(value, LoRA) and isinstance(value.base, Scaled):
            raise ValueError(
                f"{name!r} has a DoRA adapter and is tied to the head, whose own DoRA would scale its "
                f"other axis. Add the head's weight to the tree as {HEAD!r}."
            )
        if isinstance(value, LoRA):
            entries[HEAD] = Origin(HEAD, {}), value
        elif names.is_copied(origin.name, copied):
            entries[HEAD] = Origin(HEAD, {}, is_whole=True), value
    # Otherwise PEFT would load the head into the tensor that it may share with the embedding.
    origin, value = entries.get(HEAD, (Origin(HEAD, {}), None))
    if origin.is_whole and not isinstance(value, LoRA) and "lm_head" not in copied:
        copied.append("lm_head")


def _checked(name: str, value: LoRA) -> LoRA:
    is_matrix = len(value.shape) == value.left.ndim == value.right.ndim == 2
    if not is_matrix or not name.endswith(".weight") or isinstance(_base(value), LoRA):
        raise ValueError(
            f"{name!r} is a {jax.typeof(value)}, and PEFT has one LoRA on each matrix named "
            "NAME.weight. Give each layer its own entry, under the name that Transformers uses."
        )
    return value


def _base(value: LoRA) -> object:
    return value.base.base if isinstance(value.base, Scaled) else value.base


def _whole(
    entries: Entries, layers: Mapping[str, tuple[Origin, LoRA]], copied: Sequence[str], biases: str
) -> dict[str, np.ndarray]:
    """The tensors that are written as they are."""
    tensors = {}
    for name, (origin, value) in entries.items():
        module, _, kind = origin.name.rpartition(".")
        is_copied = names.is_copied(origin.name, copied)
        is_trained = kind == "bias" and (biases == "all" or (biases != "none" and module in layers))
        if not (origin.is_whole or is_copied or is_trained):
            continue
        if isinstance(value, LoRA) and not is_copied:
            value = _base(value)
        _exact.check_is_array(name, value, "Leave such a module in floats")
        if module not in layers:
            tensors[origin.name] = np.asarray(value)
        elif origin.is_new:  # The base layer has no bias to hold it.
            tensors[module + names.BIAS] = np.asarray(value) / np.float32(layers[module][1].scale)
        else:
            tensors[f"{module}.base_layer.{kind}"] = np.asarray(value)
    return tensors


def _factors(origin: Origin, value: LoRA, is_dora: bool) -> dict[str, np.ndarray]:
    embeds = is_embedding(origin.name)
    left, right = np.asarray(value.left), np.asarray(value.right)
    a, b = (left.T, right.T) if embeds or origin.is_flipped else (right, left)
    extra = {}
    if is_dora:
        axis, gains = -1 if embeds or origin.is_flipped else -2, np.ones(len(b), np.float32)
        if isinstance(value.base, Scaled):
            gains = np.asarray(value.base.gains, np.float32)
            if value.base.axis != axis or b[gains == 0].any():
                raise ValueError(
                    f"the gains of {origin.name!r} are no DoRA's, which scale each output of the "
                    "base and the update alike. Call hijax_rank1.merge_adapters, and save the model."
                )
        b = b.astype(np.float32) / np.where(gains == 0, 1, gains)[:, None]
        extra[names.MAGNITUDE] = np.sign(gains) * np.asarray(lengths(value, axis))
    return dict(zip(names.EMBEDDING if embeds else names.LINEAR, (a, b))) | extra


def _sizes(layers: Mapping[str, LoRA]) -> Json:
    sizes = {m: (x.left.shape[1], x.scale * x.left.shape[1]) for m, x in layers.items()}
    [((rank, alpha), _)] = collections.Counter(sizes.values()).most_common(1)
    # PEFT matches a pattern at the end of a name, unless it is anchored.
    exactly = lambda module: f"^{re.escape(module)}"
    return {
        "r": rank,
        "lora_alpha": alpha,
        "use_rslora": False,
        "rank_pattern": {exactly(m): r for m, (r, _) in sizes.items() if r != rank},
        "alpha_pattern": {exactly(m): a for m, (_, a) in sizes.items() if a != alpha},
        "target_modules": sorted(layers),
    }


def _check_nothing_is_lost(
    file: pathlib.Path, tensors: Mapping[str, np.ndarray], entries: Entries
) -> None:
    """A tree that was rebuilt from plain names has forgotten which of its tensors are the adapter's."""
    try:
        stored = hijax.read_contents(file).entries
    except (OSError, ValueError):
        return
    plain = lambda name: name.removeprefix(names.PREFIX).replace(".base_layer.", ".")
    kept = set(map(plain, tensors))
    held = {origin.name: value for origin, value in entries.values()}
    for key, entry in stored.items():
        value = held.get(name := plain(key))
        value = _base(value) if isinstance(value, LoRA) else value
        if name in kept or not isinstance(value, jax.Array | np.ndarray):
            continue
        if np.array_equal(entry.read(), value):
            raise ValueError(
                f"its adapter holds {name!r} whole, and the tree still has it, but it would not be "
                'written. Name its module in modules_to_save, or pass config={"bias": "all"}.'
            )
