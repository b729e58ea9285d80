"""`save_gguf`."""

import functools
import math
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

import hijax
from hijax_hub import _files
from hijax_hub._files import PathLike
from hijax_hub._gguf import architectures, encoding, reading, vocabulary
from hijax_hub._gguf import metadata as typed
from hijax_hub._gguf.encoding import Encoding

_MAX_NAME_BYTES = 63
_MAX_AXES = 4
# A model's config, its metadata, and the tensors that GGUF has in place of settings.
_Source = tuple[_files.Json, dict[str, Any], dict[str, np.ndarray]]


def save_gguf(
    path: PathLike,
    tree: Mapping[str, Any],
    *,
    source: PathLike | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a flat dict of arrays and `QArray` values as one GGUF file, for llama.cpp.

    Nothing is rounded: each `QArray` goes into the smallest GGML type that holds its codes and
    scales. The file is replaced in one step.

    Args:
        path: The file.
        tree: The tensors, with each matrix as `[out, in]`.
        source: The Hugging Face folder or the GGUF file of a Llama, Mistral, Qwen2 or Qwen3 model.
            Its config and tokenizer become the metadata, and the tensors, which are named as
            `load_model` names them, get the names and the order of rows that llama.cpp expects.
        metadata: Keys and values to add. Without `source` this must be all that llama.cpp needs, as
            `hijax.read_contents(file).metadata` is, and the tensors keep their names.

    Raises:
        ValueError: GGUF cannot hold a value exactly. The message says how to quantize it.
    """
    import gguf
    from tqdm import tqdm

    _files.check_arguments("save_gguf", path, tree)
    with _files.naming("save", path):
        values = dict(metadata or {})
        if source is None:
            tensors = {name: encoding.choose(name, value) for name, value in tree.items()}
        else:
            tensors, values = _converted(pathlib.Path(source), tree, values)
        if not isinstance(architecture := values.pop("general.architecture", None), str):
            raise ValueError(
                "a GGUF file needs its architecture. Pass the model's folder as `source`, or "
                '`metadata` with a "general.architecture".'
            )
        values.pop("general.alignment", None)
        values.setdefault("general.quantization_version", gguf.GGML_QUANT_VERSION)
        writer = gguf.GGUFWriter(None, architecture)
        typed.write(writer, values)
        for name, tensor in tensors.items():
            if len(name.encode()) > _MAX_NAME_BYTES or len(tensor.shape) > _MAX_AXES:
                raise ValueError(
                    f"llama.cpp takes names of up to {_MAX_NAME_BYTES} bytes and tensors of up to "
                    f"{_MAX_AXES} axes. Rename or reshape {name!r}, of shape {list(tensor.shape)}."
                )
            kind = gguf.GGMLQuantizationType[tensor.type]
            block, size = gguf.GGML_QUANT_SIZES[kind]
            nbytes = math.prod(tensor.shape) // block * size
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), nbytes, kind)

        with _files.replacing_file(path) as staged:
            try:
                writer.write_header_to_file(staged)
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
                for tensor in tqdm(tensors.values(), unit="tensor", leave=False, disable=None):
                    writer.write_tensor_data(tensor.encode())
            finally:
                writer.close()


def _converted(
    source: pathlib.Path, tree: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Encoding], dict[str, Any]]:
    """The tensors as llama.cpp names and orders them, and the metadata of the model in `source`."""
    config, values, extra = (
        _of_file(source) if reading.is_gguf(source) else _of_folder(source, given)
    )
    tensors = {name: encoding.choose(name, value) for name, value in extra.items()}
    for old, new in architectures.gguf_names(config, tree).items():
        value, order = tree[old], architectures.row_order(config, new)
        if value.ndim == 1:  # llama.cpp multiplies and adds vectors only in float32.
            value, order = np.asarray(hijax.materialize(value), np.float32)[order], slice(None)
        found = encoding.choose(old, value)
        tensors[new] = found._replace(encode=functools.partial(_in_order, found, order))
    return tensors, values | dict(given)


def _of_folder(source: pathlib.Path, given: Mapping[str, Any]) -> _Source:
    config = _files.read_config(source)
    values, extra = architectures.to_metadata(config)
    return config, values | vocabulary.to_metadata(source, config["vocab_size"], given), extra


def _of_file(source: pathlib.Path) -> _Source:
    contents = hijax.read_contents(source)
    entries, values = contents.entries, dict(contents.metadata)
    values.pop("general.file_type", None)  # It says how the old weights were quantized.
    extra = {name: entries[name].read() for name in entries.keys() & {architectures.ROPE_FACTORS}}
    shapes = {name: entry.type for name, entry in entries.items()}
    return architectures.to_config(values, shapes | extra), values, extra


def _in_order(tensor: Encoding, order: np.ndarray | slice) -> np.ndarray:
    return tensor.encode()[order]
