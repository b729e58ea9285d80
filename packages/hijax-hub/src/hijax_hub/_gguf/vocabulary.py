"""A `tokenizer.json` and the files around it as GGUF's metadata, and back.

GGUF has two kinds of byte-pair encoding. "gpt2" works on bytes and lists its merges. "llama" is
SentencePiece's, which works on characters, and scores each token in place of a list.
"""

import pathlib
import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple, NoReturn, Self

import numpy as np
import pydantic

from hijax_hub import _tokenizer, _usage
from hijax_hub._described import Described, Fault, Index, Section
from hijax_hub._files import Json
from hijax_hub._gguf import metadata as typed
from hijax_hub._tokenizer import SPACE, Action
from hijax_hub._usage import Sampling, Usage

PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
_ROLES |= {"mask": "mask"}
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "top_k": "top_k"}
# llama.cpp ends an answer at a token with one of these names, whatever the metadata says.
_STOPS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"}
_STOPS |= {"<end_of_turn>"}


def _words(digits: str) -> list[Action]:
    letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    return [("Split", rf"{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}")]


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARK, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_CASED = rf"{_MARK}{_UPPER}*{_LOWER}+|{_MARK}{_UPPER}+{_LOWER}*"


class _Cutting(NamedTuple):
    """How text is cut into words, and what llama.cpp takes to go with that."""

    actions: list[Action]
    ignore_merges: bool = False
    adds_start: bool = False


_CUTTINGS = {
    "gpt-2": _Cutting([("Split", _tokenizer.GPT2_WORDS)]),
    "smollm": _Cutting([("Digits",), ("Split", _tokenizer.GPT2_WORDS)]),
    "llama-bpe": _Cutting(_words(r"\p{N}{1,3}"), True, True),
    "smaug-bpe": _Cutting(_words(r"\p{N}{1,3}")),
    "qwen2": _Cutting(_words(r"\p{N}")),
    "tekken": _Cutting(
        [("Split", _CASED + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES)], True, True
    ),
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
_ALIASES |= {"pixtral": "tekken"}


def to_metadata(folder: pathlib.Path, size: int, given: Mapping[str, object]) -> Json:
    """The tokenizer in a folder, with `size` tokens. It is empty if `given` has its own."""
    if f"{PREFIX}model" in given:
        return {}
    if not (file := folder / _tokenizer.FILE).is_file():
        raise ValueError(f"{folder} has no tokenizer.json, which llama.cpp needs. Download it.")
    tokenizer = _tokenizer.read(folder)
    model = tokenizer.model
    is_byte = lambda token: model.byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", token)
    found = {n: (token, _BYTE if is_byte(token) else _NORMAL) for token, n in model.vocab.items()}
    for added in tokenizer.added_tokens:
        kind = _CONTROL if added.special else _USER_DEFINED
        is_unknown = model.byte_fallback and added.content == model.unk_token
        found[added.id] = added.content, _UNKNOWN if is_unknown else kind
    numbers = {token: n for n, (token, _) in found.items()}
    usage = _usage.of_folder(folder, numbers.get, size)
    before, after = tokenizer.ends()
    if (last := max(*found, *before, *after, 0)) >= size:
        raise ValueError(
            f"{file} has the token {last}, but vocab_size is {size}. Use the "
            "files that came with the weights."
        )
    tokens, kinds = zip(*(found.get(n, (f"[PAD{n}]", _UNUSED)) for n in range(size)))
    values: Json = {"tokens": tokens, "token_type": kinds}
    values |= _encoding(file, tokenizer, tokens, given.get(f"{PREFIX}pre"))
    values |= _special(file, usage, {"bos": before, "eos": after}, tokens)
    rest: Json = {
        f"general.sampling.{theirs}": float(value)
        if ours != "top_k"
        else np.int32(min(max(value, 0), size))
        for ours, theirs in _SAMPLING.items()
        if (value := getattr(usage.sampling, ours)) is not None
    }
    for name, template in usage.templates.items():
        rest[_TEMPLATE if name == "default" else f"{_TEMPLATE}.{name}"] = template
    rest["tokenizer.chat_templates"] = [name for name in usage.templates if name != "default"]
    return {PREFIX + key: value for key, value in values.items()} | rest


def _encoding(
    file: pathlib.Path, tokenizer: _tokenizer.Tokenizer, tokens: tuple[str, ...], pre: object
) -> Json:
    """How text becomes tokens. `pre` is the user's name for the pre-tokenizer, if any."""
    model, actions = tokenizer.model, tokenizer.actions()

    def refuse(action: Action) -> NoReturn:
        raise ValueError(
            f"{file} has a {action[0]} step in its normalizer or pre_tokenizer that GGUF cannot "
            f"describe, so llama.cpp would find other tokens. {tokenizer.advice}"
        )

    values: Json = {"normalizer.nfc": True} if (nfc := ("NFC",)) in actions else {}
    actions = [action for action in actions if action != nfc]
    pairs = [x.split(" ") if isinstance(x, str) else x for x in model.merges]
    if model.byte_fallback:
        for action in set(actions) - {("Prepend", SPACE), ("Replace", " ", SPACE)}:
            refuse(action)
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys(map("".join, pairs)))}
        scores = [-float(ranks.get(token, len(tokens))) for token in tokens]
        prefix = ("Prepend", SPACE) in actions
        return values | {"model": "llama", "scores": scores, "add_space_prefix": prefix}
    for action in actions:
        if action[0] not in ("Split", "Digits") and not (pre and tokenizer.normalizer is None):
            refuse(action)
    alike = (
        name for name, known in _CUTTINGS.items() if known[:2] == (actions, model.ignore_merges)
    )
    if not (pre := pre or next(alike, None)):
        raise ValueError(
            f"the pre_tokenizer of {file} is none of {', '.join(_CUTTINGS)}. Give llama.cpp's name "
            'for it, as in metadata={"tokenizer.ggml.pre": "gpt-4o"}.'
        )
    # A space parts the halves of a merge, so one inside a half is written as its byte's letter.
    merges = [" ".join(half.replace(" ", "Ġ") for half in pair) for pair in pairs]
    return values | {"model": "gpt2", "pre": pre, "merges": merges}


def _special(
    file: pathlib.Path, usage: Usage, ends: Mapping[str, list[int]], tokens: tuple[str, ...]
) -> Json:
    """The tokens with roles. GGUF can add only its "bos" before a text, and its "eos" after."""
    roles, values = dict(usage.roles), {}
    for role, added in ends.items():
        if len(added) > 1:
            raise ValueError(
                f"the post_processor of {file} adds {len(added)} tokens at one end of a text, and "
                f"llama.cpp adds one at most. {_tokenizer.Tokenizer.advice}"
            )
        roles |= {role: added[0]} if added else {}
        values[f"add_{role}_token"] = bool(added) or (usage.adds.get(role, False) and role in roles)
    others = [stop for stop in usage.stops if stop != roles.get("eos")]
    others.sort(key=lambda stop: tokens[stop] in _STOPS)
    if unnamed := [stop for stop in others[2:] if tokens[stop] not in _STOPS]:
        raise ValueError(
            f"its eos_token_id has the stop tokens {usage.stops}, and GGUF holds three, so llama.cpp "
            f"would run past {unnamed[0]}. Leave some out of config.json and generation_config.json."
        )
    ids = {_ROLES[role]: number for role, number in roles.items()} | dict(
        zip(("eot", "eom"), others)
    )
    return values | {f"{role}_token_id": number for role, number in ids.items()}


class Vocabulary(Described):
    """The keys under "tokenizer.ggml"."""

    model: str = "none"
    pre: str = ""
    tokens: list[str] = pydantic.Field(default_factory=list)
    token_type: list[int] | None = None
    scores: list[Annotated[float, pydantic.AllowInfNan()]] | None = None
    merges: list[str] | None = None
    bos_token_id: Index | None = None
    eos_token_id: Index | None = None
    eot_token_id: Index | None = None
    eom_token_id: Index | None = None
    unknown_token_id: int | None = None
    seperator_token_id: int | None = None
    padding_token_id: int | None = None
    mask_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    nfc: bool = pydantic.Field(False, validation_alias="normalizer.nfc")

    @classmethod
    def of(cls, metadata: Mapping[str, object]) -> Self:
        return cls.read(typed.section(metadata, PREFIX[:-1]))

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("token_type", "scores"):
            if (each := getattr(self, key)) is not None and len(each) != len(self.tokens):
                raise Fault(key, f"it needs an entry for each of {len(self.tokens)} tokens")
        for role in ("bos", "eos", "eot", "eom") if self.tokens else ():
            if (getattr(self, f"{role}_token_id") or 0) >= len(self.tokens):
                raise Fault(f"{role}_token_id", f"there are only {len(self.tokens)} tokens")
        return self

    @property
    def roles(self) -> dict[str, int]:
        # SentencePiece has these unless it is told otherwise.
        usual = {"unk": 0, "bos": 1, "eos": 2} if self.model == "llama" else {}
        given = {role: getattr(self, f"{name}_token_id") for role, name in _ROLES.items()}
        found = usual | {role: number for role, number in given.items() if number is not None}
        return {role: number for role, number in found.items() if 0 <= number < len(self.tokens)}

    @property
    def stops(self) -> list[int]:
        given = self.roles.get("eos", self.eos_token_id), self.eot_token_id, self.eom_token_id
        named = (n for n, token in enumerate(self.tokens) if token in _STOPS)
        return [number for number in dict.fromkeys((*given, *named)) if number is not None]


def to_usage(metadata: Mapping[str, object]) -> Usage:
    own = Vocabulary.of(metadata)
    templates = {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": value
        for key, value in metadata.items()
        if key.startswith(_TEMPLATE) and isinstance(value, str)
    }
    found = typed.section(metadata, "general.sampling")
    values = {ours: found.values.get(theirs) for ours, theirs in _SAMPLING.items()}
    sampling = Sampling.read(Section(values, found.file, found.at))
    return Usage(own.roles, own.stops, {}, templates, sampling)


def to_tokenizer(metadata: Mapping[str, object]) -> Json | None:
    """Undo `to_metadata`, or return None for a kind of tokenizer that it does not write."""
    own = Vocabulary.of(metadata)
    cutting = _CUTTINGS.get(_ALIASES.get(own.pre, own.pre))
    vocabulary = {token: n for n, token in enumerate(own.tokens)}
    normalizers: list[Json] = [{"type": "NFC"}] if own.nfc else []
    if own.model == "gpt2" and cutting and own.merges is not None:
        model, stages = _by_bytes(own.merges, cutting)
    elif own.model == "llama" and own.scores and "unk" in own.roles:
        model, stages = _by_characters(own, own.scores, vocabulary, normalizers)
    else:
        return None
    if normalizers:
        stages["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": n, "content": own.tokens[n], "special": kind != _USER_DEFINED, **flags}
        for n, kind in enumerate(own.token_type or ())
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    usually = own.model == "llama" or bool(cutting and cutting.adds_start)
    adds = {"bos": usually if own.add_bos_token is None else own.add_bos_token}
    adds["eos"] = own.add_eos_token
    if ends := {role: own.roles[role] for role in adds if adds[role] and role in own.roles}:
        stages["post_processor"] = _template(ends, own.tokens)
    model |= {"type": "BPE", "vocab": vocabulary}
    return {"version": "1.0", "added_tokens": added, "model": model, **stages}


def _by_bytes(merges: list[str], cutting: _Cutting) -> tuple[Json, Json]:
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": False,
    }
    steps = [
        split | {"pattern": {"Regex": action[1]}}
        if action[0] == "Split"
        else {"type": "Digits", "individual_digits": True}
        for action in cutting.actions
    ]
    stages = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, level]}}
    return {"merges": merges, "ignore_merges": cutting.ignore_merges}, stages | {"decoder": level}


def _by_characters(
    own: Vocabulary, scores: list[float], vocabulary: dict[str, int], normalizers: list[Json]
) -> tuple[Json, Json]:
    """The model and its decoder. What it does to spaces is added to `normalizers`."""
    best_first = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    halves = ([token[:n], token[n:]] for token in best_first for n in range(1, len(token)))
    model = {
        "merges": [pair for pair in halves if pair[0] in vocabulary and pair[1] in vocabulary],
        "byte_fallback": True,
        "fuse_unk": True,
        "unk_token": own.tokens[own.roles["unk"]],
    }
    replace = lambda old, new: {"type": "Replace", "pattern": {"String": old}, "content": new}
    decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.add_space_prefix:
        normalizers.append({"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    normalizers.append(replace(" ", SPACE))
    return model, {"decoder": {"type": "Sequence", "decoders": decoders}}


def _template(ends: Mapping[str, int], tokens: list[str]) -> Json:
    def around(text: str) -> list[Json]:
        pieces = {
            role: {"SpecialToken": {"id": tokens[n], "type_id": 0}} for role, n in ends.items()
        }
        middle = {"Sequence": {"id": text, "type_id": 0}}
        return list(filter(None, (pieces.get("bos"), middle, pieces.get("eos"))))

    named = {tokens[n]: {"id": tokens[n], "ids": [n], "tokens": [tokens[n]]} for n in ends.values()}
    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": named,
    }
