"""The hooks through which hijax finds this package."""

import pathlib
from typing import Any

import hijax
from hijax_hub import _folder, _permuted
from hijax_hub._gguf import reading


@hijax.hookimpl
def hijax_reader(path: str) -> hijax.Contents | None:
    location = pathlib.Path(path)
    if location.is_dir() or path.endswith(".index.json"):
        return _folder.read(location)
    return reading.read(location) if reading.is_gguf(location) else None


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {"hijax-hub/Permuted": _permuted.PermutedTy}


@hijax.hookimpl
def hijax_primitives() -> list[Any]:
    return [_permuted.product]


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_hub import _cases

    return _cases.CASES
