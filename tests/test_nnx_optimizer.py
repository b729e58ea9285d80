"""`hijax.nnx.Optimizer`, against Flax's own optimizer on dense parameters."""

import pathlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hijax
from helpers import import_nnx
from hijax_qarray import QuantizedOptimizer, quantize, quantize_tree
from hijax_rank1 import attach_adapters, init_adapters
from hijax_tuple import make_tup

nnx = import_nnx()

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)


def linear(dtype=jnp.float32):
    model = nnx.Linear(8, 4, param_dtype=dtype, rngs=nnx.Rngs(0))
    return quantize_tree(model, "int4", select="kernel", axis=0)


def adapted():
    model = linear()
    adapters = init_adapters(jax.random.key(0), model, select="kernel", rank=2)
    return attach_adapters(model, adapters), adapters


def total(model):
    """Its gradient is the same everywhere, so rounding does not change the path."""
    return model(X.astype(model.bias.dtype)).sum()


def error(model):
    return jnp.mean((model(X) - 1) ** 2)


def train(model, optimizer, loss, steps):
    step = nnx.jit(lambda m, opt: opt.update(m, nnx.grad(hijax.lift(loss))(m)))
    before = jax.tree.map(jax.typeof, (model, optimizer))
    for _ in range(steps):
        step(model, optimizer)
    assert jax.tree.leaves(jax.tree.map(jax.typeof, (model, optimizer))) == jax.tree.leaves(before)
    return model


def dense(model):
    return np.asarray(hijax.materialize(model.kernel.get_value()), np.float32)


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(1e-3),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(2e-3, weight_decay=0.5)),
        optax.MultiSteps(optax.adafactor(1e-2), 2),
    ],
)
@pytest.mark.promotes
def test_updates_too_small_for_the_format_add_up(tx):
    model, twin = linear(), hijax.materialize(linear())
    optimizer = hijax.nnx.Optimizer(model, tx, wrt=nnx.Param)
    train(model, optimizer, total, 100)
    train(twin, nnx.Optimizer(twin, tx, wrt=nnx.Param), total, 100)
    np.testing.assert_allclose(
        dense(model) + optimizer.residuals["kernel"][...], dense(twin), atol=1e-4
    )
    # A group clips its largest value only while that costs less than the half steps of a new grid.
    errors = np.sqrt(np.mean((dense(model) - dense(twin)) ** 2, axis=0))
    assert (errors <= abs(dense(twin)).max(0) / 15).all()
    assert abs(dense(model) - dense(linear())).max() > 0.1
    np.testing.assert_allclose(model.bias[...], twin.bias[...], atol=1e-5)


def test_a_bfloat16_weight_adds_up_in_float32():
    model = linear(jnp.bfloat16)
    start, slope = dense(model), np.asarray(nnx.grad(hijax.lift(total))(model).kernel[...], "f")
    optimizer = hijax.nnx.Optimizer(model, optax.sgd(1e-4), wrt=nnx.Param)
    with jax.numpy_dtype_promotion("strict"):
        train(model, optimizer, total, 50)
    found = dense(model) + optimizer.residuals["kernel"][...]
    np.testing.assert_allclose(found, start - 50e-4 * slope, atol=1e-5)


def test_weights_that_are_loaded_later_are_not_overwritten():
    model = linear()
    optimizer = hijax.nnx.Optimizer(model, optax.sgd(1e-6), wrt=nnx.Param)
    model.kernel.set_value(quantize(-dense(model), "int4", axis=0))
    loaded = dense(model)
    optimizer.update(model, nnx.grad(hijax.lift(total))(model))
    np.testing.assert_allclose(dense(model) + optimizer.residuals["kernel"][...], loaded, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"wrt": nnx.LoRAParam}, {"wrt": nnx.Param, "frozen": "^(?!.*(left|right))"}]
)
def test_an_optimizer_with_nothing_to_train_is_refused(options):
    with pytest.raises(ValueError, match="nothing.*base"):
        hijax.nnx.Optimizer(adapted()[0], optax.sgd(1.0), **options)


def test_flaxs_own_optimizer_is_told_of_ours():
    model, _ = adapted()
    with pytest.raises(TypeError, match="hijax.nnx.Optimizer"):
        optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
        optimizer.update(model, nnx.grad(hijax.lift(total))(model))


@pytest.mark.promotes
def test_adapters_train_in_place_as_they_do_in_a_dict():
    (model, adapters), tx = adapted(), optax.adamw(1e-2, weight_decay=0.5)
    optimizer = hijax.nnx.Optimizer(model, tx, wrt=nnx.Param, frozen="base|bias")
    found = train(model, optimizer, error, 5).kernel.get_value()
    assert hijax.nbytes(optimizer) == 2 * hijax.nbytes(adapters) + 8

    base, factors = dense(linear()), adapters["kernel/value"]
    slope = jax.jit(jax.grad(lambda f: error(lambda x: x @ (base + f["left"] @ f["right"]))))
    state = tx.init(factors)
    for _ in range(5):
        updates, state = tx.update(slope(factors), state, factors)
        factors = optax.apply_updates(factors, updates)
    np.testing.assert_allclose(found.left, factors["left"], atol=1e-5)
    np.testing.assert_allclose(found.right, factors["right"], atol=1e-5)
    np.testing.assert_array_equal(hijax.materialize(found.base), base)


@pytest.mark.parametrize(
    "tx",
    [lambda: optax.adam(3e-2), lambda: QuantizedOptimizer(optax.adam(3e-2), key=jax.random.key(0))],
)
@pytest.mark.promotes
def test_an_adapted_weight_and_its_base_train_together(tx):
    model, _ = adapted()
    before = hijax.lift(error)(model)
    train(model, hijax.nnx.Optimizer(model, tx(), wrt=nnx.Param), error, 30)
    assert hijax.lift(error)(model) < before / 5
    assert not np.array_equal(hijax.materialize(model.kernel.get_value().base), dense(linear()))


def test_a_line_search():
    model, _ = adapted()
    graph, loss = nnx.graphdef(model), hijax.lift(error)
    optimizer, before = (
        hijax.nnx.Optimizer(model, optax.lbfgs(), wrt=nnx.Param, frozen="base"),
        loss(model),
    )

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(loss)(model)
        value_fn = lambda params: loss(nnx.merge(graph, params))
        optimizer.update(model, grads, value=value, grad=grads, value_fn=value_fn)

    for _ in range(10):
        step(model, optimizer)
    assert loss(model) < before / 5


def test_a_long_form_value_that_is_its_own_tangent():
    model = nnx.Dict(pair=nnx.Param(make_tup(jnp.ones(2), jnp.arange(3))))
    optimizer = hijax.nnx.Optimizer(model, optax.sgd(0.25), wrt=nnx.Param)
    train(model, optimizer, lambda m: jnp.sum(m.pair.get_value()[0] ** 2), 2)
    first, second = model.pair.get_value()
    assert first.tolist() == [0.25, 0.25] and second.tolist() == [0, 1, 2]


def test_mistakes():
    with pytest.raises(ValueError, match="frozen='bass' matches no.*kernel/base"):
        hijax.nnx.Optimizer(adapted()[0], optax.sgd(1.0), wrt=nnx.Param, frozen="bass")
    optimizer = hijax.nnx.Optimizer(hijax.materialize(linear()), optax.sgd(1.0), wrt=nnx.Param)
    with pytest.raises(ValueError, match="'kernel' became a .* after its optimizer was made"):
        optimizer.update(linear(), nnx.grad(hijax.lift(total))(linear()))
    nested = nnx.Dict(pair=nnx.Param(make_tup(linear().kernel.get_value(), jnp.ones(2))))
    with pytest.raises(TypeError, match="Cannot train .* at 'pair'"):
        hijax.nnx.Optimizer(nested, optax.sgd(1.0), wrt=nnx.Param)


@pytest.mark.parametrize("make", [nnx.Optimizer, hijax.nnx.Optimizer])
def test_an_update_inside_lift_is_refused_and_changes_nothing(make):
    model = linear()
    optimizer = make(model, optax.sgd(1.0), wrt=nnx.Param)
    with pytest.raises(TypeError, match="Lift only the loss"):
        hijax.lift(lambda m, opt: opt.update(m, nnx.grad(total)(m)))(model, optimizer)
    assert jax.typeof(model.kernel.get_value()) == jax.typeof(linear().kernel.get_value())
    assert optimizer.step[...] == 0


@pytest.mark.promotes
@pytest.mark.slow
def test_the_example_resumes_in_four_bits(capsys):
    example = pathlib.Path(__file__).parents[1] / "docs/examples/finetune.py"
    runpy.run_path(str(example), run_name="__main__")
    assert "All 7 weights are still nf4" in capsys.readouterr().out
