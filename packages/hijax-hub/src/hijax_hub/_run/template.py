"""A model's chat template. It is a program from a stranger's file, so it runs in Jinja's sandbox."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

Message = dict[str, str]


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks an answer for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    """Templates are written for Transformers, so they get the options and names that it provides."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        # Jinja's own filter escapes for HTML.
        environment.filters["tojson"] = lambda x, **how: json.dumps(
            x, **{"ensure_ascii": False} | how
        )
        now = lambda format: datetime.datetime.now().strftime(format)
        environment.globals |= {"raise_exception": _raise, "strftime_now": now}
        environment.globals |= {f"{role}_token": text for role, text in tokens.items()}
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            _refuse(error)

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation, up to where the model's next answer begins."""
        absent = {"tools": None, "documents": None}
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **absent)
        except Exception as error:  # A template can raise whatever Python can.
            _refuse(error)


def _refuse(error: Exception) -> NoReturn:
    raise ValueError(
        f"The model's chat template failed: {str(error).rstrip('.') or type(error).__name__}. With "
        "--raw, --prompt is given to the model as it is."
    ) from None
