"""`hijax inspect`: the leaves of a checkpoint, from its header alone."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hijax._storage import container, contents, paths, readers
from hijax._storage.contents import Omitted, StoredArray, StoredType, StoredValue
from hijax._tables import format_table, printable
from hijax._types.base import HiType
from hijax.typing import Tree


def render(path: str) -> str:
    if (found := readers.ask(path)) is not None:
        rows = [(name, *_describe(entry)) for name, entry in found.entries.items()]
        total = sum(entry.nbytes for entry in found.entries.values())
        return "\n".join([*_metadata(found.metadata), *_listed(rows, total, found.description)])
    with container.reading(path) as file:
        leaves = list(paths.leaves(contents.read(file)))
        total = sum(tensor.nbytes for tensor in file.tensors.values())
    rows = [(paths.joined(at) if at else "(root)", *_describe(leaf)) for at, leaf in leaves]
    lines = _listed(rows, total, file.description)
    types = [leaf.type for _, leaf in leaves if isinstance(leaf, StoredValue)]
    if names := sorted(set(_type_names(types))):
        lines.append(printable(f"Loading it needs plugins with the types {', '.join(names)}."))
    return "\n".join(lines)


def _listed(rows: Sequence[Sequence[str]], total: int, kind: str) -> list[str]:
    lines = format_table([("path", "type", "shape", "bytes"), *rows], right=[3])
    count = "1 leaf" if len(rows) == 1 else f"{len(rows):,} leaves"
    return [*lines, "", printable(f"{count}, {total:,} bytes of data, in {kind}.")]


def _metadata(metadata: Mapping[str, Any]) -> list[str]:
    short = reprlib.Repr()
    short.maxstring, short.maxlevel = 60, 2
    rows = [(key, short.repr(value)) for key, value in metadata.items()]
    return [*format_table([("key", "value"), *rows]), ""] if rows else []


def _describe(leaf: object) -> tuple[str, str, str]:
    match leaf:
        case readers.Entry(ty):
            name = ty.str_short() if isinstance(ty, HiType) else str(ty.dtype)
            shape = str(list(ty.shape)) if hasattr(ty, "shape") else ""
            return (
                leaf.label or name.replace(shape.replace(" ", ""), "", 1),
                shape,
                f"{leaf.nbytes:,}",
            )
        case StoredArray():
            return leaf.dtype, str(list(leaf.shape)), f"{leaf.tensor.nbytes:,}"
        case StoredValue():
            size = sum(part.tensor.nbytes for part in leaf.components)
            shape = "" if leaf.shape is None else str(list(leaf.shape))
            return leaf.label.replace(shape.replace(" ", ""), "", 1), shape, f"{size:,}"
        case Omitted():
            return f"{leaf.label} (not stored)", "", ""
        case None:
            return "None", "", ""
    return f"{type(leaf).__name__} {reprlib.repr(leaf)}", "", ""


def _type_names(params: Tree) -> Iterator[str]:
    for _, leaf in paths.leaves(params):
        if isinstance(leaf, StoredType):
            yield leaf.name
            yield from _type_names(leaf.params)
