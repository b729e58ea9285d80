"""A quantized layer's tensors, each checked as it is taken."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Annotated, NoReturn

import numpy as np
import pydantic

import hijax
from hijax_hub._assembly import spec
from hijax_hub._described import Size

FLOATS = ("float16", "bfloat16", "float32")
FP8 = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
# How many rows and columns share a scale.
Block = Annotated[list[Size], pydantic.Field(min_length=2, max_length=2)]


@dataclasses.dataclass(frozen=True)
class Layer:
    """The tensors whose names start with `name`. Taking one removes it from `tensors`.

    `dtype` is the model's own, for schemes whose scales do not tell it.
    """

    name: str
    marker: str
    tensors: dict[str, hijax.Entry]
    dtype: np.dtype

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


def is_embedding(name: str) -> bool:
    """A file does not record its layers' classes, so Transformers' usual names must tell."""
    pattern = r"\b(embed_tokens|embed_in|embed_positions|wte|wpe|shared|\w*embeddings?)(\.weight)?$"
    return re.search(pattern, name) is not None


def cover(size: int, block: int) -> int:
    """How many blocks cover `size` entries."""
    return -(-size // block)
