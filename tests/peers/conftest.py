"""Checks against other tools' own code. `nox -s peers` installs those tools and runs them."""

import importlib
import pathlib
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).resolve().parents[2] / "docs" / "examples"


@pytest.fixture(scope="session")
def example():
    """The module docs/examples/llama.py."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(EXAMPLES), *sys.path])
        return importlib.import_module("llama")


@pytest.fixture(scope="session")
def smol(example):
    """The folder of SmolLM2-135M-Instruct."""
    return example.fetch(example.DEFAULT)


@pytest.fixture(scope="session")
def text():
    return (EXAMPLES / "text.txt").read_text("utf-8-sig")


@pytest.fixture(scope="session")
def tokens(smol, text):
    import numpy as np
    import transformers

    return np.array(transformers.AutoTokenizer.from_pretrained(smol).encode(text), np.int32)


@pytest.fixture(scope="session")
def logits(example):
    """Runs the example's model under strict `lift`."""
    import numpy as np

    import hijax

    def run(model, weights, tokens):
        return hijax.lift(model, strict=True)(weights, tokens)[0]

    compiled = hijax.jit(run, static_argnums=0)
    return lambda weights, config, tokens: np.asarray(
        compiled(example.Llama.from_config(config), weights, tokens)
    )


@pytest.fixture
def tiny(smol, tmp_path):
    """Makes a small random model with SmolLM2's tokenizer, as a Transformers model and a folder."""
    import torch
    import transformers

    def make(kind="llama", **changes):
        sizes = {
            "pad_token_id": None,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
        }
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
        rest = {"vocab_size": 49152, "tie_word_embeddings": False, "max_position_embeddings": 512}
        config = transformers.AutoConfig.for_model(kind, **sizes | heads | rest | changes)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for parameter in model.parameters():
            parameter.data += 0.08 * torch.randn_like(parameter)
        model.save_pretrained(folder := tmp_path / kind)
        (folder / "tokenizer.json").write_bytes((smol / "tokenizer.json").read_bytes())
        return model, folder

    return make
