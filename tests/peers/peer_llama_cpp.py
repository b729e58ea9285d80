"""llama.cpp quantizes what hijax loads, and runs what hijax writes."""

import collections
import ctypes
import itertools
import json

import gguf
import jax
import llama_cpp
import numpy as np
import pytest
import tokenizers
import torch
from numpy.testing import assert_array_equal

import hijax
from hijax_hub import load_model, save_gguf
from hijax_qarray import quantize_tree

WINDOW = 512


def their_quantize(source, name, **options):
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
    for key, value in options.items():
        setattr(params, key, value)
    target = source.with_name(f"{name}.gguf")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params))
    return target


def their_model(path):
    # The binding has its own defaults for YaRN, and -1 asks for the file's.
    yarn = dict.fromkeys(("yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"), -1.0)
    options = {"n_threads": 1, "n_threads_batch": 1, "logits_all": True, "verbose": False}
    return llama_cpp.Llama(str(path), n_ctx=WINDOW, **options, **yarn)


def their_logits(path, tokens):
    (model := their_model(path)).eval(tokens.tolist())
    return model.scores[: len(tokens)].copy()


def divergence(reference, other):
    """The mean KL divergence of the next token, from logits."""
    p, q = (np.asarray(jax.nn.log_softmax(x)) for x in (reference, other))
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def check_tensors(path):
    """Every tensor equals the makers' decoder's, and takes little more memory than in the file."""
    tree, tensors = hijax.load(path), gguf.GGUFReader(path).tensors
    for t in tensors:
        assert_array_equal(hijax.materialize(tree[t.name]), gguf.dequantize(t.data, t.tensor_type))
        is_small = t.tensor_type.name.startswith(("IQ1", "IQ2", "IQ3", "TQ"))
        assert hijax.nbytes(tree[t.name]) <= (1.5 if is_small else 1.05) * t.n_bytes
    return collections.Counter(t.tensor_type.name for t in tensors)


@pytest.fixture(scope="module")
def dense(smol):
    weights, config, _ = load_model(smol)
    return {name: w.astype("float32") for name, w in weights.items()}, config


@pytest.fixture(scope="module")
def float_file(smol, dense, tmp_path_factory):
    save_gguf(path := tmp_path_factory.mktemp("gguf") / "F32.gguf", dense[0], source=smol)
    return path


def test_it_reads_our_tokenizer_and_our_floats(float_file, dense, logits, text, tokens):
    assert their_model(float_file).tokenize(text.encode()) == tokens.tolist()
    ours = logits(*dense, tokens[:WINDOW])
    found = divergence(ours, their_logits(float_file, tokens[:WINDOW]))
    print(f"\nfloat32, llama.cpp from hijax: KL {found:.1e}")
    assert found < 1e-4


def test_its_q4_k_m_gives_the_same_logits_here(float_file, dense, logits, text, tokens):
    types = check_tensors(path := their_quantize(float_file, "Q4_K_M"))
    weights, config, vocabulary = load_model(path)
    assert tokenizers.Tokenizer.from_str(vocabulary).encode(text).ids == tokens.tolist()
    ours, theirs = logits(weights, config, tokens[:WINDOW]), their_logits(path, tokens[:WINDOW])
    apart, loss = divergence(ours, theirs), divergence(logits(*dense, tokens[:WINDOW]), ours)
    same = np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))
    print(
        f"\nQ4_K_M {dict(types)}: KL {loss:.4f} from float32, {apart:.4f} apart, top-1 {same:.1%}"
    )
    # llama.cpp rounds its activations to 8 bits, which hijax does only when asked.
    assert apart < 0.01 and same > 0.9


@pytest.mark.parametrize("name", ["Q4_1", "Q5_1", "Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS"])
def test_its_other_types(tiny, name):
    _, folder = tiny()
    save_gguf(folder / "F32.gguf", hijax.load(folder), source=folder)
    path = their_quantize(folder / "F32.gguf", name, token_embedding_type=llama_cpp.GGML_TYPE_Q8_0)
    assert name.removesuffix("_M") in check_tensors(path)


@pytest.mark.parametrize(
    "name", ["IQ3_S", "IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ1_0"]
)
def test_its_smallest_types_run_and_are_written_back(tiny, logits, tokens, name):
    _, folder = tiny(num_hidden_layers=1, tie_word_embeddings=True)
    save_gguf(floats := folder / "F32.gguf", hijax.load(folder), source=folder)
    names = [t.name.encode() for t in gguf.GGUFReader(floats).tensors if len(t.shape) == 2]
    ones, entry = (ctypes.c_float * 256)(*[1] * 256), llama_cpp.llama_model_imatrix_data
    importance = (entry * (len(names) + 1))(*(entry(each, ones, 256) for each in names))
    options = {"token_embedding_type": llama_cpp.GGML_TYPE_Q8_0, "pure": True, "nthread": 1}
    path = their_quantize(floats, name, imatrix=importance, **options)
    assert name.replace("IQ2_M", "IQ2_S") in check_tensors(path)
    weights, config, _ = load_model(path)
    theirs = their_logits(path, tokens[:16])
    assert divergence(theirs, logits(weights, config, tokens[:16])) < 0.01
    save_gguf(again := folder / "again.gguf", weights, source=path)
    np.testing.assert_allclose(their_logits(again, tokens[:16]), theirs, atol=1e-4)


def test_it_generates_from_our_int4(smol, dense, example, logits, tokens, tmp_path):
    weights, config = example.quantized(dense[0], "int4"), dense[1]
    save_gguf(path := tmp_path / "ours.gguf", weights, source=smol)
    model = their_model(path)
    prompt = model.tokenize(b"The capital of France is")
    theirs = list(itertools.islice(model.generate(prompt, temp=0, repeat_penalty=1), 12))
    ours = list(example.generate(example.Llama.from_config(config), weights, prompt, 12))
    apart = divergence(
        logits(weights, config, tokens[:WINDOW]), their_logits(path, tokens[:WINDOW])
    )
    print(f"\nOur int4 in llama.cpp: {model.detokenize(theirs)!r}, KL {apart:.4f} apart")
    assert ours[:4] == theirs[:4] and apart < 0.01


def test_signed_int4_is_as_good_as_q4_0(float_file, dense, example, logits, tokens):
    """Only the projections are quantized, and one model runs both, with float32 activations."""
    weights, config = dense
    options = {"axis": -1, "group_size": 32, "scale_dtype": "float16", "calibration": "signed"}
    ours = quantize_tree(weights, "int4", select=example.PROJECTIONS, **options)
    theirs = load_model(their_quantize(float_file, "Q4_0", pure=True)).weights
    names = [name for name in weights if name.endswith("_proj.weight")]
    theirs = weights | {name: theirs[name] for name in names}
    assert {8 * hijax.nbytes(ours[name]) / weights[name].size for name in names} == {4.5}
    found = []
    for window in tokens[: 4 * WINDOW].reshape(4, WINDOW):
        reference = logits(weights, config, window)
        found.append([divergence(reference, logits(w, config, window)) for w in (ours, theirs)])
    signed, q4_0 = np.mean(found, axis=0)
    print(
        f"\nKL from float32: signed int4 {signed:.4f}, Q4_0 {q4_0:.4f}, ratio {signed / q4_0:.3f}"
    )
    assert signed <= 1.03 * q4_0


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
        ("mistral", {"head_dim": 32}),
        ("qwen2", {}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen2", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
        ("smollm3", {"num_hidden_layers": 4}),
    ],
)
def test_each_architecture_agrees_with_transformers(tiny, logits, tokens, kind, changes):
    model, folder = tiny(kind, **changes)
    with torch.no_grad():
        expected = model(torch.tensor(tokens[None, :96])).logits[0].numpy()
    save_gguf(path := folder / "F32.gguf", hijax.load(folder), source=folder)
    for source in (folder, path):
        found = logits(*load_model(source)[:2], tokens[:96])
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert divergence(expected, their_logits(path, tokens[:96])) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {}),
        ("ministral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    ],
)
def test_a_window_is_kept_here_and_refused_for_llama_cpp(tiny, logits, tokens, kind, changes):
    model, folder = tiny(kind, sliding_window=16, **changes)
    with torch.no_grad():
        expected = model(torch.tensor(tokens[None, :48])).logits[0].numpy()
    weights, config, _ = load_model(folder)
    np.testing.assert_allclose(logits(weights, config, tokens[:48]), expected, atol=1e-3)
    with pytest.raises(ValueError, match="would differ after 16 tokens"):
        save_gguf(folder / "F32.gguf", weights, source=folder)
    shorter = {f"{'qwen2' if kind == 'qwen2' else 'llama'}.context_length": 16}
    save_gguf(path := folder / "F32.gguf", weights, source=folder, metadata=shorter)
    theirs = their_logits(path, tokens[:48])
    # If llama.cpp learns of windows, the second half fails, and the refusal can go.
    assert divergence(expected[:16], theirs[:16]) < 1e-4 < divergence(expected[16:], theirs[16:])


@pytest.mark.parametrize("pre", ["smollm", "tekken", "llama-bpe", "qwen2"])
def test_tokens_stops_and_the_template_reach_it(tiny, smol, text, pre):
    _, folder = tiny(num_hidden_layers=1, tie_word_embeddings=True)
    settings = json.loads((smol / "tokenizer_config.json").read_text()) | {"add_eos_token": True}
    (folder / "chat_template.jinja").write_text(template := settings.pop("chat_template"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 11, 12]}')
    options = {"source": folder, "metadata": {"tokenizer.ggml.pre": pre}}
    save_gguf(path := folder / "F32.gguf", hijax.load(folder), **options)

    model, sample = their_model(path), text[:4000] + " McDonald's 12345 ÉTÉ/\n\n x"
    ours = tokenizers.Tokenizer.from_str(load_model(path).tokenizer).encode(sample).ids
    assert model.tokenize(sample.encode()) == ours and ours[-1] == 2
    vocabulary = llama_cpp.llama_model_get_vocab(model.model)
    assert all(llama_cpp.llama_vocab_is_eog(vocabulary, stop) for stop in (2, 11, 12))
    assert model.metadata["tokenizer.chat_template"] == template
