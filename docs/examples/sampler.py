"""Generate text with Tunix's own Llama and its own sampler, on 8-bit weights.

The sampler calls `jax.jit` itself, so there is no place to put `hijax.lift`. Without
`hijax.lifting()` it still runs, but builds each layer's dense weight at every step.
"""

import argparse
import contextlib
import time

import huggingface_hub
import jax.numpy as jnp
import transformers
from tunix.generate import sampler as tunix
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params

import hijax
from hijax_qarray import quantize_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load():
    folder = huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
    theirs = transformers.AutoConfig.from_pretrained(folder)
    config = llama.ModelConfig(
        num_layers=theirs.num_hidden_layers,
        vocab_size=theirs.vocab_size,
        embed_dim=theirs.hidden_size,
        hidden_dim=theirs.intermediate_size,
        num_heads=theirs.num_attention_heads,
        head_dim=theirs.head_dim,
        num_kv_heads=theirs.num_key_value_heads,
        rope_theta=theirs.rope_parameters["rope_theta"],
        norm_eps=theirs.rms_norm_eps,
        weight_tying=True,
    )
    model = params.create_model_from_safe_tensors(folder, config, dtype=jnp.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def inputs(tokens):
    """The model's arguments: tokens, their positions, no cache and a causal mask."""
    count = len(tokens)
    return jnp.array([tokens]), jnp.arange(count)[None], None, jnp.tri(count, dtype=bool)[None]


def logits(model, batch):
    return model(*batch)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=24)
    tokens = parser.parse_args().tokens

    model, tokenizer = load()
    model = quantize_model(logits, model, inputs([1, 2]), "int8")
    sizes = model.config.num_layers, model.config.num_kv_heads, model.config.head_dim
    sampler = tunix.Sampler(model, tokenizer, tunix.CacheConfig(32 + tokens, *sizes))

    for title, context in ("lifting", hijax.lifting), ("plain jit", contextlib.nullcontext):
        with context():
            for _ in range(2):  # The first call compiles.
                start = time.perf_counter()
                (text,) = sampler("The capital of France is", tokens, eos_tokens=[-1]).text
        print(f"{title}: {tokens / (time.perf_counter() - start):.1f} tokens a second: {text!r}")


if __name__ == "__main__":
    main()
