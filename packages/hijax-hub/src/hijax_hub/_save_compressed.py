"""`save_compressed_tensors`."""

import json
import pathlib
import shutil
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np

from hijax_hub import _agreement, _bits, _exact, _files, _usage
from hijax_hub._described import Section
from hijax_hub._files import Json, PathLike
from hijax_hub._folder import WEIGHTS
from hijax_hub._schemes.layer import is_embedding
from hijax_qarray import QArray, to_codes

_ADVICE = (
    'Quantize it along its last axis, in "int2" to "int8" or "fp8_e4m3" with no group_size or one '
    'that divides the row, or in "mxfp4" or "mxfp8"'
)
_COMPANIONS = (
    *("generation_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "chat_template.*", "*processor_config.json"),
    f"{_usage.TEMPLATES}/*.jinja",
)
Tensors = dict[str, np.ndarray]


def save_compressed_tensors(
    path: PathLike,
    tree: Mapping[str, Any],
    *,
    source: PathLike | None = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Write a flat dict of arrays and `QArray` values as a folder for vLLM and Transformers.

    Nothing is rounded. A failure leaves any earlier folder as it was.

    Its readers compute in the dtype of the scales, so those are widened to float32 unless they have
    the weight's dtype. Transformers cannot load a quantized embedding, so writing one gives a
    warning.

    Args:
        path: The folder. It gets a model.safetensors and a config.json, and keeps its other files.
        tree: The tensors, under the model's names. Each `QArray` is a `NAME.weight` of `[out, in]`.
        source: The folder that the model came from, whose config and tokenizer are copied.
        config: Entries for config.json, beside those of `source` and the `quantization_config`.

    Raises:
        ValueError: The format cannot hold a value exactly, the config does not describe the tree,
            or a model in the folder would be lost. Nothing has been written.
    """
    from tqdm import tqdm

    _files.check_arguments("save_compressed_tensors", path, tree)
    with _files.naming("save", path):
        folder = None if source is None else _files.source_folder(source)
        _check_folder(pathlib.Path(path), folder)
        file = folder / "config.json" if folder else None
        settings = _files.read_json(file) if file and file.is_file() else {}
        tensors: Tensors = {}
        groups: dict[str, list[str]] = {}
        for name, value in tqdm(tree.items(), unit="tensor", leave=False, disable=None):
            if isinstance(value, QArray):
                scheme, parts = _layer(name, value)
                groups.setdefault(json.dumps(scheme), []).append(name.removesuffix(".weight"))
            else:
                _exact.check_is_array(name, value, _ADVICE)
                parts = {"": np.asarray(value)}
            if taken := [name + suffix for suffix in parts if name + suffix in tensors]:
                raise ValueError(f"two tensors would be named {taken[0]!r}. Leave one out.")
            tensors |= {name + suffix: part for suffix, part in parts.items()}
        given = "`config`" if file is None else f"{file}, with `config`," if config else str(file)
        settings = _unquantized(settings | dict(config or {}))
        settings = _agreement.reconciled(Section(settings, given), tree)
        _check_config(pathlib.Path(path, "config.json"), settings, bool(groups))
        if groups:
            settings["quantization_config"] = _config(groups, tree)
        for name, value in tree.items():
            if isinstance(value, QArray) and is_embedding(name):
                warnings.warn(
                    f"Transformers cannot load a quantized embedding. If it is to read {path}, "
                    f"leave {name!r} in floats.",
                    stacklevel=2,
                )

        with _files.replacing_files(path, "config.json") as staged:
            _files.write_json(staged / "config.json", settings)
            if folder is not None:
                _copy_companions(folder, staged)
            _files.write_tensors(staged / WEIGHTS, tensors)


def _copy_companions(source: pathlib.Path, target: pathlib.Path) -> None:
    for pattern in _COMPANIONS:
        for file in filter(pathlib.Path.is_file, source.glob(pattern)):
            (copy := target / file.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def _check_folder(folder: pathlib.Path, source: pathlib.Path | None) -> None:
    if source is not None and folder.exists() and folder.samefile(source):
        raise ValueError(
            "it is the source's own folder, whose weights would be lost. Name another."
        )
    if others := [file.name for file in folder.glob("*.safetensors*") if file.name != WEIGHTS]:
        raise ValueError(f"it holds {others[0]}, which would be read too. Name another folder.")


def _unquantized(settings: Json) -> Json:
    stale = "quantization", "quantization_config", "compression_config"
    return {
        key: _unquantized(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in stale
    }


def _check_config(file: pathlib.Path, settings: Json, is_quantized: bool) -> None:
    """Only what this function could have written is replaced, and only by another whole model."""
    earlier = _files.read_json(file) if file.is_file() else {}
    scheme = earlier.get("quantization_config")
    is_ours = isinstance(scheme, dict) and scheme.get("quant_method") == "compressed-tensors"
    is_original = is_quantized and not is_ours and file.with_name(WEIGHTS).exists()
    if "model_type" in earlier and ("model_type" not in settings or is_original):
        raise ValueError(
            "it holds a model, whose config and weights would be lost. Name another folder, and "
            "give this one as `source`."
        )


def _config(groups: dict[str, list[str]], tree: Mapping[str, Any]) -> Json:
    schemes = [{"targets": targets, **json.loads(scheme)} for scheme, targets in groups.items()]
    formats = {scheme["format"] for scheme in schemes}
    plain = [
        name.removesuffix(".weight")
        for name, value in tree.items()
        if name.endswith(".weight") and value.ndim == 2 and not isinstance(value, QArray)
    ]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{n}": scheme for n, scheme in enumerate(schemes)},
        "ignore": plain + ["lm_head"] * ("lm_head.weight" not in tree),
    }


def _layer(name: str, q: QArray) -> tuple[Json, Tensors]:
    """A weight's scheme, and its tensors by the suffixes of their names."""

    def refuse(reason: str) -> NoReturn:
        _exact.refuse(name, q, f"compressed-tensors {reason}", _ADVICE)

    if q.ndim != 2 or not name.endswith(".weight"):
        raise ValueError(
            f"{name!r} is quantized, and compressed-tensors quantizes only matrices named "
            "NAME.weight. Leave this tensor in floats."
        )
    if q.offset is not None:
        refuse("has zero points, which symmetric=False gives, but no offsets")
    span = _exact.integer_range(q)
    if span is None and not (q.format_name in ("fp8_e4m3", "mxfp4", "mxfp8") and q.symmetric):
        refuse(f"cannot hold this {q.format_name} exactly")
    inputs, (height, group) = q.shape[1], q.blocks
    args: Json = {"num_bits": q.bits, "type": "int" if span else "float", "symmetric": q.symmetric}
    spread = lambda numbers: _exact.spread(numbers, q, group or inputs)
    if q.format_name == "fp8_e4m3" and group and (height or 1) > 1:
        args |= {"strategy": "block", "block_structure": [height, group]}
        spread = np.asarray
    elif group in (None, inputs) and not q.format_name.startswith("mx"):
        args |= {"strategy": "channel"}
    elif group is None or inputs % group or group == 1:
        refuse("needs whole groups of entries along each row")
    else:
        args |= {"strategy": "group", "group_size": group}

    stored = to_codes(q)
    codes = np.asarray(stored.codes)
    fp8 = lambda: codes.view(jnp.float8_e4m3fn)
    if q.format_name.startswith("mx"):
        args["scale_dtype"] = "torch.uint8"
        parts = {"_scale": spread(stored.scale)}
        if q.format_name == "mxfp8":
            return {"format": "mxfp8-quantized", "weights": args}, {"": fp8(), **parts}
        parts["_packed"] = _bits.pack(codes, 4).view(np.uint8)
        return {"format": "mxfp4-pack-quantized", "weights": args}, parts

    # Its readers compute in the scales' dtype, which must therefore be as wide as the weight's.
    scales = np.asarray(q.scale)
    dtype = scales.dtype if scales.dtype == q.dtype else np.float32
    if (exact := _exact.converted(scales, dtype)) is None:
        refuse("has no float64 scales")
    parts = {"_scale": spread(exact)}
    if span is None:
        return {"format": "float-quantized", "weights": args}, {"": fp8(), **parts}
    parts["_shape"] = np.array(q.shape, np.int64)
    parts["_packed"] = _bits.pack(codes.view(np.uint8) + np.uint8(-span[0]), q.bits)
    if q.zero_point is not None or span[0] == 0:
        given = np.zeros(scales.shape) if q.zero_point is None else np.asarray(q.zero_point, float)
        zeros = _exact.converted(given - span[0], np.uint8)
        if zeros is None or zeros.max() >= 2**q.bits:
            refuse("needs each zero point to be one of the codes")
        args["symmetric"] = False
        parts["_zero_point"] = _bits.pack(spread(zeros).T, q.bits).T
    return {"format": "pack-quantized", "weights": args}, parts
