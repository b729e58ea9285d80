"""How a model is to be talked to: its special tokens, stops, chat templates and sampling.

A folder spreads these over six files, which have moved between versions of Transformers.
"""

import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import pydantic

from hijax_hub._described import Described, Index, Section, refuse
from hijax_hub._files import read_json, read_text

ROLES = ("bos", "eos", "unk", "sep", "pad", "mask")
TEMPLATES = "additional_chat_templates"


class Sampling(Described):
    """None means that the model has no opinion."""

    temperature: Annotated[float, pydantic.Field(ge=0)] | None = None
    top_p: Annotated[float, pydantic.Field(ge=0, le=1)] | None = None
    top_k: int | None = None


@dataclasses.dataclass(frozen=True)
class Usage:
    """What a program needs, beside the tokenizer, to hold a conversation.

    Attributes:
        roles: The token for each of `ROLES` that the model has one for.
        stops: Every token that ends an answer, the "eos" first.
        adds: Whether "bos" goes before a text and "eos" after it, where that is stated.
        templates: The chat templates by name. The usual one is "default".
    """

    roles: dict[str, int]
    stops: list[int]
    adds: dict[str, bool]
    templates: dict[str, str]
    sampling: Sampling


class _Ids(Described):
    # Some configs have -1 for a token that the model lacks.
    bos_token_id: Literal[-1] | Index | None = None
    pad_token_id: Literal[-1] | Index | None = None
    eos_token_id: Index | list[Index] = pydantic.Field(default_factory=list)

    @property
    def stops(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]


class _Generation(_Ids, Sampling):
    do_sample: bool = False


class _Token(Described):
    content: str


class _Template(Described):
    name: str
    template: str


class _TokenizerConfig(Described):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    sep_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    mask_token: str | _Token | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | list[_Template] = pydantic.Field(default_factory=list)


def of_folder(
    folder: pathlib.Path, number_of: Callable[[str], int | None], size: int = 2**31
) -> Usage:
    """`number_of` looks up a token, and `size` is how many the model has."""

    def section(name: str) -> Section:
        file = folder / name
        return Section(read_json(file) if file.is_file() else {}, str(file))

    model = _Ids.read(section("config.json"))
    generation = _Generation.read(section("generation_config.json"))
    for name, ids in ("config.json", model), ("generation_config.json", generation):
        used: dict[str, Sequence[int | None]] = {
            "bos": [ids.bos_token_id],
            "pad": [ids.pad_token_id],
            "eos": ids.stops,
        }
        for role, numbers in used.items():
            if any((number or 0) >= size for number in numbers):
                refuse(section(name), f"{role}_token_id", f"the model has only {size} tokens")
    names = "tokenizer_config.json", "special_tokens_map.json", "chat_template.json"
    tokenizer = _TokenizerConfig.read(*map(section, names))

    stops = [*generation.stops, *model.stops]
    found = {"bos": model.bos_token_id, "pad": model.pad_token_id, "eos": next(iter(stops), None)}
    for role in ROLES:
        if (token := getattr(tokenizer, f"{role}_token")) is not None:
            number = number_of(token if isinstance(token, str) else token.content)
            found[role] = found.get(role) if number is None else number
    roles = {role: number for role, number in found.items() if number is not None and number >= 0}
    stops = [roles["eos"], *stops] if "eos" in roles else stops
    adds = {"bos": tokenizer.add_bos_token, "eos": tokenizer.add_eos_token}
    sampling = Sampling()
    if generation.do_sample:
        temperature = 1.0 if generation.temperature is None else generation.temperature
        sampling = Sampling(temperature=temperature, top_p=generation.top_p, top_k=generation.top_k)
    return Usage(
        roles,
        list(dict.fromkeys(stops)),
        {role: flag for role, flag in adds.items() if flag is not None},
        _templates(folder, tokenizer.chat_template),
        sampling,
    )


def _templates(folder: pathlib.Path, inline: str | list[_Template]) -> dict[str, str]:
    """Templates in files of their own take the place of those in a config, as in Transformers."""
    files = {file.stem: file for file in sorted((folder / TEMPLATES).glob("*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(file) for name, file in files.items()}
    if isinstance(inline, str):
        return {"default": inline}
    return {each.name: each.template for each in inline}
