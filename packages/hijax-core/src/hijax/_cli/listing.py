"""`hijax inspect`: the leaves of a checkpoint, from its header alone."""

import reprlib
from collections.abc import Iterator
from typing import Any

from hijax._cli.text import printable, table
from hijax._storage import container, contents, paths
from hijax._storage.contents import Omitted, StoredArray, StoredType, StoredValue


def render(path: str) -> str:
    with container.reading(path) as file:
        leaves = list(paths.leaves(contents.read(file)))
        total = sum(tensor.nbytes for tensor in file.tensors.values())
        kind = "plain safetensors" if file.metadata is None else "a hijax checkpoint"
    rows = [(paths.joined(at) if at else "(root)", *_describe(leaf)) for at, leaf in leaves]
    lines = table([("path", "type", "shape", "bytes"), *rows], right=[3])
    count = "1 leaf" if len(leaves) == 1 else f"{len(leaves):,} leaves"
    lines += ["", f"{count}, {total:,} bytes of data, in {kind}."]
    types = [leaf.type for _, leaf in leaves if isinstance(leaf, StoredValue)]
    if names := sorted(set(_type_names(types))):
        lines.append(printable(f"Loading it needs plugins with the types {', '.join(names)}."))
    return "\n".join(lines)


def _describe(leaf: Any) -> tuple[str, str, str]:
    match leaf:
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


def _type_names(params: Any) -> Iterator[str]:
    for _, leaf in paths.leaves(params):
        if isinstance(leaf, StoredType):
            yield leaf.name
            yield from _type_names(leaf.params)
