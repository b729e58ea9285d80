"""GGUF's typed metadata as Python values, and back.

llama.cpp insists on each key's type. A value is plain Python where that implies the type that it
had, and NumPy otherwise, so that metadata which was read can be written again unchanged.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from hijax_hub._described import Section

if TYPE_CHECKING:
    import gguf


def text(data: memoryview) -> str:
    """Some vocabularies hold bytes that are no UTF-8, which this keeps."""
    return str(data, "utf-8", "surrogateescape")


def _implied(value: Any) -> np.ndarray:
    """Numbers, in the type that llama.cpp uses for most of their kind."""
    try:
        array = np.asarray(value)
    except ValueError:  # Its lists are ragged.
        return np.asarray(value, object)
    if isinstance(value, np.ndarray | np.generic) or array.dtype.kind not in "iuf":
        return array
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    for dtype in (np.int32,) if array.ndim else (np.uint32, np.int32):
        if (array.astype(dtype) == array).all():
            return array.astype(dtype)
    return array


def plain(stored: list[str] | np.ndarray | np.generic) -> Any:
    if isinstance(stored, list):
        return stored
    value = stored.tolist()
    return value if _implied(value).dtype == stored.dtype else stored.copy()


def section(metadata: Mapping[str, object], name: str) -> Section:
    """The keys that start with a name, as plain Python, to be validated."""
    values = {
        key.removeprefix(f"{name}."): x.tolist() if isinstance(x, np.ndarray | np.generic) else x
        for key, x in metadata.items()
        if key.startswith(f"{name}.")
    }
    return Section(values, "the file's metadata", name)


def write(writer: "gguf.GGUFWriter", values: Mapping[str, Any]) -> None:
    from gguf import GGUFReader, GGUFValueType

    kinds = {np.dtype(dtype): kind for kind, dtype in GGUFReader.gguf_scalar_to_np.items()}
    encode = lambda text: text.encode("utf-8", "surrogateescape")
    for key, value in values.items():
        if isinstance(value, str):
            writer.add_key_value(key, encode(value), GGUFValueType.STRING)
        elif (isinstance(value, list | tuple) or np.ndim(value)) and not len(value):
            continue  # The gguf package writes no empty array, and llama.cpp needs none.
        elif isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
            items = list(map(encode, value))
            writer.add_key_value(key, items, GGUFValueType.ARRAY, GGUFValueType.STRING)
        elif (array := _implied(value)).ndim > 1 or array.dtype not in kinds:
            raise ValueError(
                f"the metadata at {key!r} is a {type(value).__name__} that GGUF cannot hold. Give "
                "a number, a string, or a flat list of either."
            )
        elif array.ndim:
            writer.add_key_value(key, array.tolist(), GGUFValueType.ARRAY, kinds[array.dtype])
        else:
            writer.add_key_value(key, array.item(), kinds[array.dtype])
