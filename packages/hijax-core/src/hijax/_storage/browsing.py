"""`read_contents`: the entries of any file that `load` takes, to be read one at a time."""

import functools
import os

import jax
import numpy as np

from hijax._storage import container, contents, dtypes, paths, readers
from hijax._storage.contents import StoredArray, StoredValue
from hijax._storage.named import NamedTypes
from hijax._storage.readers import Contents, Entry
from hijax._storage.upgrading import upgraded
from hijax._types.base import HiType
from hijax.typing import Value


def read_contents(path: str | os.PathLike[str]) -> Contents:
    """The names, types and metadata of anything that `load` takes, with no tensor read yet.

    Each entry reads its own value, so a model that is larger than memory can be gone through piece
    by piece. A tree that `save` wrote has an entry for each array and hi value, under its path.

    Raises:
        ValueError: The file is damaged, or needs a plugin or a newer hijax.
    """
    path = os.fsdecode(path)
    if (found := readers.ask(path)) is not None:
        return found
    entries: dict[str, Entry] = {}
    types = NamedTypes()
    with container.reading(path) as file:
        for at, leaf in paths.leaves(contents.read(file)):
            if isinstance(leaf, StoredArray):
                ty = jax.ShapeDtypeStruct(leaf.shape, leaf.held_as(paths.shown(at)))
                read = functools.partial(_read_array, file, leaf)
                entry = Entry(ty, leaf.tensor.nbytes, read)
            elif isinstance(leaf, StoredValue):
                hi = types.build(leaf.type, leaf.components, paths.shown(at))
                size = sum(part.tensor.nbytes for part in leaf.components)
                entry = Entry(hi, size, functools.partial(_read_value, file, leaf, hi))
            else:
                continue
            name = paths.joined(at)
            entries[f"{name}~{len(entries)}" if name in entries else name] = entry
    return Contents(file.description, entries, file.all_metadata)


def _read_array(file: container.Reader, stored: StoredArray) -> np.ndarray | jax.Array:
    with container.naming(file.path):
        data = file.read_again(stored.tensor)
        return dtypes.from_bytes(data, dtypes.from_name(stored.dtype), stored.shape)


def _read_value(file: container.Reader, stored: StoredValue, ty: HiType) -> Value:
    arrays = [_read_array(file, part) for part in stored.components]
    return (upgraded(ty, arrays) if stored.is_old else ty).raise_val(*arrays)
