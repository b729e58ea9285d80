"""`load(path, like=...)`, and checkpoints in other libraries."""

import collections
import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import hijax
from helpers import import_nnx
from hijax_qarray import QArray, quantize, quantize_tree
from hijax_tuple import make_tup

W = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
Pair = collections.namedtuple("Pair", "w step")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 4), ("x", "y"), (request.param,) * 2)


def assert_same(found, expected):
    found, expected = hijax.to_arrays((found, expected))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def mlp(seed):
    return eqx.nn.MLP(4, 2, 8, 1, use_final_bias=False, key=jax.random.key(seed))


def quantized_mlp(seed):
    return quantize_tree(mlp(seed), "int4", select="weight", axis=-1)


def test_a_namedtuple_and_optimizer_state(path):
    state = jax.tree.map(lambda x: x + 1, optax.adam(0.1).init({"w": jnp.asarray(W)}))
    hijax.save(path, Pair(state, jnp.int32(7)))
    fresh = Pair(optax.adam(0.1).init({"w": jnp.asarray(W)}), 0)
    assert_same(hijax.load(path, like=fresh), Pair(state, 7))


@pytest.mark.parametrize(
    "like",
    [
        lambda: jnp.zeros((8, 16), jnp.bfloat16),
        lambda: np.zeros((8, 16)),
        lambda: jax.ShapeDtypeStruct((8, 16), jnp.float32),
        lambda: jax.typeof(jnp.zeros((8, 16))),
        lambda: jax.typeof(quantize(W, "int4")),
        lambda: quantize(-W, "int4"),
        lambda: quantize(W, "int8", axis=0),
    ],
)
def test_the_file_decides_values_and_types(path, like):
    tree = Pair(quantize(W, "int4"), jnp.asarray(W))
    hijax.save(path, tree)
    assert_same(hijax.load(path, like=Pair(like(), like())), tree)


def test_the_template_decides_between_numpy_and_jax(path):
    hijax.save(path, [W, jnp.asarray(W)])
    first, second = hijax.load(path, like=[jnp.asarray(W), W])
    assert isinstance(first, jax.Array) and isinstance(second, np.ndarray)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": W, "t": 0, "v": W}, r"The file lacks \['v'\]\. Give a template"),
        ({"w": W, "t": None}, r"`like` lacks \['t'\]"),
        ({"w": [W], "t": 0}, r"file lacks \['w'\]\[0\]\. `like` lacks \['w'\]"),
        ({"w": W.T, "t": 0}, r"at 'w' the file has shape \(8, 16\), but `like` has shape \(16, 8"),
        ({"w": W, "t": W}, r"at 't' the file has a TupTy with components of shapes \[\(2,\)\]"),
        ({"w": len, "t": 0}, "but `like` has a builtin_function_or_method"),
    ],
)
def test_a_template_that_does_not_match(path, like, message):
    hijax.save(path, {"w": quantize(W), "t": make_tup(jnp.ones(2))})
    with pytest.raises(ValueError, match=message):
        hijax.load(path, like=like)


def test_shardings_come_from_the_template(path, mesh):
    sharding = jax.NamedSharding(mesh, jax.P("x", "y"))
    q = quantize(W, "int4", group_size=2)
    placed = hijax.device_put(q, sharding)
    hijax.save(path, [jax.device_put(W, sharding), placed, q, q])
    like = [
        jax.device_put(W, sharding),
        placed,
        jax.ShapeDtypeStruct(W.shape, W.dtype, sharding=sharding),
        hijax.device_put(quantize(W, axis=0), sharding),
    ]
    loaded = hijax.load(path, like=like)
    assert_same(loaded, [W, q, q, q])
    assert [x.sharding for x in jax.tree.leaves(hijax.to_arrays(loaded))] == [sharding] * 7
    assert len(hijax.load(path)[1].qvalue.devices()) == 1


def test_a_sharded_type_takes_its_devices_from_the_current_mesh(path):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Explicit,))
    placed = hijax.device_put(quantize(W), jax.NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        hijax.save(path, placed)
        assert jax.typeof(hijax.load(path, like=jax.typeof(placed))) == jax.typeof(placed)
    with pytest.raises(ValueError, match="Call load inside `jax.set_mesh`"):
        hijax.load(path, like=jax.typeof(placed))


def test_a_sharding_that_cuts_a_group_is_an_error(path, mesh):
    hijax.save(path, {"w": quantize(W, group_size=8)})
    like = {"w": jax.device_put(W, jax.NamedSharding(mesh, jax.P(None, "y")))}
    with pytest.raises(ValueError, match="'w' cannot be sharded as `like` is.*through a group"):
        hijax.load(path, like=like)


def test_nnx_state_from_a_float_template(path):
    nnx = import_nnx()

    def build(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    state = quantize_tree(nnx.state(build(0)), select="kernel", axis=-2)
    hijax.save(path, state)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: build(1)))
    model = nnx.merge(graph, hijax.load(path, like=abstract))
    assert isinstance(model.layers[0].kernel.get_value(), QArray)
    expected = nnx.merge(graph, hijax.materialize(state))
    x = jnp.ones((5, 4))
    np.testing.assert_allclose(hijax.lift(lambda m: m(x))(model), expected(x), rtol=1e-5)
    with pytest.warns(UserWarning, match=r"'layers/0/bias'.*nnx.update.*like=nnx.state\(model\)"):
        assert isinstance(hijax.load(path)["layers"][0]["kernel"]["value"], QArray)
    hijax.save(path, {"attention": {"key": x, "value": x}})
    with warnings.catch_warnings(action="error"):
        hijax.load(path)


@pytest.mark.parametrize("template", [mlp, quantized_mlp, lambda s: eqx.filter_eval_shape(mlp, s)])
def test_an_equinox_module_keeps_its_functions(path, template):
    hijax.save(path, quantized_mlp(0))
    loaded = hijax.load(path, like=template(1))
    assert loaded.activation is jax.nn.relu
    assert_same(loaded, quantized_mlp(0))


def test_equinox_serialisation_needs_to_arrays(tmp_path):
    model, template, file = quantized_mlp(0), quantized_mlp(1), tmp_path / "model.eqx"
    eqx.tree_serialise_leaves(file, hijax.to_arrays(model))
    loaded = eqx.tree_deserialise_leaves(file, hijax.to_arrays(template))
    assert_same(hijax.from_arrays(loaded), model)
    with pytest.raises(RuntimeError, match="Error at leaf with path.*weight"):
        eqx.tree_serialise_leaves(file, model)
    with pytest.raises(RuntimeError, match="Error at leaf"):
        eqx.tree_serialise_leaves(file, make_tup(jnp.ones(2)))


def test_filter_jit_traces_once_through_to_arrays():
    traces = []

    @eqx.filter_jit
    def apply(arrays, x):
        traces.append(x)
        model = hijax.from_arrays(arrays)
        return hijax.lift(lambda model, x: model(x))(model, x), hijax.to_arrays(model)

    for model in map(quantized_mlp, range(2)):
        y, arrays = apply(hijax.to_arrays(model), jnp.ones(4))
        np.testing.assert_allclose(y, hijax.materialize(model)(jnp.ones(4)), rtol=1e-5)
        assert_same(hijax.from_arrays(arrays), model)
    assert len(traces) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_quantized_weight_has_a_dense_gradient_in_equinox(wrap):
    model, loss = quantized_mlp(0), lambda model: jnp.sum(model(jnp.ones(4)) ** 2)
    is_parameter = lambda x: eqx.is_inexact_array(x) or isinstance(x, QArray)
    params, static = eqx.partition(model, is_parameter)
    grads = wrap(jax.grad(lambda p: hijax.lift(loss)(eqx.combine(p, static))))(params)
    expected = eqx.filter_grad(loss)(hijax.materialize(model))
    assert np.any(expected.layers[0].weight)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), grads, expected)


def test_orbax_through_to_arrays(tmp_path):
    import orbax.checkpoint as ocp

    def build(w):
        tree = {name: quantize(w, name, group_size=4) for name in ("int8", "int4", "fp8_e4m3")}
        return {**tree, "tuple": make_tup(jnp.asarray(w), quantize(w, "nf4", symmetric=False))}

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", hijax.to_arrays(build(W)))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", hijax.to_arrays(build(W + 1)))
    assert_same(hijax.from_arrays(restored), build(W))


class Scales:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return self.by(x) if callable(self.by) else self.by * x


@pytest.mark.parametrize(
    "hide",
    [
        Scales,
        lambda w: Scales(Scales(w)),
        lambda w: Scales(w).__call__,
        lambda w: functools.partial(Scales(w)),
    ],
    ids=["an object", "nested", "a method", "a partial"],
)
def test_arrays_inside_a_callable_are_never_dropped(path, hide):
    layer = collections.namedtuple("Layer", "f")
    hijax.save(path, layer(hide(2.0)))
    assert hijax.load(path, like=layer(hide(2.0))).f(3.0) == 6
    with pytest.raises(TypeError, match="register its class as a pytree"):
        hijax.save(path, layer(hide(jnp.ones(2))))
