"""What programs lower to: on meshes that the compiler partitions, on accelerators, and for export."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from numpy.testing import assert_array_equal

import helpers
import hijax
from helpers import host_normal as normal
from hijax._jax.version import JAX
from hijax_qarray import QArray, dequantize, matmul_q, quantize, quantize_tree
from hijax_qarray._codec.formats import FORMATS
from hijax_rank1 import lora, outer
from hijax_sparse import sparse
from hijax_testing import Case, ConformanceError, _platform, check

pytestmark = pytest.mark.slow

P = jax.P
AUTO = jax.sharding.AxisType.Auto


close = functools.partial(helpers.close, rtol=1e-5)


def exchanged(compiled):
    """The arrays that devices send each other, apart from partial sums."""
    collectives = r"= \(?(\w+)\[([\d,]*)\]\S* (?:all-gather|all-to-all|collective-permute)"
    found = re.findall(collectives, compiled.as_text())
    return [(dtype, np.prod([int(n) for n in shape.split(",")])) for dtype, shape in found]


@pytest.mark.parametrize("placed_by", ["device_put", "in_shardings"])
@pytest.mark.parametrize(
    ("weight", "rows", "moves"),
    [
        (P("i"), P("i"), True),
        (P(None, "i"), P("i"), True),
        (P(None, "i"), P(), False),
        (P("i"), P(None, "i"), False),
    ],
    ids=["rows gathered", "columns gathered", "columns stay", "rows stay"],
)
def test_devices_exchange_codes(placed_by, weight, rows, moves):
    mesh = jax.make_mesh((4,), ("i",), (AUTO,))
    args = quantize(normal(128, 96), "int4", axis=0, group_size=32), normal(512, 128)
    expected, shardings = args[1] @ dequantize(args[0]), (weight, rows)
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in shardings)
    options = {"in_shardings": shardings} if placed_by == "in_shardings" else {}
    args = args if options else hijax.device_put(args, shardings)
    compiled = (
        hijax.jit(hijax.lift(lambda q, x: x @ q, strict=True), **options).lower(*args).compile()
    )
    close(compiled(*args), expected)
    codes_and_scales = [("f32", 4 * 96), ("u8", 64 * 96)]
    assert sorted(exchanged(compiled)) == (codes_and_scales if moves else [])
    assert placed_by == "device_put" or compiled.as_text().count(" dot(") == 1


def test_a_gradient_exchanges_codes_too():
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AUTO,))):
        q, x = hijax.device_put((quantize(normal(128, 96), axis=0), normal(512, 128)), P("i"))
        f = lambda x, w: jnp.sin(x @ w).sum()
        compiled = hijax.jit(jax.grad(hijax.lift(f))).lower(x, q).compile()
        close(compiled(x, q), jax.grad(f)(x, dequantize(q)))
    assert {dtype for dtype, size in exchanged(compiled) if size > 96} == {"s8"}


def test_a_product_beside_manual_axes():
    q, x = quantize(normal(128, 96), axis=0), normal(8, 128)
    expected = x @ dequantize(q)
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (AUTO, AUTO))):
        f = hijax.shard_map(matmul_q, in_specs=(P("i"), P()), out_specs=P("i"), axis_names={"i"})
        close(jax.jit(f)(x, hijax.device_put(q, P("j"))), expected)


@hijax.hitype("... m n")
class Halves:
    codes: jax.Array = hijax.component("... m n")

    def materialize(self):
        return self.codes.astype(jnp.float32) / 2


@pytest.mark.promotes
def test_decode_late_serves_any_type_under_derived_rules():
    @hijax.primitive
    def product(x, w):
        return jax.jit(lambda x, c: hijax.decode_late(lambda x, w: x @ w[0] / 2, x, [c]))(
            x, w.codes
        )

    w, x = Halves(np.arange(32, dtype=np.int8).reshape(8, 4)), normal(2, 64, 8)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AUTO,))):
        placed = jax.device_put(x, P(None, "i")), hijax.device_put(w, P("i"))
        compiled = hijax.jit(hijax.vmap(product, (0, None))).lower(*placed).compile()
        close(compiled(*placed), x @ w.materialize())
        gradient = jax.grad(lambda x: product(x, placed[1]).sum())(x[0])
    assert exchanged(compiled) == [("s8", 32)]
    close(gradient, np.broadcast_to(w.materialize().sum(1), (64, 8)))


def operations(w, experts, kernel, x, index):
    products = x @ w, w @ x.T, jax.grad(lambda x: jnp.sin(x @ w).sum())(x), w @ w
    mixture = lax.ragged_dot(x, experts, jnp.array([3, 1])), x[:1] @ experts[index[0]]
    convolved = lax.conv(x.reshape(1, 128, 2, 2), kernel, (1, 1), "SAME")
    return products, mixture, convolved, w[index], w[:64].T


@pytest.mark.parametrize("name", FORMATS)
def test_accelerators_get_no_loop_over_pieces_and_no_kernel_that_is_meant_for_a_cpu(name):
    shape = lambda *sizes, dtype=jnp.float32: jax.ShapeDtypeStruct(sizes, dtype)
    weight = lambda axis, *sizes: jax.eval_shape(
        lambda w: quantize(w, name, axis=axis), shape(*sizes)
    )
    weights = weight(0, 128, 128), weight(1, 2, 128, 128), weight(1, 64, 128, 1, 1)
    f = hijax.jit(hijax.lift(operations))
    traced = f.trace(*weights, shape(4, 128), shape(3, dtype=jnp.int32))
    for platform in "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        # The one loop is over the experts that get rows.
        assert text.count("stablehlo.while") == 1 and "custom_call @hijax" not in text
    if name == "int8":
        assert traced.lower(lowering_platforms=("cpu",)).as_text().count("stablehlo.while") > 1


def test_a_sparse_product_has_a_loop_only_on_cpu():
    a = jax.typeof(sparse(np.ones((300, 300), np.float32)))
    f = hijax.jit(jax.value_and_grad(hijax.lift(lambda a, x: (a @ x).sum()), (0, 1)))
    traced = f.trace(a, jax.ShapeDtypeStruct((300, 64), jnp.float32))
    texts = [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda", "tpu")]
    assert ["stablehlo.while" in text for text in texts] == [True, False, False]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_only_a_product_loosens_an_accelerators_tolerance(platform, monkeypatch):
    monkeypatch.setattr(_platform, "matmul_error", lambda: _platform._MATMUL_ERROR[platform])
    inputs = lambda key: (jax.random.normal(key, (6, 6)),)
    off = lambda f: Case("off", lambda x: f(x) * 1.008, inputs, f, rtol=1e-6)
    assert check(off(lambda x: x @ x), ["eager"])[0].status == "passed"
    for exact in jnp.sin, lambda x: jnp.matmul(x, x, precision="highest"):
        with pytest.raises(ConformanceError, match="is wrong"):
            check(off(exact), ["eager"])


def model(weights, tokens):
    x = weights["table"][tokens]
    return jnp.tanh(x @ weights["up"]) @ weights["table"].T


def test_exporting_a_lifted_model_for_any_number_of_tokens():
    dense = {"table": normal(96, 128), "up": normal(128, 128, seed=1)}
    weights = quantize_tree(dense, "int4", select="table|up", axis=1, group_size=32)
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens"), jnp.int32)
    exporter = hijax.export.export(hijax.lift(model, strict=True), platforms=["cpu", "cuda", "tpu"])
    exported = hijax.export.deserialize(exporter(weights, tokens).serialize())
    for count in 1, 70:
        close(
            exported.call(weights, np.arange(count)),
            model(hijax.materialize(weights), np.arange(count)),
        )
    assert "custom_call @hijax" not in exported.of_arrays.mlir_module()
    other = quantize_tree(dense, "nf4", select="table|up", axis=1, group_size=32)
    with pytest.raises(TypeError, match="exported for a .*int4.* but got a .*nf4"):
        exported.call(other, np.arange(2))


def test_a_function_that_has_run_with_kernels_exports_without_them():
    q, x = quantize(normal(128, 96), axis=0), normal(2, 128)
    f = jax.jit(lambda x: matmul_q(x, q))
    expected = f(x)
    close(jax.export.deserialize(jax.export.export(f)(x).serialize()).call(x), expected)


SYMBOLIC = {
    "ragged_dot": (
        lambda: quantize(normal(2, 8, 4), axis=1),
        lambda x, w: lax.ragged_dot(x, w, jnp.array([2, 1])),
    ),
    "convolution": (
        lambda: quantize(normal(640, 8, 1), axis=1),
        lambda x, w: lax.conv(x[..., None], w, (1,), "SAME"),
    ),
    "sparse": (lambda: sparse(np.triu(normal(8, 8))), jnp.matmul),
    "lora": (lambda: lora(quantize(normal(8, 8)), normal(8, 2), normal(2, 8)), jnp.matmul),
    "rank1": (lambda: outer(normal(8), normal(4)), jnp.matmul),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_rows(name):
    build, f = SYMBOLIC[name]
    w, x = build(), normal(3, 8)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), jnp.float32)
    exported = hijax.export.export(hijax.lift(f, strict=True))(rows, w)
    close(exported.call(x, w), f(x, hijax.materialize(w)))


def blocked_product(x, q, block):
    def kernel(x_ref, q_ref, out_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += x_ref[...] @ hijax.materialize(q_ref[...])

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(x), q.shape[1]), x.dtype),
        grid=(q.shape[1] // block[1], q.shape[0] // block[0]),
        in_specs=[
            pl.BlockSpec((len(x), block[0]), lambda n, k: (0, k)),
            pl.BlockSpec(block, lambda n, k: (k, n)),
        ],
        out_specs=pl.BlockSpec((len(x), block[1]), lambda n, k: (0, n)),
        interpret=True,
    )(x, q)


BLOCKED = {
    "int8": lambda w: quantize(w, axis=0),
    "int4": lambda w: quantize(w, "int4", axis=0, group_size=16, symmetric=False),
    "int3": lambda w: quantize(w, "int3", axis=0, group_size=16),
    "lora": lambda w: lora(quantize(w, "nf4", axis=0, group_size=32), normal(64, 2), normal(2, 16)),
}


@pytest.mark.parametrize("name", BLOCKED)
def test_a_pallas_kernel_reads_blocks_of_a_hi_value(name):
    w, x = BLOCKED[name](normal(64, 16)), normal(4, 64)
    close(jax.jit(blocked_product, static_argnums=2)(x, w, (32, 8)), x @ hijax.materialize(w))


def test_a_pallas_block_cannot_cut_a_group():
    q = quantize(normal(64, 16), "int4", axis=0, group_size=32)
    with pytest.raises(ValueError, match="group"):
        blocked_product(normal(4, 64), q, (16, 8))


def test_a_pallas_kernel_writes_hi_values_along_a_squeezed_axis():
    x = jnp.asarray(normal(3, 4, 8))
    expected, spec = quantize(x), pl.BlockSpec((None, 4, 8), lambda n: (n, 0, 0))

    def kernel(x_ref, q_ref):
        q_ref[...] = quantize(x_ref[...])

    call = pl.pallas_call(
        kernel, jax.typeof(expected), grid=3, in_specs=[spec], out_specs=spec, interpret=True
    )
    found = jax.jit(call)(x)
    assert isinstance(found, QArray)
    assert_array_equal(found.qvalue, expected.qvalue)
    close(found.scale, expected.scale)


@pytest.mark.parametrize("build", [quantize, lambda w: lora(w, normal(8, 1), normal(1, 4))])
@pytest.mark.xfail(
    JAX < (0, 12), reason="Before 0.12, JAX reshards only arrays", raises=AssertionError
)
def test_jaxs_own_auto_axes(build, hijax_mesh):
    w = hijax.device_put(build(jnp.asarray(normal(8, 4))), P("i"))
    same = jax.sharding.auto_axes(lambda w: w, out_sharding=P())
    found = jax.jit(same)(w)
    assert jax.typeof(found).sharding.spec == P(None, None)
    close(hijax.materialize(found), hijax.materialize(w))
    gradients = [
        jax.jit(jax.grad(lambda w, f=f: hijax.materialize(f(w)).sum()))(w)
        for f in (same, lambda w: w)
    ]
    for got, want in zip(*(jax.tree.leaves(hijax.to_arrays(g)) for g in gradients), strict=True):
        close(got, want)
