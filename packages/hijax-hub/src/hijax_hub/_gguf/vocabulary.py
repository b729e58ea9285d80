"""A `tokenizer.json` as GGUF's metadata, and back.

GGUF has two kinds of byte-pair encoding. "gpt2" works on bytes and lists its merges. "llama" is
SentencePiece's, which works on characters, and scores each token in place of a list.
"""

import pathlib
import re
from collections.abc import Mapping
from typing import Any

from hijax_hub._files import Json, read_json

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _bytes(use_regex: bool) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _split(digits: str) -> Json:
    pattern = {"Regex": _WORDS.replace("DIGITS", digits)}
    return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}


# How text is cut into words, by the name that llama.cpp has for each way.
_PRE_TOKENIZERS = {
    "gpt-2": [_bytes(True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _bytes(True)],
    "llama-bpe": [_split(r"\p{N}{1,3}"), _bytes(False)],
    "qwen2": [_split(r"\p{N}"), _bytes(False)],
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}


def to_metadata(folder: pathlib.Path, size: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """The tokenizer in a folder, with `size` tokens. It is empty if `given` has its own."""
    import gguf

    if "tokenizer.ggml.model" in given:
        return {}
    if not (folder / "tokenizer.json").is_file():
        raise ValueError(f"{folder} has no tokenizer.json, which llama.cpp needs. Download it.")
    tokenizer = read_json(folder / "tokenizer.json")
    model = tokenizer.get("model", {})
    if model.get("type") != "BPE":
        raise ValueError(
            f"its tokenizer is a {model.get('type')}, and only BPE can be converted. Give the "
            '"tokenizer.ggml" keys in `metadata`.'
        )
    by_character = bool(model.get("byte_fallback"))
    is_byte = lambda token: by_character and re.fullmatch("<0x[0-9A-F]{2}>", token)
    found = {
        n: (token, _BYTE if is_byte(token) else _NORMAL) for token, n in model["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", []):
        kind = _CONTROL if added["special"] else _USER_DEFINED
        is_unknown = by_character and added["content"] == model.get("unk_token")
        found[added["id"]] = added["content"], _UNKNOWN if is_unknown else kind
    if max(found) >= size:
        raise ValueError(f"its tokenizer has the token {max(found)}, but vocab_size is {size}.")
    tokens, kinds = zip(*(found.get(n, (f"[PAD{n}]", _UNUSED)) for n in range(size)))
    values: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    if by_character:
        merged = [x.replace(" ", "") if isinstance(x, str) else "".join(x) for x in model["merges"]]
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys(merged))}
        values |= {"model": "llama", "scores": [-float(ranks.get(x, size)) for x in tokens]}
        values["add_space_prefix"] = _adds_a_space(tokenizer)
    else:
        values |= {"model": "gpt2", "pre": given.get("tokenizer.ggml.pre") or _pre(tokenizer)}
    special = gguf.GGUFWriter(None, "llama")
    gguf.SpecialVocab(folder, load_merges=not by_character, n_vocab=size).add_to_gguf(special, True)
    rest = {key: x.value for key, x in special.kv_data[0].items() if key.startswith("tokenizer.")}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | rest


def _adds_a_space(tokenizer: Json) -> bool:
    first, second = (tokenizer.get(stage) or {} for stage in ("normalizer", "pre_tokenizer"))
    for step in *first.get("normalizers", [first]), *second.get("pretokenizers", [second]):
        scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space") else "never")
        if step.get("type") == "Prepend" or (step.get("type") == "Metaspace" and scheme != "never"):
            return True
    return False


def _pre(tokenizer: Json) -> str:
    found = tokenizer.get("pre_tokenizer") or {}
    steps = [{"use_regex": True} | step for step in found.get("pretokenizers", [found])]
    for name, known in _PRE_TOKENIZERS.items():
        if len(steps) == len(known) and all(a.items() <= b.items() for a, b in zip(known, steps)):
            return name
    raise ValueError(
        f"its pre-tokenizer is none of {', '.join(_PRE_TOKENIZERS)}. Give llama.cpp's name for it, "
        'as in metadata={"tokenizer.ggml.pre": "tekken"}.'
    )


def to_tokenizer(metadata: Mapping[str, Any]) -> Json | None:
    """Undo `to_metadata`, or return None for a kind of tokenizer that it does not write."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = own.get("tokens", [])
    kinds = own.get("token_type", [_NORMAL] * len(tokens))
    pre = _ALIASES.get(own.get("pre", ""), own.get("pre"))
    vocabulary = {token: n for n, token in enumerate(tokens)}
    if own.get("model") == "gpt2" and pre in _PRE_TOKENIZERS and "merges" in own:
        steps = [
            step | {"trim_offsets": True} if "use_regex" in step else step
            for step in _PRE_TOKENIZERS[pre]
        ]
        model = {"merges": own["merges"], "ignore_merges": pre == "llama-bpe"}
        stages = {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": steps[-1],
        }
    elif own.get("model") == "llama" and "scores" in own:
        model, stages = _sentencepiece(own, vocabulary)
    else:
        return None
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": n, "content": tokens[n], "special": bool(kind != _USER_DEFINED), **flags}
        for n, kind in enumerate(kinds)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    if own.get("add_bos_token", pre == "llama-bpe" or own["model"] == "llama"):
        start = int(own.get("bos_token_id", 1))
        stages["post_processor"] = _starting_with(tokens[start], start)
    model |= {"type": "BPE", "vocab": vocabulary}
    return {"version": "1.0", "added_tokens": added, "model": model, **stages}


def _sentencepiece(own: Mapping[str, Any], vocabulary: dict[str, int]) -> tuple[Json, Json]:
    best_first = sorted(vocabulary, key=lambda token: -own["scores"][vocabulary[token]])
    halves = ([token[:n], token[n:]] for token in best_first for n in range(1, len(token)))
    model = {
        "merges": [pair for pair in halves if pair[0] in vocabulary and pair[1] in vocabulary],
        "byte_fallback": True,
        "fuse_unk": True,
        "unk_token": own["tokens"][own.get("unknown_token_id", 0)],
    }
    replace = lambda old, new: {"type": "Replace", "pattern": {"String": old}, "content": new}
    normalizers = [replace(" ", "▁")]
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.get("add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return model, {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _starting_with(token: str, number: int) -> Json:
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }
