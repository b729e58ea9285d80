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
        ("fc", {"use_dora": True}, "use_dora=True, and 'fc' has no magnitude"),
        ("fc", {"use_qalora": True}, "use_qalora=True.*merge_and_unload"),
        ("fc", {"something_new": 2}, "adapter_config.json has something_new=2"),
        ("fc", {"peft_type": "IA3"}, "'IA3'"),
        ("fc", {"init_lora_weights": "pissa"}, "changes the base model"),
        ("fc", {"r": 8}, "gives 'fc' rank 8"),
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


@pytest.mark.parametrize("flag", [False, True])
def test_each_layer_has_its_own_orientation_whatever_the_last_ones_was(adapter, normal, flag):
    tree = {
        "h.0.c_attn.weight": normal(8, 24),
        "h.0.c_proj.weight": normal(8, 8),
        "lm_head.weight": normal(8, 8),
    }
    a, b = normal(4, 8), normal(8, 4)
    path = adapter(
        pair("transformer.h.0.c_proj", a, b) | pair("lm_head", a, b), fan_in_fan_out=flag
    )
    found = load_adapters(path, tree)
    close(found["h.0.c_proj.weight"], tree["h.0.c_proj.weight"] + 4 * (b @ a).T)
    close(found["lm_head.weight"], tree["lm_head.weight"] + 4 * b @ a)
    tree["h.0.c_attn.weight"] = normal(24, 8)
    close(load_adapters(path, tree)["h.0.c_proj.weight"], tree["h.0.c_proj.weight"] + 4 * b @ a)


def test_an_orientation_that_nothing_shows_is_refused(adapter, normal):
    a, b = normal(4, 8), normal(8, 4)
    tree = dict.fromkeys(["c_proj.weight", "lm_head.weight"], normal(8, 8))
    with pytest.raises(ValueError, match="'c_proj' is square"):
        load_adapters(adapter(pair("c_proj", a, b) | pair("lm_head", a, b)), tree)
    with pytest.raises(ValueError, match=r"matrix of \[8, 8\], but the model's is \[8, 6\]"):
        load_adapters(adapter(pair("fc", a, b)), {"fc.weight": normal(8, 6)})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("model.language_model.", "language_model.model."),
        ("model.language_model.", "model."),
        ("", "model."),
        ("", "bert."),
    ],
)
def test_names_in_memory_fit_the_checkpoint_and_are_written_back(adapter, normal, theirs, ours):
    tensors = pair(f"{theirs}layers.0.q", normal(4, 8), normal(6, 4))
    tensors[f"{theirs}layers.0.LayerNorm.bias"] = normal(8)
    tree = {f"{ours}layers.0.q.weight": normal(6, 8), f"{ours}layers.0.LayerNorm.beta": normal(8)}
    found = load_adapters(path := adapter(tensors), tree)
    assert list(found) == list(tree)
    assert_array_equal(
        found[f"{ours}layers.0.LayerNorm.beta"], tensors[f"{theirs}layers.0.LayerNorm.bias"]
    )
    save_adapters(path / "again", found)
    assert stored(path / "again").keys() == stored(path).keys()


def stored(folder):
    return safetensors.numpy.load_file(folder / "adapter_model.safetensors")


def test_no_tensor_is_parked_under_a_name_that_no_model_reads(adapter, normal):
    tree, factors = {"fc.weight": normal(6, 8)}, pair("fc", normal(4, 8), normal(6, 4))
    with pytest.raises(ValueError, match="'model.norm.weight', and the tree has no such tensor"):
        load_adapters(adapter(factors | {"model.norm.weight": normal(8)}), tree)
    copies = {f"lm_head.{at}bias": normal(3) for at in ("", "original_module.")}
    found = load_adapters(adapter(factors | copies, modules_to_save=["lm_head"]), tree)
    assert list(found) == ["fc.weight", "lm_head.bias"]
    assert_array_equal(found["lm_head.bias"], copies["lm_head.bias"])
    twins = {f"{side}.layers.0.fc.weight": normal(6, 8) for side in ("encoder", "decoder")}
    with pytest.raises(ValueError, match="could be the tree's"):
        load_adapters(adapter(pair("layers.0.fc", normal(4, 8), normal(6, 4))), twins)


def test_a_resized_embedding_is_also_the_head_that_is_tied_to_it(adapter, normal):
    name, grown = "model.embed_tokens", normal(12, 8)
    tensors = {f"{name}.lora_embedding_A": normal(4, 12), f"{name}.lora_embedding_B": normal(8, 4)}
    base = {f"{name}.weight": normal(10, 8)}
    found = load_adapters(path := adapter(tensors | {f"{name}.base_layer.weight": grown}), base)
    assert_array_equal(found["lm_head.weight"], grown)
    save_adapters(path / "again", found)
    again = load_adapters(path / "again", base)
    jax.tree.map(assert_array_equal, *hijax.materialize((again, found)))
    with pytest.raises(ValueError, match="resizes only one of"):
        load_adapters(path, base | {"lm_head.weight": normal(10, 8)})


@pytest.mark.parametrize("is_whole", [False, True])
def test_what_was_trained_on_a_tied_embedding_reaches_the_head_too(tmp_path, normal, is_whole):
    name = "model.embed_tokens.weight"
    base = {name: normal(10, 8), "model.fc.weight": normal(8, 8)}
    tree = {key: lora(w, normal(len(w), 2), normal(2, 8)) for key, w in base.items()}
    tree |= {name: normal(10, 8)} if is_whole else {}
    save_adapters(tmp_path, tree, modules_to_save=["embed_tokens"] * is_whole)
    found = load_adapters(tmp_path, base)
    for key in (name, "lm_head.weight"):
        close(found[key], hijax.materialize(tree[name]))


def test_a_head_and_biases_are_saved_again_after_training(adapter, normal, tmp_path):
    base = {"fc.weight": normal(6, 8), "fc.bias": normal(6), "up.weight": normal(6, 8)}
    tensors = pair("fc", normal(4, 8), normal(6, 4)) | pair("up", normal(4, 8), normal(6, 4))
    tensors |= {"fc.base_layer.bias": normal(6), "up.lora_B.bias": normal(6)}
    path = adapter(
        tensors | {"score.weight": normal(2, 8)}, modules_to_save=["classifier", "score"]
    )
    trained = load_adapters(path, base)
    step = lambda x: x + 1 if isinstance(jax.typeof(x), hijax.ShapedArray) else x
    trained = hijax.jit(lambda tree: jax.tree.map(step, tree))(trained)
    hijax.save(tmp_path / "checkpoint", trained)
    assert hijax.load(tmp_path / "checkpoint").keys() == trained.keys()
    save_adapters(tmp_path / "again", trained)
    assert stored(tmp_path / "again").keys() == stored(path).keys()
    jax.tree.map(close, load_adapters(tmp_path / "again", base), hijax.materialize(trained))
    with pytest.raises(ValueError, match="holds '.*' whole.*would not be written"):
        save_adapters(tmp_path / "again", {"".join(key): x for key, x in trained.items()})


@pytest.mark.parametrize("kind", ["linear", "flipped", "embedding"])
def test_dora_keeps_its_base_quantized_and_is_written_back(adapter, normal, kind):
    name = "m.word_embeddings" if kind == "embedding" else "m.fc"
    q = quantize(normal(*(6, 8)[:: 1 if kind == "linear" else -1]), "int4", axis=-1, group_size=2)
    a, b, magnitude = normal(4, 8), normal(6, 4), normal(6)
    ends = "lora_embedding_A", "lora_embedding_B"
    tensors = (
        pair(name, a, b)
        if kind != "embedding"
        else dict(zip((f"{name}.{x}" for x in ends), (a, b)))
    )
    tensors[f"{name}.lora_magnitude_vector"] = magnitude
    path = adapter(tensors, use_dora=True, fan_in_fan_out=kind == "flipped")
    [w] = (tree := load_adapters(path, {f"{name}.weight": q})).values()

    turn = (lambda x: x) if kind == "linear" else np.transpose
    summed = turn(np.asarray(hijax.materialize(q))) + 4 * b @ a
    expected = turn(summed * (magnitude / np.linalg.norm(summed, axis=1))[:, None])
    x = normal(3, w.shape[1])
    products = lambda w: (x @ w.T, w[np.array([5, 1])] @ x.T)
    jax.tree.map(close, hijax.jit(hijax.lift(products, strict=True))(w), products(expected))
    assert jax.typeof(w.base.base) == jax.typeof(q)
    save_adapters(path / "again", tree)
    jax.tree.map(close, stored(path / "again"), stored(path))


def test_an_adapter_with_notes_that_an_earlier_release_wrote(adapter, normal):
    written = {
        "use_rslora": False,
        "rank_pattern": {},
        "alpha_pattern": {},
        "fan_in_fan_out": False,
    }
    written |= {"target_modules": ["fc"], "modules_to_save": None, "my_note": "first run"}
    path = adapter(pair("fc", normal(4, 8), normal(6, 4)), **written)
    tree = load_adapters(path, {"fc.weight": normal(6, 8)})
    with pytest.raises(ValueError, match="`config` has use_qalora=True"):
        save_adapters(path, tree, config={"use_qalora": True})


def test_learned_positions_are_an_embedding(tmp_path, normal):
    save_adapters(
        tmp_path, {"m.embed_positions.weight": lora(normal(6, 8), normal(6, 2), normal(2, 8))}
    )
    stored = safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    assert stored["base_model.model.m.embed_positions.lora_embedding_A"].shape == (2, 6)
