"""The rarer options of JAX's functions, which hijax's counterparts must hand on."""

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from helpers import normal, turned_on
from hijax import equinox as heqx
from hijax_qarray import QArray, dequantize, matmul_q, quantize, quantize_like
from hijax_rank1 import Rank1, init_adapters, matmul_r1, outer
from hijax_tuple import make_tup

P = jax.P


@pytest.fixture
def q():
    return quantize(normal(4, 8))


def params_of(name, f, *args):
    """Those of the first equation with this primitive, at any depth."""

    def search(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name.startswith(name):
                yield equation.params
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from search(inner)

    return next(search(jax.make_jaxpr(f)(*args).jaxpr))


def test_scan_in_reverse(q):
    step = lambda total, row: (total + hijax.materialize(row), total)
    found = hijax.scan(step, jnp.zeros(8), q, reverse=True)
    expected = jax.lax.scan(step, jnp.zeros(8), dequantize(q), reverse=True)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), found, expected)


def test_unrolling(q):
    scan = lambda q: hijax.scan(lambda c, row: (c, row), 0, q, unroll=2)
    loop = lambda q: hijax.fori_loop(0, 6, lambda _, q: 2 * q, q, unroll=3)
    assert [params_of("scan", f, q)["unroll"] for f in (scan, loop)] == [2, 3]


@pytest.mark.parametrize("option", [{"static_argnums": 1}, {"prevent_cse": False}])
def test_checkpoint(option, q):
    def f(q, times):
        return sum(jnp.sin(dequantize(q)).sum() for _ in range(times))

    g = f if "static_argnums" in option else lambda q, _: f(q, 2)
    gradient = jax.grad(lambda q: hijax.checkpoint(g, **option)(q, 2))
    assert_allclose(gradient(q), 2 * jnp.cos(dequantize(q)), atol=1e-6)
    assert ("barrier" in jax.jit(gradient).lower(q).as_text()) == ("prevent_cse" not in option)


def test_a_checkpoints_policy_decides_what_is_saved(q):
    f = lambda q: jnp.sin(jnp.sin(dequantize(q))).sum()

    def sines(policy):
        gradient = jax.grad(hijax.checkpoint(f, policy=policy))
        return str(jax.make_jaxpr(gradient)(q)).count(" sin ")

    assert sines(jax.checkpoint_policies.everything_saveable) == 2 < sines(None)


def test_jit_keeps_unused_arguments_when_asked(q):
    text = lambda keep: hijax.jit(lambda q: 1.0, keep_unused=keep).lower(q).as_text()
    assert "xi8>" in text(True) and "xi8>" not in text(False)


def test_checkpoint_takes_static_names(q):
    repeat = lambda q, times: [q] * times
    with turned_on("jax_remat3"):  # Otherwise JAX ignores the option.
        assert len(hijax.checkpoint(repeat, static_argnames="times")(q, times=2)) == 2


@pytest.mark.filterwarnings("ignore:backend and device argument")
def test_jit_runs_where_it_is_told_to(q):
    last = jax.devices()[-1]
    assert hijax.jit(dequantize, device=last)(q).devices() == {last}
    with pytest.raises(RuntimeError, match="Unknown backend abacus"):
        hijax.jit(dequantize, backend="abacus")(q)


@pytest.mark.parametrize("is_hi", [False, True])
def test_printing_with_an_argument_that_the_format_leaves_out(capsys, q, is_hi):
    x = q if is_hi else 2
    with pytest.raises(ValueError, match="Unused"):
        hijax.debug.print("{}", 1, x)
    with pytest.raises(ValueError, match="Unused"):
        hijax.debug.print("x", x=x)
    with pytest.raises(KeyError, match="y"):
        jax.make_jaxpr(lambda x: hijax.debug.print("{x} {y}", x=x))(x)
    hijax.debug.print("{}", 1, x, skip_format_check=True)
    jax.effects_barrier()
    assert capsys.readouterr().out == "1\n"


def test_each_kind_of_field_counts_as_a_use(capsys, q):
    jax.jit(lambda q: hijax.debug.print("{0.shape[1]:>2} {a!r} {b!s}", q, a=q, b=q))(q)
    jax.effects_barrier()
    assert capsys.readouterr().out == f" 8 {q!r} {q!s}\n"


def test_device_put_copies_or_donates_when_asked():
    address = lambda q: q.qvalue.unsafe_buffer_pointer()
    q = quantize(normal(4, 8))
    assert address(hijax.device_put(q, may_alias=False)) != address(q)
    assert address(hijax.device_put(q, may_alias=True)) == address(q)
    put = lambda q: hijax.device_put(q, donate=True, src=jax.devices()[0])
    with_arrays = lambda x: jax.device_put(x, donate=True, src=jax.devices()[0])
    found, expected = params_of("device_put", put, q), params_of("device_put", with_arrays, 1.0)
    assert all(found[name][0] == expected[name][0] for name in ("srcs", "copy_semantics"))


def test_jit_hands_options_to_the_compiler(q):
    with pytest.raises(Exception, match="no_such_option"):
        hijax.jit(dequantize, compiler_options={"no_such_option": True})(q)
    staged = lambda jit, inline: str(jax.make_jaxpr(lambda x: jit(jnp.sin, inline=inline)(x))(1.0))
    for inline in False, True:
        assert ("jit" in staged(hijax.jit, inline)) == ("jit" in staged(jax.jit, inline))


@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian"])
def test_holomorphic_derivatives_of_a_later_argument(name):
    z = jnp.array(1 + 2j)
    f = lambda scale, t: (scale * t[0] ** 3, scale)
    found, aux = getattr(hijax, name)(f, 1, has_aux=True, holomorphic=True)(2.0, make_tup(z))
    expected = 12 * z if name == "hessian" else 6 * z**2
    assert_allclose(jax.tree.leaves(hijax.to_arrays(found))[0], expected, rtol=1e-6)
    assert aux == 2


def test_jacrev_allows_integers_when_asked():
    f = lambda n: 2.0 * n.astype("float32")
    found, expected = (m.jacrev(f, allow_int=True)(jnp.int32(3)) for m in (hijax, jax))
    assert found.dtype == expected.dtype


def test_callbacks_keep_their_order_and_place(q):
    here = jax.sharding.SingleDeviceSharding(jax.devices()[1])
    same, ty = lambda q: q, jax.typeof(q)
    impure = params_of(
        "io_callback", lambda q: hijax.io_callback(same, ty, q, sharding=here, ordered=True), q
    )
    pure = params_of("pure_callback", lambda q: hijax.pure_callback(same, ty, q, sharding=here), q)
    assert impure["ordered"] and impure["sharding"] == pure["sharding"] == here
    for show in (
        lambda q: hijax.debug.callback(print, q, partitioned=True),
        lambda q: hijax.debug.print("{}", q, partitioned=True),
    ):
        assert params_of("debug_", show, q)["partitioned"]


@pytest.mark.parametrize(("name", "first"), [("callback", print), ("print", "{}")])
@pytest.mark.parametrize("ordered", [False, True])
def test_ordered_debugging_has_the_effect_of_jaxs(name, first, ordered, q):
    def effects(module, x):
        show = lambda x: getattr(module.debug, name)(first, x, ordered=ordered)
        return jax.make_jaxpr(show)(x).effects

    assert effects(hijax, q) == effects(jax, 1.0)


def test_a_gather_that_is_the_same_on_every_device(hijax_mesh):
    q = quantize(normal(8, 4))
    body = lambda q: hijax.all_gather(q, "i", tiled=True, to="invarying")
    found = hijax.shard_map(body, in_specs=P("i"), out_specs=P())(hijax.device_put(q, P("i")))
    assert_array_equal(dequantize(found), dequantize(q))


@pytest.mark.parametrize("name", ["auto_axes", "explicit_axes"])
def test_only_the_named_axes_change_their_kind(name, q):
    kinds = jax.sharding.AxisType
    old, new = (kinds.Explicit, kinds.Auto) if name == "auto_axes" else (kinds.Auto, kinds.Explicit)
    where = {"out_sharding": P()} if name == "auto_axes" else {"in_sharding": P()}

    def body(q):
        assert jax.sharding.get_abstract_mesh().axis_types == (old, new)
        return q

    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (old, old))):
        found = jax.jit(getattr(hijax, name)(body, axes="j", **where))(q)
    assert_array_equal(dequantize(found), dequantize(q))


def test_shard_map_makes_only_the_named_axes_manual(q):
    def body(q):
        assert jax.sharding.get_abstract_mesh().manual_axes == ("j",)
        return q

    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"))):
        found = jax.jit(hijax.shard_map(body, in_specs=P(), out_specs=P(), axis_names={"j"}))(q)
    assert_array_equal(dequantize(found), dequantize(q))


def test_shard_map_checks_varying_axes_unless_told_not_to(hijax_mesh):
    q = quantize(jnp.ones((8, 4)))
    first = lambda **options: hijax.shard_map(dequantize, in_specs=P("i"), out_specs=P(), **options)
    with pytest.raises(ValueError, match="replicat"):
        first()(hijax.device_put(q, P("i")))
    assert_array_equal(first(check_vma=False)(hijax.device_put(q, P("i"))), dequantize(q)[:1])


def test_unlift_gives_the_value_behind_an_array(q):
    def model(q):
        assert not isinstance(jax.typeof(q), hijax.HiType)
        assert isinstance(jax.typeof(hijax.unlift(q)), QArray.Type)
        assert hijax.unlift(q, Rank1) is q

        def row(x):
            assert isinstance(jax.typeof(hijax.unlift(x, QArray)), QArray.Type)
            return dequantize(x)

        jax.lax.map(lambda x: 1 / (hijax.unlift(x, QArray) is x), q)  # A loop hides the value.
        return jax.vmap(row)(q)

    assert_array_equal(hijax.lift(model)(q), dequantize(q))


def test_quantize_like_rounds_at_random_with_a_key():
    x = jnp.full((1, 4000), 0.3).at[0, 0].set(7)
    like = quantize(x, "int4")
    assert abs(dequantize(quantize_like(x, like))[0, 1:].mean() - 0.3) > 0.2
    assert abs(dequantize(quantize_like(x, like, key=jax.random.key(0)))[0, 1:].mean() - 0.3) < 0.03


def test_vmap_over_a_mesh_axis(hijax_auto_mesh):
    whole = jax.NamedSharding(hijax_auto_mesh, P())
    f = hijax.vmap(
        lambda row: jax.lax.with_sharding_constraint(dequantize(row), whole), spmd_axis_name="i"
    )
    found = params_of("sharding_constraint", f, quantize(normal(8, 4)))
    assert found["sharding"].spec[0] == "i"


def test_an_export_records_its_disabled_checks(q):
    check = jax.export.DisabledSafetyCheck.platform()
    exported = hijax.export.export(dequantize, platforms=["tpu"], disabled_checks=[check])(q)
    assert exported.of_arrays.platforms == ("tpu",)
    assert_array_equal(exported.call(q), dequantize(q))


@pytest.mark.parametrize("jit", [jax.jit, hijax.jit])
def test_an_export_keeps_static_arguments(jit, q):
    f = lambda rows, q, *, how: getattr(dequantize(q).reshape(rows, -1), how)(0)
    exported = hijax.export.export(jit(f, static_argnums=0, static_argnames="how"))(2, q, how="max")
    assert_array_equal(exported.call(q), f(2, q, how="max"))


def test_a_batch_axis_moves_to_where_it_is_asked_for():
    @hijax.primitive
    def same(x):
        return x

    same.defbatch(
        lambda axis_data, args, dims: (hijax.move_batch_axis(axis_data, *args, *dims, 1), 1)
    )
    stack = quantize(normal(2, 3, 4))
    assert_array_equal(dequantize(hijax.vmap(same)(stack)), dequantize(stack))


def test_products_ask_for_their_precision(q):
    for product, w in (matmul_q, q), (matmul_r1, outer(normal(4), normal(8))):
        traced = hijax.jit(lambda x, w, f=product: f(x, w, precision="highest")).trace(normal(4), w)
        assert "HIGHEST" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_equinox_gradients_with_aux(q):
    loss = lambda q: (dequantize(q).sum(), 7)
    (_, aux), gradient = heqx.filter_value_and_grad(loss, has_aux=True)(q)
    assert aux == 7 and (gradient == 1).all()


def test_adapters_of_another_dtype(q):
    found = init_adapters(jax.random.key(0), {"w": q}, select="w", rank=2, dtype="bfloat16")
    assert {x.dtype for x in jax.tree.leaves(found)} == {np.dtype(jnp.bfloat16)}


def test_a_markdown_table():
    lines = hijax.format_table([["a", "b"], [1, 22]], markdown=True)
    assert lines == ["| a | b |", "| --- | --- |", "| 1 | 22 |"]


def test_a_column_aligned_to_the_right():
    assert hijax.format_table([["a", "b"], [11, 22]], right=[1]) == ["a    b", "11  22"]
