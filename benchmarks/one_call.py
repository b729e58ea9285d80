"""`quantize_model` beside Qwix, on Tunix's Llama with the weights of SmolLM2-135M.

It prints the size of each result, and its KL divergence from the float32 model.
"""

import importlib
import pathlib
import sys

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

import hijax
from hijax_qarray import quantize_model

EXAMPLES = pathlib.Path(__file__).resolve().parents[1] / "docs" / "examples"
LENGTH = 512


def with_hijax(f, model, batch, format):
    return quantize_model(f, model, batch, format)


def with_qwix(f, model, batch, format):
    groups = {"int4": 32, "int8": None}[format]
    rule = qwix.QuantizationRule(module_path=".*", weight_qtype=format, tile_size=groups)
    return qwix.quantize_model(model, qwix.PtqProvider([rule]), *batch)


def with_hijax_and_a_float_embedding(f, model, batch, format):
    return quantize_model(f, model, batch, {"embedding": None, "": format})


def stored_bits(model):
    """JAX holds an int4 in a byte on a CPU. It counts as 4 bits here, as on an accelerator."""
    arrays = jax.tree.leaves(hijax.to_arrays(nnx.state(model, nnx.Param)))
    return sum(x.size * (4 if x.dtype == jnp.int4 else 8 * x.dtype.itemsize) for x in arrays)


def main():
    sys.path.insert(0, str(EXAMPLES))
    sampler = importlib.import_module("sampler")
    model, tokenizer = sampler.load()
    batch = sampler.inputs(tokenizer((EXAMPLES / "text.txt").read_text())["input_ids"][:LENGTH])
    run = nnx.jit(hijax.lift(lambda model: jax.nn.log_softmax(sampler.logits(model, batch))))
    exact, count = run(model), stored_bits(model) / 32
    for format in sys.argv[1:] or ("int4", "int8"):
        for convert in with_qwix, with_hijax_and_a_float_embedding, with_hijax:
            small = convert(sampler.logits, nnx.clone(model), batch, format)
            divergence = (jnp.exp(exact) * (exact - run(small))).sum(-1).mean()
            bits = stored_bits(small)
            print(
                f"{format} {convert.__name__.replace('_', ' ')}: {bits / 8e6:.0f} MB, "
                f"{bits / count:.2f} bits a weight, KL {divergence:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
