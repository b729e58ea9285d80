"""PEFT's names for a model's tensors, the tree's own, and what a loaded tree remembers of both."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

from hijax_hub._family import HEAD, Shaped
from hijax_hub._files import Json

PREFIX = "base_model.model."
# The names of the factors A and B, for a linear layer and for an embedding.
LINEAR = ".lora_A.weight", ".lora_B.weight"
EMBEDDING = ".lora_embedding_A", ".lora_embedding_B"
MAGNITUDE, BIAS = ".lora_magnitude_vector", ".lora_B.bias"
_WRAPPERS = re.compile(r"^((model|language_model)\.)+|\bvision_model\.")
_OLD_ENDS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclasses.dataclass(frozen=True)
class Origin:
    """How an adapter had a tensor.

    Attributes:
        name: PEFT's name for it.
        config: The adapter's config.
        is_whole: Whether the adapter held all of it, or of the base under its factors.
        is_new: Whether the base model has no such tensor.
        is_flipped: Whether it is a linear layer's weight of `[in, out]`.
    """

    name: str
    config: Json
    is_whole: bool = False
    is_new: bool = False
    is_flipped: bool = False


class Key(str):
    """A tensor's name that also has its `origin`, so that it can be saved as it was loaded.

    A trained head is an array like any other, and only the tree can say that it is the adapter's. A
    key is equal to the plain name, and stays with the tree through `jax.tree.map` and training.
    """

    origin: Origin

    @classmethod
    def of(cls, name: str, origin: Origin) -> Self:
        key = cls(name)
        key.origin = origin
        return key


class Names:
    """Finds the tree's name for one of PEFT's.

    PEFT names modules as Transformers has them in memory. A checkpoint may wrap the same modules in
    others, as in "language_model.model.", or leave out the outermost, as GPT-2's does.
    """

    def __init__(self, tree: Collection[str]) -> None:
        self._tree = tree
        self._unwrapped: dict[str, list[str]] = collections.defaultdict(list)
        self._inner: dict[str, list[str]] = collections.defaultdict(list)
        for name in tree:
            self._unwrapped[_unwrapped(name)].append(name)
            self._inner[_unwrapped(name.partition(".")[2])].append(name)

    def find(self, name: str) -> str | None:
        for candidate in (name, name.partition(".")[2]):
            if candidate in self._tree:
                return candidate
        found = self._unwrapped.get(_unwrapped(name)) or self._inner.get(_unwrapped(name), [])
        if len(found) > 1:
            raise ValueError(
                f"its {name!r} could be the tree's {found[0]!r} or {found[1]!r}. Pass only the part "
                "of the model that it was trained on."
            )
        return found[0] if found else None


def _unwrapped(name: str) -> str:
    for old, new in _OLD_ENDS.items():
        name = name.replace(old, new)
    return _WRAPPERS.sub("", name)


def is_copied(name: str, modules_to_save: Sequence[str]) -> bool:
    """Whether PEFT trains a copy of this tensor's module. It compares the ends of names, not parts."""
    ends = tuple(modules_to_save)
    return any(name[: dot.start()].endswith(ends) for dot in re.finditer(r"\.", name))


def tied_embedding(tree: Iterable[str]) -> str | None:
    """The embedding, if the tree has no output layer but that."""
    names = list(tree)
    embeddings = [name for name in names if re.search(r"\b(embed_tokens|wte)\.weight$", name)]
    has_head = any(name.endswith(HEAD) for name in names)
    return embeddings[0] if len(embeddings) == 1 and not has_head else None


def is_head(module: str) -> bool:
    """Output layers are always PyTorch's own linear layers, even in GPT-2."""
    return module.rpartition(".")[2] in ("lm_head", "score", "classifier", "qa_outputs")


def may_be_conv1d(module: str) -> bool:
    """GPT-2's layers are `[in, out]`. Other models use the same names for `[out, in]`."""
    return module.rpartition(".")[2] in ("c_attn", "q_attn", "c_proj", "c_fc")


def conv1d_shapes(tree: Mapping[str, Shaped]) -> set[bool]:
    """For each layer that is known to have more outputs than inputs, whether it is `[in, out]`."""
    widening = (x.shape for name, x in tree.items() if re.search(r"\bc_(attn|fc)\.weight$", name))
    return {shape[0] < shape[1] for shape in widening if len(shape) == 2 and shape[0] != shape[1]}
