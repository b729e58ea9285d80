"""Types from different plugins together, and compositions that users of such libraries have met."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_qarray import QArray, dequantize, matmul_q, quantize, quantize_like
from hijax_rank1 import (
    LoRA,
    attach_adapters,
    init_adapters,
    lora,
    low_rank,
    matmul_r1,
    merge_adapters,
    outer,
)
from hijax_testing import Case, parametrize_with_checks
from hijax_tuple import TupP, TupTy, make_tup

P = jax.P
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def view(value):
    return (
        tuple(map(view, value))
        if isinstance(jax.typeof(value), TupTy)
        else hijax.materialize(value)
    )


def normal(*shape, key=None):
    return jax.random.normal(
        jax.random.fold_in(jax.random.key(0) if key is None else key, sum(shape)), shape
    )


def mixed(key):
    tup = make_tup(
        quantize(normal(4, 4, key=key), "int4"),
        low_rank(normal(4, 2, key=key), normal(2, 3, key=key)),
    )
    return normal(2, 4, key=key), tup


def qlora(key):
    return normal(2, 4, key=key), lora(
        quantize(normal(4, 6, key=key), "nf4", axis=0), normal(4, 1, key=key), normal(1, 6, key=key)
    )


@parametrize_with_checks(
    Case(
        "tuple_of_hi_values",
        lambda x, tup: matmul_r1(matmul_q(x, tup[0]), tup[1]),
        mixed,
        lambda x, tup: x @ tup[0] @ tup[1],
        view=view,
        shardings=(P("i"), TupP([P(), P()])),
    ),
    Case(
        "qlora",
        hijax.lift(jnp.matmul, strict=True),
        qlora,
        jnp.matmul,
        shardings=(P(), P(None, "i")),
    ),
    Case(
        "one_scale_in_all",
        matmul_q,
        lambda key: (normal(2, 4, key=key), quantize(normal(4, 3, key=key), axis=None)),
        jnp.matmul,
    ),
)
def test_conformance(case, check):
    check(case)


# For each type: a value from a vector, its double, and the array behind it.
KINDS = {
    "quantized": (quantize, lambda q: quantize(2 * dequantize(q))),
    "rank 1": (lambda x: outer(x, x), lambda a: 2 * a),
    "tuple": (lambda x: make_tup(x, x.sum()), lambda t: make_tup(2 * t[0], 2 * t[1])),
}
flat = lambda value: jnp.concatenate([x.ravel() for x in jax.tree.leaves(view(value))])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("module", [jax, hijax])
def test_vmap_of_a_scan_that_doubles_its_carry(kind, module):
    make, double = KINDS[kind]
    scan = getattr(module, "lax", module).scan
    eightfold = lambda value: flat(scan(lambda c, _: (double(c), None), value, length=3)[0])
    xs = normal(4, 3)
    values = module.vmap(make)(xs)
    close(module.vmap(eightfold)(values), 8 * module.vmap(flat)(values))
    gradient = jax.grad(lambda x: jnp.sum(eightfold(make(x)) ** 2))
    close(module.vmap(gradient)(xs), [gradient(x) for x in xs])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_carry_in_scan_and_fori_loop(kind, wrap):
    make, double = KINDS[kind]
    value = make(normal(3))
    scanned = wrap(lambda v: jax.lax.scan(lambda c, _: (double(c), None), v, length=3)[0])(value)
    looped = wrap(lambda v: jax.lax.fori_loop(0, 3, lambda _, c: double(c), v))(value)
    close([flat(scanned), flat(looped)], [8 * flat(value)] * 2)


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoint_recomputes_and_changes_no_gradient(kind):
    make, double = KINDS[kind]
    f = lambda value: jnp.sum(jnp.sin(flat(double(value))))
    value = make(normal(3))
    close(flat(jax.jit(jax.grad(hijax.checkpoint(f)))(value)), flat(jax.grad(f)(value)))
    # The derivative of the sine needs a cosine, which only a checkpoint leaves to the backward pass.
    backward = lambda f: str(jax.make_jaxpr(jax.vjp(f, value)[1])(1.0))
    assert "cos" in backward(hijax.checkpoint(f)) and "cos" not in backward(f)


def test_jvp_of_vmap_with_a_constant_weight():
    q, xs = quantize(normal(3, 5)), normal(4, 2, 3)
    _, tangent = jax.jvp(jax.vmap(lambda x: matmul_q(x, q)), (xs,), (2 * xs,))
    close(tangent, 2 * xs @ dequantize(q))


def test_second_derivatives_through_shard_map(hijax_mesh):
    q, x = quantize(normal(3, 3)), jax.device_put(normal(8, 3), P("i"))
    sharded = hijax.shard_map(
        lambda x, q: jnp.sin(matmul_q(x, q)), in_specs=(P("i"), P()), out_specs=P("i")
    )
    dense = lambda x, w: jnp.sin(jnp.matmul(x, w))

    def curvature(f, w):
        return jax.jit(jax.grad(lambda w: jnp.sum(jax.grad(lambda x: f(x, w).sum())(x) ** 2)))(w)

    close(curvature(sharded, q), curvature(dense, dequantize(q)))


def test_a_gradient_through_scan_does_not_copy_the_weights():
    stack = jax.eval_shape(lambda: quantize(jnp.zeros((16, 512, 512)), axis=1))
    loss = lambda x, ws: hijax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0].sum()
    compiled = hijax.jit(jax.grad(loss)).lower(jnp.ones((1, 512)), stack).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < hijax.nbytes(stack) / 2


def mlp(params, x):
    if isinstance(params, dict):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0]
    return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x)


@pytest.mark.parametrize("jit", [jax.jit, hijax.jit])
@pytest.mark.parametrize(
    "convert", [lambda w: w, lambda w: quantize(w, "nf4", axis=-2, group_size=64)]
)
def test_training_adapters_builds_nothing_dense(convert, jit):
    base = [convert(jnp.zeros((1024, 1024))) for _ in range(3)]
    adapters = init_adapters(jax.random.key(0), base, select="", rank=4)
    loss = lambda adapters, base, x: hijax.lift(mlp, strict=True)(
        attach_adapters(base, adapters), x
    ).sum()
    compiled = jit(jax.grad(loss)).lower(adapters, base, jnp.ones((8, 1024))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 1024 * 4 / 2


@pytest.mark.parametrize(
    "convert", [lambda w: w, lambda w: quantize(w, "nf4", axis=-2, group_size=64)]
)
def test_training_scanned_adapters_does_not_copy_the_base(convert):
    base = {"stack": convert(jnp.zeros((32, 512, 512)))}
    adapters = init_adapters(jax.random.key(0), base, select="", rank=1, axis=-2)
    loss = lambda adapters, base, x: hijax.lift(mlp, strict=True)(
        attach_adapters(base, adapters), x
    ).sum()
    compiled = hijax.jit(jax.grad(loss)).lower(adapters, base, jnp.ones((1, 512))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < hijax.nbytes(base) / 2


def test_new_adapters_change_nothing_and_merging_keeps_small_updates():
    base = {"w": quantize(normal(16, 8), "int4", axis=0), "b": jnp.ones(8)}
    adapters = init_adapters(jax.random.key(0), base, select="w", rank=2)
    attached = attach_adapters(base, adapters)
    assert isinstance(attached["w"], LoRA) and attached["b"] is base["b"]
    np.testing.assert_array_equal(hijax.materialize(attached["w"]), dequantize(base["w"]))
    loss = lambda adapters: hijax.materialize(attach_adapters(base, adapters)["w"]).sum()
    assert jax.grad(loss)(adapters)["w"]["right"].all(), "New adapters must be able to learn."

    update = 0.01 * base["w"].scale
    factors = {"left": jnp.ones((16, 1)), "right": 4 * update[None]}
    attached = attach_adapters(base, {"w": factors}, scale=0.25)
    np.testing.assert_allclose(
        merge_adapters(attached)["w"] - dequantize(base["w"]), np.tile(update, (16, 1)), rtol=1e-3
    )
    assert isinstance(merge_adapters(attached, convert=quantize_like)["w"], QArray)


def test_adapter_mistakes():
    tree = {"w": normal(4, 4), "b": normal(4)}
    with pytest.raises(TypeError, match="At 'b'.*needs a floating-point matrix"):
        init_adapters(jax.random.key(0), tree, select="", rank=1)
    with pytest.raises(ValueError, match=r"no leaves at \['v'\]"):
        attach_adapters(tree, {"v": {}})
    with pytest.raises(TypeError, match="m is 4 in `base`, but 3"):
        lora(tree["w"], normal(3, 1), normal(1, 4))
