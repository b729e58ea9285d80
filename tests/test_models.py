"""Unmodified Flax Linen, Flax NNX and Equinox models on quantized weights."""

import inspect

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import import_nnx
from hijax_qarray import QArray, quantize_tree

TOKENS = np.array([[1, 5, 2, 7], [0, 3, 3, 9]])
every_width = pytest.mark.parametrize("format", ["int8", "int4"])


def close(actual, expected):
    got, want = (jax.tree.leaves(tree) for tree in (actual, expected))
    scale = max(np.abs(x).max() for x in want)
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4 * scale)


def flax_axis(path, leaf):
    return -1 if "embedding" in path else (0, 1) if "/out/" in path else 0


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(10, 16)
        x = nn.MultiHeadDotProductAttention(2)(embed(tokens))
        x = nn.Dropout(0.3, deterministic=False)(nn.BatchNorm(use_running_average=False)(x))
        return embed.attend(nn.Dense(16)(nn.gelu(nn.Dense(32)(x))))


@every_width
def test_linen(format):
    model, rngs = Linen(), {"dropout": jax.random.key(1)}
    variables = jax.jit(model.init)({"params": jax.random.key(0), **rngs}, TOKENS)
    quantized = quantize_tree(variables, format, select="kernel|embedding", axis=flax_axis)

    def run(apply, variables):
        def loss(variables):
            logits, state = apply(variables, TOKENS, rngs=rngs, mutable=["batch_stats"])
            return jnp.mean(logits**2), state

        return hijax.jit(jax.value_and_grad(loss, has_aux=True))(variables)

    close(
        run(hijax.lift(model.apply, strict=True), quantized),
        run(model.apply, hijax.materialize(quantized)),
    )


@pytest.mark.promotes
def test_linen_with_bfloat16_weights_and_float32_inputs():
    model, x = nn.Dense(4), jnp.linspace(-1, 1, 16).reshape(2, 8)
    kernel = (jnp.arange(32).reshape(8, 4).at[0].set(127) / 128).astype(jnp.bfloat16)
    variables = {"params": {"kernel": kernel, "bias": jnp.ones(4, jnp.bfloat16)}}
    quantized = quantize_tree(variables, select="kernel", axis=0)

    def run(apply, variables):
        loss = lambda variables, x: jnp.sum(apply(variables, x) ** 2)
        return hijax.jit(jax.value_and_grad(loss, (0, 1)))(variables, x)

    found = run(hijax.lift(model.apply, strict=True), quantized)
    assert found[1][0]["params"]["kernel"].dtype == jnp.bfloat16
    close(*(jax.tree.map(np.float32, tree) for tree in (found, run(model.apply, variables))))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_explain_names_the_line_that_called_a_librarys_model(wrap):
    variables = quantize_tree({"params": {"kernel": jnp.ones((8, 4))}}, select="kernel", axis=0)
    apply = wrap(nn.Dense(4, use_bias=False).apply)
    (step,), line = hijax.explain(apply, variables, jnp.ones(8)), inspect.currentframe().f_lineno
    assert step.source == f"{__file__}:{line}"


@pytest.fixture
def nnx():
    return import_nnx()


def nnx_pair(nnx, format):
    class NNX(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.embed = nnx.Embed(10, 16, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
            self.up, self.down = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 16, rngs=rngs)

        def __call__(self, tokens):
            x = self.dropout(self.norm(self.attention(self.embed(tokens))))
            return self.embed.attend(self.down(nnx.gelu(self.up(x))))

        def loss(self, tokens):
            return jnp.mean(self(tokens) ** 2)

    model = quantize_tree(NNX(), format, select="kernel$|embedding$", axis=flax_axis)
    return model, hijax.materialize(model)


def nnx_state(nnx, model):
    return nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount))


@every_width
def test_nnx_keeps_its_state(nnx, format):
    model, dense = nnx_pair(nnx, format)
    hijax.explain(model, TOKENS)
    outputs = [hijax.lift(model, strict=True)(TOKENS) for _ in range(2)]
    close(outputs, [dense(TOKENS), dense(TOKENS)])
    assert not np.allclose(*outputs)
    close(hijax.lift(model.loss)(TOKENS), dense.loss(TOKENS))
    close(nnx_state(nnx, model), nnx_state(nnx, dense))
    assert isinstance(model.up.kernel.get_value(), QArray)


@every_width
def test_nnx_under_its_own_transformations(nnx, format):
    model, dense = nnx_pair(nnx, format)
    found = nnx.jit(nnx.value_and_grad(hijax.lift(type(model).loss, strict=True)))(model, TOKENS)
    close(found, nnx.jit(nnx.value_and_grad(type(model).loss))(dense, TOKENS))
    close(nnx_state(nnx, model), nnx_state(nnx, dense))


class Equinox(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    mlp: eqx.nn.MLP

    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.embed = eqx.nn.Embedding(10, 16, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(2, 16, key=keys[1])
        self.norm, self.dropout = eqx.nn.BatchNorm(16, "rows", mode="batch"), eqx.nn.Dropout(0.3)
        self.mlp = eqx.nn.MLP(16, 10, 32, 1, key=keys[2])

    def __call__(self, tokens, state, key):
        x = jax.vmap(self.embed)(tokens)
        normalize = jax.vmap(self.norm, (0, None), (0, None), axis_name="rows")
        x, state = normalize(self.attention(x, x, x), state)
        return jax.vmap(self.mlp)(self.dropout(x, key=key)), state


@every_width
def test_equinox(format):
    model, state = eqx.nn.make_with_state(Equinox)()
    model = quantize_tree(
        model, format, select=lambda path, x: "weight" in path and x.ndim == 2, axis=-1
    )

    def run(wrap, model):
        params, rest = eqx.partition(
            model, lambda x: eqx.is_inexact_array(x) or isinstance(x, QArray)
        )

        def loss(params):
            logits, new_state = wrap(eqx.combine(params, rest))(TOKENS[0], state, jax.random.key(1))
            return jnp.mean(logits**2), new_state

        return hijax.jit(jax.value_and_grad(loss, has_aux=True))(params)

    close(
        run(lambda f: hijax.lift(f, strict=True), model), run(lambda f: f, hijax.materialize(model))
    )
