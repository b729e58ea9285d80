"""The `hijax-qarray` command, which quantizes the tensors of a safetensors file."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from tqdm import tqdm

import hijax
import hijax_qarray
from hijax_qarray._formats import FORMATS

_FLOATS = ("F16", "BF16", "F32", "F64")
# The safetensors library cannot hand these to NumPy.
_FP8 = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_attach_axis(sys.argv[1:] if argv is None else argv))
    try:
        report = _convert(options)
    except (OSError, ValueError) as error:
        print(f"hijax-qarray: {_printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hijax-qarray: interrupted.", file=sys.stderr)
        return 130
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hijax-qarray",
        description="Quantize the chosen tensors of a safetensors file, for hijax.load to read.",
    )
    add = parser.add_argument
    add("input", metavar="IN", help="any safetensors file")
    add("output", metavar="OUT", help="the file to write")
    add(
        "--select",
        required=True,
        metavar="REGEX",
        help="quantize the tensors in whose names this regular expression is found",
    )
    add(
        "--axis",
        required=True,
        type=_axis,
        help="where values share a scale, which should be the weights' input axis: an integer, "
        "integers with commas between them, or 'none' for one scale per tensor",
    )
    add("--format", default="int8", choices=list(FORMATS), help="default: int8")
    add("--group-size", type=int, metavar="N", help="values per scale (default: the whole axis)")
    add("--asymmetric", action="store_true", help="give each scale a zero point")
    add(
        "--calibration",
        default="absmax",
        choices=["absmax", "mse"],
        help="mse searches for the scales with the least error (default: absmax)",
    )
    return parser


def _attach_axis(argv: Sequence[str]) -> list[str]:
    """Write `--axis -2,-1` as one word, or argparse takes the value for an option."""
    words: list[str] = []
    for word in argv:
        if words[-1:] == ["--axis"] and re.match(r"-\d", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _axis(text: str) -> int | tuple[int, ...] | None:
    if text.lower() == "none":
        return None
    try:
        return tuple(map(int, text.split(","))) if "," in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an integer, integers with commas between them, or 'none'"
        ) from None


def _convert(options: argparse.Namespace) -> str:
    _check_paths(options.input, options.output)
    try:
        file = safetensors.safe_open(options.input, "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{options.input} is not a whole safetensors file ({error}).") from None
    with file:
        notes = _check_metadata(options.input, file.metadata() or {})
        header = {name: file.get_slice(name) for name in sorted(file.keys())}
        chosen = _choose(header, options, notes)
        tree, rows, before = {}, [], 0
        for name in tqdm(header, unit="tensor", leave=False, disable=None):
            array = _read(file, options.input, name)
            before += array.nbytes
            if name in chosen:
                tree[name], loss = _quantize(name, array, options)
                rows.append((name, tree[name], loss, array.nbytes))
            else:
                fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
                tree[name] = jax.device_put(array).block_until_ready() if fits else array
    hijax.save(options.output, tree)
    after = hijax.nbytes(tree)
    summary = (
        f"Wrote {options.output}: {len(rows)} of {len(tree)} tensors quantized, {before:,} -> "
        f"{after:,} bytes ({after / max(before, 1):.1%})."
    )
    notes += [
        f"Warning: {name} holds NaN or infinity, which spreads to the values that share its scale."
        for name, _, loss, _ in rows
        if not math.isfinite(loss)
    ]
    return "\n".join(map(_printable, [*_table(rows), "", *notes, summary]))


def _check_paths(source: str, target: str) -> None:
    if not os.path.isfile(source):
        raise ValueError(f"{source} is not a file. Give the path of one safetensors file.")
    if os.path.exists(target) and os.path.samefile(source, target):
        raise ValueError(
            "OUT is the same file as IN, and quantizing cannot be undone. Name another."
        )
    if os.path.isdir(target):
        raise ValueError(f"{target} is a folder. Give the name of the file to write.")
    if not os.path.isdir(folder := os.path.dirname(target) or "."):
        raise ValueError(f"The folder {folder} does not exist. Create it first.")


def _objects(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _objects(child)


def _check_metadata(path: str, metadata: dict[str, str]) -> list[str]:
    """Refuse a file from `hijax.save` whose tensors mean something only with its metadata."""
    if "hijax" not in metadata:
        return []
    try:
        document = json.loads(metadata["hijax"])
        objects = list(_objects(document))
    except (ValueError, RecursionError):
        raise ValueError(f"The hijax metadata of {path} is damaged.") from None
    instead = "Use hijax.load, hijax_qarray.quantize_tree and hijax.save instead."
    if any(found.get("name") == "hijax-qarray/QArray" for found in objects):
        raise ValueError(f"{path} is already quantized. Start from the original checkpoint.")
    if not objects or objects[0].get("version") != 1:
        raise ValueError(f"{path} has a format version that this command cannot read. {instead}")
    if any("value" in found or {"tensor", "dtype"} <= found.keys() for found in objects):
        raise ValueError(f"{path} holds hi values or dtypes that safetensors lacks. {instead}")
    return ["The output is a flat dict of the input's tensors, without its other leaves."]


def _choose(header: dict[str, Any], options: argparse.Namespace, notes: list[str]) -> set[str]:
    """The tensors to quantize. Every fault that their shapes show is raised before any work."""
    try:
        matched = list(filter(re.compile(options.select).search, header))
    except re.error as error:
        raise ValueError(
            f"--select {options.select} is not a regular expression: {error}."
        ) from None
    if not matched:
        raise ValueError(
            f"--select {options.select} matches none of the {len(header)} tensors, such as "
            f"{list(header)[:3]}. `hijax inspect {options.input}` lists them."
        )
    chosen, checked = set(), set()
    for name in matched:
        code, shape = header[name].get_dtype(), tuple(header[name].get_shape())
        if code not in _FLOATS or len(shape) < 2:
            reason = "it has fewer than two axes" if code in _FLOATS else f"its dtype is {code}"
            notes.append(f"Copied {name} unchanged: {reason}.")
            continue
        if shape not in checked:
            example = jax.ShapeDtypeStruct(shape, jnp.float32)
            jax.eval_shape(lambda x, n=name: hijax.materialize(_apply(n, x, options)), example)
        chosen.add(name)
        checked.add(shape)
    if not chosen:
        raise ValueError(
            f"--select {options.select} matches only tensors such as {matched[:3]}, and none has "
            "two or more axes and a floating-point dtype of 16 bits or more."
        )
    return chosen


def _read(file: Any, path: str, name: str) -> np.ndarray:
    code = file.get_slice(name).get_dtype()
    if code.startswith(("F4", "F6")):
        raise ValueError(f"{name} has the packed dtype {code}, so {path} is already quantized.")
    if code not in _FP8:
        return file.get_tensor(name)
    with open(path, "rb") as raw:
        entry = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))[name]
        start, stop = entry["data_offsets"]
        data = np.fromfile(raw, np.uint8, stop - start, offset=start)
    return data.view(_FP8[code]).reshape(entry["shape"])


def _apply(name: str, x: jax.Array, options: argparse.Namespace) -> Any:
    try:
        return hijax_qarray.quantize(
            x,
            options.format,
            axis=options.axis,
            group_size=options.group_size,
            symmetric=not options.asymmetric,
            calibration=options.calibration,
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot quantize {name}, of shape {list(x.shape)}: {error}") from None


def _quantize(name: str, array: np.ndarray, options: argparse.Namespace) -> tuple[Any, float]:
    x = jnp.asarray(array)
    q = _apply(name, x, options)
    return q, float(_relative_error(x, q))


@hijax.jit
def _relative_error(x: jax.Array, q: Any) -> jax.Array:
    exact, rounded = x.astype(jnp.float32), hijax.materialize(q).astype(jnp.float32)
    # Dividing by the largest value first keeps the squares within float32.
    largest = jnp.max(jnp.abs(exact), initial=0)
    norm = lambda y: jnp.sqrt(jnp.sum(jnp.square(y / largest)))
    return jnp.where(largest == 0, 0, norm(rounded - exact) / norm(exact))


def _table(rows: list[tuple[str, Any, float, int]]) -> list[str]:
    cells = [("tensor", "type", "error", "bytes before", "bytes after")]
    cells += [
        (name, str(jax.typeof(q)), f"{loss:.2%}", f"{before:,}", f"{hijax.nbytes(q):,}")
        for name, q, loss, before in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map("{:{}{}}".format, row, "<<>>>", widths)) for row in cells]


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
