"""The Llama example, on a small random model."""

import importlib
import pathlib
import sys

import jax
import numpy as np
import pytest
import tiny_llama

import hijax
from hijax_hub import load_model

EXAMPLES = pathlib.Path(__file__).resolve().parents[1] / "docs" / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("llama")


@pytest.fixture
def folder(tmp_path):
    return tiny_llama.write(tmp_path)


def test_the_cache_and_the_quantized_products_change_no_token(example, folder):
    weights, config, _ = load_model(folder)
    model, weights = example.Llama.from_config(config), example.quantized(weights, "int4")
    tokens = [5, 6, 7, *example.generate(model, weights, [5, 6, 7], 5)]
    logits, _ = jax.jit(model)(hijax.materialize(weights), np.array(tokens[:-1]))
    assert logits.argmax(axis=1)[2:].tolist() == tokens[3:]


def test_it_continues_the_prompt(example, folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["llama.py", str(folder), "--prompt", "the", "--tokens", "2"])
    example.main()
    text = capsys.readouterr().out
    assert text.startswith("the") and "18,016 weights, 8.63 bits each" in text
