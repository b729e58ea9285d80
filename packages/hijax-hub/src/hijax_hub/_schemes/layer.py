"""A quantized layer's tensors and settings, each checked as it is taken."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn, TypeVar

import jax.numpy as jnp
import numpy as np

import hijax
from hijax_hub._assembly import spec
from hijax_hub._files import Json

T = TypeVar("T")
FLOATS = ("float16", "bfloat16", "float32")
FP8 = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object of a config. A null counts as absent."""

    values: Json

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The setting, which is required if there is no default."""
        value = self.values.get(key)
        if value is None and default is not None:
            return default
        if isinstance(value, bool) != (kind is bool) or not isinstance(value, kind):
            raise ValueError(
                f"its config must give {key} as {kind.__name__}, but has {value!r}. Restore the "
                "config that came with the weights."
            )
        return value

    def choice(self, key: str, allowed: Collection[T], default: T | None = None) -> T:
        """The setting, which must be one of those that hijax-hub can read."""
        found = self.values.get(key)
        value = default if found is None else found.lower() if isinstance(found, str) else found
        for option in allowed:
            if option == value:
                return option
        raise ValueError(
            f"its config has {key}={found!r}, and hijax-hub reads only {key} of "
            f"{', '.join(map(repr, allowed))}. Use a copy of the model that is quantized so."
        )

    def size(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise ValueError(f"its config has {key}={value}, which must be positive. Correct it.")
        return value

    def number(self, key: str) -> float:
        return float(self.get(key, int if type(self.values.get(key)) is int else float))

    def sizes(self, key: str, count: int) -> tuple[int, ...]:
        found = self.get(key, list)
        if len(found) != count or not all(type(n) is int and n > 0 for n in found):
            raise ValueError(f"its config has {key}={found}, not {count} sizes. Correct it.")
        return tuple(found)

    def group(self, key: str, inputs: int) -> int:
        """How many inputs share a scale. -1 means all of them."""
        return inputs if self.values.get(key) == -1 else min(self.size(key), inputs)

    def updated(self, changes: Any) -> "Settings":
        return Settings(self.values | changes) if isinstance(changes, dict) else self


def matches(pattern: str, name: str) -> bool:
    """Whether a regular expression from a config matches the start of a name."""
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise ValueError(
            f"its config has the bad pattern {pattern!r} ({error}). Correct it."
        ) from None


@dataclasses.dataclass(frozen=True)
class Layer:
    """The tensors whose names start with `name`. Taking one removes it from `tensors`."""

    name: str
    marker: str
    tensors: dict[str, hijax.Entry]
    config: Json

    def __contains__(self, suffix: str) -> bool:
        return self.name + suffix in self.tensors

    def peek(self, suffix: str) -> hijax.Entry:
        if suffix not in self:
            self.refuse(f"the tensor {self.name + suffix!r} is missing")
        return self.tensors[self.name + suffix]

    def take(
        self, suffix: str, dtypes: Collection[str], shape: Sequence[int | None] | None = None
    ) -> hijax.Entry:
        """A tensor, which must have one of these dtypes and this shape. None stands for any size."""
        found = spec(entry := self.peek(suffix))
        shape = [None] * found.ndim if shape is None else shape
        fits = len(shape) == found.ndim and all(n in (None, m) for n, m in zip(shape, found.shape))
        if found.dtype.name not in dtypes or not fits or not found.size:
            sizes = ", ".join("any" if n is None else str(n) for n in shape)
            self.refuse(
                f"the tensor {self.name + suffix!r} is {found.dtype}{list(found.shape)}, where its "
                f"config calls for {' or '.join(dtypes)}[{sizes}]"
            )
        del self.tensors[self.name + suffix]
        return entry

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"{reason}. Check that the config and every shard come from the same download."
        )

    @property
    def dtype(self) -> np.dtype:
        """The model's own dtype, for schemes whose scales do not tell it."""
        settings = Settings(self.config).updated(self.config.get("text_config")).values
        name = settings.get("dtype") or settings.get("torch_dtype")
        return jnp.dtype(name if name in FLOATS else "bfloat16")


def is_embedding(name: str) -> bool:
    """A file does not record its layers' classes, so Transformers' usual names must tell."""
    pattern = r"\b(embed_tokens|embed_in|embed_positions|wte|wpe|shared|\w*embeddings?)(\.weight)?$"
    return re.search(pattern, name) is not None


def cover(size: int, block: int) -> int:
    """How many blocks cover `size` entries."""
    return -(-size // block)
