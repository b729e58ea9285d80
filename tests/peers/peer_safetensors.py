"""The makers of each safetensors scheme write what hijax reads, and read what it writes."""

import json

import bitsandbytes.functional as bnb
import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from numpy.testing import assert_allclose, assert_array_equal
from transformers.integrations import finegrained_fp8, mxfp4

import hijax
from hijax_hub import load_adapters, load_model, save_adapters, save_compressed_tensors
from hijax_qarray import quantize, quantize_tree
from hijax_rank1 import attach_adapters, init_adapters


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(192, 256)


@pytest.fixture
def check(tmp_path):
    """Write one layer's tensors, and compare hijax's reading with the makers' own."""

    def check(tensors, settings, expected, key="quantization_config"):
        tensors = {f"fc{name}": x.contiguous() for name, x in tensors.items()}
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({key: settings}))
        [w] = hijax.load(tmp_path).values()
        assert f"torch.{w.dtype}" == str(expected.dtype)
        assert_array_equal(hijax.materialize(w).astype("float32"), expected.float().numpy())
        assert hijax.nbytes(w) <= 1.05 * sum(x.nbytes for x in tensors.values())

    return check


def their_logits(model, tokens):
    with torch.no_grad():
        return model.eval()(torch.tensor(tokens[None])).logits[0].numpy()


@pytest.mark.parametrize(
    ("format", "args"),
    [
        *(("pack-quantized", {"num_bits": bits, "group_size": 64}) for bits in range(2, 9)),
        ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 3, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
        ("int-quantized", {"strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [64, 128]}),
        ("nvfp4-pack-quantized", "NVFP4A16"),
        ("mxfp4-pack-quantized", "MXFP4A16"),
        ("mxfp8-quantized", "MXFP8A16"),
    ],
)
def test_compressed_tensors_writes(check, weight, format, args):
    if isinstance(args, str):
        scheme = ct.preset_name_to_scheme(args, ["Linear"])
    else:
        scheme = ct.QuantizationScheme(targets=["Linear"], weights=ct.QuantizationArgs(**args))
    args, weight = scheme.weights, weight.bfloat16()
    height, width = args.block_structure or (1, args.group_size or 256)
    blocks = weight.reshape(-1, height, 256 // width, width)
    axes = (0, 1, 2, 3) if args.strategy == "tensor" else (1, 3)
    state = {"weight": weight}
    if format.startswith("nvfp4"):
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        blocks.amin(axes), blocks.amax(axes), args, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    settings = ct.QuantizationConfig(config_groups={"0": scheme}, format=format)
    expected = compressor.decompress(stored, scheme)["weight"]
    check({f".{k}": x for k, x in stored.items()}, settings.model_dump(mode="json"), expected)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"group_size": 32, "scale_dtype": "float16", "calibration": "signed"}),
        ("int4", {"group_size": 64, "symmetric": False}),
        ("int3", {"group_size": 64}),
        ("int8", {}),
        ("fp8_e4m3", {}),
        ("mxfp4", {}),
        ("mxfp8", {}),
    ],
)
def test_transformers_runs_our_compressed_tensors(tiny, logits, tokens, tmp_path, format, options):
    weights, config, _ = load_model(folder := tiny()[1])
    weights = quantize_tree(weights, format, select=r"self_attn\..*weight", axis=-1, **options)
    name = "model.layers.0.mlp.up_proj.weight"
    weights[name] = quantize(weights[name], "int8", axis=-1, group_size=128)
    save_compressed_tensors(tmp_path / "out", weights, source=folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    model.hf_quantizer.compressor.decompress_model(model)
    theirs = torch.nn.Module.float(model).state_dict()
    for name, w in weights.items():
        assert_array_equal(theirs[name], hijax.materialize(w))
    ours = logits(weights, config, tokens[:32])
    assert_allclose(their_logits(model, tokens[:32]), ours, atol=1e-3)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bitsandbytes_writes(check, weight, kind, nested, dtype):
    packed, state = bnb.quantize_4bit(
        weight.to(dtype),
        quant_type=kind,
        compress_statistics=nested,
        quant_storage=dtype if nested else torch.uint8,
    )
    tensors = {f".weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    expected = bnb.dequantize_4bit(packed, state)
    check({".weight": packed, **tensors}, {"quant_method": "bitsandbytes"}, expected)


def test_bitsandbytes_reads_our_nf4(weight):
    q = quantize(weight.numpy(), "nf4", axis=-1, group_size=64)
    stored = torch.tensor(np.asarray(q.qvalue)).reshape(-1, 1)
    scales = torch.tensor(np.asarray(q.scale)).reshape(-1)
    state = bnb.QuantState(scales, weight.shape, None, 64, "nf4", torch.float32)
    # It keeps the first code of a byte in the high bits.
    assert_array_equal(bnb.dequantize_4bit(stored << 4 | stored >> 4, state), hijax.materialize(q))


def test_a_folder_that_transformers_saved_with_bitsandbytes(tiny, logits, tokens, tmp_path):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny()[1], quantization_config=settings
    )
    model.save_pretrained(tmp_path / "out", max_shard_size="30MB")
    assert (tmp_path / "out" / "model.safetensors.index.json").exists()
    ours = logits(*load_model(tmp_path / "out")[:2], tokens[:32])
    assert_allclose(ours, their_logits(model.dequantize(torch.float32), tokens[:32]), atol=1e-3)


@pytest.mark.parametrize(
    ("mode", "bits", "group", "dtype"),
    [
        *(("affine", bits, 64, "float32") for bits in (2, 3, 4, 5, 6, 8)),
        ("affine", 4, 32, "float16"),
        ("affine", 4, 64, "bfloat16"),
        ("mxfp4", 4, 32, "bfloat16"),
        ("mxfp8", 8, 32, "bfloat16"),
        ("nvfp4", 4, 16, "bfloat16"),
    ],
)
def test_mlx_writes(check, weight, tmp_path, mode, bits, group, dtype):
    settings = {"mode": mode, "bits": bits, "group_size": group}
    parts = mx.quantize(mx.array(weight.numpy()).astype(getattr(mx, dtype)), **settings)
    # With 16-bit scales its CPU decoder rounds the product as well as the sum, and hijax does not.
    wide = [x.astype(mx.float32) if mode == "affine" else x for x in parts[1:]]
    dense = mx.dequantize(parts[0], *wide, **settings).astype(getattr(mx, dtype))
    tensors = dict(zip((".weight", ".scales", ".biases"), parts), dense=dense)
    mx.save_safetensors(tmp_path / "theirs.safetensors", tensors)
    tensors = safetensors.torch.load_file(tmp_path / "theirs.safetensors")
    check(tensors, settings, tensors.pop("dense"), "quantization")


def test_transformers_decodes_fp8_blocks_alike(check, weight):
    codes, scales = weight.to(torch.float8_e4m3fn), torch.rand(3, 2)
    expected = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)
    settings = {"quant_method": "fp8", "weight_block_size": [64, 128]}
    check({".weight": codes, ".weight_scale_inv": scales}, settings, expected)


def test_transformers_decodes_gpt_oss_alike(check, weight):
    blocks = torch.randint(0, 256, (2, 8, 3, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, (2, 8, 3), dtype=torch.uint8)
    expected = mxfp4.convert_moe_packed_tensors(blocks, scales).mT
    check({"_blocks": blocks, "_scales": scales}, {"quant_method": "mxfp4"}, expected)


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": "all-linear",
            "rank_pattern": {"v_proj": 16},
            "alpha_pattern": {"0.mlp.up_proj": 3},
        },
        {"target_modules": ["q_proj"], "use_rslora": True, "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "k_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["o_proj"], "lora_bias": True, "bias": "all"},
        {"target_modules": ["up_proj"], "lora_bias": True},
        {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True},
        {"target_modules": ["q_proj"], "init_lora_weights": "mica"},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {
            "target_modules": ["q_proj"],
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
        {"target_modules": ["q_proj"], "resized": True},
        {"target_modules": ["embed_tokens"], "resized": True},
        {"target_modules": ["lm_head"], "resized": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "resized": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "resized": True},
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_peft_writes_and_reads_it_back(tiny, logits, tokens, tmp_path, options, tied):
    base, folder = tiny(tie_word_embeddings=tied, attention_bias=True, vocab_size=64)
    options, tokens = dict(options), tokens[:32] % 64
    if resized := options.pop("resized", False):
        base.resize_token_embeddings(72, mean_resizing=False)
    settings = peft.LoraConfig(r=4, lora_alpha=16, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(base, settings)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.03 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=resized or "auto")
    expected = their_logits(model, tokens)
    weights, config, _ = load_model(folder)
    if resized and not tied and "q_proj" not in options["target_modules"]:
        # PEFT has saved only the one of the two matrices that it adapted.
        with pytest.raises(ValueError, match="resizes only one of"):
            load_adapters(tmp_path / "adapter", weights)
        return
    adapted = load_adapters(tmp_path / "adapter", weights)
    assert_allclose(logits(adapted, config, tokens), expected, atol=1e-3)

    save_adapters(tmp_path / "again", adapted)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if resized:
        base.resize_token_embeddings(72, mean_resizing=False)
    again = peft.PeftModel.from_pretrained(base, tmp_path / "again")
    assert_allclose(their_logits(again, tokens), expected, atol=1e-3)


def trained(tree, select, rank, scale):
    adapters = init_adapters(jax.random.key(rank), tree, select=select, rank=rank)
    noisy = lambda x: x + 0.03 * jax.random.normal(jax.random.key(1), x.shape)
    return attach_adapters(tree, jax.tree.map(noisy, adapters), scale=scale)


@pytest.mark.parametrize("tied", [False, True])
def test_peft_reads(tiny, logits, tokens, tmp_path, tied):
    model, folder = tiny(tie_word_embeddings=tied)
    weights, config, _ = load_model(folder)
    weights = trained(trained(weights, "[qv]_proj", 4, 2.0), "0.mlp.up_proj|embed_tokens", 6, 0.3)
    whole = "model.norm" if tied else "lm_head"
    weights[f"{whole}.weight"] *= jnp.float32(1.5)
    save_adapters(tmp_path / "adapter", weights, modules_to_save=[whole.removeprefix("model.")])
    theirs = their_logits(peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), tokens[:32])
    assert_allclose(theirs, logits(weights, config, tokens[:32]), atol=1e-3)


def test_peft_and_gpt2s_transposed_weights(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32)
    model = transformers.GPT2LMHeadModel(config)
    base = {name: jnp.array(x.numpy()) for name, x in model.transformer.state_dict().items()}
    ours = trained(base, r"(c_attn|c_proj)\.weight", 2, 0.5)
    save_adapters(tmp_path / "ours", ours, fan_in_fan_out=True, prefix="transformer.")
    model = peft.PeftModel.from_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    again = load_adapters(tmp_path / "theirs", base)
    for name, merged in model.merge_and_unload().transformer.state_dict().items():
        for tree in (ours, again):
            assert_allclose(hijax.materialize(tree[name]), merged, atol=1e-6)


@pytest.mark.parametrize("use_dora", [False, True])
def test_gpt2s_square_layers_beside_its_head(tmp_path, use_dora):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32)
    config.tie_word_embeddings = False
    model = transformers.GPT2LMHeadModel(config)
    base = {name: jnp.array(x.numpy()) for name, x in model.state_dict().items()}
    settings = peft.LoraConfig(target_modules=["attn.c_proj", "lm_head"], use_dora=use_dora)
    model = peft.get_peft_model(model, settings)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    ours = load_adapters(tmp_path, base)
    theirs = model.base_model.model.transformer.h[0].attn.c_proj.eval()
    name = "transformer.h.0.attn.c_proj.weight"
    assert_allclose(hijax.materialize(ours[name]), theirs(torch.eye(16)).detach(), atol=1e-6)


def test_an_adapter_of_a_model_that_transformers_renames(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    text = sizes | {"vocab_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(model, settings)).save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    ours = hijax.materialize(load_adapters(tmp_path / "adapter", hijax.load(tmp_path / "base")))
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-6), ours, hijax.load(tmp_path / "merged")
    )
