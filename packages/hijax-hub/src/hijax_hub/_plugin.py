"""The hooks through which hijax finds this package."""

import pathlib
from typing import Any

import hijax
from hijax_hub import _arranged, _codebook, _permuted, _scaled


@hijax.hookimpl
def hijax_reader(path: str) -> hijax.Contents | None:
    # These import pydantic and gguf, which a program that reads no model should not wait for.
    from hijax_hub import _folder
    from hijax_hub._gguf import reading

    location = pathlib.Path(path)
    if location.is_dir() or path.endswith(".index.json"):
        return _folder.read(location)
    if reading.is_gguf(location):
        return reading.read(location)
    return _folder.read_file(location) if location.suffix == ".safetensors" else None


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {
        "hijax-hub/Arranged": _arranged.ArrangedTy,
        "hijax-hub/Codebook": _codebook.CodebookTy,
        "hijax-hub/Permuted": _permuted.PermutedTy,
        "hijax-hub/Scaled": _scaled.ScaledTy,
    }


@hijax.hookimpl
def hijax_primitives() -> list[Any]:
    return [_permuted.product]


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_hub import _cases

    return _cases.CASES
