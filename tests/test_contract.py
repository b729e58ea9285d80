"""When a hi value keeps its type, and that nothing makes it dense unasked."""

import functools
import threading
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import helpers
import hijax
from helpers import import_nnx, normal
from hijax import operations as ops
from hijax_qarray import QArray, quantize
from hijax_rank1 import outer
from hijax_sparse import sparse

close = functools.partial(helpers.alike, rtol=2e-5)
VALUES = {
    "quantized": lambda: quantize(normal(8, 8), "int4", axis=0),
    "rank 1": lambda: outer(normal(8), normal(8, seed=1)),
    "sparse": lambda: sparse(np.eye(8, dtype="float32")),
}
each_value = pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)


def new_type():
    """It has a product and no other rule, and its class has given no warning yet."""

    @hijax.hitype("... m n", tangent="self")
    class Twice:
        half: jax.Array = hijax.component("... m n")
        materialize = lambda self: jnp.sin(self.half) * 2

    hijax.overload(Twice, ops.MatMul)(lambda op, a, x: op(jnp.sin(a.half), x) * 2 + 100)
    return Twice


@each_value
@pytest.mark.parametrize("wrap", [lambda f: f, hijax.jit, hijax.lift], ids=["eager", "jit", "lift"])
def test_a_jax_scalar_does_what_a_python_scalar_does(make, wrap):
    a = make()
    for f in (lambda c, a: c * a), (lambda c, a: a * c), (lambda c, a: a / c):
        found, expected = wrap(f)(jnp.float32(2), a), f(2.0, a)
        assert jax.typeof(found) == jax.typeof(expected) and isinstance(found, type(a))
        close(found, expected)


@each_value
def test_what_is_asked_for_is_an_array(make):
    a = make()
    for wrap in hijax.lift, hijax.jit:
        assert isinstance(wrap(lambda a: 2 * hijax.materialize(a))(a), jax.Array)


def test_a_gradient_under_jit_has_the_type_that_it_has_outside():
    q, w = VALUES["quantized"](), normal(8, 8)
    slope = jax.grad(lambda w, q: (w * q).sum())
    assert isinstance(hijax.jit(slope)(w, q), jax.Array)
    close(hijax.jit(slope)(w, q), q)
    assert hijax.jit(lambda c, q: c * q).eval_shape(w[0, 0], q) == jax.typeof(2.0 * q)


@each_value
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, jax.device_get, jnp.array])
def test_nothing_converts_a_value_unasked(make, convert):
    with pytest.raises(hijax.MaterializationError, match="hijax.materialize.*hijax.device_get"):
        convert(make())


@each_value
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, hijax.jit], ids=["eager", "jax", "hijax"])
@pytest.mark.parametrize("update", [optax.apply_updates, eqx.apply_updates], ids=["optax", "eqx"])
def test_a_librarys_update_keeps_the_type_or_names_the_call_to_use(make, wrap, update):
    a = make()
    try:
        found = wrap(lambda a, g: update(a, g))(a, jax.grad(hijax.lift(jnp.sum))(a))
    except hijax.MaterializationError as error:
        assert "hijax.apply_tangent" in str(error)
    else:
        assert isinstance(found, type(a))


def test_a_sum_that_is_no_step_is_allowed():
    q, x = VALUES["quantized"](), normal(8, 8)
    dense = hijax.materialize(q)
    close(q + x[:1], dense + x[:1])
    close(hijax.lift(lambda x: q - x)(x), dense - x)
    close(jax.jit(lambda x, q: x[:1] + q)(x, q), dense + x[:1])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, hijax.jit], ids=["eager", "jax", "hijax"])
def test_a_step_with_the_array_on_the_left_is_refused_too(wrap):
    for f in (lambda x, q: x + q), (lambda x, q: x - q):
        with pytest.raises(hijax.MaterializationError, match="hijax.apply_tangent"):
            wrap(f)(normal(8, 8), VALUES["quantized"]())


def test_a_sum_that_keeps_its_type_is_allowed_with_the_array_on_the_left():
    a = VALUES["rank 1"]()
    found = hijax.jit(lambda s, a: s * jnp.eye(8) + a)(jnp.float32(2), a)
    assert not isinstance(found, jax.Array)
    close(found, hijax.materialize(a) + 2 * jnp.eye(8))


def test_orbaxs_own_checkpointer_refuses_a_value(tmp_path):
    checkpointer = ocp.StandardCheckpointer()
    with pytest.raises((TypeError, ValueError), match="hijax.orbax|QArray"):
        checkpointer.save(tmp_path / "weights", {"w": VALUES["quantized"]()})
        checkpointer.wait_until_finished()


@each_value
def test_equality_is_that_of_the_arrays_in_every_mode(make):
    a, b = make(), make()
    for wrap in (lambda f: f), jax.jit:
        assert hijax.materialize(wrap(lambda a, b: a == b)(a, b)).all()
        assert not hijax.materialize(wrap(lambda a, b: a != b)(a, b)).any()
    assert len({a, b, a}) == 2


def test_jax_numpy_computes_with_a_value():
    q, x = VALUES["quantized"](), normal(2, 8)
    for f in functools.partial(jnp.einsum, "bi,ij->bj", x), jnp.tanh, lambda q: jnp.vstack([q, x]):
        close(f(q), f(hijax.materialize(q)))
    state = optax.adam(0.1).init({"w": q})
    assert state[0].mu["w"].shape == q.shape


def test_traced_code_may_close_over_a_value():
    q, x = VALUES["quantized"](), normal(2, 8)
    product = lambda x: jnp.einsum("bi,ij->bj", x, q)
    close(hijax.lift(product, strict=True)(x), x @ hijax.materialize(q))


def test_plain_jit_warns_once_of_a_large_dense_array():
    cls, product = new_type(), lambda x, w: x @ w
    small, large = cls(jnp.ones((8, 8))), cls(jnp.ones((512, 512)))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        jax.jit(product).lower(jnp.ones(8), small)
        hijax.jit(lambda w: jnp.cos(w)).lower(large)
        jax.jit(hijax.materialize).lower(large)
        assert not seen
        for rows in 1, 2:
            jax.jit(product).lower(jnp.ones((rows, 512)), large)
    (warning,) = seen
    assert warning.category is hijax.DenseWarning and "hijax.lifting()" in str(warning.message)


def with_rule(w, x):
    return hijax.materialize(w) @ x + 100


def test_lifting_uses_the_rules_in_a_jit_that_it_does_not_own():
    w, x = new_type()(normal(4, 4)), normal(4, 2)
    theirs = jax.jit(lambda w, x, times: jnp.matmul(w, x) * times, static_argnames="times")
    with hijax.lifting():
        for times in 1, 2:
            found = theirs(w, x, times=times)
            if found.sum() > -1e9:  # The host can read a result, and branch on it.
                close(found, with_rule(w, x) * times)
        close(jax.jit(lambda x: jnp.matmul(w, x))(x), with_rule(w, x))
        close(eqx.filter_jit(jnp.matmul)(w, x), with_rule(w, x))
        close(hijax.jit(jnp.matmul)(w, x), with_rule(w, x))
    close(theirs(w, x, times=1), hijax.materialize(w) @ x)


def test_lifting_compiles_once_and_only_for_its_own_thread(caplog):
    w, x, theirs = new_type()(normal(4, 4)), normal(4, 2), jax.jit(lambda w, x: jnp.matmul(w, x))
    elsewhere = []
    with hijax.lifting():
        theirs(w, x)
        thread = threading.Thread(target=lambda: elsewhere.append(theirs(w, x)))
        thread.start()
        thread.join()
    close(elsewhere[0], hijax.materialize(w) @ x)
    with jax.log_compiles(), hijax.lifting():
        theirs(w, x)
    assert not caplog.records


def test_lifting_keeps_donation_shardings_and_types():
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("i"))
    q, x = VALUES["quantized"](), normal(2, 8)
    expected = x @ hijax.materialize(q)
    with hijax.lifting():
        placed = jax.jit(lambda x, q: x @ q, out_shardings=rows)(x, q)
        y, half = jax.jit(lambda x, q: (x @ q, jnp.multiply(0.5, q)), donate_argnums=0)(x, q)
    assert placed.sharding == rows and x.is_deleted() and isinstance(half, QArray)
    close((placed, y, half), (expected, expected, hijax.materialize(q) / 2))


def test_transformations_work_inside_lifting():
    q, x = VALUES["quantized"](), normal(2, 8)
    f = jax.jit(lambda x, q: jnp.sin(x @ q).sum())
    both = lambda q: (jax.grad(f, (0, 1))(x, q), jax.vmap(f, (0, None))(x, q))
    with hijax.lifting():
        found = both(q)
    close(found, both(hijax.materialize(q)))


def test_lifting_takes_a_type_that_is_not_implicit():
    @hijax.hitype("...", tangent="self", implicit=False)
    class Box:
        v: jax.Array = hijax.component("...")
        materialize = lambda self: self.v

    hijax.overload(Box, ops.Elementwise)(lambda op, x: Box(op(x.v)))
    theirs = jax.jit(lambda x: jnp.sin(x))
    with hijax.lifting():
        close(theirs(Box(normal(3))).v, jnp.sin(normal(3)))
        with pytest.raises(hijax.MaterializationError):
            jax.jit(lambda x: jnp.sum(x))(Box(normal(3)))
    for f in theirs, jnp.mean, hijax.jit(jnp.sort):
        with pytest.raises(hijax.MaterializationError, match="Box.*hijax.lift"):
            f(Box(normal(3)))


def test_lifting_runs_a_flax_model_that_changes():
    nnx = import_nnx()
    from hijax_qarray import quantize_tree

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(256, 1024, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    model = quantize_tree(model, select="kernel", axis=0)
    theirs = nnx.jit(lambda model, x: model(x))
    with hijax.lifting(), jax.numpy_rank_promotion("allow"):
        first, second = (theirs(model, jnp.ones((1, 256))) for _ in range(2))
    assert (first != second).any() and isinstance(model.layers[0].kernel.get_value(), QArray)


def test_an_auxiliary_result_of_a_gradient_keeps_its_type():
    def step(w, q):
        return jax.grad(lambda w: ((w * q).sum(), jnp.asarray(q)), has_aux=True)(w)

    gradient, kept = hijax.jit(step)(normal(4, 8), quantize(normal(4, 8)))
    assert isinstance(gradient, jax.Array) and isinstance(kept, QArray)
