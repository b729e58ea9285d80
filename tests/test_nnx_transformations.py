"""A lifted Flax NNX model keeps its types, and every change that `nnx.jit` would keep."""

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import import_nnx
from hijax_qarray import QArray, quantize_tree
from hijax_rank1 import attach_adapters, init_adapters

nnx = import_nnx()

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


class Layer(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.linear, self.dropout = nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.steps = 0

    def __call__(self, x):
        return jnp.tanh(self.dropout(self.linear(x)))


def one():
    return quantize_tree(Layer(0), "int4", select="kernel", axis=-2)


def stack():
    layers = nnx.vmap(Layer)(jax.random.split(jax.random.key(0), 2))
    return quantize_tree(layers, "int4", select="kernel", axis=-2)


def adapted():
    adapters = init_adapters(jax.random.key(0), one(), select="kernel", rank=2)
    return attach_adapters(one(), jax.tree.map(lambda x: x + 0.1, adapters))


def scanned(f):
    return nnx.scan(f, in_axes=(0, nnx.Carry), out_axes=nnx.Carry, length=2)


def mapped(f):
    return nnx.vmap(f, in_axes=(0, None))


def slope(f):
    return nnx.grad(lambda m, x: f(m, x).sum(), argnums=1)


def kernel_slope(f):
    return lambda m, x: nnx.grad(lambda m: f(m, x).sum())(m).linear.kernel[...]


def looped(f):
    return lambda m, x: nnx.fori_loop(0, 2, lambda _, c: (c[0], f(*c)), (m, x))[1]


def branched(f):
    return lambda m, x: nnx.cond(x.sum() > 0, f, lambda m, x: -f(m, x), m, x)


def tree_remat(f):
    return nnx.remat(f, graph_updates=False)


def state_of(model):
    state = nnx.to_flat_state(nnx.state(hijax.materialize(model), nnx.Not(nnx.RngKey)))
    return {path: variable[...] for path, variable in state}


def same_state(found, expected):
    found, expected = state_of(found), state_of(expected)
    assert found.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], atol=1e-5)


# Each row lists wrappers from the outermost inward.
lift = hijax.lift
NESTS = [
    (one, [lift, nnx.remat]),
    (one, [nnx.jit, lift, nnx.remat, nnx.jit, nnx.remat]),
    (one, [nnx.jit, slope, lift, nnx.remat]),
    (one, [nnx.jit, lift, kernel_slope, nnx.remat]),
    (one, [nnx.jit, tree_remat, lift]),
    (one, [nnx.jit, lift, looped, nnx.remat]),
    (one, [nnx.jit, lift, branched, nnx.remat]),
    (adapted, [nnx.jit, slope, lift, nnx.remat]),
    (stack, [nnx.jit, scanned, lift]),
    (stack, [nnx.jit, kernel_slope, lift, scanned, nnx.remat]),
    (stack, [nnx.jit, lift, kernel_slope, scanned, nnx.remat]),
    (stack, [nnx.jit, mapped, lift, nnx.remat]),
    (stack, [nnx.jit, lift, mapped, nnx.remat]),
]


@pytest.mark.parametrize(
    "make, wrappers", NESTS, ids=["-".join(f.__name__ for f in [m, *w]) for m, w in NESTS]
)
def test_types_values_and_state_under_nested_transformations(make, wrappers):
    model, twin = make(), hijax.materialize(make())
    types = jax.tree.leaves(jax.tree.map(jax.typeof, model))
    found = expected = Layer.__call__
    for wrap in reversed(wrappers):
        found, expected = wrap(found), expected if wrap is lift else wrap(expected)
    np.testing.assert_allclose(found(model, X), expected(twin, X), atol=1e-5)
    assert jax.tree.leaves(jax.tree.map(jax.typeof, model)) == types
    same_state(model, twin)


def count(m):
    m.steps += 1


def grow(m):
    m.extra = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(1)), m.linear)


def shrink(m):
    del m.dropout


def tie(m):
    m.twin = m.linear.kernel


def swap(m):
    m.linear, m.dropout = m.dropout, m.linear


def record(m):
    m.seen = nnx.Intermediate(m(X))


def assign(m):
    m.last = nnx.data(m(X))


def cache(m):
    m.attention = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    m.attention.init_cache((1, 4, 8))
    m.attention(X[None, :1])


def outline(model):
    leaves, structure = jax.tree.flatten(model)
    return structure, [np.shape(x) for x in leaves], nnx.find_duplicates(model)


@pytest.mark.parametrize(
    "change", [lambda m: m.eval(), count, grow, shrink, tie, swap, record, assign, cache]
)
def test_changes_to_the_graph(change):
    model, twin = one(), hijax.materialize(one())
    kernel = model.linear.kernel
    (nnx.jit(lift(change)) if change in (record, cache) else lift(change))(model)
    nnx.jit(change)(twin)
    assert outline(model) == outline(twin)
    same_state(model, twin)
    assert any(node is kernel for _, node in nnx.iter_graph(model))
    assert isinstance(kernel.get_value(), QArray)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Module):
            node.still_mutable = True


def test_metadata_is_kept():
    model = one()
    lift(lambda m: m.linear.kernel.set_metadata(tag="seen"))(model)
    assert model.linear.kernel.get_metadata("tag") == "seen"
    assert isinstance(model.linear.kernel.get_value(), QArray)


def test_results_that_hold_objects_of_the_arguments():
    model = one()
    same, wrapper = lift(lambda m: (m, nnx.Sequential(m.linear, m.linear)))(model)
    assert same is model and wrapper.layers[0] is wrapper.layers[1] is model.linear


def test_a_model_from_an_outer_trace_can_be_read_but_not_changed():
    teacher, student = one(), one()
    teacher.eval()

    def distil(teacher, student):
        student.steps += 1
        return teacher(X) - student(X)

    nnx.jit(lambda student: lift(distil)(teacher, student))(student)
    assert student.steps == 1
    teacher.train()
    for change in count, lambda m: m(X):
        with pytest.raises(flax.errors.TraceContextError, match="as an argument of nnx.jit"):
            jax.jit(lambda change=change: lift(change)(teacher))()


def test_hijax_jit_drops_changes_as_jax_jit_does():
    for jit in jax.jit, hijax.jit:
        model = one()
        run = jit(lift(Layer.__call__))
        np.testing.assert_array_equal(run(model, X), run(model, X))
        same_state(model, one())


@pytest.mark.parametrize(
    "make, wrap", [(one, nnx.remat), (one, looped), (one, branched), (stack, scanned)]
)
def test_weights_that_are_only_read_are_not_copied_or_written(make, wrap):
    model = make()
    model.eval()
    before, run = jax.tree.leaves(model), lift(wrap(nnx.remat(Layer.__call__)), strict=True)
    np.testing.assert_allclose(jax.jit(lambda: run(model, X))(), run(model, X), atol=1e-5)
    assert all(x is y for x, y in zip(jax.tree.leaves(model), before, strict=True))


def exchange(m, x):
    first, second = m.a[...], m.b[...]
    m.a[...], m.b[...] = second, first
    return x


@pytest.mark.parametrize(
    "wrap",
    [
        nnx.remat,
        scanned,
        lambda f: lambda m, x: nnx.fori_loop(0, 3, lambda _, c: (c[0], f(*c)), (m, x)),
        lambda f: (
            lambda m, x: nnx.while_loop(lambda c: c[1] < 2, lambda c: (c[0], f(*c) + 1), (m, 0))
        ),
        lambda f: lambda m, x: nnx.cond(x.sum() < 99, f, lambda m, x: x, m, x),
        lambda f: lambda m, x: nnx.cond(x.sum() > 99, f, lambda m, x: x, m, x),
    ],
)
def test_state_that_only_changes_places_is_a_change(wrap):
    found, expected = (nnx.Dict(a=nnx.Cache(jnp.ones(2)), b=nnx.Cache(jnp.zeros(2))) for _ in "fe")
    lift(wrap(exchange))(found, X)
    wrap(exchange)(expected, X)
    same_state(found, expected)
