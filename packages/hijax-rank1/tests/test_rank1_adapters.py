import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import close, fused, normal, wide
from hijax_rank1 import LoRA, attach_adapters, detach_adapters, init_adapters, lora, merge_adapters

KEY = jax.random.key(0)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def trained(adapters):
    return jax.tree.map(lambda x: normal(*x.shape, seed=5) / 4, adapters)


@pytest.mark.parametrize(
    ("shape", "axis", "left", "right", "formula"),
    [
        ((8, 3, 4), 0, (8, 2), (2, 3, 4), "ir,rhd->ihd"),
        ((3, 4, 8), (0, 1), (3, 4, 2), (2, 8), "hdr,ro->hdo"),
        ((5, 8, 3, 4), -3, (5, 8, 2), (5, 2, 3, 4), "lir,lrhd->lihd"),
        ((3, 3, 4, 6), (2, 0, 1), (3, 3, 4, 2), (2, 6), "xyir,ro->xyio"),
        ((8, 3, 4), -2, (8, 3, 2), (8, 2, 4), "lir,lro->lio"),
    ],
)
def test_axis_says_where_a_kernel_is_split(shape, axis, left, right, formula):
    tree = {"w": normal(*shape)}
    adapters = init_adapters(KEY, tree, select="w", rank=2, axis=lambda path, w: axis)
    assert (adapters["w"]["left"].shape, adapters["w"]["right"].shape) == (left, right)
    np.testing.assert_array_equal(wide(attach_adapters(tree, adapters)["w"]), tree["w"])
    adapters = trained(adapters)
    update = np.einsum(formula, wide(adapters["w"]["left"]), wide(adapters["w"]["right"]))
    close(merge_adapters(attach_adapters(tree, adapters, scale=3))["w"], tree["w"] + 3 * update)


def test_new_factors_keep_the_size_of_their_input():
    left = init_adapters(KEY, {"w": jnp.zeros((8, 8, 16, 2))}, select="w", rank=4, axis=(0, 1, 2))
    close(jnp.sum(left["w"]["left"] ** 2, (0, 1, 2)), np.ones(4), 0.15)


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        (-1, "no output axis"),
        ((0, 2), "adjacent"),
        ((0, 0), "once each"),
        (4, "axes of the shape"),
        ((), "one or more"),
        (1.5, "must be an integer"),
    ],
)
def test_a_bad_axis(axis, message):
    with pytest.raises((TypeError, ValueError), match=f"At 'w'.*{message}"):
        init_adapters(KEY, {"w": jnp.ones((2, 3, 4, 5))}, select="w", rank=1, axis=axis)


def test_adapters_of_another_tree():
    adapters = init_adapters(KEY, {"w": jnp.ones((2, 3))}, select="w", rank=1)
    with pytest.raises(ValueError, match=r"no leaves at \['w'\]"):
        attach_adapters({"v": jnp.ones((2, 3))}, adapters)
    with pytest.raises(TypeError, match="components of LoRA disagree"):
        attach_adapters({"w": jnp.ones((3, 3))}, adapters)


def test_detaching_undoes_attaching(tied):
    adapters = trained(init_adapters(KEY, tied, select="kernel", rank=2))
    base, found = detach_adapters(attach_adapters(tied, adapters, scale=2))
    jax.tree.map(np.testing.assert_array_equal, (base, found), (tied, adapters))
    assert base.a.kernel is base.b.kernel
    with pytest.raises(ValueError, match="no adapters"):
        detach_adapters(base)
    with pytest.raises(ValueError, match=r"scales \[1.0, 2.0\]"):
        detach_adapters([lora(normal(2, 2), normal(2, 1), normal(1, 2), n) for n in (1, 2)])


def test_a_base_of_floats_stays_floats_in_a_quantized_merge():
    convert = pytest.importorskip("hijax_qarray").quantize_like
    w = lora(normal(4, 3, dtype="float16"), normal(4, 2), normal(2, 3))
    found = merge_adapters(w, convert=convert)
    np.testing.assert_array_equal(found, merge_adapters(w).astype("float16"), strict=True)


def test_a_kernel_with_several_axes_is_stored_and_scanned(tmp_path):
    w = lora(normal(2, 8, 3, 4), normal(2, 8, 2), normal(2, 2, 3, 4), 0.5)
    hijax.save(tmp_path / "w.safetensors", w)
    loaded = hijax.load(tmp_path / "w.safetensors")
    assert str(jax.typeof(loaded)) == "lora(float32[2,8,3,4],rank=2,axis=[1],scale=0.5)"
    f = lambda w: jax.lax.scan(lambda x, w: (x, jnp.tensordot(x, w, 1)), normal(8), w)[1]
    close(fused(f)(loaded), np.einsum("i,lihd->lhd", normal(8), wide(w)))


def same_loss_and_gradient(apply, params, adapters):
    def loss(adapters, run, prepare):
        return jnp.sum(jnp.sin(run(prepare(attach_adapters(params, adapters)))))

    f = jax.value_and_grad(loss)
    found = hijax.jit(lambda a: f(a, hijax.lift(apply, strict=True), lambda tree: tree))(adapters)
    jax.tree.map(close, found, jax.jit(lambda a: f(a, apply, merge_adapters))(adapters))


def test_attention_runs_without_dense_weights():
    nn = pytest.importorskip("flax.linen")
    layer, x = nn.MultiHeadDotProductAttention(2), normal(1, 3, 8)
    params = jax.jit(layer.init)(KEY, x)
    axis = lambda path, _: (0, 1) if "/out/" in path else 0
    adapters = trained(init_adapters(KEY, params, select="kernel", rank=2, axis=axis))
    same_loss_and_gradient(lambda params: layer.apply(params, x), params, adapters)


@pytest.mark.parametrize(
    ("axis", "groups"),
    [((0, 1, 2), 1), ((0, 1, 2), 2), (-2, 1)],
    ids=["plain", "grouped", "each tap"],
)
def test_a_convolution_runs_without_dense_weights(axis, groups):
    nn = pytest.importorskip("flax.linen")
    layer, x = nn.Conv(6, (3, 2), (2, 1), feature_group_count=groups), normal(2, 5, 4, 4)
    params = jax.jit(layer.init)(KEY, x)
    adapters = trained(init_adapters(KEY, params, select="kernel", rank=2, axis=axis))
    same_loss_and_gradient(lambda params: layer.apply(params, x), params, adapters)


SIZES, PICKED = jnp.array([2, 0, 3]), jnp.array([[2, 0], [1, 1]])
USES = {
    "outputs first": (0, lambda w: jax.lax.conv(normal(2, 8, 9), w, (1,), "SAME")),
    "split": (1, lambda w: sum(normal(3, 8) @ part for part in jnp.split(w, 2, axis=-1))),
    "experts": (1, lambda w: jnp.einsum("ti,tkio->tko", normal(2, 8), w[PICKED])),
    "ragged": (1, lambda w: jax.lax.ragged_dot(normal(6, 8), w, SIZES)),
    "ragged, transposed": (1, lambda w: jax.lax.ragged_dot(normal(6, 4), w.mT, SIZES)),
    "rows": (1, lambda w: w[1][PICKED]),
    "scaled": (1, lambda w: normal(8) @ (w[0] * normal(8)[:, None] * normal(4))),
    "heads merged": (0, lambda w: normal(3) @ w.reshape(3, 32)),
    "one head": (0, lambda w: w[:, 1:3].transpose(2, 1, 0)[PICKED[0]][..., ::2] @ normal(2)),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.promotes
def test_other_uses_of_an_adapted_weight(name):
    (axis, use), params = USES[name], {"w": normal(3, 8, 4)}
    adapters = trained(init_adapters(KEY, params, select="w", rank=2, axis=axis))
    same_loss_and_gradient(lambda params: use(params["w"]), params, adapters)


def test_a_gradient_is_no_matrix():
    w = lora(normal(4, 3), normal(4, 2), normal(2, 3), 0.5)
    g = jax.grad(hijax.lift(lambda w: jnp.sum(jnp.ones(4) @ w)))(w)
    with pytest.raises(TypeError, match="apply_tangent"):
        w - 0.1 * g
    moved, ones = hijax.apply_tangent(w, g, -0.1), np.ones((4, 3))
    assert jax.typeof(moved) == jax.typeof(w)
    close(moved.base, w.base - 0.1)
    close(moved.left, w.left - 0.05 * ones @ w.right.T)
    close(moved.right, w.right - 0.05 * w.left.T @ ones)


def test_stacked_adapters_merge_into_the_base_format():
    qarray = pytest.importorskip("hijax_qarray")
    base = {"w": qarray.quantize(normal(32, 8), "int4", axis=0)}
    first = trained(init_adapters(KEY, base, select="w", rank=2))
    once = attach_adapters(base, first)
    second = trained(init_adapters(KEY, once, select="w", rank=3))
    both = attach_adapters(once, second, scale=2)
    update = lambda adapters: wide(adapters["w"]["left"]) @ wide(adapters["w"]["right"])
    wanted = wide(base["w"]) + update(first) + 2 * update(second)
    close(merge_adapters(both)["w"], wanted)
    small = merge_adapters(both, convert=qarray.quantize_like)["w"]
    assert jax.typeof(small) == jax.typeof(base["w"])
    close(small, wanted, 0.1)


@pytest.mark.parametrize(
    ("base", "stack", "merged"),
    [
        ("bfloat16", ["float32"], "float32"),
        ("float32", ["bfloat16"], "float32"),
        ("float16", ["bfloat16"], "float32"),
        ("bfloat16", ["float32", "bfloat16"], "float32"),
        ("bfloat16", ["bfloat16"], "bfloat16"),
    ],
)
def test_a_merge_rounds_no_update_away(base, stack, merged):
    w = normal(4, 3, dtype=base)
    wanted = wide(w)
    with jax.numpy_dtype_promotion("strict"):
        for dtype in stack:
            left, right = normal(4, 2, dtype=dtype), normal(2, 3, dtype=dtype)
            w, wanted = lora(w, left, right, 1e-3), wanted + 1e-3 * wide(left) @ wide(right)
        found = merge_adapters(w)
    assert found.dtype == merged
    close(found, wanted, jnp.finfo(merged).eps)


def test_an_nnx_model_keeps_moving_under_adapters(nnx):
    def build():
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(8, 8, rngs=rngs)
        return nnx.Sequential(linear, nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, twin, x = build(), build(), normal(4, 8)
    adapters = init_adapters(KEY, model, select="kernel", rank=2)
    forward = lambda model: jnp.sum(jnp.sin(model(x)))
    loss = lambda adapters, model: hijax.lift(forward)(attach_adapters(model, adapters))
    step, plain = nnx.jit(nnx.value_and_grad(loss)), nnx.jit(forward)
    for _ in range(3):
        value, gradient = step(adapters, model)
        close(value, plain(twin))
    close(model.layers[1].mean[...], twin.layers[1].mean[...])
    assert twin.layers[1].mean[...].any()
    assert gradient["layers/0/kernel/value"]["right"].any()
    assert not isinstance(model.layers[0].kernel.get_value(), LoRA)


@pytest.fixture
def tied(nnx):
    class Tied(nnx.Module):
        def __init__(self):
            self.a, self.b = (nnx.Linear(4, 4, rngs=nnx.Rngs(n)) for n in (0, 1))
            self.b.kernel, self.c = self.a.kernel, self.b
            self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.c(self.b(self.a(x)))

    return Tied()


@pytest.mark.parametrize("select", ["kernel", "c/kernel"])
def test_shared_weights_stay_shared(tied, select):
    adapters = trained(init_adapters(KEY, tied, select=select, rank=2))
    (pair,) = adapters.values()
    attached = attach_adapters(tied, adapters)
    for model in attached, merge_adapters(attached):
        assert model.a.kernel is model.b.kernel
        assert model.b is model.c
    x, kernel = normal(4), tied.a.kernel[...]
    loss = lambda adapters: hijax.lift(attach_adapters(tied, adapters))(x).sum()
    dense = lambda p: (x @ jnp.linalg.matrix_power(kernel + p["left"] @ p["right"], 3)).sum()
    (found,) = jax.grad(loss)(adapters).values()
    jax.tree.map(close, found, jax.grad(dense)(pair))


def test_an_adapter_for_each_use_of_a_shared_weight(tied):
    pair = lambda seed: {"left": normal(4, 1, seed=seed), "right": normal(1, 4)}
    adapters = {f"{name}/kernel/value": pair(seed) for seed, name in enumerate("abc")}
    attached = attach_adapters(tied, adapters)
    for seed, layer in enumerate([attached.a, attached.b, attached.c]):
        np.testing.assert_array_equal(layer.kernel.get_value().left, pair(seed)["left"])
    assert attached.norm.mean is tied.norm.mean


@pytest.mark.parametrize("is_pytree", [False, True], ids=["no pytree", "a cycle"])
def test_merging_reaches_what_attaching_does(nnx, is_pytree):
    class Model(nnx.Module, pytree=is_pytree):
        def __init__(self):
            self.layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            self.layer.parent = nnx.data(self)

    model = Model()
    adapters = trained(init_adapters(jax.random.key(0), model, select="kernel", rank=np.int64(2)))
    [factors] = adapters.values()
    found = merge_adapters(attach_adapters(model, adapters)).layer.kernel.get_value()
    assert not isinstance(found, LoRA)
    close(
        found, wide(model.layer.kernel.get_value()) + wide(factors["left"]) @ wide(factors["right"])
    )


def test_a_plain_kernel_with_more_than_two_axes_needs_its_axis():
    with pytest.raises(ValueError, match=r"'query'.*\(16, 2, 8\).*Pass `axis`"):
        init_adapters(KEY, {"query": jnp.zeros((16, 2, 8))}, select="query", rank=2)


@pytest.mark.parametrize(
    ("shape", "axis", "left", "right"),
    [
        ((16, 2, 8), 0, (16, 2), (2, 2, 8)),
        ((2, 8, 16), (0, 1), (2, 8, 2), (2, 16)),
        ((3, 16, 2, 8), 1, (3, 16, 2), (3, 2, 2, 8)),
        ((3, 8, 16), -1, (3, 8, 2), (3, 2, 16)),
    ],
)
def test_a_quantized_weight_knows_its_input_axes(shape, axis, left, right):
    tree = {"w": pytest.importorskip("hijax_qarray").quantize(normal(*shape), axis=axis)}
    for _ in "once", "on top of an adapter":
        adapters = init_adapters(KEY, tree, select="w", rank=2)
        assert (adapters["w"]["left"].shape, adapters["w"]["right"].shape) == (left, right)
        tree = attach_adapters(tree, adapters)
