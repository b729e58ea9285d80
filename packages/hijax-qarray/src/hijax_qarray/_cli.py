"""The `hijax-qarray` command, which quantizes the tensors of a checkpoint."""

import argparse
import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import hijax
import hijax_qarray
from hijax_qarray._calibration import blind
from hijax_qarray._calibration.budget import budgets
from hijax_qarray._codec.encoding import CALIBRATIONS
from hijax_qarray._codec.formats import FORMATS
from hijax_qarray._codec.recipes import Recipe

# Tensors that describe another's codes. Some names say so themselves, and the others do beside codes.
_OF_A_WEIGHT = re.compile(r"(weight|kernel|input|proj)_(\w+_)?(scales?|zero_points?)(_inv|_\d+)?$")
_BESIDE_CODES = re.compile(r"(^|[./_])(scales?|biases|zeros|absmax|affine)$")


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
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(report.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # The file is written, and nobody is left to tell. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hijax-qarray",
        description="Quantize the chosen tensors of a checkpoint, for hijax.load to read.",
    )
    add = parser.add_argument
    add("input", metavar="IN", help="a safetensors file, or anything else that hijax.load reads")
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
    either = parser.add_mutually_exclusive_group().add_argument
    either(
        "--format",
        choices=list(FORMATS),
        metavar="NAME",
        help=f"{', '.join(FORMATS)} (default: int8)",
    )
    either(
        "--bits",
        type=_positive,
        help="a budget: the most bits that the chosen tensors may average, scales included. With no "
        "model to run, each gets a format by its own error",
    )
    either("--size", type=_positive, metavar="MB", help="a budget of megabytes for all the tensors")
    add(
        "--group-size",
        type=int,
        metavar="N",
        help="values per scale (default: the whole axis, or with a budget 32)",
    )
    add("--asymmetric", action="store_true", help="give each scale a zero point")
    add(
        "--calibration",
        default="absmax",
        choices=CALIBRATIONS,
        help="mse searches for the scales with the least error, and signed puts each group's "
        "largest magnitude on the most negative code (default: absmax)",
    )
    add("--scale-dtype", choices=["float16", "bfloat16"], help="store the scales in 16 bits")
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


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _convert(options: argparse.Namespace) -> str:
    _check_paths(options.input, options.output)
    contents = hijax.read_contents(options.input)
    entries, notes = dict(sorted(contents.entries.items())), []
    if "hijax" in contents.metadata:
        notes.append("The output is a flat dict of the input's tensors, without its other leaves.")
    chosen = _choose(entries, options, notes)
    recipes = _within_budget(entries, chosen, options) if options.bits or options.size else {}
    tree, rows = {}, []
    for name, entry in tqdm(entries.items(), unit="tensor", leave=False, disable=None):
        value = entry.read()
        if name in chosen:
            tree[name], loss = _quantize(name, value, options, recipes.get(name))
            rows.append((name, tree[name], loss, entry.nbytes))
        elif (
            isinstance(value, np.ndarray)
            and jax.dtypes.canonicalize_dtype(value.dtype) == value.dtype
        ):
            tree[name] = jax.device_put(value).block_until_ready()
        else:
            tree[name] = value
    hijax.save(options.output, tree)
    before, after = sum(entry.nbytes for entry in entries.values()), hijax.nbytes(tree)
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


def _within_budget(
    entries: Mapping[str, hijax.Entry], chosen: set[str], options: argparse.Namespace
) -> dict[str, Recipe]:
    if options.asymmetric or options.calibration != "absmax":
        raise ValueError("A budget chooses the scales. Leave out --asymmetric and --calibration.")
    if options.axis is None:
        raise ValueError("A budget needs groups along the weights' input axis. Give it as --axis.")
    (budget,) = budgets(options.bits, options.size and round(options.size * 1e6))
    read = lambda name: jnp.asarray(entries[name].read())
    arrays = {name: functools.partial(read, name) for name in sorted(chosen)}
    rest = sum(entry.nbytes for name, entry in entries.items() if name not in chosen)
    group_size = options.group_size or 32
    layout = {"axis": options.axis, "group_size": group_size, "scale_dtype": options.scale_dtype}
    return blind.plan(arrays, budget, rest, layout)


def _check_paths(source: str, target: str) -> None:
    if not os.path.exists(source):
        raise ValueError(f"{source} is not a file or a folder. Give the path of a checkpoint.")
    if os.path.exists(target) and os.path.samefile(source, target):
        raise ValueError(
            "OUT is the same file as IN, and quantizing cannot be undone. Name another."
        )
    if os.path.isfile(target) and _may_be_part_of(source, target):
        raise ValueError(
            f"{target} may be a part of {source}. Name a new file, or remove that one."
        )
    if os.path.isdir(target):
        raise ValueError(f"{target} is a folder. Give the name of the file to write.")
    if not os.path.isdir(folder := os.path.dirname(target) or "."):
        raise ValueError(f"The folder {folder} does not exist. Create it first.")


def _may_be_part_of(source: str, target: str) -> bool:
    """Whether `target` lies beside the shards of a model that is kept in several files."""
    in_parts = source.endswith(".json") or re.search(r"-\d+-of-\d+\.gguf$", source)
    folder = source if os.path.isdir(source) else in_parts and (os.path.dirname(source) or ".")
    return bool(folder) and os.path.samefile(str(folder), os.path.dirname(target) or ".")


def _choose(
    entries: Mapping[str, hijax.Entry], options: argparse.Namespace, notes: list[str]
) -> set[str]:
    """The tensors to quantize. Every fault that their shapes show is raised before any work."""
    try:
        matched = list(filter(re.compile(options.select).search, entries))
    except re.error as error:
        raise ValueError(
            f"--select {options.select} is not a regular expression: {error}."
        ) from None
    if not matched:
        raise ValueError(
            f"--select {options.select} matches none of the {len(entries)} tensors, such as "
            f"{list(entries)[:3]}. `hijax inspect {options.input}` lists them."
        )
    chosen, checked = set(), set()
    with_codes = {_layer(name) for name, entry in entries.items() if _holds_codes(entry.type)}
    for name in matched:
        if reason := _reason_to_copy(name, entries[name].type, with_codes):
            notes.append(f"Copied {name} unchanged: {reason}.")
            continue
        shape = entries[name].type.shape
        if shape not in checked:
            example = jax.ShapeDtypeStruct(shape, jnp.float32)
            jax.eval_shape(lambda x, n=name: hijax.materialize(_apply(n, x, options)), example)
        chosen.add(name)
        checked.add(shape)
    if not chosen and any(
        isinstance(entries[name].type, hijax_qarray.QArrayTy) for name in matched
    ):
        raise ValueError(
            f"{options.input} is already quantized. Start from the original checkpoint."
        )
    if not chosen:
        raise ValueError(
            f"--select {options.select} matches only tensors such as {matched[:3]}, and none is "
            "a weight with two or more axes and a floating-point dtype of 16 bits or more."
        )
    return chosen


def _layer(name: str) -> str:
    return re.sub(r"[^./]*$", "", name)


def _holds_codes(ty: jax.ShapeDtypeStruct | hijax.HiType) -> bool:
    if not isinstance(ty, jax.ShapeDtypeStruct) or ty.ndim < 2:
        return False
    return jnp.issubdtype(ty.dtype, jnp.integer) or (_is_float(ty) and ty.dtype.itemsize == 1)


def _is_float(ty: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(ty.dtype, jnp.floating)


def _reason_to_copy(
    name: str, ty: jax.ShapeDtypeStruct | hijax.HiType, with_codes: set[str]
) -> str | None:
    if not isinstance(ty, jax.ShapeDtypeStruct):
        return f"it is already a {ty}"
    if not _is_float(ty) or ty.dtype.itemsize < 2:
        return f"its dtype is {_as_safetensors_writes(ty.dtype.name)}"
    if ty.ndim < 2:
        return "it has fewer than two axes"
    if _OF_A_WEIGHT.search(name) or (_BESIDE_CODES.search(name) and _layer(name) in with_codes):
        return "it holds the scales of another tensor"
    return None


def _as_safetensors_writes(dtype: str) -> str:
    return re.sub(r"^([uifc])[a-z]*(?=\d)", r"\1", dtype.removesuffix("fn")).upper()


def _apply(name: str, x: jax.Array, options: argparse.Namespace) -> Any:
    try:
        return hijax_qarray.quantize(
            x,
            options.format or "int8",
            axis=options.axis,
            group_size=options.group_size,
            symmetric=not options.asymmetric,
            calibration=options.calibration,
            scale_dtype=options.scale_dtype,
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot quantize {name}, of shape {list(x.shape)}: {error}") from None


def _quantize(
    name: str, array: np.ndarray, options: argparse.Namespace, recipe: Recipe | None
) -> tuple[Any, float]:
    x = jnp.asarray(array)
    q = _apply(name, x, options) if recipe is None else blind.rounded(x, recipe)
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
    return hijax.format_table(cells, right=[2, 3, 4])


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
