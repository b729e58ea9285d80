"""File formats that plugins read, through the hook `hijax_reader`."""

import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax

from hijax._plugins import manager
from hijax._storage import container, named
from hijax._types.base import HiType


@dataclasses.dataclass(frozen=True)
class Entry:
    """One array or hi value of a file, before it is read.

    Attributes:
        type: A `jax.ShapeDtypeStruct`, or a hi type.
        nbytes: The bytes that it takes in the file.
        read: Reads it, as a NumPy array or a hi value. It raises `ValueError` for bad data.
        label: What the file's format calls its type, if it has a name of its own.
    """

    type: jax.ShapeDtypeStruct | HiType
    nbytes: int
    read: Callable[[], Any]
    label: str = ""


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a file or folder holds, as its headers tell.

    Attributes:
        description: The format, in a few words, such as "a GGUF file".
        entries: The arrays and hi values, by name.
        metadata: Whatever else it stores, such as a model's configuration.
    """

    description: str
    entries: Mapping[str, Entry]
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def ask(path: str) -> Contents | None:
    """A plugin's reading of `path`, or None if it is for core. Most safetensors files load no plugin."""
    if container.is_safetensors(path) and not _has_settings_beside(path):
        return None
    with container.naming(path):
        for plugin, found in manager.answers("hijax_reader", path=path):
            if not isinstance(found, Contents):
                raise TypeError(
                    f"hijax_reader of the plugin {plugin} must return a hijax.Contents or None, "
                    f"not a {type(found).__name__}."
                )
            return found
        if kind := _well_known(path):
            raise ValueError(f"{kind}, {named.lack('hijax-hub')}")
    return None


def _has_settings_beside(path: str) -> bool:
    """Whether another tool wrote this file, and a config that may say what its tensors stand for."""
    folder = pathlib.Path(path).parent
    if not (folder / "config.json").exists() and not any(folder.glob("*quant*config.json")):
        return False
    with container.reading(path) as file:
        return file.metadata is None


def is_gguf(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def _well_known(path: str) -> str | None:
    """The formats that people try first deserve a better answer than "not a safetensors file"."""
    if os.path.isdir(path):
        return "it is not a regular file but a folder"
    if path.endswith(".index.json"):
        return "it is the index of a sharded model"
    return "it is a GGUF file" if is_gguf(path) else None
