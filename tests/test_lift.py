"""`lift`, `explain` and the fusion in `hijax.jit`, on the bundled types."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import helpers
import hijax
from helpers import normal
from hijax._types.stand_ins import Unlift
from hijax_qarray import QArray, dequantize, quantize
from hijax_rank1 import lora, low_rank

P = jax.P


close = functools.partial(helpers.alike, rtol=2e-5)


WEIGHTS = {
    "int4": lambda: quantize(normal(3, 8, 8), "int4", axis=1, group_size=4),
    "low rank": lambda: low_rank(normal(3, 8, 2), normal(3, 2, 8)),
    "lora": lambda: lora(quantize(normal(3, 8, 8)), normal(3, 8, 2), normal(3, 2, 8)),
}


def sharded(x, w):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    by_rows = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
    by_columns = jax.shard_map(
        jnp.matmul, mesh=mesh, in_specs=(P(), P(None, "i")), out_specs=P(None, "i")
    )
    return by_columns(by_rows(x, w[0]), w[1])


FUSED = {
    "dot": lambda x, w: jnp.dot(x, w[0]) + x @ w[1].T + (w[2] @ x.T).T,
    "einsum": lambda x, w: jnp.einsum("bi,lji->jlb", x, w.transpose(0, 2, 1)),
    "batched dot": lambda x, w: lax.dot_general(
        w.T, jnp.stack([x] * 3), (((1,), (2,)), ((2,), (0,)))
    ),
    "arithmetic": lambda x, w: x @ (-w[0] / 3 * x[0, 0]),
    "slices": lambda x, w: x[:, :4] @ w[1, 4:, 1:6] + w[0][3][:5][None],
    "lookups": lambda x, w: (
        w[0][jnp.array([[7, -1], [0, 3]])]
        + jnp.take(w[1], jnp.array([1, 99]), axis=0, mode="clip")[None]
    ),
    "lookup per example": lambda x, w: jax.vmap(lambda i: w[0][i])(jnp.array([3, 1])),
    "jit": lambda x, w: jax.jit(lambda w: x @ w[0])(w),
    "scan": lambda x, w: lax.scan(
        lambda x, layer: (jnp.tanh(x @ layer.T @ w[0] / 16), x), x, w, reverse=True
    ),
    "fori_loop": lambda x, w: lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ w[i]), x),
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, lambda w: x @ w[0], lambda w: x @ w[1], w),
    "checkpoint": lambda x, w: jax.checkpoint(lambda w: jnp.sin(x @ w))(w[0].T),
    "shard_map": sharded,
    "vmap": lambda x, w: jax.vmap(lambda layer: jax.vmap(lambda row: layer @ row)(x))(w),
    "stop_gradient": lambda x, w: x @ lax.stop_gradient(w[0]) @ w[1],
}


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("name", FUSED)
def test_fused_with_gradients(name, weight):
    f, x, w = FUSED[name], normal(2, 8), WEIGHTS[weight]()
    lifted, dense = hijax.lift(f, strict=True), lambda x, w: f(x, hijax.materialize(w))
    loss = lambda g: (
        lambda x, w: sum(jnp.sum(y**2) for y in jax.tree.leaves(hijax.materialize(g(x, w))))
    )
    both = lambda g: jax.jit(
        lambda x, w: (g(x, w), hijax.to_arrays(jax.grad(loss(g), (0, 1))(x, w)))
    )(x, w)
    close(both(lifted), both(dense))


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("name", sorted(FUSED.keys() - {"arithmetic"}))
def test_a_cast_up_from_16_bits_stays_fused(name, adapted):
    # These entries are exact in bfloat16, so that float32's tolerance holds.
    codes = jnp.round(normal(3, 8, 8) * 20).clip(-127, 127).at[:, 0].set(127)
    x, w = normal(2, 8), quantize((codes / 128).astype(jnp.bfloat16), axis=1)
    if adapted:
        w = lora(w, jnp.sign(normal(3, 8, 2)) / 8, jnp.sign(normal(3, 2, 8)) / 4)
    f = lambda x, w: FUSED[name](x, w.astype(jnp.float32))
    loss = lambda g: lambda x, w: sum(jnp.sum(y**2) for y in jax.tree.leaves(g(x, w)))
    both = lambda g: jax.jit(lambda x, w: (g(x, w), jax.grad(loss(g))(x, w)))
    close(both(hijax.lift(f, strict=True))(x, w), both(f)(x, hijax.materialize(w)))


def test_adapters_on_a_16_bit_base_that_is_cast_up_get_their_gradient():
    x, q = normal(2, 8), quantize(normal(8, 8).astype(jnp.bfloat16))
    f = hijax.lift(lambda w: (x @ w.astype(jnp.float32)).sum(), strict=True)
    factors = normal(8, 2), normal(2, 8)
    found = hijax.jit(jax.grad(lambda factors: f(lora(q, *factors))))(factors)
    close(found, jax.grad(lambda factors: (x @ factors[0] @ factors[1]).sum())(factors))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "f",
    [
        lambda w: w,
        lambda w: w.T[1:] * 3,
        lambda w: w + w,
        lambda w: w[2],
        lambda w: w.astype(jnp.int32),
        lambda w: w.astype(jnp.bfloat16).astype(jnp.float32),
        lambda w: lax.scan(lambda c, _: (c + w, w), w, length=2),
        lambda w: jnp.take(w, jnp.array([1, 9]), axis=0, fill_value=1e-20),
    ],
)
def test_a_cast_up_keeps_the_rounding_outside_products(f, dtype):
    q, g = quantize((normal(4, 6) * 9).astype(dtype)), lambda w: f(w.astype(jnp.float32))
    helpers.alike(hijax.lift(g)(q), g(dequantize(q)), rtol=0)


def test_while_loop_also_with_a_batched_condition():
    def f(x, w):
        layer = w[0]
        step = lambda c: (c[0] + 1, jnp.tanh(c[1] @ layer))
        return jax.vmap(lambda n: lax.while_loop(lambda c: c[0] < n, step, (0, x)))(
            jnp.array([1, 3])
        )

    x, w = normal(2, 8), WEIGHTS["int4"]()
    close(hijax.lift(f, strict=True)(x, w), f(x, dequantize(w)))


def test_jit_does_not_go_through_a_lifted_lookup_again(monkeypatch):
    monkeypatch.delattr("hijax._lift.interpreter.evaluate_for_jit")
    q, i = quantize(normal(4, 8)), jnp.array([3, 1])
    close(hijax.jit(hijax.lift(lambda w, i: w[i]))(q, i), dequantize(q)[i])


def test_indices_out_of_bounds_are_filled():
    f, q = lambda w: jnp.take(w, jnp.array([1, 9, -9]), axis=0), quantize(normal(4, 3))
    close(hijax.lift(f, strict=True)(q), f(dequantize(q)))


@pytest.mark.parametrize(
    "f",
    [
        lambda w: jnp.sin(w),
        lambda w: w.reshape(-1),
        lambda w: w.astype(jnp.int32),
        lambda w: w[:, ::-1],
        lambda w: lax.scan(lambda c, _: (c + 1, None), w, length=2)[0],
        lambda w: lax.scan(lambda c, row: (c, row + 1), (), w[0])[1],
        lambda w: lax.conv(w[None], w[None], (1, 1), "VALID"),
    ],
)
def test_anything_else_materializes(f):
    w = WEIGHTS["int4"]()
    close(hijax.lift(f)(w), f(dequantize(w)))
    with pytest.raises(
        hijax.MaterializationError, match=r"test_lift.py:\d+ needs the dense array of qint4"
    ):
        hijax.lift(f, strict=True)(w)


def test_two_types_in_one_product():
    q, a = quantize(normal(8, 8)), low_rank(normal(8, 2), normal(2, 8))
    close(q @ a, dequantize(q) @ hijax.materialize(a))


@pytest.mark.parametrize(
    "wrap", [hijax.lift, lambda f: hijax.jit(lambda x, q: f(x, dequantize(q)))]
)
def test_custom_derivatives_are_kept(wrap):
    forward, reverse = jax.custom_jvp(lambda x, w: x @ w), jax.custom_vjp(lambda x, w: x @ w)
    forward.defjvp(lambda p, t: (forward(*p), 3 * t[0] @ p[1]))
    reverse.defvjp(lambda x, w: (x @ w, w), lambda w, g: (3 * g @ w.T, None))
    x, q = normal(2, 8), quantize(normal(8, 8))
    for f in forward, reverse:
        close(
            jax.grad(lambda x, f=f: wrap(f)(x, q).sum())(x), 3 * jnp.ones((2, 8)) @ dequantize(q).T
        )


def test_values_and_other_leaves_pass_through():
    q = quantize(normal(4, 4))
    out = hijax.lift(lambda tree, mode: {**tree, "t": tree["w"].T, "mode": mode})(
        {"w": q, "f": len}, mode="a"
    )
    assert out["w"] is q and isinstance(out["t"], QArray)
    assert (out["f"], out["mode"]) == (len, "a")


def test_changing_an_argument_is_an_error():
    with pytest.raises(TypeError, match="changed one of its arguments in place"):
        hijax.lift(lambda d: d.update(w=d["w"] + 1))({"w": quantize(normal(4, 4))})


def test_explain(capsys):
    def f(x, w):
        y = x @ w
        return y + jnp.sin(w).sum()

    steps = hijax.explain(f, normal(2, 8), quantize(normal(8, 4)))
    line = f.__code__.co_firstlineno
    assert [(s.operation, s.fused, s.nbytes, s.source) for s in steps] == [
        ("dot_general", True, 128, f"{__file__}:{line + 1}"),
        ("sin", False, 128, f"{__file__}:{line + 2}"),
    ]
    assert "1 fused, 1 materialized (128 bytes)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "f", [lambda x, q: x @ q, lambda x, q: x @ q.T, lambda x, q: jnp.einsum("bi,ji->bj", x, q)]
)
def test_hijax_jit_fuses(f):
    x, q = normal(2, 8), quantize(normal(8, 8))
    names = [repr(p).partition("[")[0] for p in hijax.primitives_of(hijax.jit(f), x, q)]
    assert names[-1] == "matmul_q" and "materialize" not in names
    assert "transpose" not in hijax.jit(f).lower(x, q).compile().as_text()
    close(hijax.jit(functools.partial(f, q=q))(x), f(x, dequantize(q)))


def test_a_wrong_overload_names_its_plugin():
    class Wrong:
        @hijax.hookimpl(tryfirst=True)
        def hijax_overload(self, operation, operand_types):
            return lambda *operands: jnp.zeros(1)

    hijax.register_plugin(Wrong(), "wrong")
    try:
        with pytest.raises(TypeError, match=r"from plugin 'wrong' returned float32\[1\]"):
            quantize(normal(4, 4)) @ normal(4)
    finally:
        hijax.unregister_plugin("wrong")


def test_a_reshape_keeps_its_out_sharding(hijax_mesh):
    q = quantize(jnp.ones((16, 8)))
    f = lambda w: w.reshape(1, 16, 8, out_sharding=jax.P(None, "i"))
    found = hijax.materialize(hijax.jit(hijax.lift(f))(q))
    assert jax.typeof(found) == jax.typeof(f(hijax.materialize(q)))


def test_a_stand_in_that_is_not_of_the_type_that_was_traced_is_refused():
    q, other = (quantize(normal(8, 8), format, axis=0) for format in ("int8", "int4"))
    taken_for_other = lambda w: Unlift(jax.typeof(w), jax.typeof(other))(w)
    with pytest.raises(TypeError, match=r"argument for a qint4.*, but it is a q(int)?8"):
        hijax.lift(taken_for_other)(q)
