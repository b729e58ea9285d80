"""Array code on quantized arrays, against the same code on the arrays that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from helpers import host_normal as normal
from hijax_qarray import QArray, dequantize, from_codes, matmul_q, quantize, quantize_like, to_codes
from hijax_qarray.kernels import merged_block


def coded(shape, format, blocks, seed=0, **options):
    """Random codes, which unlike `quantize` compile nothing."""
    rng, bits = np.random.default_rng(seed), 4 if "fp4" in format else int(format[-1])
    low = -(2 ** (bits - 1)) if format.startswith("int") else 0
    groups = [-(-n // b) for n, b in zip(shape, blocks) if b]
    parts = {"scale": lambda groups: rng.uniform(0.01, 0.1, groups).astype(np.float32)} | options
    parts = {name: x(groups) if callable(x) else x for name, x in parts.items()}
    return from_codes(
        rng.integers(low, low + 2**bits, shape), format=format, blocks=blocks, **parts
    )


def nested(format, blocks, **options):
    return lambda groups: coded(groups, format, blocks, 1, **options)


# Each way of storing codes or scales, for a matrix of shape (64, 24) that is grouped along axis 0.
KINDS = {
    "by columns": lambda: coded((64, 24), "int8", (None, 1)),
    "zero points": lambda: coded(
        (64, 24), "int3", (32, 1), zero_point=lambda groups: np.ones(groups, np.int8)
    ),
    "packed across": lambda: coded(
        (64, 24), "uint4", (32, 1), offset=lambda groups: normal(*groups), packed_axis=1
    ),
    "mxfp4": lambda: coded(
        (64, 24), "mxfp4", (32, 1), scale=lambda g: np.arange(100, 148, dtype=np.uint8).reshape(g)
    ),
    "nvfp4": lambda: quantize(normal(64, 24), "nvfp4", axis=0),
    "two levels": lambda: coded(
        (64, 24), "uint5", (16, 1), scale=nested("uint6", (4, 1)), offset=nested("int6", (4, 1))
    ),
    "flat": lambda: coded((64, 24), "nf4", (32, 1), scale=lambda _: coded((48,), "int8", (5,))),
}


def moves(w):
    halves = jnp.split(w, [48])
    return [
        *jnp.split(w, [5, 16], axis=1),
        *halves,
        jnp.concatenate(halves[::-1]),
        jnp.concatenate([w[:, :5], w[:, 7::2], w], axis=1),
        jnp.stack([w, w[:, ::-1]], axis=1),
        w.reshape(4, 16, 8, 3),
        w.reshape(2, 4, 8, 24).reshape(64, 2, 12),
        w.T.reshape(8, 192),
        w.reshape(2, 32, 24)[jnp.array([1, 1, 0])],
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_moving_entries_keeps_them_quantized_and_exact(kind):
    q = KINDS[kind]()
    found = hijax.jit(hijax.lift(moves, strict=True))(q)
    assert all(isinstance(x, QArray) for x in found)
    for got, wanted in zip(hijax.jit(hijax.materialize)(found), jax.jit(moves)(dequantize(q))):
        np.testing.assert_array_equal(got, wanted)


def factorizations(size, rng):
    shape = []
    while size > 1:
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return tuple(shape)


@pytest.mark.parametrize("seed", range(12))
def test_any_reshape_is_exact_whether_or_not_it_stays_quantized(seed):
    rng = np.random.default_rng(seed)
    old = factorizations(576, rng)
    blocks = [rng.choice([1, 1, None, None, 4, 16, 24]) for _ in old]
    q = coded(old, ["int4", "int8", "int6"][seed % 3], blocks, seed)
    shapes = [factorizations(576, rng) for _ in range(4)]
    f = hijax.lift(lambda w: [w.reshape(shape) for shape in shapes])
    found, whole = hijax.jit(lambda w: (f(w), dequantize(w)))(q)
    for got, shape in zip(found, shapes):
        np.testing.assert_array_equal(hijax.materialize(got), np.reshape(whole, shape))


def are_blocks(groups):
    """Whether the entries that have the same number form equal boxes, by NumPy alone."""
    first = np.argwhere(groups == groups.flat[0]).max(0) + 1
    boxes = np.stack([n // size for n, size in zip(np.indices(groups.shape), first)], -1)
    pairs = np.unique(np.column_stack([groups.ravel(), boxes.reshape(groups.size, -1)]), axis=0)
    return len(pairs) == len(np.unique(groups)) == len(np.unique(pairs[:, 1:], axis=0))


@pytest.mark.parametrize("seed", range(4))
def test_a_reshape_or_transpose_that_cuts_no_group_keeps_the_type(seed):
    rng, count = np.random.default_rng(seed), 0
    while count < 8:
        old, new = factorizations(144, rng), factorizations(144, rng)
        blocks = [rng.choice([1, 1, None, None, 2, 3, 4, 12]) for _ in old]
        boxes = [n // (block or size) for n, block, size in zip(np.indices(old), blocks, old)]
        order = rng.permutation(len(old))
        if are_blocks(np.ravel_multi_index(boxes, old).transpose(order).reshape(new)):
            q, count = coded(old, ["int4", "int8", "int6", "int3"][seed % 4], blocks), count + 1
            f = hijax.lift(lambda w, order=order, new=new: w.transpose(order).reshape(new))
            assert isinstance(jax.eval_shape(f, q), QArray.Type), (old, blocks, order, new)


@pytest.mark.parametrize(
    ("spec", "shape"),
    [(jax.P(None, "i"), (64, 2, 12)), (jax.P(None, "i"), (2, 32, 24)), (jax.P("i"), (2, 32, 24))],
)
@pytest.mark.parametrize("kind", ["zero points", "packed across", "mxfp4"])
def test_so_does_one_of_a_sharded_array(kind, spec, shape):
    q, f = KINDS[kind](), hijax.lift(lambda w: w.reshape(shape).T, strict=True)
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        found = hijax.jit(f)(hijax.device_put(q, spec))
        found = np.asarray(dequantize(found))
    np.testing.assert_array_equal(found, dequantize(q).reshape(shape).T)


@pytest.mark.parametrize(
    "f",
    [
        lambda w: jnp.split(w, [3]),
        lambda w: w[3:],
        lambda w: w.reshape(24, 64),
        lambda w: jnp.concatenate([w[:33], w]),
        lambda w: jnp.concatenate([w, jnp.ones((64, 1))], axis=1),
        lambda w: w.at[:, 0].add(1.0),
        lambda w: w[::-1],
    ],
)
def test_strict_refuses_what_the_groups_do_not_allow(f):
    q = coded((64, 24), "int4", (32, 1))
    with pytest.raises(hijax.MaterializationError):
        jax.make_jaxpr(hijax.lift(f, strict=True))(q)
    found, wanted = hijax.materialize(hijax.lift(f)(q)), dense(f)(q)
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


def dense(f):
    return lambda *args: f(*hijax.materialize(args))


@pytest.mark.promotes
def test_operators_agree_with_the_dense_array():
    q = coded((64, 24), "int4", (32, 1))
    for f in lambda w: w * jnp.arange(24.0), lambda w: w[jnp.array([3, 40])], lambda w: w[32]:
        np.testing.assert_allclose(hijax.materialize(f(q)), f(dequantize(q)), rtol=1e-6)


def agree(f, *args):
    """Values, and both gradients, under strict lift and on dense arrays."""

    def results(f, *args):
        y, back = jax.vjp(f, *args)
        return y, back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    found = hijax.jit(lambda *args: results(hijax.lift(f, strict=True), *args))(*args)
    wanted = jax.jit(lambda *args: results(f, *args))(*hijax.materialize(args))
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5 * np.abs(want).max())


def temporaries(f, *args):
    return hijax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.promotes
def test_gradients_pass_through_moves_and_scalings():
    def f(x, w, v):
        q, k, _ = jnp.split(w * v, 3, axis=1)
        heads = jnp.concatenate(jnp.split(w, 2)[::-1]).reshape(64, 3, 8) * v[:8]
        return x @ q + x @ (k * x[0, :, None]) + jnp.einsum("td,dhk->thk", x, heads)[:, 1]

    agree(f, normal(3, 64), KINDS["zero points"](), normal(24))


SIZES = np.int32([5, 0, 1, 9])


@pytest.mark.parametrize(
    ("format", "blocks", "sizes"),
    [
        ("int4", (1, 32, 1), SIZES),
        ("int8", (None, None, 1), [0, 17, 0, 0]),
        ("nf4", (2, 1, 8), [0] * 4),
    ],
)
def test_ragged_dot(format, blocks, sizes):
    f = lambda x, w: lax.ragged_dot(x, w, jnp.asarray(sizes))
    agree(f, normal(17, 64), coded((4, 64, 80), format, blocks))


def test_a_scaled_weight_meets_any_product():
    q, rows, columns = (
        coded((4, 64, 24), "int4", (None, 32, None)),
        normal(1, 64, 1),
        normal(1, 1, 24),
    )

    def f(x, w, rows, columns):
        w = w * rows * columns
        heads = jnp.einsum("td,edhk->tehk", x[0], w.reshape(4, 64, 3, 8))[:, 0].reshape(17, 24)
        grouped = convolution(feature_group_count=2)(
            jnp.tile(x, (1, 1, 2)) * jnp.arange(128.0)[None, None], w
        )
        return lax.ragged_dot(x[0], w, SIZES) + grouped[0] / 100 + heads

    agree(f, normal(1, 17, 64), q, rows, columns)


@pytest.mark.parametrize("inside", [False, True])
def test_ragged_dot_maps(inside):
    args = (
        normal(2, 17, 64),
        coded((2, 4, 64, 80), "int4", (1, 1, 32, 1)),
        np.stack([SIZES, SIZES[::-1]]),
    )
    strict = lambda f: hijax.lift(f, strict=True)
    f = strict(jax.vmap(lax.ragged_dot)) if inside else jax.vmap(strict(lax.ragged_dot))
    wanted = [lax.ragged_dot(*own) for own in zip(*hijax.materialize(args))]
    np.testing.assert_allclose(hijax.jit(f)(*args), wanted, atol=1e-4)


def convolution(**options):
    options = {"window_strides": (1,), "padding": "SAME"} | options
    return lambda x, w: lax.conv_general_dilated(
        x, w, dimension_numbers=("NWC", "WIO", "NWC"), **options
    )


@pytest.mark.parametrize(
    ("kernel", "blocks", "options"),
    [
        ((3, 64, 50), (1, 32, 1), {"window_strides": (2,), "rhs_dilation": (2,)}),
        ((3, 64, 50), (1, 1, 64), {"lhs_dilation": (2,), "padding": [(1, 2)]}),
        ((3, 16, 256), (None, None, 1), {"feature_group_count": 4}),
        ((3, 64, 64), (1, 8, 1), {"feature_group_count": 2}),
        ((4, 1, 2200), (None, 1, 1), {"feature_group_count": 1100}),
        ((3, 32, 64), (None, None, 1), {"batch_group_count": 2}),
    ],
)
def test_convolution(kernel, blocks, options):
    x = normal(2, 7, kernel[1] * options.get("feature_group_count", 1))
    agree(convolution(**options), x, coded(kernel, "int4", blocks))


def test_convolution_maps_and_has_second_derivatives():
    x, q = normal(2, 1, 7, 64), coded((2, 3, 64, 32), "int4", (1, 1, 32, 1))

    def f(conv, x, w):
        slope = jax.grad(lambda x, w: jnp.sin(jax.vmap(conv)(x, w)).sum())
        return jax.grad(lambda w: (slope(x, w) ** 2).sum())(w)

    found = hijax.jit(lambda x, w: f(hijax.lift(convolution(), strict=True), x, w))(x, q)
    wanted = jax.jit(lambda x, w: f(convolution(), x, w))(x, dequantize(q))
    np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


PRODUCTS = {
    "ragged": (lambda x, w: lax.ragged_dot(x[0], w, SIZES), (1, 32, 1)),
    "gather": (
        lambda x, w: jnp.einsum("td,tdf->tf", x[0, :2], w[jnp.array([3, 1])]),
        (None, 32, 1),
    ),
    "convolution": (convolution(), (1, 32, 1)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradient_hold_no_dense_weight(name):
    f, blocks = PRODUCTS[name]
    x, q = normal(1, 16, 512), coded((4, 512, 512), "int4", blocks)
    both = jax.value_and_grad(lambda x, w: jnp.sin(hijax.lift(f, strict=True)(x, w)).sum())
    assert temporaries(both, x, q) < 4 * q.size / 3


@pytest.mark.parametrize("name", ["ragged", "convolution"])
def test_a_policy_saves_a_product(name):
    f, blocks = PRODUCTS[name]
    x, q = normal(1, 16, 64), coded((4, 64, 8), "int4", blocks)

    def count(policy):
        layer = jax.checkpoint(lambda x, w: jnp.sin(f(x, w)), policy=policy)
        program = jax.make_jaxpr(jax.grad(lambda x, w: hijax.lift(layer)(x, w).sum()))(x, q)
        return str(program).count("ragged_dot_q" if name == "ragged" else "convolve_q")

    saving = lambda primitive, *_, **__: primitive.name.startswith(name[:4])
    assert count(saving) == count(jax.checkpoint_policies.nothing_saveable) - 1


@pytest.mark.parametrize("blocks", [(1, 32), (1, 512)])
def test_a_product_of_two_decodes_neither_whole(blocks):
    left, right = coded((500, 512), "int4", blocks), coded((512, 512), "nf4", (64, 1), 1)
    f = hijax.lift(lambda a, b: a @ b, strict=True)
    np.testing.assert_allclose(f(left, right), dense(jnp.matmul)(left, right), atol=1e-5)
    tall, wide = coded((64, 2**14), "int4", blocks), coded((2**14, 64), "nf4", (64, 1))
    assert temporaries(f, tall, wide) < 4 * tall.size / 2


def test_the_packages_functions_work_inside_lift():
    x, q = normal(3, 64), coded((2, 64, 24), "int4", (1, 32, 1))

    def f(x, w):
        layers = lax.scan(
            lambda _, layer: (None, hijax.lift(jnp.matmul)(x, layer)), None, w, length=2
        )[1]
        again = quantize_like(dequantize(w), w)
        return layers, matmul_q(x, w[1]), to_codes(w).codes, to_codes(again).codes

    for found, wanted in zip(hijax.jit(hijax.lift(f))(x, q), hijax.jit(f)(x, q)):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_reshape_keeps_a_group_that_fills_the_new_axis_as_one_block():
    q = coded((2, 64), "int8", (1, 16))
    assert hijax.lift(lambda w: w.reshape(2, 4, 16))(q).blocks == (1, 1, 16)


@pytest.mark.parametrize(("shape", "block"), [((2, 4, 6), None), ((2, 6, 4), 4)])
def test_axes_merge_only_if_the_last_holds_whole_groups(shape, block):
    assert merged_block(jax.typeof(coded(shape, "int8", (1, 1, 4))), range(3)) == block
