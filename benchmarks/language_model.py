"""GPT-2: decoding speed, temporary memory, and accuracy beside Qwix."""

import pathlib
import statistics
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from timing import table

import hijax
from hijax_qarray import quantize

sys.path.append(str(pathlib.Path(__file__).parents[1] / "docs" / "examples"))
import gpt2

MODEL = "openai-community/gpt2"


def load() -> tuple[Any, np.ndarray]:
    tokenizer = gpt2.read_tokenizer(MODEL)
    tokens = np.array(tokenizer.encode(gpt2.TEXT.read_text()).ids, np.int32)[:2049]
    return gpt2.read_params(gpt2.fetch(MODEL, "model.safetensors")), tokens


def decoding() -> str:
    dense, tokens = load()
    models = {
        "float32": dense,
        "int8": gpt2.quantized(dense),
        "int4": gpt2.quantized(dense, "int4", group_size=32),
    }
    rounds = [
        {k: gpt2.generate(p, tokens[:16], 48)[1] for k, p in models.items()} for _ in range(5)
    ]
    rates = {name: statistics.median(found[name] for found in rounds) for name in models}
    rows = [[name, f"{rate:.0f}", f"{rate / rates['float32']:.2f}"] for name, rate in rates.items()]
    return table(["GPT-2 decoding", "Tokens a second", "Multiple of float32"], rows)


def temporary_bytes(params: Any, gradient: bool) -> int:
    """For 32 tokens. The gradient is of the position embedding, and so passes through every layer."""

    def total(positions: jax.Array, params: Any, tokens: jax.Array) -> jax.Array:
        logits, _ = hijax.lift(gpt2.model, strict=True)({**params, "wpe.weight": positions}, tokens)
        return jax.nn.logsumexp(logits, axis=1).sum()

    function = hijax.jit(jax.grad(total) if gradient else total)
    compiled = function.lower(params["wpe.weight"], params, jnp.arange(32)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def memory() -> str:
    dense, _ = load()
    small, rows = gpt2.quantized(dense), []
    for layout, arrange in ("scanned", gpt2.stacked), ("unrolled", lambda params: params):
        for gradient in False, True:
            sizes = [temporary_bytes(arrange(dense), gradient)]
            for kernels in True, False:
                with hijax.use_kernels(kernels):
                    sizes.append(temporary_bytes(arrange(small), gradient))
            rows.append(
                [
                    f"{layout}, {'gradient' if gradient else 'forward'}",
                    *(f"{n / 1e6:.1f}" for n in sizes),
                ]
            )
    return table(["GPT-2 temporaries, MB", "float32", "int8", "int8, XLA only"], rows)


def accuracy() -> str:
    dense, tokens = load()
    base, _ = gpt2.evaluate(gpt2.stacked(dense), tokens, "float32")
    rows = []
    for format, dtype, group in (
        ("int8", jnp.int8, None),
        ("int4", jnp.int4, 32),
        ("nf4", "nf4", 64),
    ):
        tiles = {0: group} if group else {}
        methods = {
            "Qwix": lambda w, d=dtype, t=tiles: qwix.dequantize(
                qwix.quantize(w, d, channelwise_axes=[1], tiled_axes=t)
            ),
            **{
                c: lambda w, f=format, g=group, c=c: hijax.materialize(
                    quantize(w, f, axis=0, group_size=g, calibration=c)
                )
                for c in ("absmax", "mse")
            },
        }
        for name, method in methods.items():
            errors: list[Any] = []

            def convert(path: str, w: jax.Array, method: Any = method, errors: Any = errors) -> Any:
                rounded = method(w)
                errors.append(jnp.linalg.norm(rounded - w) / jnp.linalg.norm(w))
                return rounded

            params = hijax.map_selected(convert, dense, gpt2.BLOCK_MATRICES)
            perplexity, _ = gpt2.evaluate(gpt2.stacked(params), tokens, f"{format} {name}")
            grouping = f"groups of {group}" if group else "per channel"
            rows.append(
                [
                    f"{format}, {grouping}",
                    name,
                    f"{np.mean(errors):.3%}",
                    f"{perplexity / base - 1:+.1%}",
                ]
            )
    note = f"{len(errors)} matrices, and {len(tokens) - 1:,} tokens on which float32 has perplexity {base:.2f}."
    return table(["Format", "Calibration", "Weight error", "Perplexity"], rows) + f"\n\n{note}"
