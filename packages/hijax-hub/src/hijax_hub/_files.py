"""JSON files, and saves that either happen whole or not at all."""

import contextlib
import filecmp
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Json = dict[str, Any]
PathLike = str | os.PathLike[str]


def read_json(path: pathlib.Path) -> Json:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path.name} must hold a JSON object. Download it again.")
    return document


def read_text(path: pathlib.Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not UTF-8 ({error}). Download it again.") from None


def source_folder(source: PathLike) -> pathlib.Path:
    """The folder of a model that is given as `hijax.load` takes it: as that, or as its index."""
    path = pathlib.Path(source)
    folder = path.parent if path.name.endswith(".index.json") else path
    if not folder.is_dir():
        raise ValueError(
            f"the source {source} is no folder with a config.json. Give the model's folder, as it is "
            "on the Hub."
        )
    return folder


def write_json(path: pathlib.Path, document: Json) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


def write_tensors(path: pathlib.Path, tensors: Mapping[str, np.ndarray]) -> None:
    import safetensors.numpy

    # The library makes its files private. An empty one shows the mode that the umask allows.
    path.touch()
    mode = path.stat().st_mode
    contiguous = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)


def check_arguments(function: str, path: object, tree: object) -> None:
    """What every writer asks of its first two arguments."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, as in {function}(path, tree).")
    advice = f"{function} takes a flat dict from names to tensors, as hijax.load gives"
    if not isinstance(tree, Mapping):
        raise TypeError(f"{advice}, not a {type(tree).__name__}.")
    for name, value in tree.items():
        if not isinstance(name, str) or not hasattr(value, "dtype"):
            raise TypeError(f"{advice}, but {name!r} is a {type(value).__name__}.")


@contextlib.contextmanager
def naming(action: str, path: PathLike) -> Iterator[None]:
    """Start the message of a `ValueError` in the block with "Cannot load PATH", or "save"."""
    try:
        yield
    except ValueError as error:
        if hasattr(error, "filename"):
            raise
        named = ValueError(f"Cannot {action} {path}: {error}")
        vars(named)["filename"] = path  # By this, hijax too knows not to name the file again.
        raise named from None


@contextlib.contextmanager
def _scratch(path: PathLike, parent: pathlib.Path) -> Iterator[pathlib.Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".hijax-partial-", dir=parent) as scratch:
            yield pathlib.Path(scratch)
    except OSError as error:
        reason = f"{error.strerror or error}, so nothing was saved or replaced"
        raise OSError(error.errno, reason, os.fspath(path)) from None
    # The new names must reach the disk too. Not every system can open a folder, or sync one.
    with contextlib.suppress(OSError):
        descriptor = os.open(parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _settle(staged: pathlib.Path, target: pathlib.Path) -> None:
    with staged.open("r+b") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, staged)


@contextlib.contextmanager
def replacing_file(path: PathLike) -> Iterator[pathlib.Path]:
    """A path to write to. When the block ends, that file takes the place of `path` in one step."""
    target = pathlib.Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError("it is not a regular file. Give a file's name.")
    with _scratch(path, target.parent) as scratch:
        yield (staged := scratch / "file")
        _settle(staged, target)
        staged.replace(target)


@contextlib.contextmanager
def replacing_files(path: PathLike, config: str) -> Iterator[pathlib.Path]:
    """A folder to write to. When the block ends, its files are those of the folder `path`.

    A new folder appears in one step, and so does a change to one file. Otherwise `config`, without
    which no tool opens the folder, leaves first and arrives last, so that new weights never load
    under old settings. Other files in the folder stay.
    """
    target = pathlib.Path(path).resolve()
    if target.exists() and not target.is_dir():
        raise ValueError("it is not a folder. Give a folder's name.")
    with _scratch(path, target if target.exists() else target.parent) as scratch:
        (staged := scratch / "new").mkdir()
        yield staged
        written = [str(file.relative_to(staged)) for file in staged.rglob("*") if file.is_file()]
        for name in written:
            _settle(staged / name, target / name)
        if not target.exists():
            staged.rename(target)
            return
        is_same = lambda old, new: old.is_file() and filecmp.cmp(old, new, shallow=False)
        names = [name for name in written if not is_same(target / name, staged / name)]
        for name in names:
            (target / name).parent.mkdir(exist_ok=True)
        if len(names) == 1:
            (staged / names[0]).replace(target / names[0])
        elif names:
            names = [config, *(name for name in names if name != config)]
            old = [target / name for name in names if (target / name).is_file()]
            moves = [(file, scratch / str(number)) for number, file in enumerate(old)]
            _move_all(moves + [(staged / n, target / n) for n in reversed(names)])


def _move_all(moves: list[tuple[pathlib.Path, pathlib.Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            source.replace(destination)
            undo.callback(destination.replace, source)
        undo.pop_all()
