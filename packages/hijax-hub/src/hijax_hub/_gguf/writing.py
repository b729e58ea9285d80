"""`save_gguf`."""

import functools
import math
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

import hijax
from hijax_hub import _files
from hijax_hub._described import Section
from hijax_hub._family import Config
from hijax_hub._files import Json, PathLike
from hijax_hub._gguf import architectures, encoding, reading, settings, vocabulary
from hijax_hub._gguf import metadata as typed
from hijax_hub._gguf.encoding import Encoding

_MAX_NAME_BYTES = 63
_MAX_AXES = 4


def save_gguf(
    path: PathLike,
    tree: Mapping[str, Any],
    *,
    source: PathLike | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a flat dict of arrays and `QArray` values as one GGUF file, for llama.cpp.

    Each `QArray` goes into the smallest GGML type that holds its codes and scales exactly: Q4_0 for
    int3, Q8_0 for int6, Q5_0 for int4 with zero points, and TQ2_0 for what was read as TQ1_0. Only a
    scale under 0.00006, whose group is all but zero, is rounded to float16. The file is replaced in
    one step.

    nvfp4 is written only without a factor for the whole tensor. An IQ1, IQ2 or IQ3 weight that has
    been trained may have left its code book, and is then refused. From `source`, these are carried
    over:

    - Linear, YaRN and Llama 3's rope scaling. Other kinds are refused.
    - The stop tokens that config.json, generation_config.json and tokenizer_config.json name. GGUF
      holds three, beside those that llama.cpp knows by name.
    - Versions 1.0 and 2.0 of tokenizer.json, the tokens added before and after a text, an NFC
      normalizer, and the chat templates. llama.cpp records NFC but does not apply it, so it cuts
      text that is not in that form differently. Where SentencePiece adds a space before a text,
      llama.cpp also adds one after each special token.

    llama.cpp ignores a sliding window for these models, so one that is shorter than the context is
    refused. `metadata={"llama.context_length": window}` ends the context there.

    Args:
        path: The file.
        tree: The tensors, with each matrix as `[out, in]`.
        source: The Hugging Face folder or the GGUF file of a Llama, Mistral, Qwen or SmolLM model.
            Its config and tokenizer become the metadata, and the tensors, which are named as
            `load_model` names them, get the names and the order of rows that llama.cpp expects.
        metadata: Keys and values to add. Without `source` this must be all that llama.cpp needs, as
            `hijax.read_contents(file).metadata` is, and the tensors keep their names.

    Raises:
        ValueError: GGUF cannot hold a value exactly, llama.cpp would run another model than the
            source's, or the file's earlier contents would be lost. Nothing has been written.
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
        _check_sizes(typed.section(values, architecture), values, tensors)
        _check_target(pathlib.Path(path), source, values)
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
) -> tuple[dict[str, Encoding], Json]:
    """The tensors as llama.cpp names and orders them, and the metadata of the model in `source`."""
    if reading.is_gguf(source):
        contents = hijax.read_contents(source)
        with _files.naming("load", source):
            config = Config.read(Section(settings.of_file(contents), str(source)))
        names = architectures.gguf_names(config, tree)
        values = dict(contents.metadata)
        values.pop("general.file_type", None)  # It says how the old weights were quantized.
        kept = contents.entries.keys() & {architectures.ROPE_FACTORS}
        extra = {name: contents.entries[name].read() for name in kept}
    else:
        folder = _files.source_folder(source)
        if not (file := folder / "config.json").is_file():
            raise ValueError(f"{folder} has no config.json, which llama.cpp needs. Download it.")
        section = Section(_files.read_json(file), str(file))
        with _files.naming("convert", f"the model_type of {file}"):
            architectures.known(section.values.get("model_type"))
        config = Config.read(section)
        values, extra = settings.to_metadata(config, section, given)
        # The tree is checked first, so that a false vocab_size allocates nothing.
        with _files.naming("match", file):
            names = architectures.gguf_names(config, tree)
        values |= vocabulary.to_metadata(folder, config.vocab_size, given)
    tensors = {name: encoding.choose(name, value) for name, value in extra.items()}
    for old, new in names.items():
        value, order = tree[old], architectures.row_order(config, new)
        if value.ndim == 1:  # llama.cpp multiplies and adds vectors only in float32.
            value, order = np.asarray(hijax.materialize(value), np.float32)[order], slice(None)
        found = encoding.choose(old, value)
        tensors[new] = found._replace(encode=functools.partial(_in_order, found, order))
    return tensors, values | dict(given)


def _check_sizes(own: Section, values: Json, tensors: Mapping[str, Encoding]) -> None:
    """What every architecture's metadata says of its tensors, for metadata that the user gave."""
    found: dict[str, tuple[object, int]] = {}
    if layers := [int(x[1]) for name in tensors if (x := re.match(r"blk\.(\d+)\.", name))]:
        found[own.key("block_count")] = own.values.get("block_count"), max(layers) + 1
    if (embedding := tensors.get("token_embd.weight")) and len(embedding.shape) == 2:
        rows, columns = embedding.shape
        found[own.key("vocab_size")] = own.values.get("vocab_size"), rows
        found[own.key("embedding_length")] = own.values.get("embedding_length"), columns
        if isinstance(tokens := values.get(f"{vocabulary.PREFIX}tokens"), list | tuple):
            found[f"{vocabulary.PREFIX}tokens"] = len(tokens), rows
    for key, (stated, size) in found.items():
        if stated not in (None, size):
            raise ValueError(
                f"the metadata has {stated} for {key}, and the tensors {size}. Correct it."
            )


def _check_target(path: pathlib.Path, source: PathLike | None, values: Json) -> None:
    """Refuse to replace the source, a file of another kind, or settings that would have no copy."""
    if not path.is_file() or not path.stat().st_size:
        return
    if not reading.is_gguf(path):
        raise ValueError("it is a file of another kind, which would be lost. Name a .gguf file.")
    from hijax_hub._gguf import header

    is_file = source is not None and reading.is_gguf(origin := pathlib.Path(source))
    if is_file and any(map(path.samefile, reading.parts(origin, header.read(origin)[0]))):
        raise ValueError("it is the source, whose weights would be lost. Name another file.")
    try:
        earlier = header.read(path)[0]
    except ValueError:
        return  # No tool could open it.
    for what, suffix in ("tokenizer", f"{vocabulary.PREFIX}tokens"), ("config", ".block_count"):
        had, has = (any(key.endswith(suffix) for key in each) for each in (earlier, values))
        if had and not has:
            raise ValueError(
                f"it holds a model's {what}, which would be lost. Name another file, or pass "
                "metadata=hijax.read_contents(path).metadata."
            )


def _in_order(tensor: Encoding, order: np.ndarray | slice) -> np.ndarray:
    return tensor.encode()[order]
