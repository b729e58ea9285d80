"""Fine-tune LoRA adapters on a 4-bit distilgpt2, then save and reload them.

    python docs/examples/qlora.py [--steps 60] [--text FILE]

The default text is the Python language reference, which comes with Python.
"""

import argparse
import pathlib
import tempfile
from pydoc_data.topics import topics

import gpt2
import jax
import numpy as np
import optax
from tqdm import trange

import hijax
from hijax_rank1 import attach_adapters, init_adapters

WINDOW = 128
optimizer = optax.adam(2e-3)


def loss(adapters, base, tokens):
    logits, _ = hijax.lift(gpt2.model, strict=True)(attach_adapters(base, adapters), tokens[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


@hijax.jit
def train_step(adapters, state, base, tokens):
    value, grads = jax.value_and_grad(loss)(adapters, base, tokens)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(adapters, updates), state, value


def main():
    parser = argparse.ArgumentParser(description="Fine-tune LoRA adapters on a 4-bit distilgpt2.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--text", type=pathlib.Path, help="a UTF-8 file to learn from")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--output", type=pathlib.Path, help="where to keep the adapters")
    options = parser.parse_args()

    # The reference repeats some sections under several topics, and no window may be in both sets.
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    text = options.text.read_text("utf-8-sig") if options.text else "\n\n".join(paragraphs)
    ids = np.array(gpt2.read_tokenizer(options.model).encode(text).ids)
    if len(ids) < 10 * (WINDOW + 1):
        parser.error(f"the text has {len(ids)} tokens, and needs {10 * (WINDOW + 1)}")
    windows = ids[: len(ids) - len(ids) % (WINDOW + 1)].reshape(-1, WINDOW + 1)
    held_out, training = np.split(np.random.default_rng(0).permutation(windows), [8])

    dense = gpt2.read_params(gpt2.fetch(options.model, "model.safetensors"))
    base = gpt2.stacked(gpt2.quantized(dense, "nf4", group_size=64))
    adapters = init_adapters(jax.random.key(0), base, select=gpt2.BLOCK_MATRICES, rank=8)
    print(
        f"base: {hijax.nbytes(base) / 1e6:.0f} MB, adapters: {hijax.nbytes(adapters) / 1e6:.1f} MB"
    )

    compiled = hijax.jit(loss)
    held_out_loss = lambda adapters: np.mean([compiled(adapters, base, row) for row in held_out])
    before, state = held_out_loss(adapters), optimizer.init(adapters)
    print(f"held-out loss before training: {before:.3f}")
    for n in (progress := trange(options.steps, desc="training")):
        adapters, state, value = train_step(adapters, state, base, training[n % len(training)])
        progress.set_postfix(loss=f"{value:.2f}")
    print(f"held-out loss after training:  {(after := held_out_loss(adapters)):.3f}")

    with tempfile.TemporaryDirectory() as folder:
        hijax.save(path := options.output or pathlib.Path(folder, "adapters.safetensors"), adapters)
        print(f"held-out loss after reloading: {(reloaded := held_out_loss(hijax.load(path))):.3f}")
    if not reloaded == after < before:
        raise SystemExit("The loss should fall, and reloading should not change it.")


if __name__ == "__main__":
    main()
