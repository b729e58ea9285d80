"""A model's folder or index: its shards, its configuration, and the scheme that they follow."""

import contextvars
import pathlib
import re
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

import hijax
from hijax_hub import _schemes
from hijax_hub._described import Described, Section
from hijax_hub._files import Json, read_json
from hijax_hub._schemes.layer import FLOATS

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
# The makers of these schemes keep settings in files of their own, with or without a copy in
# config.json. Where only such a file is there, it stands for the first of its schemes.
SIDE_FILES = {
    "quantize_config.json": ("gptq", "awq", "fp8", "auto-round"),
    "quant_config.json": ("awq",),
    "quantization_config.json": ("auto-round", "gptq", "awq"),
    "hf_quant_config.json": ("modelopt",),
}
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
# Core offers this plugin a safetensors file that lies beside a config, so it would offer each shard.
_wants_raw = contextvars.ContextVar("wants_raw", default=False)


class _Index(Described):
    weight_map: dict[str, str]


class _Places(Described):
    """Where config.json may say how the model is quantized."""

    # MLX's settings come first, since its converter may leave the source model's in place.
    quantization: Json | None = None
    quantization_config: Json | None = None
    compression_config: Json | None = None
    text_config: Json | None = None


class _Method(Described):
    quant_method: str


def read(path: pathlib.Path) -> hijax.Contents:
    folder = path if path.is_dir() else path.parent
    config = _config(folder)
    method, sections = _settings(folder, config)
    # mlx-lm never reads the index, so many of its folders have the source model's.
    if path.is_dir() and method == "mlx" and (shards := _whole_set(folder)):
        tensors = _joined(shards)
    else:
        source = _source(folder) if path.is_dir() else path
        tensors = _indexed(source) if source.suffix == ".json" else raw(source)
    entries = _schemes.combine(tensors, method, sections, _dtype(config))
    scheme = f" quantized by {method}" if method else ""
    return hijax.Contents(f"a model's folder{scheme}", entries, config)


def read_file(path: pathlib.Path) -> hijax.Contents | None:
    """One safetensors file, if it holds codes that a config beside it explains."""
    if _wants_raw.get() or not any(_schemes.codes_among(tensors := raw(path), True)):
        return None
    config = _config(path.parent)
    method, sections = _settings(path.parent, config)
    if method is None:
        return None
    entries = _schemes.combine(tensors, method, sections, _dtype(config))
    return hijax.Contents(f"a safetensors file quantized by {method}", entries, config)


def _config(folder: pathlib.Path) -> Json:
    return read_json(folder / "config.json") if (folder / "config.json").exists() else {}


def _dtype(config: Json) -> np.dtype:
    settings = config | (config.get("text_config") or {})
    name = settings.get("dtype") or settings.get("torch_dtype")
    return jnp.dtype(name if name in FLOATS else "bfloat16")


def _whole_set(folder: pathlib.Path) -> list[pathlib.Path]:
    """The folder's numbered shards, if they are one model's and none is missing."""
    files = sorted(folder.glob("model-*-of-*.safetensors"))
    counts = {found[2] if (found := _NUMBERED.fullmatch(file.name)) else "0" for file in files}
    return files if [int(count) for count in counts] == [len(files)] else []


def _joined(shards: Iterable[pathlib.Path]) -> dict[str, hijax.Entry]:
    tensors: dict[str, hijax.Entry] = {}
    for shard in shards:
        for name, entry in raw(shard).items():
            if tensors.setdefault(name, entry) is not entry:
                raise ValueError(f"the tensor {name!r} is in two shards. Download them again.")
    return dict(sorted(tensors.items()))


def _source(folder: pathlib.Path) -> pathlib.Path:
    """The one file of weights, or the index of several."""
    for pattern in (WEIGHTS, INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if any(re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$", f.name) for f in found):
            raise ValueError(f"it has the shard {found[0].name} but no {INDEX}. Download that too.")
        if len(found) > 1:
            raise ValueError(
                f"it has both {found[0].name} and {found[1].name}, so it is unclear which is the "
                "model. Keep one model in a folder, or give the path of its index."
            )
        if found:
            return found[0]
    if found := sorted(folder.glob("*.gguf")):
        raise ValueError(f"it is a folder of GGUF files. Give the path of one, such as {found[0]}.")
    if found := [f for suffix in ("bin", "pt", "pth") for f in folder.glob(f"*.{suffix}")]:
        raise ValueError(
            f"its weights, {found[0].name}, are a pickle, which cannot be read without running "
            "code. Convert them to safetensors."
        )
    raise ValueError(
        "it is not a regular file, and as a folder it has no .safetensors files. Give the folder "
        "that holds a model's weights and its config.json."
    )


def raw(path: pathlib.Path) -> dict[str, hijax.Entry]:
    """The tensors of a safetensors file, as they are stored."""
    if not path.is_file():
        raise ValueError(f"{path.name} is not a regular file. Download it again.")
    token = _wants_raw.set(True)
    try:
        return dict(hijax.read_contents(path).entries)
    finally:
        _wants_raw.reset(token)


def _indexed(index: pathlib.Path) -> dict[str, hijax.Entry]:
    places = _Index.read(Section(read_json(index), index.name)).weight_map
    present = _whole_set(index.parent)
    if present and {file.name for file in present}.isdisjoint(places.values()):
        found = _joined(present)
        if found.keys() >= places.keys():  # The model was cut up again, and its index was kept.
            return found
    shards: dict[str, dict[str, hijax.Entry]] = {}
    for name, file in places.items():
        where = f"{index.name} puts the tensor {name!r} in {file!r}"
        if file not in shards:
            # Links are followed, because every file of the Hub's cache is one.
            relative = pathlib.PureWindowsPath(file)
            if relative.anchor or ".." in relative.parts:
                raise ValueError(
                    f"{where}, which is outside its folder. Move the shard beside the index, and "
                    "correct the index."
                )
            if not file.endswith(".safetensors"):
                raise ValueError(f"{where}, which is not a .safetensors file. Convert the model.")
            if not (index.parent / file).exists():
                raise ValueError(f"{where}, which is missing. Download that shard.")
            shards[file] = raw(index.parent / file)
        if name not in shards[file]:
            raise ValueError(f"{where}, which lacks it. Download the index and the shards again.")
    held = {name: entry for shard in shards.values() for name, entry in shard.items()}
    return dict(
        sorted((held | {name: shards[file][name] for name, file in places.items()}).items())
    )


def _settings(folder: pathlib.Path, config: Json) -> tuple[str | None, list[Section]]:
    """The scheme that the model is quantized by, if any, and each place that has its settings."""
    top = Section(config, "config.json")
    places = _Places.read(top)
    text = _Places.read(top.within("text_config", values=places.text_config or {}))
    candidates = [
        ("quantization", places.quantization, "mlx"),
        ("quantization_config", places.quantization_config, None),
        ("compression_config", places.compression_config, "compressed-tensors"),
        ("text_config.quantization_config", text.quantization_config, None),
    ]
    method, sections = None, []
    for key, values, implied in candidates:
        if values:
            sections.append(top.within(key, values=values))
            method = _method(sections[0], implied)
            break
    for file, methods in SIDE_FILES.items():
        if method in (None, *methods) and (folder / file).exists():
            sections.append(Section(read_json(folder / file), file))
            method = method or _method(sections[0], methods[0])
    return method, [
        _unwrapped(section) if method == "modelopt" else section for section in sections
    ]


def _method(section: Section, implied: str | None) -> str:
    values = section.values
    if values.get("load_in_4bit") or values.get("load_in_8bit"):
        implied = "bitsandbytes"
    elif "quant_algo" in values:
        implied = "modelopt"
    default = section._replace(values={"quant_method": implied})
    return _Method.read(section, default).quant_method.lower()


def _unwrapped(section: Section) -> Section:
    """ModelOpt's own file has its settings one level down, beside a note on what wrote it."""
    inner = section.values.get("quantization")
    return section.within("quantization", values=inner) if isinstance(inner, dict) else section
