"""A GGUF model, in one file or several, as entries."""

import functools
import math
import os
import pathlib
import re
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_hub._assembly import Part, assemble
from hijax_hub._files import naming
from hijax_hub._gguf import blocks

if TYPE_CHECKING:
    from hijax_hub._gguf.header import Tensor


def is_gguf(path: pathlib.Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix == ".gguf"


def read(path: pathlib.Path) -> hijax.Contents:
    from hijax_hub._gguf import header  # Importing gguf takes longer than most programs can spare.

    given = header.read(path)
    files = parts(path, given[0])
    entries: dict[str, hijax.Entry] = {}
    metadata: dict[str, Any] = {}
    for number, file in enumerate(files):
        with naming("load", file):
            version = _version(file.stat())
            values, tensors = given if file == path else header.read(file)
            place = values.get("split.no"), values.get("split.count")
            if len(files) > 1 and place != (number, len(files)):
                raise ValueError(f"it is not part {number + 1} of {len(files)}. Download it again.")
            for tensor in tensors:
                if tensor.name in entries:
                    raise ValueError(f"the tensor {tensor.name!r} occurs twice. Download it again.")
                entries[tensor.name] = _entry(file.absolute(), version, tensor)
        metadata = values | metadata
    if not np.array_equal(
        expected := metadata.get("split.tensors.count", len(entries)), len(entries)
    ):
        raise ValueError(
            f"it should have {expected} tensors, but has {len(entries)}. Download every part again."
        )
    metadata = {key: value for key, value in metadata.items() if not key.startswith("split.")}
    description = "a GGUF file" if len(files) == 1 else f"{len(files)} GGUF files"
    return hijax.Contents(description, entries, metadata)


def parts(path: pathlib.Path, values: dict[str, Any]) -> list[pathlib.Path]:
    count = values.get("split.count", 0)
    if not isinstance(count, int | np.integer) or count <= 1:
        return [path]
    if not (named := re.fullmatch(rf"(.*)-\d{{5}}-of-{count:05}\.gguf", path.name)):
        raise ValueError(
            f"it is one of {count} parts, which are found by their names. Give them back names "
            f"like model-00001-of-{count:05}.gguf."
        )
    files = [path.with_name(f"{named[1]}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]
    for file in files:
        if not file.is_file():
            raise ValueError(f"its part {file.name} is missing. Download it into the same folder.")
    return files


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _entry(path: pathlib.Path, version: tuple[int, ...], tensor: "Tensor") -> hijax.Entry:
    if decode := blocks.DECODERS.get(tensor.type):
        rows = tensor.shape[:-1]
        ty = jax.ShapeDtypeStruct((*rows, tensor.nbytes // math.prod(rows)), np.uint8)
    else:
        ty = jax.ShapeDtypeStruct(tensor.shape, jnp.dtype(blocks.PLAIN[tensor.type]))
    stored = hijax.Entry(ty, tensor.nbytes, functools.partial(_read, path, version, tensor, ty))
    if decode is None:
        return stored
    return assemble(decode, [Part(stored)], tensor.type, at_once=ty.ndim < 2)


def _read(
    path: pathlib.Path, version: tuple[int, ...], tensor: "Tensor", ty: jax.ShapeDtypeStruct
) -> np.ndarray:
    # Mapping the file would count every page that was read against the process's memory.
    with path.open("rb") as file, naming("load", path):
        if _version(os.fstat(file.fileno())) != version:
            raise ValueError(f"it changed before {tensor.name!r} was read. Open it again.")
        data = np.fromfile(file, np.uint8, tensor.nbytes, offset=tensor.start)
        return data.view(ty.dtype).reshape(ty.shape)
