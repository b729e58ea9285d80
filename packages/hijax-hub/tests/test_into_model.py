"""A file's weights in a model that has names and shapes of its own, and back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import close, normal
from hijax_hub import Arranged, Permuted, from_model, into_model, save_gguf
from hijax_qarray import QArray, from_codes, quantize, quantize_model

pytestmark = pytest.mark.promotes
TOKENS = np.arange(6).reshape(2, 3) * 7
SHAPES = {"table": (48, 64), "q": (2, 64, 32), "o": (2, 32, 64), "mlp": (2, 64, 64), "gain": (64,)}
NAMES = {
    "table": "embed.weight",
    "(q|o)": r"\1_proj.weight",
    "mlp": ["mlp.0.weight", "mlp.1.weight"],
    "gain": "norm.weight",
}
MATRICES = "q_proj.weight", "o_proj.weight", "mlp.0.weight", "mlp.1.weight"


def theirs(p, tokens):
    x = jnp.tanh(jnp.einsum("btd,hdk->bthk", p["table"][tokens] * p["gain"], p["q"]) / 8)
    x = jnp.einsum("bthk,hkd->btd", x, p["o"])
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), x, p["mlp"])[0] @ p["table"].T


def as_filed(w, tokens):
    x = jnp.tanh((w["embed.weight"][tokens] * w["norm.weight"]) @ w["q_proj.weight"].T / 8)
    x = x @ w["o_proj.weight"].T
    for name in "mlp.0.weight", "mlp.1.weight":
        x = jnp.tanh(x @ w[name].T / 8)
    return x @ w["embed.weight"].T


def outline(dtype=jnp.float32):
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in SHAPES.items()}


def grouped(w):
    return quantize(w, "int4", group_size=32, scale_dtype="float16")


def scattered(w):
    return Permuted(grouped(w), jnp.arange(64) * 5 % 64)


def with_flat_scales(w):
    scales = quantize(w[:, :2].ravel(), group_size=16)
    return from_codes(np.arange(w.size).reshape(w.shape) % 13, scales, format="nf4", blocks=(1, 32))


def file(convert=jnp.asarray):
    weights = {name: convert(normal(64, 64, seed=n)) for n, name in enumerate(MATRICES)}
    return weights | {"embed.weight": grouped(normal(48, 64)), "norm.weight": normal(64)}


@pytest.mark.parametrize(
    ("convert", "kind"),
    [
        (jnp.asarray, jax.Array),
        (grouped, QArray),
        (scattered, Arranged),
        (with_flat_scales, Arranged),
    ],
)
def test_the_model_computes_what_the_file_means_and_gives_it_back(convert, kind):
    weights = file(convert)
    dense = jax.tree.map(hijax.materialize, weights)
    model = into_model(theirs, outline(), TOKENS, weights, NAMES)
    assert isinstance(model["q"], kind) and hijax.nbytes(model) == hijax.nbytes(weights)
    close(hijax.jit(hijax.lift(theirs, strict=True))(model, TOKENS), as_filed(dense, TOKENS))
    back = from_model(theirs, model, TOKENS, NAMES)
    assert jax.tree.map(jax.typeof, back) == jax.tree.map(jax.typeof, weights)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(hijax.materialize, back), dense)


def test_weights_take_the_models_dtype():
    model = into_model(theirs, outline(jnp.bfloat16), TOKENS, file(scattered), NAMES)
    assert {x.dtype.name for x in model.values()} == {"bfloat16"}
    assert isinstance(model["o"], Arranged)


def test_what_quantize_model_made_goes_into_gguf(tmp_path):
    dense = {name: normal(*shape, seed=n) for n, (name, shape) in enumerate(SHAPES.items())}
    dense["q"] = dense["q"].at[0, :32, 0].multiply(1e-6)  # A dead group, as trained weights have.
    model = quantize_model(theirs, dense, TOKENS, "int4")
    metadata = {"general.architecture": "own"}
    save_gguf(tmp_path / "m.gguf", from_model(theirs, model, TOKENS, NAMES), metadata=metadata)
    stored = hijax.load(tmp_path / "m.gguf")
    assert hijax.nbytes(stored) == hijax.nbytes(model)
    close(hijax.lift(as_filed)(stored, TOKENS), hijax.lift(theirs)(model, TOKENS))


@pytest.mark.parametrize(
    ("names", "weights", "message"),
    [
        (
            {"gain": "norm.wieght"},
            {},
            r"'norm.wieght', which `weights` lacks. It has \['norm.weight'",
        ),
        ({"gain": None}, {}, r"no place for \['norm.weight'\]"),
        ({"mlp": ["mlp.0.weight"]}, {}, "it has 1 names"),
        ({}, {"o_proj.weight": np.ones((32, 128), "f4")}, r"'o', which is .* needs \(64, 64\)"),
        ({}, {"mlp.0.weight": "quantized"}, "cannot be stacked"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(names, weights, message):
    weights = {k: grouped(normal(64, 64)) if isinstance(x, str) else x for k, x in weights.items()}
    with pytest.raises(ValueError, match=message):
        into_model(theirs, outline(), TOKENS, file() | weights, NAMES | names)


def test_an_array_with_no_name_is_refused():
    with pytest.raises(ValueError, match=r"matches the whole of \['gain', 'mlp', 'o', 'q'\]"):
        into_model(theirs, outline(), TOKENS, file(), {"table": "embed.weight", "gai": "x"})


def test_two_arrays_may_share_a_name_only_if_they_are_equal():
    f = lambda p, x: x @ p["a"] @ p["b"].T
    w, x = normal(32, 32), normal(1, 32)
    assert list(from_model(f, {"a": w.T, "b": w}, x, {"a|b": "w"})) == ["w"]
    with pytest.raises(ValueError, match="both named 'w', but they differ"):
        from_model(f, {"a": w, "b": w}, x, {"a|b": "w"})
