"""Prompts in, answers out. Only the model's text goes to the standard output."""

import argparse
import contextlib
import io
import itertools
import pathlib
import secrets
import statistics
import sys
import time
from collections.abc import Iterator

import jax
import platformdirs

import hijax
from hijax_hub._run import loading
from hijax_hub._run.budget import Budget, reference_manual
from hijax_hub._run.generation import Generator, Sampler
from hijax_hub._run.template import Message, Template


class ContextFull(ValueError):
    pass


def run(options: argparse.Namespace) -> int:
    _keep_compiled_code()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    prompt = sys.stdin.read() if options.prompt == "-" else options.prompt
    if options.raw and prompt is None:
        raise ValueError("--raw needs a --prompt to continue.")
    loaded = loading.load(options.model, options.adapter, _format_of(options), options.activations)
    conversation = Conversation(loaded, options)
    if prompt is None:
        _chat(conversation)
    else:
        conversation.answer(prompt)
        _say(conversation.summary())
    return 0


def _format_of(options: argparse.Namespace) -> str | Budget | None:
    if not (options.bits or options.size):
        if options.samples is not None:
            raise ValueError("--samples is the text for a budget. Give --bits or --size too.")
        return options.format
    file = options.samples and pathlib.Path(options.samples)
    samples = file.read_text("utf-8-sig", "replace") if file else reference_manual()
    return Budget(options.bits, options.size and round(options.size * 1e6), samples)


def _keep_compiled_code() -> None:
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = platformdirs.user_cache_path("hijax-hub", appauthor=False) / "jax"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _chat(conversation: "Conversation") -> None:
    prompt = ""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` editing and a history.
        _say("Type a message. /clear starts again, and Ctrl-D or Ctrl-C ends.")
        prompt = "> "
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            print(end="\n" if prompt else "")
            return
        if line == "/clear":
            conversation.clear()
        elif line:
            try:
                conversation.answer(line)
            except ContextFull as error:
                _say(f"{error} /clear starts again.")


class Conversation:
    def __init__(self, loaded: loading.Loaded, options: argparse.Namespace) -> None:
        self._loaded, self._most = loaded, options.max_tokens
        self._context = options.context or loaded.model.context
        if self._context > loaded.model.context:
            raise ValueError(f"The model's context is {loaded.model.context}. Lower --context.")
        usage, source = loaded.usage, None if options.raw else loaded.usage.templates.get("default")
        if source is None and (options.prompt is None or options.system is not None):
            raise ValueError(
                f"{options.model} has no chat template, so it can only continue a text. Give a "
                "--prompt and no --system, or use the model's Instruct version."
            )
        tokens = {role: loaded.text.token_of(number) or "" for role, number in usage.roles.items()}
        self._template = None if source is None else Template(source, tokens)
        self._opening = [] if options.system is None else [self._message("system", options.system)]
        self._messages = list(self._opening)
        given = {key: getattr(options, key) for key in ("temperature", "top_p", "top_k")}
        chosen = {
            key: x
            for each in (dict(usage.sampling), given)
            for key, x in each.items()
            if x is not None
        }
        # Asking for a cut-off is asking to sample.
        chosen.setdefault("temperature", float(any(x is not None for x in given.values())))
        seed = secrets.randbits(32) if options.seed is None else options.seed
        self._generator = Generator(loaded.model, loaded.weights, Sampler(**chosen, seed=seed))
        self._times: list[float] = []

    def _message(self, role: str, text: str) -> Message:
        return {"role": role, "content": self._loaded.text.quoted(text)}

    def clear(self) -> None:
        self._messages = list(self._opening)

    def answer(self, said: str) -> None:
        """Print the answer as it comes. A prompt that does not fit leaves the conversation as it was."""
        text, messages = self._loaded.text, [*self._messages, self._message("user", said)]
        if self._template is None:
            prompt = text.encode(said, with_ends=True)
        else:
            prompt = text.encode(self._template.render(messages), with_ends=False)
        self._check(prompt)
        room, pieces = self._context - len(prompt), []
        tokens = self._until_stop(self._generator.generate(prompt, count := min(self._most, room)))
        for piece in text.stream(tokens, after=prompt if self._template is None else ()):
            print(piece, end="", flush=True)
            pieces.append(piece)
        print(flush=True)
        self._messages = [*messages, self._message("assistant", "".join(pieces))]
        if len(self._times) == room:
            _say(f"The context of {self._context} tokens is full, so the answer ends here.")
        elif len(self._times) == count:
            _say(f"The answer has reached --max-tokens {count}.")

    def _check(self, prompt: list[int]) -> None:
        if not prompt:
            raise ValueError("The prompt is empty, and the model has no token to start from.")
        if len(prompt) >= self._context:
            raise ContextFull(
                f"The context of {self._context} tokens is full: the text so far has {len(prompt)}."
            )
        if max(prompt) >= self._loaded.vocabulary_size:
            raise ValueError(
                f"The tokenizer gives the token {max(prompt)}, and the embedding has only "
                f"{self._loaded.vocabulary_size} rows. Use the tokenizer that came with the weights."
            )

    def _until_stop(self, tokens: Iterator[int]) -> Iterator[int]:
        self._times = []
        for token in tokens:
            if token in self._loaded.usage.stops:
                return
            self._times.append(time.perf_counter())
            yield token

    def summary(self) -> str:
        weights, times = self._loaded.weights, self._times
        held, count = hijax.nbytes(weights), sum(w.size for w in weights.values())
        text = f"{count:,} weights held in {held:,} bytes, {8 * held / count:.2f} bits each"
        if gaps := [later - earlier for earlier, later in itertools.pairwise(times[:-1])]:
            text += f"; {1 / statistics.median(gaps):.1f} tokens a second"
        return text
