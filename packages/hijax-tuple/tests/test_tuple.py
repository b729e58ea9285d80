import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_tuple import HiTup, TupP, TupSpec, get_tuple_element, make_tup

P = jax.P
equal = np.testing.assert_array_equal


def test_printing():
    tup = make_tup(jnp.ones(3), 1, make_tup(), make_tup(2.0))
    assert str(jax.typeof(tup)) == "Tup{float32[3],int32[],Tup{},Tup{float32[]}}"
    assert jax.typeof(HiTup(tup.elts)) == jax.typeof(tup)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_len_indexing_and_unpacking(wrap):
    def read(tup):
        first, *_, last = tup
        return len(tup), first, last, tup[-2], *tup[1:][::-1]

    equal(wrap(read)(make_tup(1.0, 2.0, 3.0)), [3, 1, 3, 2, 3, 2])
    for index in 3, -4:
        with pytest.raises(IndexError, match=f"Index {index} is out of range for a tuple of 3"):
            wrap(lambda tup, index=index: tup[index])(make_tup(1.0, 2.0, 3.0))


@pytest.mark.promotes
def test_the_gradient_is_a_tuple_of_gradients():
    gradient = jax.grad(lambda t: t[0] * t[0] * t[1] + t[2][1])(
        make_tup(3.0, 2, make_tup(1.0, 1.0))
    )
    assert gradient[1].dtype == jax.dtypes.float0
    equal([gradient[0], *gradient[2]], [12, 0, 1])


def test_reading_every_element_makes_a_linear_number_of_equations():
    def count(n):
        f = jax.grad(lambda tup: sum(x * x for x in tup))
        tup = make_tup(*np.arange(n, dtype=np.float32))
        lowered = hijax.jit(f).lower(tup).as_text()
        return np.array([len(jax.make_jaxpr(f)(tup).eqns), lowered.count("stablehlo.")])

    assert (count(200) <= 10.5 * count(20)).all()


@pytest.mark.parametrize("vmap", [jax.vmap, hijax.vmap])
def test_one_axis_for_each_element(vmap):
    tup = make_tup(jnp.arange(6.0).reshape(2, 3), 5.0)
    swap = lambda t: make_tup(t[1], t[0])
    out = vmap(swap, TupSpec((1, None)), TupSpec((None, 1)), axis_size=3)(tup)
    equal(out[0], 5)
    equal(out[1], tup[0])


@pytest.mark.parametrize("vmap", [jax.vmap, hijax.vmap])
def test_one_integer_applies_to_all(vmap):
    x = jnp.arange(24.0).reshape(2, 3, 4)
    out = vmap(lambda t: make_tup(t[1], t[0]), 1, 0)(make_tup(x, x[..., 0]))
    equal(out[0], x[..., 0].T)
    equal(out[1], x.transpose(1, 0, 2))


def test_hijax_vmap_on_mixed_tuples():
    x = jnp.arange(6.0).reshape(2, 3)
    out = hijax.vmap(lambda t: make_tup(t[0].sum() + t[1], 7.0), -1)(make_tup(x, x[0]))
    equal(out[0], x.sum(0) + x[0])
    equal(out[1], [7, 7, 7])
    step = lambda t, _: (make_tup(t[0], t[1] + t[0]), None)
    out = hijax.vmap(lambda t: hijax.scan(step, t, length=2)[0], TupSpec((0, None)))(
        make_tup(x[0], 1.0)
    )
    equal(out[1], 1 + 2 * x[0])


@pytest.mark.parametrize("shard_map", [jax.shard_map, hijax.shard_map])
def test_one_partition_spec_for_each_element(shard_map, hijax_mesh):
    spec = TupP([P("i"), P()])
    tup = hijax.device_put(make_tup(jnp.arange(8.0), 2.0), spec)
    f = shard_map(lambda t: make_tup(t[0] * t[1], t[1]), in_specs=spec, out_specs=spec)
    equal(jax.jit(f)(tup)[0], 2 * np.arange(8))
    gradient = jax.jit(jax.grad(lambda t: f(t)[0].sum()))(tup)
    equal(gradient[0], np.full(8, 2))
    equal(gradient[1], 28)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda t: hijax.vmap(lambda t: t)(t),
            r"Cannot map axis 0 of the element float32\[\].*TupSpec",
        ),
        (lambda t: hijax.vmap(lambda t: t, TupSpec([0]))(t), "has 1 entries.*has 2 elements"),
        (lambda t: hijax.vmap(lambda t: t, TupSpec([0, None]), None)(t), "leaves unmapped a part"),
        (lambda t: hijax.device_put(t, P("i")), r"Cannot shard the element float32\[\].*TupP"),
        (lambda t: jax.jit(get_tuple_element)(t, 0), "with a traced value"),
        (lambda t: get_tuple_element(t[0], 0), "takes a HiTup"),
        (lambda t: make_tup([1.0, 2.0]), "Element 0 of make_tup is a list"),
        (lambda t: np.asarray(t), "is not an array"),
        (lambda t: jax.jit(lambda x: HiTup((x,)))(1.0), "constructed around traced arrays"),
        (lambda t: jax.jit(lambda t: HiTup((t,)))(t), "constructed around traced arrays"),
        (lambda t: jax.jit(lambda t: t.elts)(t), "Cannot read `.elts`"),
    ],
)
def test_mistakes(call, message, hijax_mesh):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        call(make_tup(jnp.arange(8.0), 1.0))


@hijax.hitype("...", tangent="self")
class Pick:
    weight: jax.Array = hijax.component("...")
    index: jax.Array = hijax.component("...")


def test_a_step_moves_each_element_and_keeps_its_integers():
    x = jnp.array([1.0, 2.0, 4.0])
    tup = make_tup(Pick(3.0, 2), make_tup(x, 7))
    pick = hijax.primitive(lambda p, x: p.weight * x[p.index])
    use = hijax.primitive(lambda tup, x: pick(tup[0], x) + tup[1][0].sum())
    loss = lambda tup: hijax.vmap(use, (None, 0))(tup, jnp.stack([x, x])).sum()
    gradient = jax.grad(loss, allow_int=True)(tup)
    assert gradient[0].index == 2
    picked, (moved, count) = jax.jit(hijax.apply_tangent)(tup, gradient, -0.5)
    assert (picked.weight, picked.index, count) == (-1, 2, 7)
    assert (moved == x - 1).all()


def test_a_tuple_without_a_shape_says_why():
    with pytest.raises(AttributeError, match="share no leading axis"):
        _ = jax.typeof(make_tup(jnp.ones(2), jnp.ones(3))).shape


def test_a_negative_axis_is_each_elements_own_or_is_refused():
    parts, f = (jnp.ones(2), jnp.arange(4.0).reshape(2, 2)), lambda t: t[0] * t[1].sum()
    assert (hijax.vmap(f, -1)(make_tup(*parts)) == jax.vmap(f, -1)(parts)).all()
    for mapped in jax.vmap(f, -1), jax.vmap(lambda t: t, 0, -1), jax.jit(jax.vmap(f, -1)):
        with pytest.raises(ValueError, match="Use hijax.vmap"):
            mapped(make_tup(*parts))

    alike = parts[1], -parts[1]
    assert (jax.vmap(f, -1)(make_tup(*alike)) == jax.vmap(f, -1)(alike)).all()


def test_a_tuple_of_arrays_is_compared_and_hashed_by_identity():
    first, second = make_tup(jnp.ones(2)), make_tup(jnp.ones(2))
    assert first != second and len({first, second, first}) == 2
