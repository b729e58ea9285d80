"""Fine-tune a 4-bit Flax NNX transformer, save it, and resume from the file.

The model is ordinary NNX, with scan, remat, dropout and a tied embedding, and never mentions hijax.
It is tiny: it learns to count in threes in float32, and then in fives in 4 bits.
"""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import hijax
import hijax.nnx
from hijax_qarray import QArray, quantize_model

VOCABULARY, WIDTH, LAYERS, LENGTH = 32, 32, 2, 8


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        mask = nnx.make_causal_mask(x[..., 0])
        x = x + self.dropout(self.attention(self.norm1(x), mask=mask))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm2(x)))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = (nnx.Embed(VOCABULARY, WIDTH, rngs=rngs) for _ in range(2))
        self.head.embedding = self.embed.embedding
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), LAYERS))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        layers = nnx.scan(nnx.remat(Block.__call__), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return self.head.attend(self.norm(layers(self.blocks, self.embed(tokens))))


def loss(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@nnx.jit
def step(model, optimizer, tokens):
    value, grads = nnx.value_and_grad(hijax.lift(loss, strict=True))(model, tokens)
    optimizer.update(model, grads)
    return value


def train(model, optimizer, stride, steps):
    """Each batch depends only on the optimizer's step, so a resumed run sees the same ones."""
    losses = []
    for _ in range(steps):
        starts = np.random.default_rng(int(optimizer.step[...])).integers(VOCABULARY, size=(16, 1))
        tokens = (starts + stride * np.arange(LENGTH + 1)) % VOCABULARY
        losses.append(float(step(model, optimizer, jnp.asarray(tokens))))
    return losses


ADAM = optax.adam(1e-2)


def quantized(model):
    """The model in 4 bits, and an optimizer for it."""
    tokens = jnp.zeros((1, 8), jnp.int32)
    model = quantize_model(lambda model, tokens: model(tokens), model, tokens, "nf4")
    return model, hijax.nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def main():
    model = Transformer(nnx.Rngs(0))
    losses = train(model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), stride=3, steps=40)
    print(f"float32, counting in threes: loss {losses[0]:.3f} -> {losses[-1]:.3f}")

    model, optimizer = quantized(model)
    losses = train(model, optimizer, stride=5, steps=40)
    print(f"4 bits, counting in fives:   loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 10

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "run.safetensors")
        hijax.save(path, (model, optimizer))
        like = nnx.eval_shape(lambda: quantized(Transformer(nnx.Rngs(1))))
        restored, its_optimizer = hijax.load(path, like=like)

    continued = train(model, optimizer, stride=5, steps=10)
    resumed = train(restored, its_optimizer, stride=5, steps=10)
    print(f"10 more steps: loss {continued[-1]:.6f}, and {resumed[-1]:.6f} from the file")
    assert resumed == continued

    assert restored.head.embedding is restored.embed.embedding
    weights = [x for x in jax.tree.leaves(nnx.state(restored)) if isinstance(x, QArray)]
    assert [w.format_name for w in weights] == ["nf4"] * 7
    print(f"All {len(weights)} weights are still nf4, and the embedding is still tied.")


if __name__ == "__main__":
    main()
