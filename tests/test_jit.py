"""The options of `hijax.jit`."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import helpers
import hijax
from hijax_qarray import dequantize, matmul_q, quantize

P = jax.P
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def weight(offset=0.0, format="int8"):
    return quantize(jnp.arange(64.0).reshape(8, 8) + offset, format)


def test_static_arguments_by_position_and_by_name():
    traces = []

    @hijax.jit(static_argnames="mode")
    def f(q, mode, scale=1.0):
        traces.append(mode)
        return scale * getattr(dequantize(q), mode)()

    close(
        [
            f(weight(), "max"),
            f(weight(1), "max"),
            f(weight(), mode="max", scale=2.0),
            f(weight(), "min"),
        ],
        [63, 64, 126, 0],
    )
    assert traces == ["max", "max", "min"]
    close(jax.grad(f)(weight(), "sum"), np.ones((8, 8)))
    with pytest.raises(ValueError, match="Non-hashable static"):
        f(weight(), ["max"])


def test_a_new_type_is_traced_anew():
    f = hijax.jit(lambda q: dequantize(q))
    for q in weight(), weight(format="int4"), weight(format="nf4"), weight().T:
        close(f(q), dequantize(q))


def test_donation_by_name_spares_the_other_arguments():
    kept, given = weight(), weight(1)
    hijax.jit(lambda kept, given: (given * 2, kept.sum()), donate_argnames="given")(
        kept, given=given
    )
    assert given.qvalue.is_deleted() and not kept.qvalue.is_deleted()


def test_a_closure_over_a_tracer_with_concrete_arguments():
    q = weight()
    f = lambda scale: hijax.jit(lambda q: (scale * dequantize(q)).sum())(q)
    close(jax.grad(f)(1.0), dequantize(q).sum())
    close(jax.jit(jax.vmap(f))(jnp.ones(2)), [dequantize(q).sum()] * 2)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_shardings_with_gradients(kind):
    mesh = jax.make_mesh((4,), ("i",), (kind,))
    rows, whole = jax.NamedSharding(mesh, P("i")), jax.NamedSharding(mesh, P())
    f = hijax.jit(
        lambda n, q: {"q": q * n, "sum": q.sum()},
        static_argnums=0,
        in_shardings=[rows],
        out_shardings={"q": whole, "sum": None},
    )
    with jax.set_mesh(mesh):
        q = hijax.device_put(weight(), rows)
        out = f(2.0, q)
        gradient = jax.grad(lambda q: f(2.0, q)["q"].sum())(q)
        (taken,) = jax.tree.leaves(f.lower(2.0, hijax.device_get(q)).compile().input_shardings)[:1]
        assert taken.is_equivalent_to(rows, 2)
        with pytest.raises(ValueError, match="does not match the sharding"):
            f(2.0, hijax.device_put(q, whole))
    assert out["q"].qvalue.sharding.is_fully_replicated
    close(dequantize(out["q"]), 2 * dequantize(weight()))
    close(gradient, np.full((8, 8), 2))


def test_ahead_of_time_from_types():
    f, x, q = hijax.jit(lambda x, q, n: n * (x @ q), static_argnums=2), jnp.ones(8), weight()
    traced = f.trace(jax.ShapeDtypeStruct(x.shape, x.dtype), jax.typeof(q), 2)
    assert "q8[8,8]" in str(traced.jaxpr)
    compiled = traced.lower().compile()
    close(compiled(x, q), 2 * matmul_q(x, q))
    with pytest.raises(TypeError, match="hi values of other types"):
        compiled(x, weight(format="fp8_e4m3"))
    assert hijax.jit(quantize).eval_shape(jnp.ones((8, 8))) == jax.typeof(q)


def test_as_a_method_and_clear_cache():
    class Layer:
        traces = 0

        @hijax.jit(static_argnums=0)
        def total(self, q):
            self.traces += 1
            return q.sum()

    layer = Layer()
    layer.total(weight()), layer.total(weight())
    Layer.total.clear_cache()
    close(layer.total(weight()), dequantize(weight()).sum())
    assert layer.traces == 2


def test_disable_jit_runs_python_on_values():
    with jax.disable_jit():
        close(hijax.jit(lambda q: q.scale if q.scale[0] > 0 else None)(weight()), weight().scale)
        close(
            hijax.scan(lambda c, q: (c + q.sum(), None), 0.0, weight())[0],
            dequantize(weight()).sum(),
        )


def test_errors_name_the_users_function_and_argument():
    def choose(flag):
        return 1 if flag else 0

    with pytest.raises(
        jax.errors.TracerBoolConversionError, match="(?s)function choose.*argument flag"
    ):
        hijax.jit(choose)(True)


def test_it_compiles_to_the_operations_of_a_pytree_twin():
    def operations(compiled):
        lines = compiled.as_text().splitlines()
        return sorted(
            line.split(" = ")[1].split("(")[0]
            for line in lines
            if " = " in line and "parameter(" not in line
        )

    @hijax.hitype("... m n")
    class Scaled:
        codes: jax.Array = hijax.component("... m n")
        scale: jax.Array = hijax.component("... n")

    product = hijax.primitive(lambda x, w: (x @ w.codes) * w.scale[None])
    x, parts = jnp.ones((4, 8)), (jnp.ones((8, 8)), jnp.ones(8))
    hi = hijax.jit(lambda x, w: product(jnp.tanh(product(x, w)), w)).lower(x, Scaled(*parts))
    twin = jax.jit(lambda x, w: (jnp.tanh((x @ w[0]) * w[1][None]) @ w[0]) * w[1][None]).lower(
        x, parts
    )
    assert operations(hi.compile()) == operations(twin.compile())


def test_a_ref_of_a_hi_value_as_an_argument():
    q = quantize(jnp.arange(6.0).reshape(2, 3))
    found = hijax.jit(lambda ref: hijax.materialize(ref[...]))(jax.new_ref(q))
    np.testing.assert_array_equal(found, hijax.materialize(q))


def test_out_shardings_with_jit_disabled(hijax_mesh):
    q = quantize(jnp.ones((8, 3)))
    with jax.disable_jit():
        found = hijax.jit(lambda q: q, out_shardings=jax.P("i"))(q)
    np.testing.assert_array_equal(found.qvalue, q.qvalue)


def scaled_head(q, scale=1.0, rows=8):
    return scale * dequantize(q)[:rows].sum()


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: lambda *a, **k: jax.jit(lambda: f(*a, **k))()]
)
def test_a_negative_static_number_counts_from_the_last_parameter(wrap):
    f, dense = wrap(hijax.jit(scaled_head, static_argnums=-1)), helpers.wide(weight())
    close(f(weight(), 2.0, 3), 2 * dense[:3].sum())
    close(f(weight(), rows=3), dense[:3].sum())
    close(f(weight(), jnp.float32(2), rows=3), 2 * dense[:3].sum())
    close(f(weight()), dense.sum())
    variadic = wrap(hijax.jit(lambda *args: scaled_head(*args), static_argnums=-1))
    close(variadic(weight(), 2.0, 3), 2 * dense[:3].sum())


@pytest.mark.parametrize("by_name", [False, True])
def test_a_negative_donated_number_spares_the_other_arguments(by_name):
    f = hijax.jit(lambda kept, given: (kept * 2, given * 2), donate_argnums=-1)
    kept, given = weight(), weight(1)
    f(kept, given=given) if by_name else f(kept, given)
    assert given.qvalue.is_deleted() and not kept.qvalue.is_deleted()


def test_results_share_no_buffer_with_each_other_an_argument_or_a_constant():
    argument, constant = weight(), weight(1)
    results = hijax.jit(lambda q: [q, q, 0.5 * q, q.astype(jnp.bfloat16), constant])(argument)
    donate = hijax.jit(lambda q: q * 2, donate_argnums=0)
    while results:
        donate(results.pop())
        leaves = jax.tree.leaves(hijax.to_arrays([results, argument, constant]))
        assert not any(x.is_deleted() for x in leaves)


@pytest.mark.parametrize("nested", [False, True])
def test_out_shardings_follow_a_change_of_configuration(nested):
    init = lambda: {"q": quantize(jnp.ones((2, 4)))}
    f = hijax.jit(init, out_shardings=jax.NamedSharding(jax.make_mesh((1,), ("i",)), P()))
    for x64 in False, True, False:
        with jax.enable_x64(x64):
            found = (jax.jit(lambda: f()) if nested else f)()
            assert found["q"].dtype == (np.float64 if x64 else np.float32)


def test_in_shardings_of_none_allows_keywords():
    close(hijax.jit(scaled_head, in_shardings=None)(q=weight()), helpers.wide(weight()).sum())


def test_options_that_are_iterators_or_name_nothing():
    f = hijax.jit(scaled_head, static_argnames=iter(["rows"]))
    close(f(weight(), rows=1), helpers.wide(weight())[0].sum())
    with pytest.raises(ValueError, match="does not take these args|invalid argnames"):
        hijax.jit(scaled_head, static_argnames="columns")


def test_a_type_by_keyword_ahead_of_time():
    f, ty = hijax.jit(scaled_head, static_argnames="rows"), jax.typeof(weight())
    assert f.eval_shape(q=ty, rows=2).shape == ()
    close(f.lower(q=ty, rows=2).compile()(q=weight()), helpers.wide(weight())[:2].sum())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_function_that_has_run_can_be_copied(duplicate):
    f = hijax.jit(dequantize, keep_unused=True)
    close(f(weight()), duplicate(f)(weight()))


def test_a_functions_attributes_are_kept():
    def f(x):
        return x

    f.unit, f.lower = "metres", None
    assert hijax.jit(f).unit == "metres" and callable(hijax.jit(f).lower)


@pytest.mark.parametrize("options", [{}, {"out_shardings": None}])
def test_a_ref_beside_another_hi_value(options):
    def write(ref, rows):
        ref[:2] = rows[2:4]
        return {"rows": 2 * rows, "sum": jnp.ones(8) @ rows}

    ref, rows = jax.new_ref(weight()), weight(100)
    found = hijax.jit(write, **options)(ref, rows)
    close(helpers.wide(ref[...]), [*helpers.wide(rows)[2:4], *helpers.wide(weight())[2:]])
    close(helpers.wide(found["rows"]), 2 * helpers.wide(rows))
    close(found["sum"], helpers.wide(rows).sum(0))
