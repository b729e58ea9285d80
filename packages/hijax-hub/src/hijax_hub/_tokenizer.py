"""tokenizer.json, in its versions 1.0 and 2.0: what it does to text, whichever way it says so."""

import pathlib
from collections.abc import Iterator
from typing import Annotated, Literal

import pydantic

from hijax_hub._described import Described, Index, Section, either
from hijax_hub._files import read_json

FILE = "tokenizer.json"
SPACE = "▁"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# One thing that is done to text: its kind, and what sets it apart from others of that kind.
Action = tuple[str, ...]


class _Regex(Described):
    pattern: str


class _Pattern(Described):
    Regex: str | _Regex = ""
    String: str = ""


class _Step(Described):
    """A normalizer or a pre-tokenizer, or a sequence of them."""

    type: str
    steps: list["_Step"] = pydantic.Field(
        default_factory=list, validation_alias=either("normalizers", "pretokenizers")
    )
    pattern: _Pattern = pydantic.Field(default_factory=_Pattern)
    content: str = ""
    prepend: str = pydantic.Field("", validation_alias=either("prepend", "prepend_scheme"))
    replacement: str = SPACE
    behavior: str = "Isolated"
    invert: bool = False
    add_prefix_space: bool = True
    use_regex: bool = True
    individual_digits: bool = False

    def actions(self) -> Iterator[Action]:
        """Version 2.0 takes some steps apart, so these are the parts."""
        regex = (
            self.pattern.Regex
            if isinstance(self.pattern.Regex, str)
            else self.pattern.Regex.pattern
        )
        match self.type:
            case "Sequence":
                for step in self.steps:
                    yield from step.actions()
            case "ByteLevel":
                yield from [("Prepend", " ")] * self.add_prefix_space
                yield from [("Split", GPT2_WORDS)] * self.use_regex
            case "Metaspace":
                prepends = self.prepend != "never" if self.prepend else self.add_prefix_space
                yield from [("Prepend", self.replacement)] * prepends
                yield "Replace", " ", self.replacement
            case "Prepend":
                yield "Prepend", self.prepend
            case "Replace":
                yield "Replace", self.pattern.String or regex, self.content
            case "Split" if regex and self.behavior == "Isolated" and not self.invert:
                yield "Split", regex
            case "Split" if (self.pattern.String, self.behavior) == (SPACE, "MergedWithNext"):
                pass  # This is the half of Metaspace that keeps tokens within words.
            case "Digits" if self.individual_digits:
                yield ("Digits",)
            case "NFC":
                yield ("NFC",)
            case _:
                yield self.type, "of another kind"


class _Name(Described):
    id: str


class _Piece(Described):
    """A place in a template: the text, or tokens, which version 1.0 gives by a name."""

    SpecialToken: _Name | None = None
    ids: list[Index] | None = None


class _Ids(Described):
    ids: list[Index]


class _Processor(Described):
    type: Literal["Sequence", "ByteLevel", "TemplateProcessing"]
    processors: list["_Processor"] = pydantic.Field(default_factory=list)
    single: list[_Piece] = pydantic.Field(default_factory=list)
    special_tokens: dict[str, _Ids] = pydantic.Field(default_factory=dict)

    def ends(self) -> tuple[list[int], list[int]]:
        """The tokens that it puts before a text, and those after."""
        before: list[int] = []
        after: list[int] = []
        side = before
        for piece in self.single:
            if piece.SpecialToken is not None:
                side += self.special_tokens.get(piece.SpecialToken.id, _Ids(ids=[])).ids
            elif piece.ids is not None:
                side += piece.ids
            else:
                side = after
        for first, last in (processor.ends() for processor in self.processors):
            before, after = first + before, after + last
        return before, after


class Added(Described):
    id: Index
    content: str
    special: bool = False


class _Bpe(Described):
    type: Literal["BPE"] = "BPE"
    vocab: Annotated[dict[str, Index], pydantic.Field(min_length=1)]
    merges: list[str | Annotated[list[str], pydantic.Field(min_length=2, max_length=2)]]
    byte_fallback: bool = False
    byte_level: bool = False
    ignore_merges: bool = False
    unk_token: str | None = None
    continuing_subword_prefix: Literal[""] = ""
    end_of_word_suffix: Literal[""] = ""


class Tokenizer(Described):
    """A byte-pair encoding, which is the only kind that hijax-hub converts."""

    advice = 'Give llama.cpp\'s "tokenizer.ggml" keys in `metadata`.'

    model: _Bpe
    added_tokens: list[Added] = pydantic.Field(default_factory=list)
    normalizer: _Step | None = None
    piece_normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Processor | None = None

    def actions(self) -> list[Action]:
        stages = self.normalizer, self.piece_normalizer, self.pre_tokenizer
        return [action for stage in stages if stage for action in stage.actions()]

    def ends(self) -> tuple[list[int], list[int]]:
        return self.post_processor.ends() if self.post_processor else ([], [])


def read(folder: pathlib.Path) -> Tokenizer:
    return Tokenizer.read(Section(read_json(folder / FILE), str(folder / FILE)))
