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


def stored_bits(model: nnx.Module) -> int:
    """JAX holds an int4 in a byte on a CPU. It counts as 4 bits here, as on an accelerator."""
    arrays = jax.tree.leaves(hijax.to_arrays(nnx.state(model, nnx.Param)))
    return sum(x.size * (4 if x.dtype == jnp.int4 else 8 * x.dtype.itemsize) for x in arrays)


def main() -> None:
    sys.path.insert(0, str(EXAMPLES))
    sampler = importlib.import_module("sampler")
    model, tokenizer = sampler.load()
    batch = sampler.inputs(tokenizer((EXAMPLES / "text.txt").read_text())["input_ids"][:LENGTH])
    run = nnx.jit(hijax.lift(lambda model: jax.nn.log_softmax(sampler.logits(model, batch))))
    exact, count = run(model), stored_bits(model) / 32

    def show(title: str, small: nnx.Module) -> None:
        divergence, bits = (
            (jnp.exp(exact) * (exact - run(small))).sum(-1).mean(),
            stored_bits(small),
        )
        print(
            f"{title}: {bits / 8e6:.0f} MB, {bits / count:.2f} bits a weight, KL {divergence:.4f}"
        )

    rule = qwix.QuantizationRule(module_path=".*", weight_qtype="int4", tile_size=32)
    show("Qwix", qwix.quantize_model(nnx.clone(model), qwix.PtqProvider([rule]), *batch))
    for format in "int4", {"embedding": "int8", "": "int4"}, {"embedding": None, "": "int4"}:
        show(f"hijax, {format}", quantize_model(sampler.logits, model, batch, format))


if __name__ == "__main__":
    main()
