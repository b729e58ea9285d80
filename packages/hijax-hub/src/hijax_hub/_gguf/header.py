"""The header of one GGUF file, read by the `gguf` package, with every size checked first."""

import math
import pathlib
from typing import Any, NamedTuple

import gguf
import numpy as np

from hijax_hub._gguf import metadata
from hijax_hub._gguf.blocks import DECODERS, PLAIN

_AGAIN = "so it is truncated or damaged. Download it again."
_MAX_AXES = 4


class Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    start: int
    nbytes: int


class _Refused(ValueError):
    """A fault that is already explained, unlike those that the package raises."""


class _Reader(gguf.GGUFReader):
    """The package's reader believes the sizes in a file, and would loop or allocate on a false one."""

    found: list[Tensor]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise _Refused("it is big-endian. Convert it with the gguf-convert-endian command.")
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise _Refused(f"it ends before its header does, {_AGAIN}")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        # One part holds a whole array. The package makes several for each of a vocabulary's items.
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, at = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        items: Any
        if kind == gguf.GGUFValueType.STRING:
            self._get(at, np.uint64, count)
            items, data = [], self.data.data
            for _ in range(count):
                start = at + 8
                if (at := start + int.from_bytes(data[at:start], "little")) > len(data):
                    raise _Refused(f"it ends before its header does, {_AGAIN}")
                items.append(metadata.text(data[start:at]))
        elif kind in self.gguf_scalar_to_np:
            items = self._get(at, self.gguf_scalar_to_np[kind], count)
            at += items.nbytes
        else:
            raise _Refused("its metadata has an array of arrays, which llama.cpp does not write.")
        return at - orig_offs, [_Items(items, at - orig_offs)], [0], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.found = [_tensor(field, int(start_offs)) for field in fields]
        end = 0
        for tensor in sorted(self.found, key=lambda tensor: (tensor.start, tensor.nbytes)):
            if tensor.start < end:
                raise _Refused(f"the tensor {tensor.name!r} overlaps another, {_AGAIN}")
            if (end := tensor.start + tensor.nbytes) > len(self.data):
                raise _Refused(
                    f"the tensor {tensor.name!r} ends at byte {end:,} of {len(self.data):,}, {_AGAIN}"
                )


class _Items(NamedTuple):
    items: Any
    nbytes: int


def _tensor(field: gguf.ReaderField, data_start: int) -> Tensor:
    *_, sizes, code, offset = (part.tolist() for part in field.parts)
    names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    kind, shape = names.get(code[0], f"number {code[0]}"), tuple(reversed(sizes))
    if kind not in DECODERS and kind not in PLAIN:
        raise _Refused(
            f"the tensor {field.name!r} has the type {kind}, and hijax-hub reads floats and "
            f"{', '.join(DECODERS)}. Use another quantization of the model, such as Q4_K_M."
        )
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    fits = len(shape) <= _MAX_AXES and max(shape, default=0) < 2**40
    if not fits or (shape or [1])[-1] % block or (kind in DECODERS and 0 in shape):
        raise _Refused(f"the {kind} tensor {field.name!r} has the shape {list(shape)}, {_AGAIN}")
    return Tensor(field.name, kind, shape, data_start + offset[0], math.prod(shape) // block * size)


def read(path: pathlib.Path) -> tuple[dict[str, Any], list[Tensor]]:
    """A file's metadata and tensors."""
    if path.stat().st_size < 24:
        raise ValueError(f"it ends before its header does, {_AGAIN}")
    try:
        reader = _Reader(path)
    except _Refused:
        raise
    except (KeyError, ValueError) as error:
        raise ValueError(f"the gguf package cannot read it ({error}), {_AGAIN}") from None
    values = {}
    for key, field in reader.fields.items():
        stored: Any = field.parts[-1]
        if field.types[0] == gguf.GGUFValueType.STRING:
            values[key] = metadata.text(stored.data)
        elif not key.startswith("GGUF."):
            is_array = isinstance(stored, _Items)
            values[key] = metadata.plain(stored.items if is_array else stored[0])
    return values, reader.found
