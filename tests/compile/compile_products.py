"""Compiled for a GPU, a quantized product reads its codes and never writes the dense weight."""

import contextlib
import functools
import re

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from hijax_hub._gguf.blocks import DECODERS
from hijax_hub._schemes import grouped
from hijax_hub.llama import Llama
from hijax_qarray import Transformed, matmul_q, quantize
from hijax_rank1 import lora
from hijax_testing import ConformanceError, check_fused_on_gpu, compile_for_gpu, described_gpu

N = 4096
QUARTER = N * N // 2
each = pytest.mark.parametrize
layouts = each("axis", [0, 1], ids=["in,out", "out,in"])


def shape(*sizes, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(sizes, dtype)


def weight(name, axis, sizes=(N, N), dtype="bfloat16", wrap=lambda q: q, **options):
    """The type of a weight that is named as "int4", "int4/32" or "int4/32/zero"."""
    format, group, zero = [*name.split("/"), "", ""][:3]
    options |= {"axis": axis, "group_size": int(group) if group else None, "symmetric": not zero}
    return jax.eval_shape(
        lambda w: wrap(quantize(w, format, **options)), shape(*sizes, dtype=dtype)
    )


def times(axis):
    return lambda x, w: x @ (w.T if axis else w)


def check(f, *args, chip, **limits):
    return check_fused_on_gpu(hijax.lift(f, strict=True), *args, chip=chip, **limits)


PLAIN = ["int4", "uint4", "int8", "uint8", "nf4", "iq4_nl", "fp4", "fp8_e4m3", "fp8_e5m2"]
GROUPS = ["", "32", "64", "128"]
COMMON = [f"{format}/{group}" for format in PLAIN for group in GROUPS]
COMMON += [f"{format}/{group}/zero" for format in ("int4", "int8") for group in GROUPS]
COMMON += ["mxfp4", "mxfp8", "nvfp4"]
TYPICAL = ["int8", "int4", "int4/128", "int4/32/zero", "int8/32", "nf4/64", "fp8_e4m3", "mxfp4"]


@pytest.mark.sampled(11)
@each("rows", [1, 8, 24, 64])
@layouts
@each("name", COMMON)
def test_four_and_eight_bits(name, axis, rows, chip):
    check(times(axis), shape(rows, N), weight(name, axis), chip=chip)


@pytest.mark.sampled(6)
@each("rows", [1, 8])
@layouts
@each("name", [f"int{bits}/{group}" for bits in (2, 3, 5, 6, 7) for group in ("", "32/zero")])
def test_other_widths(name, axis, rows, chip):
    check(times(axis), shape(rows, N), weight(name, axis), chip=chip)


@pytest.mark.sampled(6)
@each("rows", [1, 16, 64])
@layouts
@each("dtype", ["float16", "float32"])
@each("name", ["int8", "int4/32/zero", "nf4/64"])
def test_other_dtypes(name, dtype, axis, rows, chip):
    check(times(axis), shape(rows, N, dtype=dtype), weight(name, axis, dtype=dtype), chip=chip)


@pytest.mark.sampled(4)
@layouts
@each("sizes", [(11008, N), (N, 14336), (3584, 18944), (2880, 2880)], ids=str)
def test_other_shapes(sizes, axis, chip):
    q = weight("int4/32", axis, sizes[::-1] if axis else sizes)
    check(times(axis), shape(16, sizes[0]), q, chip=chip)


def test_an_odd_vocabulary(chip):
    check(times(1), shape(16, 768), weight("int4/32", 1, (50257, 768)), chip=chip)


@pytest.mark.sampled(5)
@each("rows", [1, 8])
@each("name", DECODERS)
def test_gguf(name, rows, chip):
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    q = jax.eval_shape(DECODERS[name], shape(N, N // count * size, dtype="uint8"))
    check(times(1), shape(rows, N, dtype="float32"), q, chip=chip)


@pytest.mark.sampled(4)
@each("rows", [1, 8])
@each("is_permuted", [False, True], ids=["in order", "permuted"])
@each(("bits", "group"), [(4, 128), (4, 32), (3, 128), (8, 128)])
def test_gptq_and_awq(bits, group, is_permuted, rows, chip):
    codes, zeros = np.zeros((N, N), np.uint8), np.zeros((N, N // group), np.uint8)
    order = np.arange(N, dtype=np.int32) if is_permuted else None
    q = grouped.weight(codes, zeros.astype(np.float16), zeros, order, bits, group)
    check(times(1), shape(rows, N, dtype="float16"), q, chip=chip)


def around_a_product(test):
    return pytest.mark.sampled(8)(each("rows", [1, 16])(layouts(each("name", TYPICAL)(test))))


@around_a_product
def test_the_gradient(name, axis, rows, chip):
    def backward(cotangent, w):
        return jax.vjp(lambda x: hijax.lift(times(axis))(x, w), cotangent)[1](cotangent)

    check_fused_on_gpu(backward, shape(rows, N), weight(name, axis), chip=chip)


@around_a_product
def test_a_scan_over_layers(name, axis, rows, chip):
    stack = weight(name, 1 + axis, (4, N, N))
    layers = lambda x, stack: lax.scan(lambda x, w: (times(axis)(x, w), None), x, stack)[0]
    limits = {"temporary_bytes": QUARTER + hijax.nbytes(stack) // 4, "launches": 12, "loops": 1}
    check(layers, shape(rows, N), stack, chip=chip, **limits)


@around_a_product
def test_experts(name, axis, rows, chip):
    numbers = lax.RaggedDotDimensionNumbers((((1,), (1 + axis,)), ((), ())), (0,), (0,))
    mixed = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    args = shape(rows, N), weight(name, 1 + axis, (8, N, N)), shape(8, dtype="int32")
    check(mixed, *args, chip=chip, temporary_bytes=QUARTER)


@around_a_product
def test_a_calibrated_weight(name, axis, rows, chip):
    basis = jnp.zeros(N, jnp.int8), jnp.array(True)
    frame = {"roles": "oi" if axis else "io", "axis": axis - 2, "block": 128}
    w = weight(name, axis, wrap=lambda q: hijax.pack(Transformed, q, *basis, **frame))
    check(times(axis), shape(rows, N), w, chip=chip)


@around_a_product
def test_a_weight_with_an_adapter(name, axis, rows, chip):
    factor = jnp.zeros((N, 16), "bfloat16")
    w = weight(name, axis, wrap=lambda q: lora(q, factor, factor.T))
    check(times(axis), shape(rows, N), w, chip=chip)


@around_a_product
def test_rounded_activations(name, axis, rows, chip):
    check(times(axis), shape(rows, N), weight(name, axis, activations="int8"), chip=chip)


@pytest.mark.sampled(3)
@each("rows", [1, 16])
@each("order", ["bhtd", "bthd"])
@each("name", ["int8", "int8//zero", "int8/32"])
def test_attention_over_a_cache(name, order, rows, chip):
    def attend(queries, keys, values):
        scores = jnp.einsum(f"bhqd,{order}->bhqt", queries, keys)
        return jnp.einsum(f"bhqt,{order}->bhqd", jax.nn.softmax(scores), values)

    sizes = {"b": 2, "h": 8, "t": 8192, "d": 128}
    cache = weight(name, -1, [sizes[letter] for letter in order])
    # The scores and their softmax are needed with a dense cache too.
    args = shape(2, 8, rows, 128), cache, cache
    dense = compile_for_gpu(attend, args[0], *[shape(*cache.shape)] * 2, chip=chip)
    limit = dense.temporary_bytes + cache.size // 2
    check(attend, *args, chip=chip, temporary_bytes=limit, launches=dense.launches + 8)


@pytest.mark.sampled(3)
@each("name", ["int8", "int4/32", "nf4/64", "mxfp4"])
@each("kernels", [True, False], ids=["kernels", "xla"])
def test_a_token_through_a_llama(kernels, name, chip):
    config = {"model_type": "llama", "hidden_size": N, "intermediate_size": 14336}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 2}
    config |= {"rms_norm_eps": 1e-5, "max_position_embeddings": 8192, "vocab_size": 128256}
    model = Llama.from_config(config)
    matrices = {"self_attn.q": (N, N), "self_attn.k": (1024, N), "self_attn.v": (1024, N)}
    matrices |= {"self_attn.o": (N, N), "mlp.down": (N, 14336)}
    matrices |= {"mlp.gate": (14336, N), "mlp.up": (14336, N)}
    weights = {"embed_tokens": weight(name, 1, (128256, N), "float32"), "norm": shape(N)}
    for n in range(model.layers):
        weights |= {f"layers.{n}.{at}_layernorm": shape(N) for at in ("input", "post_attention")}
        for at, sizes in matrices.items():
            weights[f"layers.{n}.{at}_proj"] = weight(name, 1, sizes, "float32")
    weights = {f"model.{at}.weight": value for at, value in weights.items()}
    args = weights, shape(1, dtype="int32"), jax.eval_shape(lambda: model.empty_cache(256))
    with hijax.use_kernels(kernels):
        check(
            model, *args, shape(dtype="int32"), chip=chip, temporary_bytes=8_000_000, launches=120
        )


@pytest.mark.sampled(8)
@each("rows", [1, 4, 8, 32, 512])
@layouts
@each("kernels", [True, False], ids=["kernels", "xla"])
@each("name", [*TYPICAL, "int3/32"])
def test_explain_and_strict_agree_with_the_compiler(name, kernels, axis, rows, chip):
    args, f = (shape(rows, N), weight(name, axis)), times(axis)
    steps = []
    with hijax.use_kernels(kernels):
        found = compile_for_gpu(hijax.lift(f), *args, chip=chip)
        is_dense = re.search(rf"(bf16|f32)\[{N},{N}\]", found.text[found.text.index("ENTRY") :])
        is_dense = bool(is_dense) or found.temporary_bytes >= 2 * N * N
        refusal = pytest.raises(hijax.MaterializationError, match=f"on cuda, .*{rows} rows")
        with described_gpu(chip):
            hijax.jit(lambda *args: steps.extend(hijax.explanation(f, *args))).trace(*args)
            with refusal if is_dense else contextlib.nullcontext():
                hijax.jit(hijax.lift(f, strict=True)).trace(*args)
    assert all(step.fused for step in steps) != is_dense


@each(("name", "dtype"), [("int8", "s8"), ("fp8_e4m3", "f8e4m3fn"), ("mxfp8", "f8e4m3fn")])
def test_two_quantized_operands_meet_in_8_bits(name, dtype, chip):
    if (chip, dtype) == ("A100", "f8e4m3fn"):
        pytest.skip("It has no float8 arithmetic.")
    x, q = weight(name, 1, (16, N)), weight(name, 1)
    text = check_fused_on_gpu(lambda x, q: matmul_q(x, q.T), x, q, chip=chip).text
    operands = re.search(r"dot\(%([\w.\-]+), %([\w.\-]+)", text).groups()
    assert [re.search(rf"%{name} = (\w+)", text)[1] for name in operands] == [dtype] * 2


@each(
    ("f", "fault"),
    [
        (lambda x, q: x @ lax.optimization_barrier(hijax.materialize(q)), "bytes of temporaries"),
        (lambda x, q: lax.fori_loop(0, x.argmax(), lambda _, x: matmul_q(x, q), x), "1 loops"),
        (lambda x, q: functools.reduce(matmul_q, [q] * 9, x), "launches, where 8"),
    ],
    ids=["dense", "loop", "launches"],
)
def test_the_check_can_fail(f, fault, chip):
    with pytest.raises(ConformanceError, match=fault):
        check_fused_on_gpu(f, shape(1, N), weight("int8", 0), chip=chip)


@each("spec", [jax.P(None, "i"), jax.P("i"), jax.P()], ids=["outputs", "inputs", "replicated"])
def test_each_shard_gets_the_kernel(spec):
    """Only lowered, since a described chip is one device."""
    device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "cuda")
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.sharding.AbstractMesh((4,), ("i",), explicit, abstract_device=device)
    f = lambda x, q: jnp.matmul(x, q, out_sharding=jax.P())
    sharded = lambda x, q: hijax.lift(f, strict=True)(x, hijax.reshard(q, spec))
    args = shape(16, N), weight("int4/32", 0)
    with jax.sharding.use_abstract_mesh(mesh):
        text = hijax.jit(sharded).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "dot_general" not in text
