"""Reading and writing the safetensors file around a checkpoint."""

import contextlib
import dataclasses
import io
import json
import os
import stat
from collections.abc import Iterator, Mapping

import numpy as np

from hijax._storage import dtypes

MAX_HEADER_BYTES = 32 * 2**20
METADATA_KEY = "hijax"

# On CPU, JAX adopts a buffer with this alignment instead of copying it.
_ALIGNMENT = 64
_JSON_START = b"{ \t\r\n"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An entry of the header. `code` is safetensors' name for the dtype."""

    name: str
    code: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


class Reader:
    """An open file whose header the safetensors library has accepted."""

    def __init__(self, path: str, file: io.BufferedReader, header_bytes: int) -> None:
        self.path, self._file = path, file
        self._location, self._version = os.path.abspath(path), _version(file)
        header = json.loads(file.read(header_bytes))
        self.all_metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.metadata = self.all_metadata.get(METADATA_KEY)
        self.description = "plain safetensors" if self.metadata is None else "a hijax checkpoint"
        self.tensors: dict[str, Tensor] = {}
        for name, entry in header.items():
            if not isinstance(entry, dict):
                raise ValueError(f"the header's entry for {name!r} is not a JSON object.")
            start, stop = entry["data_offsets"]
            offset, shape = 8 + header_bytes + start, tuple(entry["shape"])
            self.tensors[name] = Tensor(name, entry["dtype"], shape, offset, stop - start)

    def read(self, tensor: Tensor) -> np.ndarray:
        """The tensor's bytes. The library's reader has no fp8, and JAX would copy its result."""
        return _read(self._file, tensor)

    def read_again(self, tensor: Tensor) -> np.ndarray:
        """`read`, once the file has been closed."""
        with open(self._location, "rb") as file:
            if _version(file) != self._version:
                raise ValueError(f"it changed before {tensor.name!r} was read. Open it again.")
            return _read(file, tensor)


def _version(file: io.BufferedReader) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read(file: io.BufferedReader, tensor: Tensor) -> np.ndarray:
    spare = np.empty(tensor.nbytes + _ALIGNMENT, np.uint8)
    data = spare[-spare.ctypes.data % _ALIGNMENT :][: tensor.nbytes]
    file.seek(tensor.offset)
    if file.readinto(data.data) != tensor.nbytes:
        raise ValueError(f"it was truncated while {tensor.name!r} was being read.")
    return data


def is_safetensors(path: str) -> bool:
    """Whether `path` starts as a safetensors file does: with a likely length, and then JSON."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        return False
    with open(path, "rb") as file:
        start = file.read(9)
    fits = int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES
    return len(start) == 9 and start[8:] in _JSON_START and fits


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """A `ValueError` in the block is a fault of the file, and gains its name.

    One that has the attribute `filename`, as an `OSError` does, names its file already.
    """
    try:
        yield
    except ValueError as error:
        if hasattr(error, "filename"):
            raise
        named = ValueError(f"Cannot load {path}: {error}")
        vars(named)["filename"] = path
        raise named from error.__cause__


@contextlib.contextmanager
def reading(path: str) -> Iterator[Reader]:
    """Open a safetensors file, and name it in any `ValueError` of the block."""
    with naming(path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file. Give the path of one safetensors file.")
        while True:
            with open(path, "rb") as file:
                header_bytes = _check_header(path, file)
                # The library opens the path by itself, and a save may have replaced the file since.
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    yield Reader(path, file, header_bytes)
                    return


def _check_header(path: str, file: io.BufferedReader) -> int:
    import safetensors

    start = file.read(9)
    if len(start) == 9 and start[8:] not in _JSON_START:
        raise ValueError("it is not a safetensors file.")
    header_bytes = int.from_bytes(start[:8], "little")
    if len(start) < 9 or 8 + header_bytes > os.fstat(file.fileno()).st_size:
        raise ValueError(
            "it ends before its header does, so it is truncated or is not a safetensors file."
        )
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError(_too_large(header_bytes))
    try:
        with safetensors.safe_open(path, "numpy"):
            file.seek(8)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"it is truncated or damaged ({str(error)[:200]!r}). Copy or save it again."
        ) from None
    return header_bytes


def _too_large(header_bytes: int) -> str:
    return (
        f"its header takes {header_bytes:,} bytes, and the limit is {MAX_HEADER_BYTES // 2**20} "
        "MiB. Keep bulk data in arrays, or split the tree over several files."
    )


def write(path: str, tensors: Mapping[str, np.ndarray], metadata: str) -> None:
    """Replace `path` in one step with a file of these contiguous arrays, or leave it as it is."""
    import tempfile

    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"Cannot save to {path}: it is not a regular file. Give a file's name.")
    # The library's writer reports a full disk only in the words of its own error, with no errno.
    # With the widest dtypes first, each tensor starts on a multiple of its item size.
    ordered = dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))
    if len(header := _header(ordered, metadata)) > MAX_HEADER_BYTES:
        raise ValueError(f"Cannot save {path}: {_too_large(len(header))}")
    folder = os.path.dirname(target)
    try:
        with tempfile.TemporaryDirectory(prefix=".hijax-partial-", dir=folder) as scratch:
            partial = os.path.join(scratch, "file")
            with open(partial, "xb") as file:
                file.write(len(header).to_bytes(8, "little") + header)
                for tensor in ordered.values():
                    file.write(tensor.reshape(-1).view(np.uint8).data)
                file.flush()
                if os.path.exists(target):
                    os.chmod(partial, stat.S_IMODE(os.stat(target).st_mode))
                os.fsync(file.fileno())
            os.replace(partial, target)
    except OSError as error:
        reason = f"{error.strerror or error}, so nothing was saved or replaced"
        raise OSError(error.errno, reason, path) from None
    # This makes the new name survive a power cut, where the system can sync a folder at all.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)


def _header(tensors: Mapping[str, np.ndarray], metadata: str) -> bytes:
    codes, start = {name: code for code, name in dtypes.NATIVE.items()}, 0
    entries: dict[str, object] = {"__metadata__": {METADATA_KEY: metadata}}
    for name, x in tensors.items():
        offsets = start, (start := start + x.nbytes)
        entries[name] = {"dtype": codes[x.dtype.name], "shape": x.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    return text + b" " * (-len(text) % 8)
