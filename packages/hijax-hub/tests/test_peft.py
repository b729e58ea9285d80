"""PEFT's adapters."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_hub import load_adapters, save_adapters
from hijax_qarray import quantize
from hijax_rank1 import lora


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.normal(size=shape).astype("f4")


@pytest.fixture
def adapter(tmp_path):
    def write(tensors, **config):
        tensors = {f"base_model.model.{name}": x for name, x in tensors.items()}
        safetensors.numpy.save_file(tensors, tmp_path / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 16, **config}
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        return tmp_path

    return write


def pair(name, a, b):
    return {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}


def close(value, expected):
    assert_allclose(hijax.materialize(value), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "scales"),
    [({}, (4, 1)), ({"use_rslora": True}, (8, 4)), ({"alpha_pattern": {r"m\.q": 2}}, (0.5, 1))],
)
def test_each_layer_has_its_own_scale(adapter, normal, config, scales):
    tree = {
        "m.q.weight": quantize(normal(6, 8)),
        "m.v.weight": normal(6, 8),
        "m.k.weight": normal(6, 8),
    }
    factors = {"m.q": (normal(4, 8), normal(6, 4)), "m.v": (normal(16, 8), normal(6, 16))}
    tensors = pair("m.q", *factors["m.q"]) | pair("m.v", *factors["m.v"])
    adapted = load_adapters(adapter(tensors, rank_pattern={"v": 16}, **config), tree)
    for (name, (a, b)), scale in zip(factors.items(), scales):
        assert adapted[f"{name}.weight"].scale == scale
        close(adapted[f"{name}.weight"], hijax.materialize(tree[f"{name}.weight"]) + scale * b @ a)
    assert jax.typeof(adapted["m.q.weight"].base) == jax.typeof(tree["m.q.weight"])
    assert adapted["m.k.weight"] is tree["m.k.weight"]


def test_transposed_weights_under_shortened_names(adapter, normal):
    w, a, b = normal(8, 8), normal(4, 8), normal(8, 4)
    path = adapter(pair("transformer.h.0", a, b), fan_in_fan_out=True)
    close(load_adapters(path, {"h.0.weight": w})["h.0.weight"], w + 4 * (b @ a).T)


def test_an_embedding_is_adapted_without_the_output_layer_that_is_tied_to_it(adapter, normal):
    w, a, b = normal(10, 8), normal(4, 10), normal(8, 4)
    name = "model.embed_tokens"
    tensors = {f"{name}.lora_embedding_A": a, f"{name}.lora_embedding_B": b}
    adapted = load_adapters(adapter(tensors), {f"{name}.weight": w})
    close(adapted[f"{name}.weight"], w + 4 * (b @ a).T)
    assert adapted["lm_head.weight"] is w


def test_whole_modules_and_biases(adapter, normal):
    tree = {"fc.weight": normal(6, 8), "fc.bias": normal(6), "norm.weight": normal(8)}
    whole = {
        "fc.base_layer.bias": normal(6),
        "norm.weight": normal(8),
        "score.weight": normal(2, 8),
    }
    tensors = pair("fc", normal(4, 8), normal(6, 4)) | whole | {"fc.lora_B.bias": normal(6)}
    adapted = load_adapters(adapter(tensors, modules_to_save=["norm", "score"]), tree)
    close(adapted["fc.bias"], whole["fc.base_layer.bias"] + 4 * tensors["fc.lora_B.bias"])
    for name in ("norm.weight", "score.weight"):
        assert_array_equal(adapted[name], whole[name])


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("fc", {"use_dora": True}, "use_dora.*merge_and_unload"),
        ("fc", {"peft_type": "IA3"}, "'IA3'"),
        ("fc", {"init_lora_weights": "pissa"}, "changes the base model"),
        ("fc", {"r": 8}, "gives 'fc' rank 8"),
        ("fc", {"fan_in_fan_out": True}, r"matrix of \[8, 6\].*fan_in_fan_out"),
        ("other", {}, "adapts 'other.weight', and the tree has no such tensor"),
    ],
)
def test_adapters_that_do_not_fit(adapter, normal, name, config, message):
    path = adapter(pair(name, normal(4, 8), normal(6, 4)), **config)
    with pytest.raises(ValueError, match=f"Cannot load {path}: .*{message}"):
        load_adapters(path, {"fc.weight": normal(6, 8)})


def test_half_a_pair_and_a_missing_file(adapter, normal):
    path = adapter({"fc.lora_A.weight": normal(4, 8)})
    with pytest.raises(ValueError, match="'fc.lora_A.weight' is not one of a pair"):
        load_adapters(path, {"fc.weight": normal(6, 8)})
    (path / "adapter_model.safetensors").unlink()
    with pytest.raises(ValueError, match="no adapter_model.safetensors"):
        load_adapters(path, {})


@pytest.mark.parametrize("flipped", [False, True])
def test_saved_adapters_load_unchanged(normal, tmp_path, flipped):
    names = ["a.fc.weight", "fc.weight", "b.fc.weight", "wte.weight", "lm_head.weight"]
    base = {name: normal(6, 8) for name in names} | {"norm.weight": normal(8)}
    tree = {
        name: lora(base[name], normal(6, rank), normal(rank, 8), scale)
        for name, rank, scale in zip(names, (2, 3, 2, 2, 2), (0.5, 2.0, 0.5, 0.5, 1.0))
    } | {"norm.weight": normal(8)}
    save_adapters(tmp_path / "out", tree, fan_in_fan_out=flipped, modules_to_save=["norm"])
    stored = safetensors.numpy.load_file(tmp_path / "out/adapter_model.safetensors")
    assert stored["base_model.model.fc.lora_A.weight"].shape == (3, 6 if flipped else 8)
    found = load_adapters(tmp_path / "out", base)
    jax.tree.map(assert_array_equal, hijax.materialize(found), hijax.materialize(tree))


def test_what_peft_cannot_hold(tmp_path):
    stack = lora(jnp.ones((2, 3, 3)), jnp.ones((2, 3, 1)), jnp.ones((2, 1, 3)))
    with pytest.raises(ValueError, match="'fc.weight' is .*each layer its own entry"):
        save_adapters(tmp_path / "out", {"fc.weight": stack})
    with pytest.raises(ValueError, match="no LoRA values"):
        save_adapters(tmp_path / "out", {"fc.weight": jnp.ones((2, 2))})


@pytest.mark.parametrize("failing", range(4))
def test_replacing_an_adapter_never_mixes_old_and_new(tmp_path, monkeypatch, failing):
    def save(rank):
        save_adapters(
            tmp_path,
            {"fc.weight": lora(np.ones((2, 2), "f4"), jnp.ones((2, rank)), jnp.ones((rank, 2)))},
        )

    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    def replace(source, target):
        seen.append(files())
        if len(seen) == failing + 1:
            raise OSError(5, "Input/output error")
        return original(source, target)

    (tmp_path / "README.md").write_text("mine")
    save(1)
    before, seen, original = files(), [], pathlib.Path.replace
    monkeypatch.setattr(pathlib.Path, "replace", replace)
    with pytest.raises(OSError, match="nothing was saved or replaced"):
        save(2)
    assert files() == before and len(list(tmp_path.iterdir())) == 3
    save(2)
    assert files()["README.md"] == b"mine" and files() != before
    assert all(state in (before, files()) or "adapter_config.json" not in state for state in seen)


def test_a_prefix_and_more_settings_are_written(tmp_path, normal):
    tree = {"fc.weight": lora(normal(6, 8), normal(6, 2), normal(2, 8))}
    save_adapters(tmp_path, tree, prefix="transformer.", config={"revision": "main"})
    assert json.loads((tmp_path / "adapter_config.json").read_text())["revision"] == "main"
    names = safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    assert "base_model.model.transformer.fc.lora_A.weight" in names


@pytest.mark.parametrize(
    ("choice", "names"),
    [("none", []), ("lora_only", ["q.base_layer"]), ("all", ["k", "q.base_layer"])],
)
def test_biases_are_written_under_pefts_names(tmp_path, normal, choice, names):
    base = {"m.q.weight": normal(6, 8), "m.q.bias": normal(6), "m.k.bias": normal(6)}
    tree = {name: x + 1 for name, x in base.items()}
    tree["m.q.weight"] = lora(base["m.q.weight"], normal(6, 2), normal(2, 8))
    save_adapters(tmp_path, tree, config={"bias": choice})
    stored = safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    assert sorted(k for k in stored if "bias" in k) == [
        f"base_model.model.m.{n}.bias" for n in names
    ]
    assert_array_equal(load_adapters(tmp_path, base)["m.q.bias"], base["m.q.bias"] + bool(names))


def test_only_a_head_or_an_embedding_may_change_its_size(adapter, normal):
    tree = {"m.q.weight": normal(6, 8), "m.norm.weight": normal(8), "score.weight": normal(2, 8)}
    factors = pair("m.q", normal(4, 8), normal(6, 4))
    found = load_adapters(adapter(factors | {"score.weight": normal(5, 8)}), tree)
    assert found["score.weight"].shape == (5, 8)
    for name, value in ("m.norm.weight", normal(1)), ("score.weight", normal(2, 7)):
        with pytest.raises(ValueError, match=f"'{name}' is .* but the model's is"):
            load_adapters(adapter(factors | {name: value}), tree)


def test_learned_positions_are_an_embedding(tmp_path, normal):
    save_adapters(
        tmp_path, {"m.embed_positions.weight": lora(normal(6, 8), normal(6, 2), normal(2, 8))}
    )
    stored = safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    assert stored["base_model.model.m.embed_positions.lora_embedding_A"].shape == (2, 6)
