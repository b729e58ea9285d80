import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import helpers
import hijax
from helpers import host_normal as normal
from hijax_qarray import (
    QArray,
    QArrayP,
    QArraySpec,
    dequantize,
    matmul_q,
    quantize,
)

P = jax.P
packed_or_not = pytest.mark.parametrize("format", ["int8", "int4"])


close = functools.partial(helpers.close, rtol=2e-5)


def dense(q):
    return np.asarray(dequantize(q), float)


@pytest.fixture(params=["kernels", "xla"])
def either_path(request):
    with hijax.use_kernels(request.param == "kernels"):
        yield


LAYOUTS = [
    {"axis": 0},
    {"axis": 1},
    {"axis": None},
    {"axis": 0, "group_size": 32, "symmetric": False},
    {"axis": 1, "group_size": 7},
]


@pytest.mark.parametrize(
    ("format", "options"),
    [
        # The pieces follow the layout and the packing. Any other format only decodes them otherwise.
        *itertools.product(["int8", "int4"], LAYOUTS),
        *zip(["nf4", "fp8_e5m2", "fp8_e4m3", "fp8_e4m3", "nf4"], LAYOUTS),
    ],
    ids=str,
)
def test_products_that_are_computed_in_pieces(format, options, either_path):
    q, x, y = quantize(normal(203, 131), format, **options), normal(3, 203), normal(131, 2)
    run = hijax.jit(
        lambda x, q, y: (matmul_q(x, q), matmul_q(q, y), jax.grad(lambda x: (x @ q @ y).sum())(x))
    )
    right, left, gradient = run(x, q, y)
    close(right, x @ dense(q))
    close(left, dense(q) @ y)
    close(gradient, np.ones((3, 2)) @ (dense(q) @ y).T)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_primitive_that_multiplies_in_pieces_gets_its_transpose_derived(axis, either_path):
    @hijax.primitive(linear=0)
    def project(x, q):
        return matmul_q(x, q)

    q, x, y = quantize(normal(203, 131), "int4", axis=axis), normal(3, 203), normal(3, 131)
    pull = hijax.jit(lambda q, y: jax.linear_transpose(lambda x: project(x, q), x)(y))
    close(*pull(q, y), y @ dense(q).T)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 4, 5), (5, 3)),
        ((2, 4, 5), (2, 5, 3)),
        ((4, 5), (2, 5, 3)),
        ((5,), (2, 5, 3)),
        ((3, 1, 4, 5), (2, 5, 3)),
    ],
    ids=str,
)
def test_any_rank(shapes):
    x, q = normal(*shapes[0]), quantize(normal(*shapes[1]))
    close(matmul_q(x, q), x @ dense(q))


@pytest.mark.parametrize(
    ("subscripts", "x_shape", "axis"),
    [
        ("bi,ihd->bhd", (2, 40), 0),
        ("bhd,ihd->bi", (2, 6, 24), (1, 2)),
        ("dhb,ihd->ib", (24, 6, 2), 2),
        ("bih,ihd->hbd", (2, 40, 6), 0),
        ("bh,ihd->dbi", (2, 6), 1),
    ],
)
@packed_or_not
def test_einsum_with_three_axes(subscripts, x_shape, axis, format, either_path):
    x, q = normal(*x_shape), quantize(normal(40, 6, 24), format, axis=axis)
    f = lambda x, w: jnp.einsum(subscripts, x, w)
    loss = lambda x, w: jnp.sum(f(x, w) ** 2)
    close(hijax.jit(hijax.lift(f, strict=True))(x, q), np.einsum(subscripts, x, dense(q)))
    gradients = hijax.jit(jax.grad(hijax.lift(loss, strict=True), (0, 1)))(x, q)
    for found, wanted in zip(gradients, jax.grad(loss, (0, 1))(x, dequantize(q))):
        close(found, wanted)


@pytest.mark.parametrize(
    "x_dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.int32, jnp.complex64]
)
@pytest.mark.parametrize("q_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.promotes
def test_dtypes_promote_as_in_jnp(x_dtype, q_dtype, either_path):
    x, q = (
        jnp.asarray(normal(2, 80) * 3).astype(x_dtype),
        quantize(jnp.asarray(normal(80, 64), q_dtype), axis=0),
    )
    found, wanted = matmul_q(x, q), x @ dequantize(q)
    assert found.dtype == wanted.dtype
    close(abs(found), abs(wanted), rtol=2e-2 if q_dtype == jnp.bfloat16 else 2e-5)


@pytest.mark.parametrize(("length", "columns"), [(256, 1), (2001, 8)])
def test_int8_times_int8_is_exact(length, columns, either_path):
    ones = lambda *shape: jnp.full(shape, 127, jnp.int8)
    x, q = QArray(ones(1, length), jnp.ones(1)), QArray(ones(columns, length), jnp.ones(columns)).T
    assert (matmul_q(x, q) == np.float32(length * 127**2)).all()
    assert length != 256 or matmul_q(x, q)[0, 0] == 4_129_024
    assert "xi32>" in jax.jit(matmul_q).lower(x, q).as_text()


def test_a_sum_too_long_for_int32_does_not_wrap():
    x = quantize(jnp.ones(140_000))
    close(matmul_q(x, x), 140_000, rtol=1e-3)


@pytest.mark.parametrize("group_size", [None, 32])
def test_quantized_activations(group_size, either_path):
    x, q = (
        quantize(normal(2, 128), group_size=group_size),
        quantize(normal(128, 64), "int4", axis=0, group_size=32),
    )
    close(matmul_q(x, q), dense(x) @ dense(q))


@pytest.mark.parametrize("format", ["int8", "int4", "nf4", "fp8_e4m3"])
@pytest.mark.parametrize("axis", [0, 1])
def test_no_dense_weight_forward_or_backward(format, axis, either_path):
    q = jax.eval_shape(lambda: quantize(jnp.zeros((2048, 2048)), format, axis=axis, group_size=32))
    x = jnp.zeros((1, 2048))
    for f in matmul_q, jax.grad(hijax.lift(lambda x, w: jnp.sum((x @ w.T) ** 2))):
        temporary = hijax.jit(f).lower(x, q).compile().memory_analysis().temp_size_in_bytes
        assert temporary < 2048 * 2048 * 4 / 10


def test_only_the_needed_residuals_are_saved():
    x, q = jnp.ones((2, 8)), quantize(normal(8, 4))
    saved = lambda f, arg: [jax.typeof(r) for r in jax.tree.leaves(jax.vjp(f, arg)[1])]
    assert saved(lambda x: matmul_q(x, q), x) == [jax.typeof(q)]
    assert saved(lambda q: matmul_q(x, q), q) == [jax.typeof(x)]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_sum_one_row_in_one_pass(platform):
    traced = jax.jit(matmul_q).trace(jnp.ones((1, 256)), quantize(normal(256, 256), "int4", axis=0))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "dot_general" not in text
    assert "while" not in text and "custom_call" not in text


def test_export_without_kernels():
    x, arrays = jnp.ones((1, 128)), jax.tree.leaves(q := hijax.to_arrays(quantize(normal(128, 64))))
    f = jax.jit(
        lambda x, *arrays: matmul_q(x, hijax.from_arrays(jax.tree.structure(q).unflatten(arrays)))
    )
    with hijax.use_kernels(False):
        close(jax.export.export(f)(x, *arrays).call(x, *arrays), x @ dense(hijax.from_arrays(q)))


def test_mistakes():
    with pytest.raises(TypeError, match=r"float32\[2,3\] @ q8\[4,2\] must agree"):
        matmul_q(normal(2, 3), quantize(normal(4, 2)))
    with pytest.raises(TypeError, match="needs a QArray"):
        matmul_q(normal(2, 2), normal(2, 2))


def test_the_leading_axis_spec_is_zero():
    q = jax.vmap(quantize, out_axes=QArraySpec())(normal(4, 2, 3))
    assert QArraySpec() == 0
    f = lambda q: jax.lax.scan(
        lambda c, row: (c + dequantize(row), None), jnp.zeros(3), q, length=2
    )[0]
    close(jax.vmap(f, QArraySpec(), axis_size=4)(q), dense(q).sum(axis=1))


@packed_or_not
@pytest.mark.parametrize("group_size", [None, 8])
def test_a_sharded_contraction(format, group_size, hijax_mesh):
    x, w = normal(8, 128), normal(128, 48)
    q = quantize(jax.device_put(w, P("i")), format, axis=0, group_size=group_size)
    close(dense(q), dense(quantize(w, format, axis=0, group_size=group_size)))
    sharded = jax.device_put(x, P(None, "i"))
    with pytest.raises(TypeError, match="is sharded.*Pass `out_sharding`"):
        matmul_q(sharded, q)
    product = jax.jit(functools.partial(matmul_q, out_sharding=P("i")))
    assert product(sharded, q).sharding.spec == P("i", None)
    close(product(sharded, q), x @ dense(q))
    x_bar, q_bar = jax.jit(jax.grad(lambda *args: product(*args).sum(), (0, 1)))(sharded, q)
    close(x_bar, np.ones((8, 48)) @ dense(q).T)
    close(q_bar, x.T @ np.ones((8, 48)))


@pytest.mark.parametrize("explicit", [True, False])
def test_a_sharded_weight_is_not_gathered(explicit):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh, q, x = (
        jax.make_mesh((4,), ("i",), (kind,)),
        quantize(normal(256, 256), axis=0),
        normal(2, 256),
    )
    with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
        placed = hijax.device_put(q, jax.NamedSharding(mesh, P(None, "i")))
        compiled = hijax.jit(matmul_q).lower(x, placed).compile()
        assert "all-gather" not in compiled.as_text()
        result = compiled(x, placed)
    close(result, x @ dense(q))


@pytest.mark.parametrize(
    "cut",
    [
        lambda w: quantize(jax.device_put(w, P("i")), axis=0, group_size=16),
        lambda w: hijax.device_put(quantize(w, axis=0, group_size=16), P("i")),
        lambda w: hijax.shard_map(dequantize, in_specs=P("i"), out_specs=P("i"))(
            quantize(w, axis=0, group_size=16)
        ),
        lambda w: hijax.shard_map(lambda w: quantize(w, axis=0, group_size=16), out_specs=P("i"))(
            jax.device_put(w, P("i"))
        ),
        lambda w: hijax.device_put(quantize(w[:56], "int4", axis=0), P("i")),
    ],
)
def test_sharding_through_a_group_is_an_error(cut, hijax_mesh):
    # 120 rows make 8 groups, so each of 8 shards would get one scale, and it would be wrong.
    with pytest.raises(ValueError, match="would cut through (a group|a byte)"):
        cut(normal(120, 4))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_that_disagree_on_a_shared_scale_are_an_error(check_vma, hijax_mesh):
    w, options = (
        jax.device_put(normal(4, 16), P(None, "i")),
        {"out_specs": P(None, "i"), "check_vma": check_vma},
    )
    with pytest.raises(ValueError, match="may not make up one value"):
        hijax.shard_map(quantize, **options)(w)
    close(dense(hijax.shard_map(lambda q: q, **options)(quantize(w))), dense(quantize(w)))


@packed_or_not
@pytest.mark.parametrize("symmetric", [True, False])
def test_one_qarrayp_fits_every_format(format, symmetric, hijax_mesh):
    w, spec = jax.device_put(normal(8, 6), P("i")), QArrayP(P("i", None))
    q = jax.jit(jax.shard_map(lambda w: quantize(w, format, symmetric=symmetric), out_specs=spec))(
        w
    )
    total = lambda q: jax.shard_map(
        lambda q: (q @ jnp.ones(6)) ** 2, in_specs=spec, out_specs=P("i")
    )(q).sum()
    close(jax.jit(jax.grad(total))(q), 2 * dense(q).sum(axis=1, keepdims=True) * np.ones(6))


def test_qarrayp_refuses_scales_that_lack_the_axis(hijax_mesh):
    q, spec = hijax.device_put(quantize(normal(8, 8), axis=0), P("i")), QArrayP(P("i"))
    with pytest.raises(ValueError, match="does not fit.*Use hijax.shard_map"):
        jax.jit(jax.shard_map(dequantize, in_specs=spec, out_specs=P("i")))(q)
    close(hijax.shard_map(dequantize, in_specs=spec, out_specs=P("i"))(q), dense(q))


@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.promotes
def test_products_at_the_ends_of_the_range(auto):
    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh) if auto else contextlib.nullcontext():
        x, q = jnp.full((1, 2), 1e-3, jnp.float16), quantize(jnp.full((2, 2), 1e5))
        close(hijax.lift(jnp.matmul)(x, q), x @ dequantize(q))
        np.testing.assert_array_equal(matmul_q(x, q / 0.0), x @ (dequantize(q) / 0.0))
        top = quantize(jnp.array([[65504, -65504]] * 2, jnp.float16), "int4", symmetric=False)
        assert jnp.isfinite(matmul_q(x, top)).all()
