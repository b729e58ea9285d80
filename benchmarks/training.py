"""Train a small transformer with each low-precision recipe, beside float32 and Qwix.

It predicts the next byte of the Python Language Reference, as the running interpreter has it
(copyright the Python Software Foundation). Every fortieth part of the text is held out. For one seed,
all recipes start from the same weights and see the same batches.
"""

import argparse
import sys
from collections.abc import Callable
from importlib import metadata
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from timing import table

import hijax
from hijax.typing import Tree
from hijax_qarray import QuantizedOptimizer, quantize_tree, quantized_state

WIDTH, HEADS, LAYERS, VOCABULARY = 64, 4, 2, 128
BATCH, LENGTH, RATE = 16, 32, 1e-2
# The validation loss is measured after each round of this many steps.
ROUND = 50
# Each of our recipes must end this close to float32's validation loss.
TOLERANCE = 0.02
PROJECTIONS = "Block.*kernel"


def rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(LENGTH)[:, None, None] * 100.0 ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = nn.DenseGeneral((3, HEADS, WIDTH // HEADS), use_bias=False)(nn.RMSNorm()(x))
        q, k, v = jnp.unstack(qkv, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotated(q), rotated(k)) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e9))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        x += nn.Dense(WIDTH, use_bias=False)(mixed)
        hidden = nn.gelu(nn.Dense(4 * WIDTH, use_bias=False)(nn.RMSNorm()(x)))
        return x + nn.Dense(WIDTH, use_bias=False)(hidden)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(LAYERS):
            x = Block()(x)
        return nn.Dense(VOCABULARY, use_bias=False, name="head")(nn.RMSNorm()(x))


def loss(params: Tree, batch: jax.Array, model: Any = None, **options: Any) -> jax.Array:
    logits = (model or Transformer()).apply({"params": params}, batch[:, :-1], **options)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


class Recipe(NamedTuple):
    """The loss of parameters, a batch and a key; the optimizer; and the parameters that are held."""

    loss: Callable[[Tree, jax.Array, jax.Array], jax.Array] = lambda p, batch, key: loss(p, batch)
    optimizer: Callable[[Any, jax.Array], Any] = lambda adam, key: hijax.Optimizer(adam)
    held: Callable[[Tree], Tree] = lambda params: params


def narrow(params: Tree, format: str, gradients: str) -> Tree:
    options = {"activations": format, "gradients": gradients}
    return quantize_tree(params, format, select=PROJECTIONS, axis=0, **options)


def ours(format: str, gradients: str) -> Recipe:
    lifted = hijax.lift(loss, strict=True)
    return Recipe(lambda params, batch, key: lifted(narrow(params, format, gradients), batch))


def without_master() -> Recipe:
    def held(params: Tree) -> Tree:
        axis = lambda path, _: 0 if "head" in path else 1
        return quantize_tree(narrow(params, "int8", "int8"), select="head|embedding", axis=axis)

    return Recipe(
        lambda params, batch, key: hijax.lift(loss)(params, batch),
        lambda adam, key: QuantizedOptimizer(quantized_state(adam), key=key),
        held,
    )


def in_qwix(dtype: Any, gradients: Any) -> Recipe:
    rule = qwix.QtRule(
        module_path="Block.*Dense.*",
        weight_qtype=dtype,
        act_qtype=dtype,
        bwd_qtype=gradients,
        # It rounds only integers at random.
        bwd_stochastic_rounding="uniform" if gradients == jnp.int8 else None,
    )
    model = qwix.quantize_model(Transformer(), qwix.QtProvider([rule]))
    return Recipe(lambda p, batch, key: loss(p, batch, model, rngs={"stochastic_rounding": key}))


RECIPES = {
    "float32": Recipe(),
    "fp8": ours("fp8_e4m3", "fp8_e5m2"),
    "int8": ours("int8", "int8"),
    "mxfp8": ours("mxfp8", "mxfp8"),
    "8-bit state": Recipe(optimizer=lambda adam, key: hijax.Optimizer(quantized_state(adam))),
    "No master copy": without_master(),
    "Qwix fp8": in_qwix(jnp.float8_e4m3fn, jnp.float8_e5m2),
    "Qwix int8": in_qwix(jnp.int8, jnp.int8),
}


def texts() -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and windows of those that are held out."""
    # Some topics repeat others, which would put held-out text among the training text.
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    text = np.frombuffer("\n".join(paragraphs).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    size = 16 * (LENGTH + 1)
    parts = text[: len(text) // size * size].reshape(-1, size)
    return np.delete(parts, np.s_[::40], axis=0).ravel(), parts[::40].reshape(-1, LENGTH + 1)


class Result(NamedTuple):
    """Validation losses by seed and round, and the bytes that a run holds and that a step needs."""

    curves: np.ndarray
    bytes_a_weight: float
    temporary_bytes: int


first = jax.jit(lambda key: Transformer().init(key, jnp.zeros((1, LENGTH), int))["params"])
validate = hijax.jit(lambda params, windows: loss(hijax.materialize(params), windows))


def train(recipe: Recipe, seeds: int, steps: int) -> Result:
    text, held_out = texts()
    schedule = optax.warmup_cosine_decay_schedule(0, RATE, steps // 20, steps)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.99))

    def step(params: Tree, state: Tree, batch: jax.Array, count: jax.Array) -> tuple[Tree, Tree]:
        key = jax.random.key(count)
        grads = jax.grad(recipe.loss)(params, batch, key)
        return recipe.optimizer(adam, key).step(grads, state, params)

    curves, compiled = [], None
    for seed in range(seeds):
        random, key = np.random.default_rng(seed), jax.random.key(seed)
        params = hijax.jit(recipe.held)(floats := first(key))
        state, curve = recipe.optimizer(adam, jax.random.fold_in(key, steps)).init(params), []
        for n in range(steps):
            starts = random.integers(len(text) - LENGTH, size=(BATCH, 1))
            args = params, state, text[starts + np.arange(LENGTH + 1)], np.int32(seed * steps + n)
            compiled = compiled or hijax.jit(step).lower(*args).compile()
            params, state = compiled(*args)
            if (n + 1) % ROUND == 0:
                curve.append(float(validate(params, held_out)))
        curves.append(curve)
    weights = sum(x.size for x in jax.tree.leaves(floats))
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return Result(np.array(curves), hijax.nbytes((params, state)) / weights, temporary)


def excess(result: Result, reference: Result) -> np.ndarray:
    """How far each loss lies above float32's with the same seed, as a share of it."""
    return result.curves / reference.curves - 1


def report(results: dict[str, Result]) -> str:
    rows = []
    for name, result in results.items():
        last = excess(result, results["float32"])[:, -1]
        against = f"{last.mean():+.1%} ({last.min():+.1%} to {last.max():+.1%})"
        memory = f"{result.bytes_a_weight:.2f}", f"{result.temporary_bytes / 1e6:.1f}"
        rows.append(
            [name, f"{result.curves[:, -1].mean():.3f}", against * (name != "float32"), *memory]
        )
    header = ["Recipe", "Validation loss", "Against float32", "Bytes a weight", "Temporaries, MB"]
    return table(header, rows)


def draw(results: dict[str, Result], path: str) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, (losses, gaps) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    colours = "#222222", "#1f6fb2", "#d1661f", "#7b52ab", "#2a9d8f", "#c2185b", "#1f6fb2", "#d1661f"
    palette = dict(zip(RECIPES, colours, strict=True))
    for name, result in results.items():
        steps = ROUND * np.arange(1, result.curves.shape[1] + 1)
        style = {"color": palette[name], "linestyle": ":" if "Qwix" in name else "-"}
        losses.plot(steps, result.curves.mean(0), label=name, **style)
        gaps.plot(steps, 100 * excess(result, results["float32"]).mean(0), **style)
    losses.set(xlabel="Step", ylabel="Nats a byte", title="Validation loss, mean of the seeds")
    gaps.set(xlabel="Step", ylabel="Percent", title="Above float32")
    losses.legend()
    for panel in losses, gaps:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"some of: {', '.join(RECIPES)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--chart", help="where to save the curves")
    options = parser.parse_args()
    if unknown := set(options.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {unknown.pop()!r}. They are: {', '.join(RECIPES)}")
    if options.seeds < 1 or options.steps < ROUND or options.steps % ROUND:
        parser.error(f"give at least one seed, and a multiple of {ROUND} steps")
    results = {}
    for name in dict.fromkeys(["float32", *(options.recipes or RECIPES)]):
        results[name] = train(RECIPES[name], options.seeds, options.steps)
        print(f"{name}: {results[name].curves[:, -1].round(4)}", file=sys.stderr, flush=True)
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "qwix"))
    print(f"{versions}, on {jax.devices()[0].device_kind}\n")
    print(report(results))
    if options.chart:
        draw(results, options.chart)
    last = {name: excess(own, results["float32"])[:, -1].mean() for name, own in results.items()}
    if behind := [name for name in last if "Qwix" not in name and not last[name] < TOLERANCE]:
        sys.exit(f"More than {TOLERANCE:.0%} above float32: {', '.join(behind)}")


if __name__ == "__main__":
    main()
