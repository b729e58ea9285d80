"""Each safetensors scheme, against tensors that are packed here one Python integer at a time."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_hub import Permuted, save_compressed_tensors
from hijax_qarray import quantize

N, K = 72, 128
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")


def words(codes, bits):
    """Each row as one long integer, with its first code lowest, cut into 32-bit words."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = (sum(int(code) << bits * n for n, code in enumerate(row)) for row in codes)
    data = b"".join(number.to_bytes(size, "little") for number in numbers)
    return np.frombuffer(data, "<i4").reshape(len(codes), -1)


def layer(**tensors):
    return {f"fc.{name}": x for name, x in tensors.items()}


def check(path, expected):
    """The folder is one weight, which equals `expected` and is at most 5% larger than its file."""
    [(name, w)] = hijax.load(path).items()
    assert name == "fc.weight"
    assert_array_equal(hijax.materialize(w), expected, strict=True)
    data = (path / "model.safetensors").read_bytes()
    stored = len(data) - 8 - int.from_bytes(data[:8], "little")
    assert hijax.nbytes(w) <= 1.05 * stored
    return w


def gptq(rng, bits=4, group=32, zeros=None, scattered=False, less=1):
    codes = rng.integers(0, 2**bits, (N, K))
    zeros = np.broadcast_to(
        rng.integers(0, 2**bits, (N, K // group)) if zeros is None else zeros, (N, K // group)
    )
    scales = rng.normal(size=zeros.shape).astype("f2")
    groups = (rng.permutation(K) if scattered else np.arange(K)).astype("i4") // group
    tensors = layer(
        qweight=words(codes, bits).T,
        qzeros=words((zeros.T - less) % 2**bits, bits),
        scales=scales.T,
        g_idx=groups,
    )
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": scattered}
    return tensors, settings, (codes - zeros[:, groups]).astype("f2") * scales[:, groups]


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(rng, folder, in_pieces, bits):
    tensors, settings, expected = gptq(rng, bits)
    check(folder(tensors, settings), expected)


@pytest.mark.parametrize(("version", "value"), [("gptq", 0.5), ("gptq_v2", 1.0)])
def test_only_the_first_gptq_format_adds_one_to_its_zeros(folder, version, value):
    tensors = layer(
        qweight=words(np.full((8, 32), 9), 4).T,
        qzeros=words(np.full((1, 8), 7), 4),
        scales=np.full((1, 8), 0.5, "f2"),
    )
    settings = {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": version}
    check(folder(tensors, settings), np.full((8, 32), value, "f2"))


def test_gptqmodels_zeros_borrow_from_their_neighbours(rng, folder):
    tensors, settings, expected = gptq(rng, less=0)
    tensors["fc.qzeros"] = (tensors["fc.qzeros"].view("u4") - np.uint32(0x11111111)).view("i4")
    check(folder(tensors, settings | {"meta": {"quantizer": ["gptqmodel:5.0.0"]}}), expected)


def test_symmetric_gptq_keeps_no_zeros_and_settings_may_vary_by_layer(rng, folder):
    tensors, settings, expected = gptq(rng, zeros=8)
    settings |= {"bits": 8, "dynamic": {"-:head": {}, "+:f.": {"bits": 4}}}
    assert check(folder(tensors, settings), expected).symmetric


def test_scattered_groups_multiply_and_save_without_a_dense_weight(
    rng, folder, in_pieces, tmp_path
):
    tensors, settings, expected = gptq(rng, scattered=True)
    w = check(folder(tensors, settings), expected)
    assert isinstance(w, Permuted)
    x, dense = rng.normal(size=(3, K)).astype("f4"), expected.astype("f4")
    loss = lambda x, w: jnp.sum((x @ w.astype(x.dtype).T) ** 2)
    gradient = hijax.jit(jax.grad(hijax.lift(loss, strict=True)))(x, w)
    exact = jax.grad(loss)(x, dense)
    # The weight stands for float16, and a product may use its entries before they are rounded.
    assert_allclose(gradient, exact, atol=2**-10 * np.abs(exact).max())
    hijax.save(tmp_path / "saved", w)
    assert_array_equal(hijax.materialize(hijax.load(tmp_path / "saved")), expected)


def test_a_permuted_weight_is_cast_and_stepped_in_its_own_order(rng):
    order, w = rng.permutation(8), rng.normal(size=(2, 8)).astype("f4")
    permuted = Permuted(quantize(w[:, order], axis=-1), jnp.asarray(order))
    cast = hijax.lift(lambda w: w.astype("bfloat16"), strict=True)(permuted)
    assert isinstance(cast, Permuted)
    assert_array_equal(hijax.materialize(cast), hijax.materialize(permuted).astype("bfloat16"))
    moved = hijax.apply_tangent(permuted, jnp.asarray(w), -0.5)
    assert_allclose(hijax.materialize(moved), w / 2, atol=np.abs(w).max() / 127)


def test_scattered_groups_shard_by_rows_only(rng, folder):
    tensors, settings, expected = gptq(rng, scattered=True)
    path, mesh = folder(tensors, settings), jax.make_mesh((2,), ("x",))
    like = lambda spec: {
        "fc.weight": jax.ShapeDtypeStruct((N, K), "f2", sharding=jax.NamedSharding(mesh, spec))
    }
    w = hijax.load(path, like=like(jax.P("x")))["fc.weight"]
    assert w.base.qvalue.addressable_shards[0].data.shape[0] == N // 2
    with jax.set_mesh(mesh):
        column = hijax.jit(hijax.lift(lambda w, x: x @ w.T, strict=True))(
            w, jnp.eye(K, dtype="f2")[5]
        )
    assert_array_equal(column, expected[:, 5])
    with pytest.raises(ValueError, match="'fc.weight' cannot be sharded.*Shard its rows"):
        hijax.load(path, like=like(jax.P(None, "x")))


def test_awq(rng, folder, in_pieces):
    codes, zeros = rng.integers(0, 16, (K, N)), rng.integers(0, 16, (2, N))
    scales = rng.normal(size=zeros.shape).astype("f2")
    order = (np.arange(0, N, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    tensors = layer(
        qweight=words(codes[:, order], 4), qzeros=words(zeros[:, order], 4), scales=scales
    )
    expected = (codes - zeros.repeat(64, 0)).astype("f2") * scales.repeat(64, 0)
    check(
        folder(tensors, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}),
        expected.T,
    )


def test_the_order_of_an_awq_word_with_the_older_settings_file(folder):
    tensors = layer(
        qweight=np.full((32, 1), 0x76543210, "i4"),
        qzeros=np.zeros((1, 1), "i4"),
        scales=np.ones((1, 8), "f2"),
    )
    path = folder(tensors)
    (path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32}')
    assert_array_equal(
        hijax.materialize(hijax.load(path)["fc.weight"])[:, 0], [0, 4, 1, 5, 2, 6, 3, 7]
    )


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


@pytest.mark.parametrize(
    ("bits", "symmetric", "scattered"), [(4, True, False), (3, False, False), (4, False, True)]
)
def test_compressed_tensors_packed(rng, folder, in_pieces, bits, symmetric, scattered):
    half = 2 ** (bits - 1)
    codes, zeros = (
        rng.integers(-half, half, (N, K)),
        rng.integers(-half, half, (N, 4)) * (not symmetric),
    )
    scales = rng.normal(size=zeros.shape).astype(jnp.bfloat16)
    groups = (rng.permutation(K) if scattered else np.arange(K)).astype("i4") // 32
    tensors = layer(
        weight_packed=words(codes + half, bits), weight_scale=scales, weight_shape=[N, K]
    )
    tensors |= {} if symmetric else layer(weight_zero_point=words(zeros.T + half, bits).T)
    tensors |= layer(weight_g_idx=groups) if scattered else {}
    settings = compressed("pack-quantized", num_bits=bits, group_size=32, symmetric=symmetric)
    check(
        folder(tensors, settings),
        (codes - zeros[:, groups]).astype(scales.dtype) * scales[:, groups],
    )


@pytest.mark.parametrize(("strategy", "shape"), [("channel", (N, 1)), ("tensor", (1,))])
@pytest.mark.parametrize("kind", ["int", "float"])
def test_compressed_tensors_bytes(rng, folder, strategy, shape, kind):
    codes = rng.integers(-99, 99, (N, K)).astype("i1" if kind == "int" else jnp.float8_e4m3fn)
    scales = rng.normal(size=shape).astype("f4")
    settings = compressed(f"{kind}-quantized", num_bits=8, type=kind, strategy=strategy)
    check(folder(layer(weight=codes, weight_scale=scales), settings), codes.astype("f4") * scales)


def test_compressed_tensors_nvfp4(rng, folder, in_pieces):
    codes, scales = (
        rng.integers(0, 16, (N, K)),
        rng.uniform(1, 400, (N, 8)).astype(jnp.float8_e4m3fn),
    )
    tensors = layer(
        weight_packed=words(codes, 4).view("u1"),
        weight_scale=scales,
        weight_global_scale=np.float32([1234.5]),
    )
    settings = compressed(
        "nvfp4-pack-quantized", num_bits=4, type="float", group_size=16, strategy="tensor_group"
    )
    expected = E2M1[codes] * (scales.astype("f4") / np.float32(1234.5)).repeat(16, 1)
    check(folder(tensors, settings), expected.astype(jnp.bfloat16))


def bitsandbytes(codes, table, state, **tensors):
    state = {"blocksize": 64, "dtype": "float32", "shape": codes.shape, **state}
    tensors |= {
        "quant_map": table,
        "quant_state.bitsandbytes__fp4": np.frombuffer(json.dumps(state).encode(), "u1"),
    }
    packed = (codes.ravel()[::2] * 16 + codes.ravel()[1::2]).astype("u1")[:, None]
    return layer(weight=packed, **{f"weight.{name}": x for name, x in tensors.items()})


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", [(300, 128), (5, 80)])
def test_bitsandbytes(rng, folder, in_pieces, nested, shape):
    codes, table = rng.integers(0, 16, shape), rng.normal(size=16).astype("f4")
    absmax = rng.normal(size=-(-codes.size // 64)).astype("f4")
    state, tensors = {}, {"absmax": absmax}
    if nested:
        small, levels = rng.integers(0, 256, absmax.size, "u1"), rng.normal(size=256).astype("f4")
        outer = rng.normal(size=-(-absmax.size // 256)).astype("f4")
        absmax = levels[small] * outer.repeat(256)[: small.size] + np.float32(0.3)
        state = {"nested_blocksize": 256, "nested_offset": 0.3}
        tensors = {"absmax": small, "nested_absmax": outer, "nested_quant_map": levels}
    path = folder(bitsandbytes(codes, table, state, **tensors), {"load_in_4bit": True})
    expected = table[codes] * absmax.repeat(64)[: codes.size].reshape(shape)
    if shape[1] % 64:
        assert_array_equal(hijax.materialize(hijax.load(path)["fc.weight"]), expected)
    else:
        check(path, expected)


def test_a_nested_scale_is_its_level_times_the_outer_scale_plus_the_offset(folder):
    tensors = bitsandbytes(
        np.zeros((1, 64), int),
        np.linspace(1, -1, 16, dtype="f4"),
        {"nested_blocksize": 256, "nested_offset": 0.125},
        absmax=np.uint8([128]),
        nested_absmax=np.float32([0.25]),
        nested_quant_map=np.arange(256, dtype="f4") / 256,
    )
    check(folder(tensors, {"quant_method": "bitsandbytes"}), np.full((1, 64), 0.25, "f4"))


def fp8(rng):
    codes, scales = (
        rng.normal(size=(130, 200)).astype(jnp.float8_e4m3fn),
        rng.normal(size=(2, 2)).astype("f4"),
    )
    expected = codes.astype("f4") * scales.repeat(128, 0).repeat(128, 1)[:130, :200]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return layer(weight=codes, weight_scale_inv=scales), settings, expected


def test_fp8_blocks_multiply_and_may_be_partial(rng, folder):
    tensors, settings, expected = fp8(rng)
    check(folder(tensors, settings, torch_dtype="float16"), expected.astype("f2"))


def test_gpt_oss_experts(rng, folder, in_pieces):
    codes, exponents = rng.integers(0, 16, (3, 4, 64)), rng.integers(100, 150, (3, 4, 2), "u1")
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).astype("u1").reshape(3, 4, 2, 16)
    expected = np.ldexp(E2M1[codes], exponents.astype(int).repeat(32, -1) - 127)
    path = folder({"fc_blocks": blocks, "fc_scales": exponents}, {"quant_method": "mxfp4"})
    check(path, expected.astype(jnp.bfloat16))


@pytest.mark.parametrize("bits", [3, 4, 6])
def test_mlx(rng, folder, in_pieces, bits):
    codes, (scales, biases) = (
        rng.integers(0, 2**bits, (N, K)),
        rng.normal(size=(2, N, 2)).astype("f4"),
    )
    tensors = layer(weight=words(codes, bits).view("u4"), scales=scales, biases=biases)
    settings = {"bits": 8, "group_size": 32, "fc": {"bits": bits, "group_size": 64}}
    expected = codes.astype("f4") * scales.repeat(64, 1) + biases.repeat(64, 1)
    check(folder(tensors, quantization=settings), expected)


@pytest.mark.parametrize(
    ("changes", "without", "message"),
    [
        ({"bits": 8}, None, r"'fc.qweight' is int32\[16, 72\], where its config calls for"),
        ({"group_size": 64}, None, r"'fc.scales' is float16\[4, 72\].*\[2, 72\]"),
        ({"group_size": 0}, None, "must be positive"),
        ({"group_size": "32"}, None, "config.json has quantization_config.group_size='32'"),
        ({"bits": 5}, None, "config.json has quantization_config.bits=5: .*2, 3, 4 or 8"),
        ({"checkpoint_format": "marlin"}, None, "checkpoint_format='marlin'"),
        ({"dynamic": {"(": {}}}, None, "bad pattern"),
        ({"quant_method": "hqq"}, None, "quant_method='hqq': .*reads auto-round, awq"),
        ({"quant_method": "awq"}, None, "'fc.scales' is float16"),
        ({"quant_method": "fp8"}, None, "'fc.qweight' holds codes and not weights"),
        ({}, "fc.scales", "'fc.scales' is missing"),
        ({}, "fc.g_idx", "'fc.g_idx' is missing"),
        ({}, "fc.qweight", "'fc.qzeros' holds codes"),
    ],
)
def test_a_config_that_disagrees_with_its_tensors(rng, folder, changes, without, message):
    tensors, settings, _ = gptq(rng, scattered=True)
    tensors.pop(without, None)
    with pytest.raises(ValueError, match=f"Cannot load .*model: .*{message}"):
        hijax.load(folder(tensors, settings | changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"rotation": "hadamard"},
        {"adapter": {"name": "lora"}},
        {"is_marlin_format": True},
        {"pack_dtype": "int16"},
        {"something_new": 0},
        {"dynamic": {"fc": {"rotation": "random"}}},
    ],
)
@pytest.mark.parametrize("file", ["config.json", "quantize_config.json"])
def test_a_setting_that_may_change_the_numbers_is_refused_by_name(rng, folder, changes, file):
    tensors, settings, _ = gptq(rng)
    path = folder(tensors, settings | (changes if file == "config.json" else {}))
    if file != "config.json":
        (path / file).write_text(json.dumps(settings | changes))
    with pytest.raises(ValueError, match=rf": {file} has (\w+\.)?{next(iter(changes))}"):
        hijax.load(path)


def test_settings_that_are_off_or_only_record_the_calibration(rng, folder):
    tensors, settings, expected = gptq(rng)
    notes = {"damp_percent": 0.1, "iters": 50, "dataset": "c4", "lm_head": True, "rotation": None}
    check(folder(tensors, settings | notes | {"something_new": False, "more": {}}), expected)


def test_a_side_file_fills_in_the_config_and_may_not_contradict_it(rng, folder):
    tensors, settings, expected = gptq(rng, less=0)
    side = (path := folder(tensors, settings)) / "quantize_config.json"
    side.write_text(json.dumps({"checkpoint_format": "gptq_v2", "desc_act": True}))
    check(path, expected)
    side.write_text(json.dumps({"bits": 8}))
    with pytest.raises(ValueError, match="config.json has bits=4, and quantize_config.json has 8"):
        hijax.load(path)


@pytest.mark.parametrize(("label", "less"), [("gptq", 0), ("gptq_v2", 1)])
def test_symmetric_zeros_show_their_format_whatever_the_label(rng, folder, label, less):
    tensors, settings, expected = gptq(rng, zeros=8, less=less)
    check(folder(tensors, settings | {"sym": True, "checkpoint_format": label}), expected)


@pytest.mark.parametrize(("packing", "less"), [("auto_round:auto_gptq", 1), ("auto_round", 0)])
@pytest.mark.parametrize("key", ["fc", ".*c"])
def test_auto_round(rng, folder, packing, less, key):
    tensors, _, expected = gptq(rng, less=less)
    settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 2, "iters": 9}
    own = {"extra_config": {"head": {"bits": 16, "data_type": "fp"}, key: {"bits": 4}}}
    check(folder(tensors, settings | own | {"group_size": 32}), expected)


def test_modelopt_with_its_own_file(rng, folder, in_pieces):
    codes = rng.integers(0, 16, (N, K))
    scales = rng.uniform(1, 400, (N, 8)).astype(jnp.float8_e4m3fn)
    tensors = layer(
        weight=words(codes, 4).view("u1"), weight_scale=scales, weight_scale_2=np.float32(0.003)
    )
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    ((path := folder(tensors, dtype="float32")) / "hf_quant_config.json").write_text(
        json.dumps(settings)
    )
    check(path, E2M1[codes] * (scales.astype("f4") * np.float32(0.003)).repeat(16, 1))
    folder(tensors | layer(pre_quant_scale=np.ones(K, "f4")))
    with pytest.raises(ValueError, match="also has the tensor 'pre_quant_scale'"):
        hijax.load(path)


@pytest.mark.parametrize(
    ("settings", "name", "shape", "power"),
    [
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale", (N, 1), 1),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale", (), 1),
        (
            {"quant_method": "fp8", "weight_scale_semantics": "inverse"},
            "weight_scale_inv",
            (N,),
            -1,
        ),
    ],
)
def test_fp8_under_other_labels(rng, folder, settings, name, shape, power):
    codes = rng.normal(size=(N, K)).astype(jnp.float8_e4m3fn)
    scales = np.float32(2.0 ** rng.integers(1, 5, shape))
    path = folder(layer(weight=codes, **{name: scales}), settings, dtype="float32")
    check(path, codes.astype("f4") * scales.reshape(-1, 1) ** np.float32(power))


@pytest.mark.parametrize(("block", "shape"), [([2, 4], (3, 2, 2)), (None, (3, 1, 1))])
def test_stacked_fp8_experts_keep_their_name(rng, folder, block, shape):
    codes = rng.normal(size=(3, 4, 8)).astype(jnp.float8_e4m3fn)
    scales = rng.normal(size=shape).astype("f4")
    settings = {"quant_method": "fp8", "weight_block_size": block}
    tree = hijax.load(folder({"up": codes, "up_scale_inv": scales}, settings, dtype="float32"))
    spread = scales.repeat(4 // shape[1], 1).repeat(8 // shape[2], 2)
    assert list(tree) == ["up"]
    assert_array_equal(hijax.materialize(tree["up"]), codes.astype("f4") * spread)


def test_a_lone_file_follows_the_config_beside_it(rng, folder):
    tensors, settings, expected = gptq(rng)
    tree = hijax.load((path := folder(tensors, settings)) / "model.safetensors")
    assert_array_equal(hijax.materialize(tree["fc.weight"]), expected)
    hijax.save(path / "ours.safetensors", tensors)
    assert hijax.load(path / "ours.safetensors").keys() == tensors.keys()


def test_mlx_shards_under_the_source_models_index(folder):
    ((path := folder({}, quantization={"bits": 4, "group_size": 8})) / "model.safetensors").unlink()
    ones = np.ones((2, 1), "f4")
    for n in (1, 2):
        tensors = {"weight": np.full((2, 1), 0x33333333, "u4"), "scales": ones, "biases": n * ones}
        named = {f"fc{n}.{key}": x for key, x in tensors.items()}
        safetensors.numpy.save_file(named, path / f"model-0000{n}-of-00002.safetensors")
    stale = {"weight_map": {"fc1.weight": "model-00001-of-00005.safetensors"}}
    (path / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert_array_equal(hijax.materialize(hijax.load(path)["fc2.weight"]), np.full((2, 8), 5))
    (path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match="missing. Download"):
        hijax.load(path)


def test_codes_that_are_wider_than_their_config_says(folder):
    tensors = layer(weight=np.full((2, 2), 99, "i1"), weight_scale=np.ones(1, "f4"))
    with pytest.raises(ValueError, match="Cannot load .*model: in the layer 'fc', .*int4"):
        hijax.load(folder(tensors, compressed("int-quantized", num_bits=4)))


def test_groups_of_unequal_sizes_are_refused(rng, folder):
    tensors, settings, _ = gptq(rng)
    tensors["fc.g_idx"][0] = 99
    with pytest.raises(ValueError, match="'fc.g_idx' does not make groups of 32"):
        hijax.load(folder(tensors, settings))


@pytest.mark.parametrize("make", [gptq, fp8])
def test_codes_pass_for_weights_only_from_a_file_that_no_config_explains(rng, folder, make):
    tensors, _, _ = make(rng)
    with pytest.raises(ValueError, match="holds codes and not weights, but no quantization_config"):
        hijax.load(path := folder(tensors))
    assert hijax.load(path / "model.safetensors").keys() == tensors.keys()


@pytest.mark.parametrize(
    ("codes", "scales", "dtype"),
    [
        ("experts.up", "experts.up_scale_inv", "float8_e4m3fn"),
        ("experts.up", "experts.up.absmax", "bfloat16"),
        ("fc.weight", "fc.qscale_weight", "float8_e4m3fn"),
        ("experts.up", "experts.up_weight_scale", "float8_e4m3fn"),
        ("fc.kernel", "fc.kernel_scale", "int8"),
    ],
)
def test_codes_under_unknown_names_are_known_by_their_scales(folder, codes, scales, dtype):
    tensors = {codes: jnp.ones((2, 2), dtype)}
    assert list(hijax.load(folder(tensors))) == [codes]
    with pytest.raises(ValueError, match=f"'{codes}' holds codes"):
        hijax.load(folder(tensors | {scales: np.ones(1, "f4")}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"transform_config": {"config_groups": {"u": {}}}},
            "transform_config.config_groups=.*cannot apply",
        ),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"format": "marlin-24"}, "marlin-24"),
        ({}, "symmetric, but its weight_zero_point is not zero"),
    ],
)
def test_compressed_tensors_that_would_decode_wrongly(folder, settings, message):
    ones = np.ones((2, 1), "i1")
    tensors = layer(weight=ones, weight_scale=ones.astype("f4"), weight_zero_point=ones)
    with pytest.raises(ValueError, match=message):
        hijax.load(folder(tensors, compressed("int-quantized", strategy="channel") | settings))


@pytest.fixture
def sharded(rng, folder):
    """One layer's tensors, with each in a shard of its own."""
    tensors, settings, expected = gptq(rng)
    tensors |= {"fc.bias": np.ones(N, "f2"), "position_ids": np.arange(4, dtype="i4")[None]}
    ((path := folder({}, settings)) / "model.safetensors").unlink()
    places = {name: f"model-{n + 1:05}-of-00006.safetensors" for n, name in enumerate(tensors)}
    for name, file in places.items():
        safetensors.numpy.save_file({name: np.ascontiguousarray(tensors[name])}, path / file)
    (index := path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return index, places, expected


def test_a_layer_may_be_spread_over_shards_that_are_links(sharded, tmp_path):
    index, places, expected = sharded
    shard = index.with_name(places["fc.scales"])
    shard.symlink_to(shard.rename(tmp_path / "blob"))
    for path in (index, index.parent):
        tree = hijax.load(path)
        assert list(tree) == ["fc.bias", "fc.weight", "position_ids"]
        assert_array_equal(hijax.materialize(tree["fc.weight"]), expected)
    assert hijax.read_contents(index).metadata["quantization_config"]["bits"] == 4


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("absent.safetensors", "missing. Download"),
        ("../outside.safetensors", "outside its folder"),
        ("{tmp_path}/outside.safetensors", "outside its folder"),
        ("model.safetensors.index.json", "not a .safetensors file"),
        ("model-00001-of-00006.safetensors", "lacks it"),
    ],
)
def test_a_bad_index(sharded, tmp_path, file, message):
    index, places, _ = sharded
    (tmp_path / "outside.safetensors").write_bytes(index.with_name(places["fc.bias"]).read_bytes())
    index.write_text(
        json.dumps({"weight_map": places | {"fc.bias": file.format(tmp_path=tmp_path)}})
    )
    with pytest.raises(ValueError, match=f"index.json puts the tensor 'fc.bias' in .*{message}"):
        hijax.load(index.parent)


def test_damaged_and_incomplete_folders(sharded):
    index, places, _ = sharded
    shard = index.with_name(places["fc.scales"])
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name}: it is truncated"):
        hijax.load(index)
    index.write_text("{")
    with pytest.raises(ValueError, match="index.json is not valid JSON"):
        hijax.load(index)
    index.unlink()
    with pytest.raises(ValueError, match="but no model.safetensors.index.json"):
        hijax.load(index.parent)


@pytest.mark.parametrize(
    ("file", "message"), [("pytorch_model.bin", "pickle"), ("a.gguf", "such as .*a.gguf")]
)
def test_folders_of_other_files(tmp_path, file, message):
    (tmp_path / file).write_bytes(b"")
    with pytest.raises(ValueError, match=message):
        hijax.load(tmp_path)


def test_what_is_saved_as_compressed_tensors_loads_unchanged(rng, folder, tmp_path):
    w = jnp.asarray(rng.normal(size=(12, 64)), "f4")
    tree = {
        "a.weight": quantize(
            w, "int4", axis=-1, group_size=32, scale_dtype="float16", calibration="signed"
        ),
        "b.weight": quantize(w, "int3", axis=-1, group_size=16, symmetric=False),
        "c.weight": quantize(w, "int8", axis=None),
        "d.weight": quantize(w.T, "fp8_e4m3", axis=0).T,
        "e.weight": quantize(w, "mxfp4", axis=-1),
        "f.weight": quantize(w, "mxfp8", axis=-1),
        "g.weight": quantize(w.astype("bfloat16"), "int4", axis=-1, scale_dtype="bfloat16"),
        "plain.weight": w.astype("bfloat16"),
    }
    source = folder({}, {"quant_method": "gptq"}, model_type="llama")
    (source / "tokenizer.json").write_text("{}")
    save_compressed_tensors(out := tmp_path / "out", tree, source=source, config={"seed": 3})
    config = hijax.read_contents(out).metadata
    assert config["seed"] == 3
    assert config["model_type"] == "llama" and (out / "tokenizer.json").exists()
    assert config["quantization_config"]["ignore"] == ["plain", "lm_head"]
    found, expected = (
        jax.tree.map(lambda x: x.astype("f4"), hijax.materialize(t))
        for t in (hijax.load(out), tree)
    )
    jax.tree.map(assert_array_equal, found, expected)
    codes = safetensors.safe_open(out / "model.safetensors", "numpy").get_tensor("a.weight_packed")
    steps = expected["a.weight"] / np.asarray(tree["a.weight"].scale, "f4").repeat(32, 1)
    assert_array_equal(codes, words(np.rint(steps).astype(int) + 8, 4))


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("nf4", {}, "cannot hold this nf4"),
        ("uint4", {}, "no offsets"),
        ("int4", {"axis": 0}, "whole groups"),
        ("int4", {"group_size": 48}, "whole groups"),
    ],
)
def test_what_compressed_tensors_cannot_hold(rng, tmp_path, format, options, message):
    q = quantize(jnp.asarray(rng.normal(size=(4, 64)), "f4"), format, **{"axis": -1} | options)
    with pytest.raises(ValueError, match=f"'fc.weight' .*{message}.*Quantize it"):
        save_compressed_tensors(tmp_path / "out", {"fc.weight": q})
    assert not list(tmp_path.iterdir())


def test_a_quantized_embedding_is_saved_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="leave 'wte.weight' in floats"):
        save_compressed_tensors(tmp_path / "out", {"wte.weight": quantize(jnp.eye(4))})
    assert_array_equal(hijax.materialize(hijax.load(tmp_path / "out")["wte.weight"]), np.eye(4))


def test_a_save_never_overwrites_its_source_or_mixes_with_shards(sharded):
    source = sharded[0].parent
    with pytest.raises(ValueError, match="source's own folder"):
        save_compressed_tensors(source, {}, source=source)
    with pytest.raises(ValueError, match="would be read too"):
        save_compressed_tensors(source, {})


def test_a_models_own_folder_is_not_written_over(tmp_path):
    (tmp_path / "config.json").write_text(config := '{"model_type": "llama"}')
    with pytest.raises(ValueError, match="holds a model, whose config and weights would be lost"):
        save_compressed_tensors(tmp_path, {"m.weight": np.ones((2, 2), "f4")})
    assert [file.read_text() for file in tmp_path.iterdir()] == [config]


def test_float_weights_are_not_replaced_by_their_own_codes(folder):
    path = folder({"fc.weight": np.eye(4, dtype="f4")}, model_type="other")
    tree, config = {"fc.weight": quantize(jnp.eye(4))}, {"model_type": "other"}
    with pytest.raises(ValueError, match="weights would be lost"):
        save_compressed_tensors(path, tree, config=config)
    for _ in range(2):
        save_compressed_tensors(path / "out", tree, config=config)


def test_the_settings_of_a_models_text_part(tmp_path):
    text = {"dtype": "float16", "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    tensors = {"m.weight": np.ones((2, 2), jnp.float8_e4m3fn), "m.weight_scale": np.ones(1, "f4")}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    dense = hijax.materialize(hijax.load(tmp_path))
    assert dense["m.weight"].dtype == jnp.float16
    save_compressed_tensors(tmp_path / "out", dense, source=tmp_path)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {
        "text_config": {"dtype": "float16"}
    }
