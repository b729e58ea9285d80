"""A model's folder or index: its shards, its configuration, and the scheme that they follow."""

import pathlib
import re

import hijax
from hijax_hub import _schemes
from hijax_hub._files import Json, read_json

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
# Before Transformers knew these schemes, their makers kept the settings in files of their own.
_OLDER_SETTINGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read(path: pathlib.Path) -> hijax.Contents:
    folder = path if path.is_dir() else path.parent
    source = _source(folder) if path.is_dir() else path
    tensors = _indexed(source) if source.suffix == ".json" else _shard(source)
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    settings = _settings(folder, config)
    entries = _schemes.combine(tensors, settings, config)
    scheme = f" quantized by {settings['quant_method']}" if settings else ""
    return hijax.Contents(f"a model's folder{scheme}", entries, config)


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


def _shard(path: pathlib.Path) -> dict[str, hijax.Entry]:
    if not path.is_file():
        raise ValueError(f"{path.name} is not a regular file. Download it again.")
    return dict(hijax.read_contents(path).entries)


def _indexed(index: pathlib.Path) -> dict[str, hijax.Entry]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise ValueError(
            f"{index.name} has no weight_map from tensors to files. Download it again."
        )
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
            shards[file] = _shard(index.parent / file)
        if name not in shards[file]:
            raise ValueError(f"{where}, which lacks it. Download the index and the shards again.")
    held = {name: entry for shard in shards.values() for name, entry in shard.items()}
    return dict(
        sorted((held | {name: shards[file][name] for name, file in places.items()}).items())
    )


def _settings(folder: pathlib.Path, config: Json) -> Json | None:
    """How the model is quantized, with a `quant_method`, or None if it is not."""
    text = config.get("text_config")
    # MLX's settings come first, since its converter may leave the source model's in place.
    candidates = [
        (config.get("quantization"), "mlx"),
        (config.get("quantization_config"), None),
        (config.get("compression_config"), "compressed-tensors"),
        (text.get("quantization_config") if isinstance(text, dict) else None, None),
    ]
    for settings, method in candidates:
        if isinstance(settings, dict) and settings:
            is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
            return {"quant_method": "bitsandbytes" if is_bnb else method, **settings}
    for file, method in _OLDER_SETTINGS.items():
        if (folder / file).exists():
            return {"quant_method": method, **read_json(folder / file)}
    return None
