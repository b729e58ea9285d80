"""From what the user typed to a path on this machine."""

import fnmatch
import glob
import pathlib
import re
import signal
from collections.abc import Callable, Sequence
from typing import Any

import huggingface_hub
import huggingface_hub.utils

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w-]+)|/(.+\.gguf))?")
_SETTINGS = ["*.json", "*.jinja"]
_WEIGHTS = ["model*.safetensors", "gptq_model*.safetensors"]
_USUAL_GGUF = "Q4_K_M"


def model(name: str, check: Callable[[pathlib.Path], object]) -> pathlib.Path:
    """A model's file or folder. `check` sees a config.json before any weights are downloaded."""
    if (path := pathlib.Path(name)).exists():
        return path
    repository, kind, file = _parsed(name)
    if file is not None:
        return _gguf(repository, [re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(file))], file)
    if kind is None and (config := _snapshot(repository, ["config.json"]) / "config.json").exists():
        check(config)
        folder = _snapshot(repository, _SETTINGS + _WEIGHTS, ["*/*"])
        if any(folder.glob("*.safetensors")):
            return folder
    label = kind or _USUAL_GGUF
    spellings = dict.fromkeys((label, label.upper(), label.lower()))
    patterns = [f"*[-._]{each}{end}.gguf" for each in spellings for end in ("", "-*-of-*")]
    return _gguf(
        repository, patterns, f"{label} file" if kind else f"safetensors model or {label} file"
    )


def adapter(name: str) -> pathlib.Path:
    if (path := pathlib.Path(name)).exists():
        return path
    return _snapshot(_parsed(name)[0], [*_SETTINGS, "adapter_model.safetensors"], ["*/*"])


def _parsed(name: str) -> tuple[str, str | None, str | None]:
    found = _NAME.fullmatch(name)
    if not found or found[1].endswith(".gguf"):
        raise FileNotFoundError(
            f"There is no file or folder {name}. A name on the Hub is OWNER/NAME, OWNER/NAME:Q4_K_M "
            "or OWNER/NAME/FILE.gguf."
        )
    return found[1], found[2], found[3]


def _gguf(repository: str, patterns: Sequence[str], wanted: str) -> pathlib.Path:
    folder = _snapshot(repository, patterns, ["*mmproj*"])
    files = [file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")]
    found = [file for pattern in patterns for file in fnmatch.filter(files, pattern)]
    if not found:
        raise FileNotFoundError(
            f"{repository} has no {wanted}, or none is in the cache. Name one of its files, as in "
            f"{repository}/FILE.gguf."
        )
    return folder / min(found, key=lambda file: (len(file), file))


def _snapshot(repository: str, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> pathlib.Path:
    """The library shows progress, resumes, and uses its cache when there is no connection."""
    bars: list[huggingface_hub.utils.tqdm] = []

    class Bar(huggingface_hub.utils.tqdm):
        """The library's own bars stay on the screen, even for files that were in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"leave": False})
            bars.append(self)

    # Its threads would finish their files before a KeyboardInterrupt got here.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        folder = huggingface_hub.snapshot_download(
            repository, allow_patterns=list(wanted), ignore_patterns=list(unwanted), tqdm_class=Bar
        )
        return pathlib.Path(folder)
    except Exception as error:  # Those of its HTTP client have no base in common with its own.
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"{repository} is no file or folder, and cannot be had from the Hub or its cache. Check "
            f"the name and the connection, and for a gated model run `hf auth login`. ({reason})"
        ) from None
    finally:
        signal.signal(signal.SIGINT, handler)
        for bar in reversed(bars):
            bar.close()
