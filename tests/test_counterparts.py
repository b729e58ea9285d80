"""Jacobians, `map`, callbacks and collectives, against JAX's own on the arrays that values stand for."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from helpers import normal
from hijax_qarray import quantize
from hijax_rank1 import lora
from hijax_sparse import sparse
from hijax_tuple import make_tup

P = jax.P
dense = hijax.materialize


def close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert got.shape == want.shape
        assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@hijax.hitype("... n", tangent="self")
class Logs:
    """Zeros for components stand for ones."""

    x: jax.Array = hijax.component("... n")

    def materialize(self):
        return jnp.exp(self.x)


@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
def test_the_jacobian_from_a_tuple_to_a_tuple(name):
    a, b = normal(3), normal(2, 2)
    f = lambda a, b: (a * b.sum(), jnp.sin(b) * a[0])
    expected = getattr(jax, name)(f, (0, 1))(a, b)
    found = getattr(hijax, name)(lambda t: make_tup(*f(*t)))(make_tup(a, b))
    close(tuple(map(tuple, found)), expected)


@pytest.mark.parametrize("jacobian", [hijax.jacfwd, hijax.jacrev])
def test_a_jacobian_is_a_stack_of_gradients(jacobian):
    x, w = normal(3), normal(2, 4, 3)
    f = lambda scale, v: (scale * w @ dense(v), "aux")
    (by_scale, by_value), aux = jacobian(lambda *a: (f(*a)[0], a[1]), (0, -1), True)(2.0, Logs(x))
    assert by_value.shape == (2, 4, 3)
    close((by_scale, by_value.x, aux.x), (w @ jnp.exp(x), 2 * w * jnp.exp(x)[None, None], x))


def test_the_hessian_of_a_lora_with_a_quantized_base():
    base, a, b = quantize(normal(3, 2)), normal(3, 1, seed=1), normal(1, 2, seed=2)
    value = lora(base, a, b)
    loss = lambda w: jnp.sin(dense(w)).sum()
    expected = jax.hessian(lambda *parts: loss(lora(*parts)), (0, 1, 2))(dense(base), a, b)
    found = jax.jit(hijax.hessian(loss))(value)
    close(tuple(tuple(hijax.unpack(row)) for row in found), expected)


def test_the_jacobian_of_a_sparse_matrix_keeps_its_pattern():
    matrix, x = jnp.array([[1.0, 0, 2], [0, 3, 0]]), normal(3)
    found = hijax.jacrev(hijax.lift(lambda a: a @ x))(sparse(matrix))
    close(dense(found), jnp.where(matrix[None] != 0, jax.jacrev(lambda a: a @ x)(matrix), 0))


def test_integer_components_of_a_result_have_no_jacobian():
    found = hijax.jacfwd(lambda x: make_tup(x * x, jnp.arange(2)))(jnp.array([1.0, 2.0]))
    close(found, (jnp.diag(jnp.array([2.0, 4.0])), None))


def test_jacobians_name_a_mistake():
    with pytest.raises(TypeError, match="there are 1 positional"):
        hijax.jacrev(jnp.sin, 1)(1.0)
    with pytest.raises(TypeError, match="must return a pair"):
        hijax.jacfwd(jnp.sin, has_aux=True)(1.0)
    with pytest.raises(ValueError, match="twice"):
        hijax.jacfwd(jnp.sin, (0, -1))(1.0)


@pytest.mark.parametrize("batch_size", [None, 0, 2, 5, 7])
def test_map(batch_size):
    q, w = quantize(normal(5, 4)), quantize(normal(4, 3, seed=1), axis=0)
    f = lambda row: jnp.tanh(dense(row[0]) @ dense(w)) * row[1]
    found = hijax.map(f, (q, jnp.arange(5.0)), batch_size=batch_size)
    close(found, jnp.tanh(dense(q) @ dense(w)) * jnp.arange(5.0)[:, None])


def test_map_makes_batches_of_the_size_asked_for():
    text = jax.make_jaxpr(lambda q: hijax.map(dense, q, batch_size=2))(quantize(normal(6, 4)))
    assert "length=3" in str(text)


def test_a_star_import_leaves_the_builtin_map():
    exec("from hijax import *", names := {})
    assert "map" not in names and "scan" in names


def test_printing_a_value_under_grad_and_lift(capsys):
    q = quantize(jnp.array([127.0, 2.0]))

    def f(w):
        hijax.debug.print("{w.qvalue} {}", 3, w=w, ordered=True)
        return w.sum()

    jax.grad(lambda q: f(q))(q), hijax.lift(f, strict=False)(q)
    jax.effects_barrier()
    assert capsys.readouterr().out == "[127   2] 3\n" * 2


def test_a_callback_under_vmap_gets_a_stack():
    q, shapes = quantize(normal(3, 4)), []

    def double(x):
        shapes.append(x.shape)
        return x * 2

    f = lambda row: hijax.pure_callback(double, row, row, vmap_method="broadcast_all")
    close(dense(hijax.vmap(f)(q)), 2 * dense(q))
    assert shapes == [(3, 4)]


def test_a_callback_cannot_give_another_format_with_the_same_arrays():
    int4, nf4 = (quantize(normal(4, 4), name) for name in ("int4", "nf4"))
    with pytest.raises(Exception, match="must give the .*int4.* but gave .*nf4"):
        jax.block_until_ready(hijax.pure_callback(lambda: nf4, jax.typeof(int4)))


@pytest.mark.parametrize("value", [lambda: quantize(normal(4)), lambda: Logs(normal(4))])
def test_a_callback_has_no_silent_zero_gradient(value):
    f = lambda v: hijax.pure_callback(lambda v: dense(v).sum(), jnp.zeros(()), v)
    with pytest.raises((TypeError, ValueError), match="Cannot differentiate|do not support JVP"):
        jax.grad(f)(value())


GROUPS = [[0, 2], [1, 3]]
GROUPED = {"format": "int4", "axis": 1, "group_size": 2}
# The options of `quantize`, the spec of the argument, and the collective of a module.
COLLECTIVES = {
    "gather rows": ({}, P("i"), lambda m, x: m.all_gather(x, "i", tiled=True)),
    "gather groups": (GROUPED, P(None, "i"), lambda m, x: m.all_gather(x, "i", axis=1, tiled=True)),
    "gather a shared scale": ({"axis": 0}, P("i"), lambda m, x: m.all_gather(x, "i", tiled=True)),
    "gather a stack": ({}, P("i"), lambda m, x: m.all_gather(x, "i", axis_index_groups=GROUPS)),
    "rows to groups": (GROUPED, P("i"), lambda m, x: m.all_to_all(x, "i", 1, 0, tiled=True)),
    "rows to columns": ({}, P("i"), lambda m, x: m.all_to_all(x, "i", 1, 0, tiled=True)),
    "columns to rows": ({}, P(None, "i"), lambda m, x: m.all_to_all(x, "i", 0, 1, tiled=True)),
    "a shared scale to columns": (
        {"axis": 0},
        P("i"),
        lambda m, x: m.all_to_all(x, "i", 1, 0, tiled=True),
    ),
    "along one axis": (GROUPED, P("i"), lambda m, x: m.all_to_all(x, "i", 1, 1, tiled=True)),
    "swap": ({}, P(None, "i"), lambda m, x: m.pswapaxes(x[:4], "i", 0)),
    "swap in groups": (
        {},
        P(None, "i"),
        lambda m, x: m.pswapaxes(x[:2], "i", 0, axis_index_groups=GROUPS),
    ),
    "rows to columns in groups": (
        {},
        P("i"),
        lambda m, x: m.all_to_all(x, "i", 1, 0, axis_index_groups=GROUPS, tiled=True),
    ),
    "shift": (GROUPED, P("i"), lambda m, x: m.ppermute(x, "i", [(0, 1), (1, 2)])),
    "shuffle": ({}, P("i"), lambda m, x: m.pshuffle(x, "i", [2, 0, 3, 1])),
}


@pytest.fixture
def four_devices():
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        yield


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_exchange_codes(name, four_devices):
    options, spec, collective = COLLECTIVES[name]
    q = hijax.device_put(quantize(normal(8, 16), **options), spec)

    def run(module, x):
        body = lambda x: dense(collective(module, x))
        f = hijax.shard_map(body, in_specs=spec, out_specs=P("i"))
        result, pull = jax.vjp(f, x)
        return result, pull(jnp.cos(result))

    found = jax.jit(run, static_argnums=0)(hijax, q)
    close(found, jax.jit(run, static_argnums=0)(lax, dense(q)))
    text = jax.jit(lambda q: run(hijax, q)[0]).lower(q).as_text()
    assert re.search(r"(all_gather|all_to_all|collective_permute).*xu?i8>", text)


def test_all_to_all_refuses_an_uneven_split_and_scales_that_differ(four_devices):
    exchange = lambda q: dense(hijax.all_to_all(q, "i", 1, 0, tiled=True))
    run = lambda body, x: hijax.shard_map(body, in_specs=P("i"), out_specs=P("i"))(x)
    with pytest.raises(ValueError, match="evenly among 4 devices"):
        run(exchange, hijax.device_put(quantize(normal(4, 6)), P("i")))
    with pytest.raises(ValueError, match="all_to_all with tiled=True cannot join"):
        run(lambda x: exchange(quantize(x, axis=0)), jax.device_put(normal(8, 4), P("i")))


def test_all_to_all_from_one_batch_axis_to_another(four_devices):
    q = hijax.device_put(quantize(normal(8, 4, 6)), P("i"))

    def run(module, x):
        body = lambda x: dense(module.all_to_all(x, "i", 1, 0))
        return hijax.shard_map(body, in_specs=P("i"), out_specs=P("i"))(x)

    close(run(hijax, q), run(lax, dense(q)))


def test_collectives_under_vmap():
    q = quantize(normal(3, 4))
    gathered = hijax.vmap(lambda row: hijax.all_gather(row, "v"), axis_name="v")(q)
    assert_array_equal(dense(gathered), jnp.stack([dense(q)] * 3))


def test_pbroadcast_lowers_for_the_platform_that_has_it(four_devices):
    f = hijax.shard_map(lambda q: hijax.pbroadcast(q, "i", 1), in_specs=P("i"), out_specs=P("i"))
    traced = jax.jit(f).trace(hijax.device_put(quantize(normal(4, 4)), P("i")))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"collective_broadcast.*xi8>", text)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_with_scales_of_their_own_do_not_join(check_vma, four_devices):
    body = lambda x: dense(hijax.all_gather(quantize(x, axis=0), "i", tiled=True))
    f = hijax.shard_map(body, in_specs=P("i"), out_specs=P("i"), check_vma=check_vma)
    with pytest.raises(ValueError, match="share a component.*tiled=False"):
        f(jax.device_put(normal(8, 4), P("i")))


def test_a_collective_does_not_cut_a_group(four_devices):
    q = hijax.device_put(quantize(normal(4, 16), "int4", axis=1, group_size=8), P("i"))
    body = lambda q: dense(hijax.all_to_all(q, "i", 1, 0, tiled=True))
    with pytest.raises(ValueError, match="group"):
        hijax.shard_map(body, in_specs=P("i"), out_specs=P("i"))(q)


def test_a_device_that_is_sent_nothing_never_gets_a_wrong_zero(four_devices):
    body = lambda v: dense(hijax.ppermute(v, "i", [(0, 1)]))
    with pytest.raises(ValueError, match="Send every device a value"):
        value = hijax.device_put(Logs(normal(4, 2)), P("i"))
        hijax.shard_map(body, in_specs=P("i"), out_specs=P("i"))(value)


@pytest.mark.parametrize(
    "value",
    [lambda: quantize(normal(4, 4)), lambda: lora(normal(4, 4), normal(4, 1), normal(1, 4))],
)
def test_gradients_through_auto_axes(value, four_devices):
    x, body = value(), lambda v: jnp.sin(dense(v)).reshape(2, 8)
    f = lambda v: hijax.auto_axes(body)(v, out_sharding=P(None, "i")).sum()
    found = jax.jit(jax.grad(f))(hijax.device_put(x, P("i")))
    expected = jax.grad(lambda v: body(v).sum())(x)
    close(*(jax.tree.leaves(hijax.to_arrays(tree)) for tree in (found, expected)))


def test_through_adapts_a_function_that_has_no_counterpart():
    q, other = quantize(normal(4, 6)), quantize(normal(4, 6, seed=1))

    def choose(pick, *options, then):
        """It knows only arrays, and calls back."""
        return then(jax.tree.map(lambda *xs: lax.select_n(pick, *xs), *options))

    ours = lambda q: hijax.through(choose)(1, other, q, then=lambda x: 2 * x)
    assert jax.typeof(ours(q)) == jax.typeof(2 * q)
    size = lambda f: jax.value_and_grad(lambda q: jnp.sin(dense(f(q))).sum())
    close(jax.jit(size(ours))(q), size(lambda x: 2 * x)(dense(q)))
    assert jax.typeof(hijax.through(lax.optimization_barrier)(q)) == jax.typeof(q)


def test_through_adapts_a_function_that_returns_a_function():
    q = quantize(normal(4, 6))
    ours = hijax.through(jax.checkpoint)(lambda q, by: (by * q, dense(q).sum()))
    found = jax.jit(jax.grad(lambda q: dense(ours(q, by=3.0)[0]).sum()))(q)
    close(found, jnp.full((4, 6), 3.0))


def test_a_loop_leaves_the_nodes_of_to_arrays_as_they_are():
    arrays = hijax.to_arrays(quantize(normal(4, 6)))
    same = hijax.fori_loop(0, 2, lambda _, x: hijax.to_arrays(hijax.from_arrays(x)), arrays)
    assert jax.tree.structure(same) == jax.tree.structure(arrays)


def test_a_branch_may_be_a_pytree():
    q, scaled = quantize(normal(4, 6)), jax.tree_util.Partial(lambda by, q: by * q, 2.0)
    close(dense(hijax.cond(True, scaled, scaled, q)), 2 * dense(q))


def test_the_gradient_of_a_loop_keeps_one_copy_of_what_it_closes_over():
    def total(w, x):
        step = lambda _, x: jnp.tanh(hijax.lift(jnp.matmul)(x, w))
        return hijax.fori_loop(0, 50, step, x).sum()

    w, x = quantize(normal(32, 32)), normal(32)
    saved = jax.eval_shape(lambda w, x: jax.vjp(total, w, x)[1], w, x)
    assert hijax.nbytes(jax.tree.leaves(saved)) < 25 * hijax.nbytes(w)
