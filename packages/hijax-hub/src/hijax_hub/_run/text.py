"""Text to tokens and back, with either major version of `tokenizers`.

Transformers needs version 0, and may well be installed beside this package.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tokenizers

# A noncharacter, which no text has. Tokens do not reach across it.
_BREAK = "\uffff"


class Text:
    def __init__(self, source: str) -> None:
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(source)  # Its stubs are one version's.
            self._is_compiled = hasattr(tokenizer, "compile")
            self._tokenizer = tokenizer.compile() if self._is_compiled else tokenizer
        except Exception as error:  # The library raises no narrower class.
            raise ValueError(
                f"tokenizers {tokenizers.__version__} cannot read the model's tokenizer ({error}). "
                "Upgrade that package, or download tokenizer.json again."
            ) from None
        self._encode = self._tokenizer.encode
        if self._is_compiled:
            self._encode = functools.partial(self._encode, padding=None, truncation=None)
            added = self._tokenizer.added_tokens
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
            added = tokenizer.get_added_tokens_decoder()
        self.number_of: Callable[[str], int | None] = self._tokenizer.token_to_id
        self.token_of: Callable[[int], str | None] = self._tokenizer.id_to_token
        special = "|".join(re.escape(token.content) for token in added.values() if token.special)
        self._special = re.compile(special or "(?!)")

    def quoted(self, message: str) -> str:
        """A message in which the spelling of a special token stays text, and ends no turn."""
        return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], message)

    def encode(self, text: str, *, with_ends: bool) -> list[int]:
        """`with_ends` adds what the tokenizer puts around a text, as a template does for itself."""
        # Bytes of the command line that are no UTF-8 arrive as surrogates.
        pieces = text.encode(errors="replace").decode().split(_BREAK)
        encode = functools.partial(self._encode, add_special_tokens=with_ends and len(pieces) == 1)
        return [token for piece in pieces for token in encode(piece).ids]

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text as it comes. A character that takes several tokens waits for the last."""
        options: dict[str, Any] = {"ids": list(after) or None, "skip_special_tokens": True}
        if self._is_compiled:
            step = self._tokenizer.decode_stream(**options).step
        else:
            stream: Any = tokenizers.decoders.DecodeStream(**options)
            step = functools.partial(stream.step, self._tokenizer)
        # An embedding is often padded with rows that no token has.
        known = (token for token in tokens if self.token_of(token) is not None)
        return filter(None, map(step, known))
