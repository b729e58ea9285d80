"""`hijax-hub run`, on a small random model."""

import io
import json
import pathlib
import re

import huggingface_hub
import jax
import numpy as np
import pytest
import tiny_llama
from numpy.testing import assert_allclose

import hijax
from hijax_hub import save_adapters, save_gguf
from hijax_hub._run import budget, conversation, download, generation, loading
from hijax_hub._run.cli import main
from hijax_hub._run.generation import Generator, Sampler
from hijax_hub._run.template import Template
from hijax_hub._run.text import Text
from hijax_hub.llama import Llama
from hijax_rank1 import lora

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ unk_token }}{% endfor %}a:"
TEXT = Text(tiny_llama.tokenizer(False))


def encode(text):
    return TEXT.encode(text, with_ends=False)


@pytest.fixture
def model(tmp_path):
    (folder := tiny_llama.write(tmp_path / "model")).joinpath("chat_template.jinja").write_text(
        TEMPLATE
    )
    (folder / "tokenizer_config.json").write_text('{"unk_token": "<unk>"}')
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, *encode("!")]}))
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(conversation, "_keep_compiled_code", lambda: None)

    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return main(["run", *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The prompts that the model gets. It answers each with "né!never"."""
    found = []

    def generate(self, prompt, count):
        found.append(prompt)
        yield from encode("né!never")[:count]

    monkeypatch.setattr(Generator, "generate", generate)
    return found


@pytest.mark.parametrize("as_gguf", [False, True])
def test_a_chat_follows_the_template_and_stops_at_every_stop(run, model, prompts, as_gguf):
    if as_gguf:
        save_gguf(model / "m.gguf", hijax.load(model), source=model)
    path, typed = model / "m.gguf" if as_gguf else model, "hi\n\n{{ 1 }}\n/clear\nho\n"
    assert run(path, "--format", "none", "--system", "be", typed=typed) == (0, "né\n" * 3, "")
    turns = "u:hi<unk>a:", "u:hi<unk>a:né<unk>u:{{ 1 }}<unk>a:", "u:ho<unk>a:"
    assert prompts == [encode(f"s:be<unk>{turn}") for turn in turns]


def test_a_special_token_that_the_user_spells_stays_text(run, model, prompts):
    run(model, "--format", "none", "-p", "-", typed="a<unk>b")
    assert prompts[0].count(0) == 1 and "".join(TEXT.stream(prompts[0])) == "u:a<unk>ba:"


def test_it_says_when_the_context_or_the_length_is_used_up(run, model, prompts):
    status, out, err = run(model, "--format", "none", "--context", 9, typed="hi\nho\n/clear\na\n")
    assert (status, out) == (0, "n\nné\n")
    assert err.count("context of 9 tokens is full") == 3 and "/clear starts again" in err
    assert "--max-tokens 1" in run(model, "--format", "none", "-p", "hi", "-n", 1)[2]
    assert run(model, "--format", "none", "-p", "x" * 64)[0] == 1


def test_an_interrupt_ends_it_without_a_traceback(run, model, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Generator, "generate", interrupted)
    assert run(model, "--format", "none", "-p", "hi") == (130, "", "\n")


def test_it_answers_as_the_dense_model_with_an_adapter_does(run, model, rng):
    weights = loading.quantized(hijax.load(model), "int4")
    name, factor = "model.layers.0.mlp.up_proj.weight", rng.normal(size=(64, 2)).astype("f4")
    weights[name] = lora(weights[name], factor, factor[:32].T)
    save_adapters(model / "adapter", weights)
    options = "--format", "int4", "--activations", "float", "--adapter", model / "adapter"
    status, out, err = run(model, *options, "--raw", "-p", "the cat", "-n", 4)

    tokens, dense = encode("the cat"), hijax.materialize(weights)
    logits = jax.jit(Llama.from_config(tiny_llama.CONFIG))
    for _ in range(4):
        padded = np.pad(tokens, (0, 16 - len(tokens)))
        tokens.append(int(logits(dense, padded)[0][len(tokens) - 1].argmax()))
    assert (status, out) == (0, "".join(TEXT.stream(tokens[-4:], after=tokens[:-4])) + "\n")
    assert out.strip() and "tokens a second" in err


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["-p", "a"], {"model_type": "gemma3"}, "model_type='gemma3'.*'llama', 'mistral'"),
        (["-p", "a"], {"num_hidden_layers": 2}, "lacks 'model.layers.1"),
        (["-p", "a", "--format", "int44"], {}, "Unknown format 'int44'"),
        (["-p", "a", "--format", "none", "--context", "65"], {}, "context is 64"),
        (["-p", "a", "--bits", "1.5"], {}, "cannot be met. The least is bits=2"),
        (["-p", "a", "--samples", "a.txt"], {}, "Give --bits or --size"),
        (["--format", "none"], {}, "no chat template"),
        (["-p", "", "--format", "none"], {}, "prompt is empty"),
    ],
)
def test_refusals_take_one_line(run, tmp_path, arguments, config, message):
    folder = tiny_llama.write(tmp_path)
    (folder / "config.json").write_text(json.dumps(tiny_llama.CONFIG | config))
    status, out, err = run(folder, *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert re.search(message, err)


def test_a_lone_file_of_weights_is_named(run, tmp_path):
    (file := tmp_path / "lone.safetensors").touch()
    assert "lone.safetensors is no GGUF file" in run(file, "-p", "Hello")[2]


def test_a_budget_is_calibrated_once_and_kept(run, model, prompts, monkeypatch, tmp_path):
    calls = []

    def calibrate(f, weights, batches, **options):
        calls.append(
            (jax.eval_shape(f, weights, batches[0]).shape[0], options["bits"], options["size"])
        )
        return loading.quantized(weights, "int4")

    monkeypatch.setattr(budget, "calibrate", calibrate)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
    (samples := tmp_path / "samples.txt").write_text("The river rose in the night. " * 20)
    first, second = (run(model, "--bits", 4.5, "-p", "hi") for _ in range(2))
    assert first[:2] == second[:2] == (0, "né\n")
    assert "Calibrated" in first[2] and "Calibrated" not in second[2]
    assert run(model, "--size", 0.5, "--samples", samples, "-p", "hi")[0] == 0
    assert calls == [(64, 4.5, None), (64, None, 500_000)]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4"])
def test_each_kind_of_format(model, format):
    weights = loading.load(str(model), None, format, "int8").weights
    assert weights["model.layers.0.self_attn.k_proj.weight"].format_name == format


def test_the_cache_lasts_between_turns_and_grows(monkeypatch):
    monkeypatch.setattr(generation, "CHUNK", 4)
    monkeypatch.setattr(generation, "LEAST_ROOM", 16)
    model, weights = Llama.from_config(tiny_llama.CONFIG), tiny_llama.weights()
    starts, fill = [], generation._fill
    monkeypatch.setattr(generation, "_fill", lambda *xs: starts.append(xs[-1]) or fill(*xs))
    generator, first = Generator(model, weights, Sampler()), [3, 1, 4, 1, 5, 9]
    second = [*first, *generator.generate(first, 4), 2, 6]
    edited = [3, 1, 7]
    for prompt, count in (second, 8), (edited, 2), (edited, 1), ([3], 2):
        tokens = [*prompt, *generator.generate(prompt, count)]
        logits = jax.jit(model)(weights, np.pad(tokens, (0, 20 - len(tokens))))[0]
        assert logits.argmax(axis=1)[len(prompt) - 1 : len(tokens) - 1].tolist() == tokens[-count:]
    assert starts == [0, 4, 9]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 4),
        ({"top_p": 0.75}, 3),
        ({"top_k": 2}, 2),
        ({"top_k": 3, "top_p": 0.75}, 2),
        ({"top_p": 0}, 1),
    ],
)
def test_sampling_draws_from_the_likeliest_in_proportion(options, kept):
    chances = np.array([0.2, 0.4, 0.1, 0.3], "f4")
    sampler = Sampler(temperature=2.0, seed=1, **options)
    draws = jax.vmap(lambda n: sampler(2 * np.log(chances)[None], n))(np.arange(4000))
    expected = np.where(chances >= np.sort(chances)[-kept], chances, 0)
    found = np.bincount(draws.ravel(), minlength=4) / 4000
    assert_allclose(found, expected / expected.sum(), rtol=0.15)


def test_the_models_sampling_gives_way_to_the_options(run, model, prompts, monkeypatch):
    made = []
    monkeypatch.setattr(conversation, "Sampler", lambda **options: made.append(options))
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 5, "top_p": 0.5}')
    run(model, "--format", "none", "-p", "a", "--top-p", 0.9, "--seed", 3)
    assert made == [{"temperature": 1.0, "top_k": 5, "top_p": 0.9, "seed": 3}]


def test_no_piece_of_text_is_half_a_character():
    assert list(TEXT.stream([*encode("a語"), 271, *encode("b")])) == ["a", "語", "b"]


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ messages.append(1) }}",
        "{% include 'config.json' %}",
        "{{ raise_exception('Roles must alternate.') }}",
        "{% if %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(ValueError, match="chat template failed"):
        Template(source, {}).render([])


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(ValueError, match=r"failed: Roles must alternate\. With --raw"):
        Template("{{ raise_exception('Roles must alternate.') }}", {}).render([])


def test_a_template_has_what_transformers_gives_it():
    source = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}"
    source += "{% break %}{% endfor %}{{ bos_token }}{{ strftime_now('%%') }}{{ tools is none }}"
    assert Template(source, {"bos": "<s>"}).render([{"é": "<"}, {}]) == '{"é": "<"}<s>%True'


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the Hub with a list of files, and notes which of them are downloaded."""
    files = []

    def snapshot(repository, tqdm_class, **patterns):
        for name in huggingface_hub.utils.filter_repo_objects(files, **patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return files


GGUF = ["config.json", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "m-IQ4_K_M.gguf"]
PARTS = [f"big/m-q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
FOLDER = ["chat_template.jinja", "config.json", "gptq_model-4bit.safetensors"]


@pytest.mark.parametrize(
    ("name", "files", "fetched", "chosen"),
    [
        ("o/m", [*FOLDER, "onnx/config.json", "consolidated.safetensors"], FOLDER, "."),
        ("o/m", GGUF + PARTS, GGUF[:2], GGUF[1]),
        ("o/m:Q8_0", GGUF + PARTS, PARTS, PARTS[0]),
        (f"o/m/{PARTS[1]}", GGUF + PARTS, PARTS, PARTS[0]),
    ],
)
def test_only_the_files_that_are_needed_are_downloaded(hub, tmp_path, name, files, fetched, chosen):
    hub += files
    assert download.model(name, pathlib.Path.exists) == tmp_path / chosen
    found = (file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*"))
    assert sorted(found) == fetched


def test_a_name_that_is_nowhere(run, hub):
    assert "There is no file or folder models/m.gguf" in run("models/m.gguf")[2]
    assert "o/m has no Q2_K file" in run("o/m:Q2_K")[2]
