"""The command's options, and how it ends."""

import argparse
import functools
import gc
import math
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

Number = TypeVar("Number", int, float)


def _between(kind: type[Number], least: float, most: float = math.inf) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not least <= (value := kind(text)) <= most or value == math.inf:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"it must be {bounds}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hijax-hub", description="Run other tools' models in JAX.")
    summary = "Answer a prompt, or chat, with a Llama, Mistral, Qwen2, Qwen3 or SmolLM."
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help=summary, description=summary)
    add = run.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a GGUF file, a folder, or on the Hugging Face Hub OWNER/NAME, OWNER/NAME:Q4_K_M or "
        "OWNER/NAME/FILE.gguf",
    )
    add("-p", "--prompt", metavar="TEXT", help="answer this and exit; - reads it from the input")
    style = run.add_mutually_exclusive_group().add_argument
    style("--system", metavar="TEXT", help="a system prompt")
    style("--raw", action="store_true", help="continue the prompt, with no chat template")

    add = run.add_argument_group("length").add_argument
    add = functools.partial(add, type=_between(int, 1), metavar="N")
    add("-n", "--max-tokens", "--tokens", default=1024, help="in one answer (default: 1024)")
    add("--context", help="tokens in the whole conversation (default: the model's limit)")

    add = run.add_argument_group("sampling", "The defaults are the model's own.").add_argument
    add("--temperature", type=_between(float, 0), metavar="T", help="0 takes the likeliest token")
    add("--top-p", type=_between(float, 0, 1), metavar="P", help="the probability to keep")
    add("--top-k", type=_between(int, 0), metavar="K", help="the tokens to keep; 0 keeps all")
    add("--seed", type=_between(int, 0, 2**32 - 1), metavar="N", help="makes a run repeatable")

    weights = run.add_argument_group("weights")
    add, either = weights.add_argument, weights.add_mutually_exclusive_group().add_argument
    add("--adapter", "--adapters", help="a PEFT adapter's folder, or its name on the Hub")
    either(
        "--format", help="what to quantize float weights to, such as int4, or none (default: int8)"
    )
    either(
        "--bits",
        type=_between(float, 1),
        help="calibrate float weights to at most this many bits each, such as 4.5. The first run "
        "takes minutes",
    )
    either("--size", type=_between(float, 1e-6), metavar="MB", help="or to this many megabytes")
    add("--samples", metavar="FILE", help="text to calibrate on (default: Python's own manual)")
    add(
        "--activations",
        choices=["int8", "float"],
        default="int8",
        help="int8 rounds them in each product, as llama.cpp does, and is faster (default: int8)",
    )
    return parser


@functools.cache
def _imported() -> Callable[[argparse.Namespace], int]:
    """JAX takes a second to import, which --help and a mistyped option should not wait for."""
    # Modules live until the end, and searching them for garbage would take half a second more.
    gc.disable()
    try:
        from hijax_hub._run.conversation import run
    finally:
        gc.freeze()
        gc.enable()
    return run


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _imported()(options)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (OSError, ValueError) as error:
        print(f"hijax-hub: {error}", file=sys.stderr)
        return 1
