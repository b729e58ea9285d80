"""`load_adapters`."""

import dataclasses
import pathlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import hijax
from hijax_hub import _files
from hijax_hub._family import HEAD
from hijax_hub._files import PathLike
from hijax_hub._peft import config as described
from hijax_hub._peft import names
from hijax_hub._peft.config import CONFIG, MERGE, WEIGHTS, Config
from hijax_hub._peft.names import Key, Origin
from hijax_hub._scaled import Scaled
from hijax_hub._schemes.layer import is_embedding
from hijax_rank1 import LoRA, lora

Tree = dict[str, Any]


class _Layer(NamedTuple):
    """What an adapter adds to one module. The update of a linear layer is `b @ a`."""

    a: jax.Array
    b: jax.Array
    is_embedding: bool
    bias: jax.Array | None
    magnitude: jax.Array | None


def load_adapters(path: PathLike, tree: Mapping[str, Any]) -> dict[str, Any]:
    """The model with a PEFT adapter applied, to be run with `hijax.lift`.

    Each adapted weight becomes a `hijax_rank1.LoRA` on top of what it was, quantized or not, with
    that layer's own scale. Tensors that the adapter holds whole, such as its `modules_to_save` and
    biases, replace the model's, and `save_adapters` writes them again.

    - `use_rslora`, `rank_pattern`, `alpha_pattern` and `lora_bias` give each layer its own scale
      and bias.
    - With `use_dora`, a weight is a `LoRA` on a `Scaled` base, which stays quantized. The gains are
      computed once, so further training is that of a plain LoRA.
    - A whole tensor that fits none of the model's is refused, unless it is a new head. A change to
      only one of a tied embedding and head gives a separate `lm_head.weight`.
    - The names that Transformers uses in memory, such as `model.language_model.`, are matched to
      the checkpoint's, such as `language_model.model.`.
    - Whether a layer is `[in, out]`, as in GPT-2, is found from the shapes, since PEFT saves
      `fan_in_fan_out` only for the last layer.
    - An adapter whose start changed the base model, such as PiSSA, is refused, and so are other
      variants of LoRA. Merge those with PEFT.

    Args:
        path: The folder with adapter_config.json and adapter_model.safetensors.
        tree: A flat dict under the names that Transformers uses, as `hijax.load` gives for a folder
            and `load_model` for GGUF too. It is not changed.

    Raises:
        ValueError: The adapter is no LoRA or DoRA, or does not fit the model or its own config.
    """
    _files.check_arguments("load_adapters", path, tree)
    folder = pathlib.Path(path).parent if pathlib.Path(path).is_file() else pathlib.Path(path)
    with _files.naming("load", path):
        config, values = described.read(folder)
        stored = {k.removeprefix(names.PREFIX): x for k, x in hijax.load(folder / WEIGHTS).items()}
        layers = _take_layers(stored, config)
        model = _Model(dict(tree), config, values)
        model.replace(stored, layers)
        places = {module: model.place_of(f"{module}.weight") for module in layers}
        flipped = _orientations(layers, places, model.tree, config)
        for module, layer in layers.items():
            model.adapt(module, places[module], layer, flipped[module])
        return {
            Key.of(name, model.origins[name]) if name in model.origins else name: value
            for name, value in model.tree.items()
        }


def _take_layers(stored: Tree, config: Config) -> dict[str, _Layer]:
    """Remove each module's factors from `stored`, which leaves the tensors that are held whole."""
    layers = {}
    for key in list(stored):
        for first, second in (names.LINEAR, names.EMBEDDING):
            if key.endswith(first) and (module := key.removesuffix(first)) + second in stored:
                a, b = stored.pop(key), stored.pop(module + second)
                at = module + names.MAGNITUDE
                magnitude = stored.pop(at if at in stored else f"{at}.weight", None)
                if (magnitude is not None) != config.use_dora:
                    raise ValueError(
                        f"{CONFIG} has use_dora={config.use_dora}, and {module!r} has "
                        f"{'no' if config.use_dora else 'a'} magnitude vector. Restore the config "
                        "that came with the factors."
                    )
                bias = stored.pop(module + names.BIAS, None)
                layers[module] = _Layer(a, b, first == names.EMBEDDING[0], bias, magnitude)
                if a.ndim != 2 or b.ndim != 2:
                    raise ValueError(f"the factors of {module!r} are not matrices. {MERGE}")
    for key in stored:
        if "lora_" in key:
            raise ValueError(f"the tensor {key!r} is not one of a pair of LoRA factors. {MERGE}")
    return layers


def _orientations(
    layers: Mapping[str, _Layer], places: Mapping[str, str], tree: Tree, config: Config
) -> dict[str, bool]:
    """Whether each weight is `[in, out]`.

    PEFT goes by the class of each layer, which no file records, and saves as `fan_in_fan_out` what it
    found for the last one. So shapes count first, and the flag only where nothing could have hidden it.
    """
    flag, result, square = config.fan_in_fan_out, {}, []
    shown = names.conv1d_shapes(tree)
    for module, layer in layers.items():
        shape, own = tuple(tree[places[module]].shape), (len(layer.b), layer.a.shape[1])
        is_open = not names.is_head(module) and (flag or names.may_be_conv1d(module))
        result[module] = layer.is_embedding or (is_open and shape != own)
        if shape != (own[::-1] if result[module] else own):
            raise ValueError(
                f"the factors of {module!r} make a matrix of {list(own)}, but the model's is "
                f"{list(shape)}. Check that the adapter is for this model, and that fan_in_fan_out "
                "is true if its weights are [in, out]."
            )
        if is_open and not layer.is_embedding:
            if own[0] == own[1]:
                square.append(module)
            else:
                shown.add(result[module])
    linear = (module for module, layer in layers.items() if not layer.is_embedding)
    if not shown and (flag or all(map(names.may_be_conv1d, linear))):
        shown = {flag}
    if square and len(shown) != 1:
        raise ValueError(
            f"{square[0]!r} is square, and neither the fan_in_fan_out of {CONFIG} nor the other "
            "layers show whether it is [in, out]. Pass the whole model."
        )
    return result | dict.fromkeys(square, any(shown))


class _Model:
    """A tree that is being adapted, and where each tensor that has changed came from."""

    def __init__(self, tree: Tree, config: Config, values: _files.Json) -> None:
        self.tree, self.origins = tree, dict[str, Origin]()
        self._config, self._values, self._names = config, values, names.Names(set(tree))
        self._adapted: set[str] = set()

    def _note(self, name: str, theirs: str, **facts: Any) -> None:
        origin = self.origins.get(name, Origin(theirs, self._values))
        self.origins[name] = dataclasses.replace(origin, **facts)

    def place_of(self, theirs: str) -> str:
        name = theirs if theirs in self.tree else self._names.find(theirs)
        if name is None:
            raise ValueError(
                f"it adapts {theirs!r}, and the tree has no such tensor, only ones like "
                f"{list(self.tree)[:2]}. Pass the model that it was trained on, and read GGUF with "
                "load_model, which gives these names."
            )
        return name

    def replace(self, stored: Tree, layers: Mapping[str, _Layer]) -> None:
        """Put in the tensors that the adapter holds whole, and part a tied head if PEFT would."""
        whole: Tree = {}
        originals: Tree = {}
        for key, value in stored.items():
            theirs = re.sub(
                r"\.(base_layer|original_module|modules_to_save(\.default)?)\.", ".", key
            )
            (originals if ".original_module." in key else whole)[theirs] = value
        tied, before = names.tied_embedding(self.tree), dict(self.tree)
        for theirs, value in whole.items():
            self._put(theirs, value)
        if tied is not None:
            self._untie(tied, before[tied], originals, layers)
        for name in before:
            if name.endswith(HEAD):
                self._check_rows(name, before)

    def _put(self, theirs: str, value: jax.Array) -> None:
        # A new head is made by the model's class, for a task that the base model was not for.
        outermost = theirs.partition(".")[0]
        is_head = outermost == "lm_head" or outermost in self._config.modules_to_save
        name = (self._names.find(theirs) or theirs) if is_head else self.place_of(theirs)
        own = self.tree.get(name, value).shape
        # A head or an embedding may have gained rows, for new tokens or labels.
        module = name.rpartition(".")[0]
        free = int(is_head or names.is_head(module) or is_embedding(module))
        if (len(own), own[free:]) != (value.ndim, value.shape[free:]):
            raise ValueError(
                f"its tensor {theirs!r} is {list(value.shape)}, but the model's is {list(own)}. "
                "Check that the adapter is for this model."
            )
        self.tree[name] = value
        self._note(name, theirs, is_whole=True)

    def _check_rows(self, head: str, before: Tree) -> None:
        """PEFT may leave out the new rows of one, which it then fills with random numbers."""
        embedding = names.tied_embedding(name for name in before if name != head)
        if embedding is None or before[embedding].shape != before[head].shape:
            return
        if self.tree[embedding].shape != self.tree[head].shape:
            raise ValueError(
                f"it resizes only one of {embedding!r} and {head!r}. If the two are tied, leave "
                f"{head!r} out of the tree. If not, save the adapter with the other in modules_to_save."
            )

    def _untie(self, name: str, shared: Any, originals: Tree, layers: Mapping[str, _Layer]) -> None:
        """In PEFT the embedding and the head hold one tensor, until either is adapted or copied."""
        own = {at: self.origins[at].name for at in (name, HEAD) if at in self.origins}
        copied = {at for at in own if names.is_copied(own[at], self._config.modules_to_save)}
        loaded = [x for key, x in originals.items() if key == HEAD or self._names.find(key) == name]
        loaded += [self.tree[at] for at in own if at not in copied]
        shared = loaded[-1] if loaded else shared
        if name not in own and loaded:
            self._put(name, shared)
        adapted = {self._names.find(f"{module}.weight") or module for module in layers}
        is_changed = name in adapted or name in copied
        follows = self._config.ensure_weight_tying or self._config.task_type != "CAUSAL_LM"
        if HEAD not in own and ("lm_head" in adapted or (is_changed and not follows)):
            if loaded:
                self._put(HEAD, shared)
            else:
                self.tree[HEAD] = self.tree[name] if follows and name in copied else shared

    def adapt(self, module: str, name: str, layer: _Layer, flipped: bool) -> None:
        if name in self._adapted:
            raise ValueError(f"two of its modules fit {name!r}. Pass the model that it is for.")
        self._adapted.add(name)
        a, b, (rank, scale) = layer.a, layer.b, self._config.rank_and_scale(module)
        if not len(a) == b.shape[1] == rank:
            raise ValueError(
                f"{CONFIG} gives {module!r} rank {rank}, by r or rank_pattern, but the factors are "
                f"{list(a.shape)} and {list(b.shape)}. Restore the config that came with them."
            )
        for vector in (layer.bias, layer.magnitude):
            if vector is not None and vector.shape != b.shape[:1]:
                raise ValueError(
                    f"{module!r} has {len(b)} outputs, and a bias or magnitude of "
                    f"{list(vector.shape)}. Download the adapter again."
                )
        value = lora(self.tree[name], *((a.T, b.T) if flipped else (b, a)), scale)
        if layer.magnitude is not None:
            value = _dora(value, layer.magnitude, -1 if flipped else -2)
        self.tree[name] = value
        self._note(name, f"{module}.weight", is_flipped=flipped and not layer.is_embedding)
        if layer.bias is not None:
            name = name.removesuffix("weight") + "bias"
            self._note(name, f"{module}.bias", is_whole=True, is_new=name not in self.tree)
            own = self.tree.get(name, jnp.zeros_like(layer.bias))
            self.tree[name] = own.astype(jnp.float32) + scale * layer.bias.astype(jnp.float32)


def _dora(value: LoRA, magnitude: jax.Array, axis: int) -> LoRA:
    """DoRA gives each output of the adapted weight the length `magnitude`: g (W + L R) = g W + g L R."""
    gains = magnitude.astype(jnp.float32) / lengths(value, axis)
    left, right = value.left.astype(jnp.float32), value.right.astype(jnp.float32)
    left, right = (left * gains[:, None], right) if axis == -2 else (left, right * gains[None])
    return lora(Scaled(value.base, gains, axis), left, right, value.scale)


def lengths(value: LoRA, axis: int) -> jax.Array:
    """The length of each row (`axis=-2`) or column, without rounding the sum to the base's dtype."""
    base, left, right = (hijax.materialize(x).astype(jnp.float32) for x in hijax.unpack(value))
    dense = base + value.scale * jnp.matmul(left, right, precision="highest")
    return jnp.linalg.norm(dense, axis=-3 - axis)
