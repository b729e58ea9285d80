"""Tangents that are hi values: of another type, with integer components, or that are no array."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from hijax_testing import Case, check

close = lambda actual, expected: np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6)


@hijax.hitype("... n", tangent="self")
class Spikes:
    heights: jax.Array = hijax.component("... k")
    places: jax.Array = hijax.component("... k")
    n: int

    def materialize(self):
        hits = self.places[..., None] == jnp.arange(self.n).reshape((1,) * self.places.ndim + (-1,))
        return jnp.where(hits, self.heights[..., None], 0).sum(axis=-2)


@hijax.primitive
def inner(s, x):
    return jnp.sum(s.heights * x[s.places])


@hijax.primitive(linear=0)
def doubled(s):
    return Spikes(2 * s.heights, s.places, s.n)


doubled.defjvps(lambda dot, _, s: doubled(dot))

PLACES, X = jnp.array([5, 0, 3]), jnp.linspace(0.5, 2, 7)
SPIKES = Spikes(jnp.array([1.0, -2.0, 0.5]), PLACES, 7)


def _solve(product, s):
    scale = 9 + product(s, X)
    return lax.custom_linear_solve(lambda v: scale * v, X, lambda _, b: b / scale, symmetric=True)


PROGRAMS = {
    "twice": lambda p, s: p(s, X) * p(s, X**2),
    "jit": lambda p, s: jax.jit(p)(s, X) ** 2 + hijax.jit(p)(s, X),
    "vmap": lambda p, s: (jax.vmap(lambda x: p(s, x))(jnp.stack([X, 2 * X, X**2])) ** 2).sum(),
    "scan": lambda p, s: lax.scan(lambda c, _: (jnp.sin(p(s, c * X)), None), 1.0, length=3)[0],
    "own scan": lambda p, s: hijax.scan(lambda c, _: (jnp.sin(p(s, c * X)), 0), 1.0, length=3)[0],
    "cond": lambda p, s: hijax.cond(X[0] > 0, lambda s: p(s, X) ** 2, lambda s: 0.0, s),
    "checkpoint": lambda p, s: hijax.checkpoint(lambda s: p(s, X) * p(s, X))(s),
    "solve": lambda p, s: _solve(p, s).sum(),
}


def on_heights(program):
    return lambda heights: program(lambda h, x: jnp.sum(h * x[PLACES]), heights)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_gradient_has_its_values_integers(name):
    gradient = jax.jit(jax.grad(lambda s: PROGRAMS[name](inner, s)))(SPIKES)
    assert jax.typeof(gradient) == jax.typeof(SPIKES)
    np.testing.assert_array_equal(gradient.places, PLACES)
    close(gradient.heights, jax.grad(on_heights(PROGRAMS[name]))(SPIKES.heights))


def test_a_gradient_with_integers_is_a_value_like_any_other():
    gradient = jax.grad(lambda s: (hijax.materialize(doubled(s)) * X).sum() + inner(s, X))(SPIKES)
    expected = jnp.zeros(7).at[PLACES].set(3 * X[PLACES])
    close(hijax.materialize(gradient), expected)
    close(hijax.materialize(doubled(gradient)), 2 * expected)
    dense = hijax.materialize(SPIKES) - 0.1 * hijax.materialize(gradient)
    close(dense, hijax.materialize(hijax.apply_tangent(SPIKES, gradient, -0.1)))


def test_each_member_of_a_batch_keeps_its_own_integers():
    stack = Spikes(jnp.ones((2, 3)), jnp.stack([PLACES, PLACES[::-1]]), 7)
    mapped = jax.grad(lambda s: hijax.vmap(inner, (0, None))(s, X).sum())(stack)
    scanned = jax.grad(lambda s: hijax.scan(lambda c, s: (c + inner(s, X), 0), 0.0, s)[0])(stack)
    shared = hijax.vmap(jax.grad(inner), (None, 0))(SPIKES, jnp.stack([X, X]))
    for gradient, places in (mapped, stack.places), (scanned, stack.places), (shared, [PLACES] * 2):
        np.testing.assert_array_equal(gradient.places, places)
        close(gradient.heights, X[jnp.array(places)])


@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_sum_of_gradients_can_start_with_that_of_an_unused_value(compile_):
    add = compile_(hijax.apply_tangent)
    used, unused = jax.grad(inner)(SPIKES, X), jax.grad(lambda s: 0.0)(SPIKES)
    expected = jnp.zeros(7).at[PLACES].set(X[PLACES])
    close(hijax.materialize(add(unused, used)), expected)
    close(hijax.materialize(add(used, unused)), expected)

    # Only the first member is zero throughout.
    heights, places = jnp.float32([[0], [1], [0]]), jnp.array([[0], [0], [2]])
    total = add(Spikes(heights, places, 7), Spikes(jnp.ones((3, 1)), jnp.full((3, 1), 4), 7))
    assert total.places.tolist() == [[4], [0], [2]] and total.heights.tolist() == [[1], [2], [1]]


def test_a_step_keeps_integers_that_the_devices_share():
    @hijax.hitype("n", tangent="self")
    class Tagged:
        data: jax.Array = hijax.component("n")
        tags: jax.Array = hijax.component("k")

    step = lambda x, _: (hijax.apply_tangent(x, x), None)
    twice = lambda x: hijax.scan(step, x, length=2)[0]
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        start = hijax.device_put(Tagged(jnp.arange(4.0), PLACES), spec := jax.P("x"))
        end = hijax.jit(hijax.shard_map(twice, in_specs=spec, out_specs=spec))(start)
    assert end.data.tolist() == [0, 4, 8, 12] and end.tags.tolist() == PLACES.tolist()


@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jaxs_jacobians_point_to_hijaxs(compile_):
    with pytest.raises(AttributeError, match="Use hijax.jacrev"):
        compile_(jax.jacrev(inner))(SPIKES, X)
    with pytest.raises(TypeError, match="For jax.jacfwd or jax.hessian, use hijax's"):
        compile_(jax.jacfwd(inner))(SPIKES, X)


def test_forward_and_second_derivatives_keep_the_integers():
    direction = Spikes(jnp.array([1.0, 2.0, 3.0]), jnp.zeros(3, int), 7)
    step = lambda c: (c[0] + 1, doubled(c[1]))
    for loop in lax.while_loop, hijax.while_loop:
        run = lambda s, loop=loop: loop(lambda c: c[0] < 3, step, (0, s))[1]
        tangent = jax.jvp(run, (SPIKES,), (direction,))[1]
        np.testing.assert_array_equal(tangent.places, PLACES)
        close(tangent.heights, 8 * direction.heights)
    gradient = jax.grad(lambda s: inner(s, X) * inner(doubled(s), X))
    forward = jax.jvp(gradient, (SPIKES,), (direction,))[1]
    reverse = jax.vjp(gradient, SPIKES)[1](direction)[0]
    for curvature in forward, reverse:
        np.testing.assert_array_equal(curvature.places, PLACES)
        close(curvature.heights, 4 * X[PLACES] * (X[PLACES] @ direction.heights))


def test_a_rule_may_pack_float0_and_add_tangents():
    build = hijax.primitive(lambda heights, places: Spikes(heights, places, 7))
    build.defjvp(lambda xs, dots: (build(*xs), hijax.pack(Spikes, *dots, n=7)))
    both = hijax.primitive(lambda a, b: Spikes(a.heights + b.heights, a.places, 7))
    both.defjvps(lambda dot, *_: dot, lambda dot, *_: dot)
    f = lambda h: both(build(h, PLACES), build(h * h, PLACES))
    np.testing.assert_array_equal(jax.jvp(f, (X[:3],), (X[:3],))[1].places, PLACES)
    close(jax.grad(lambda h: inner(f(h), X))(X[:3]), (1 + 2 * X[:3]) * X[PLACES])


def test_transposing_a_use_of_a_tangents_integers_is_refused():
    product = hijax.primitive(linear=0)(lambda s, x: jnp.sum(s.heights * x[s.places]))
    product.defjvps(lambda dot, _, s, x: product(dot, x), None)
    with pytest.raises(NotImplementedError, match="integer components of a tangent"):
        jax.grad(product)(SPIKES, X)


@hijax.hitype("...", tangent="self")
class Spin:
    rate: jax.Array = hijax.component("... one")


class HeadingTy(hijax.DerivedType):
    def to_tangent_aval(self):
        return Spin.Type.of(self.components[0].update(shape=(*self.shape, 1)))


def turned(z, angle):
    return jnp.cos(angle) * z + jnp.sin(angle) * jnp.stack([-z[..., 1], z[..., 0]], axis=-1)


@hijax.hitype("...", type=HeadingTy)
class Heading:
    z: jax.Array = hijax.component("... two")

    def apply_tangent(self, tangent, step):
        return Heading(turned(self.z, step * tangent.rate))


@hijax.hitype("...")
class Phase:
    z: jax.Array = hijax.component("... two")

    def apply_tangent(self, tangent, step):
        return Phase(turned(self.z, step * tangent[..., None]))


point = hijax.primitive(lambda h: h.z, name="point")
on_circle = lambda angle: jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=-1)
height = lambda z: jnp.exp(z[0]) + z[1] ** 3
slope = jax.grad(lambda angle: height(on_circle(angle)))


@pytest.mark.parametrize("cls", [Heading, Phase])
@pytest.mark.parametrize("read", [point, lambda h: hijax.unpack(h)[0]])
def test_fields_change_as_apply_tangent_moves_them(cls, read):
    number = lambda t: t.rate[..., 0] if cls is Heading else t
    gradient = jax.grad(lambda h: height(read(h)))
    close(number(gradient(cls(on_circle(0.7)))), slope(0.7))
    second = jax.jit(jax.grad(lambda h: jnp.sum(jax.tree.leaves(hijax.to_arrays(gradient(h)))[0])))
    close(number(second(cls(on_circle(0.7)))), jax.grad(slope)(0.7))
    angles = jnp.array([0.1, 2.0])
    total = lambda h: hijax.vmap(lambda h: height(read(h)))(h).sum()
    close(number(jax.grad(total)(cls(on_circle(angles)))), jax.vmap(slope)(angles))


def test_finite_differences_follow_apply_tangent():
    flipped = hijax.primitive(lambda h: h.z)
    flipped.defjvps(lambda dot, z, h: -jax.jvp(point, (h,), (dot,))[1])
    case = lambda f: Case("point", f, lambda _: (Heading(on_circle(0.7)),), lambda z: z, view=point)
    assert check(case(point), ["finite_differences"])[0].status == "passed"
    with pytest.raises(AssertionError, match="The tangent is wrong"):
        check(case(flipped), ["finite_differences"])


def test_descent_stays_on_the_circle():
    loss = lambda h: -point(h)[1]
    step = lambda _, h: hijax.apply_tangent(h, jax.grad(loss)(h), -0.5)
    close(hijax.fori_loop(0, 40, step, Heading(on_circle(0.0))).z, [0, 1])
    assert isinstance(jax.grad(lambda h: 1.0)(Heading(on_circle(0.0))), Spin)


def test_another_tangent_type_never_passes_for_the_fields():
    class BareTy(hijax.DerivedType):
        to_tangent_aval = HeadingTy.to_tangent_aval

    @hijax.hitype("...", tangent="self", type=BareTy)
    class Bare:
        z: jax.Array = hijax.component("... two")

    value = Bare(on_circle(0.3))
    with pytest.raises(NotImplementedError, match="apply_tangent"):
        jax.grad(lambda b: point(b)[0])(value)
    with pytest.raises(TypeError, match="apply_tangent"):
        jax.grad(lambda b: hijax.unpack(b)[0][0])(value)
    with pytest.raises(NotImplementedError, match="defjvp"):
        jax.jvp(lambda z: hijax.pack(Heading, z), (value.z,), (value.z,))


@hijax.hitype("... m n", tangent="self")
class Cross:
    column: jax.Array = hijax.component("... m")
    row: jax.Array = hijax.component("... n")

    def materialize(self):
        return self.column[..., :, None] * self.row[..., None, :]


@hijax.hitype("... n", tangent="self")
class AboveOne:
    excess: jax.Array = hijax.component("... n")

    def materialize(self):
        return 1 + self.excess


CROSS = Cross(jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0, 5.0]))
energy = lambda w: (hijax.materialize(w) ** 2).sum()
by_rule = hijax.primitive(lambda w: Cross(2 * w.column, w.row))
by_rule.defvjp(
    lambda w: (by_rule(w), None),
    lambda _, g: (hijax.pack(Cross, 2 * hijax.unpack(g)[0], hijax.unpack(g)[1]),),
)
GRADIENTS = {
    "eager": jax.grad(energy),
    "jax.jit": jax.jit(jax.grad(energy)),
    "hijax.jit": hijax.jit(jax.grad(energy)),
    "zero": jax.grad(lambda w: 1.0),
    "rule": jax.grad(lambda w: energy(by_rule(w))),
    "vmap": lambda w: hijax.vmap(lambda _: jax.grad(energy)(w))(X),
    "scan": lambda w: hijax.scan(lambda c, _: (c, jax.grad(energy)(w)), 0, X)[1],
    "cond": lambda w: hijax.cond(True, jax.grad(energy), jax.grad(energy), w),
    "device_put": lambda w: hijax.device_put(jax.grad(energy)(w), jax.devices()[0]),
    "pickle": lambda w: copy.deepcopy(pickle.loads(pickle.dumps(jax.grad(energy)(w)))),
    "hessian": lambda w: jax.jvp(jax.grad(energy), (w,), (w,))[1],
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_that_is_no_array_refuses_to_be_one(name):
    with pytest.raises(TypeError, match="apply_tangent"):
        hijax.materialize(GRADIENTS[name](CROSS))


@pytest.mark.parametrize("value", [CROSS, AboveOne(X)])
@pytest.mark.parametrize(
    "use", [lambda w, g: w - 0.1 * g, lambda w, g: np.asarray(g), lambda w, g: g.materialize()]
)
def test_no_route_makes_an_array_of_such_a_gradient(value, use):
    gradient = jax.grad(energy)(value)
    with pytest.raises(TypeError, match="apply_tangent"):
        use(value, gradient)


def test_such_a_gradient_still_serves_as_a_derivative():
    gradient = jax.grad(energy)(CROSS)
    close(gradient.column, 2 * CROSS.column * 50)
    squares = (gradient.column**2).sum() + (gradient.row**2).sum()
    for f in energy, jax.jit(energy):
        close(jax.jvp(f, (CROSS,), (gradient,))[1], squares)
    close(jax.linearize(energy, CROSS)[1](gradient), squares)
    close(jax.vjp(by_rule, CROSS)[1](CROSS)[0].column, 2 * CROSS.column)
    arrays = jax.tree.map(lambda g, w: w - 0.01 * g, *hijax.to_arrays((gradient, CROSS)))
    stepped = hijax.apply_tangent(CROSS, gradient, -0.01)
    close(hijax.materialize(hijax.from_arrays(arrays)), hijax.materialize(stepped))
    for loop in lax.fori_loop, hijax.fori_loop:
        close(loop(0, 2, lambda _, g: jax.grad(energy)(CROSS), CROSS).row, gradient.row)


@hijax.hitype("... n", tangent="self")
class Metres:
    amount: jax.Array = hijax.component("... n")
    unit: str = "m"


@hijax.hitype("... n")
class Halves:
    twice: jax.Array = hijax.component("... n")

    def materialize(self):
        return self.twice.astype(jnp.float32) / 2


def test_a_nested_value_can_be_read_and_keeps_its_integers():
    weigh = hijax.primitive(lambda v: v.excess.heights @ X[v.excess.places])
    gradient = jax.grad(weigh)(AboveOne(SPIKES)).excess
    np.testing.assert_array_equal(gradient.places, PLACES)
    close(gradient.heights, X[PLACES])


class TestApplyTangent:
    def test_arrays_keep_their_dtypes(self):
        tree = {"a": jnp.ones(2, jnp.bfloat16), "b": np.ones(2, np.float32), "count": jnp.arange(2)}
        tangents = {"a": X[:2], "b": X[:2], "count": np.zeros(2, jax.dtypes.float0)}
        with jax.numpy_dtype_promotion("strict"):
            moved = hijax.apply_tangent(tree, tangents, jnp.float32(-2))
        assert moved["a"].dtype == jnp.bfloat16 and moved["count"] is tree["count"]
        close(moved["a"].astype(float), [0, -0.5])
        close(moved["b"], [0, -0.5])

    def test_none_leaves_a_subtree_alone(self):
        tree = [{"frozen": Halves(PLACES), "name": "layer"}, X]
        moved = hijax.apply_tangent(tree, [None, X])
        assert moved[0]["frozen"] is tree[0]["frozen"]
        close(moved[1], 2 * X)

    def test_it_can_be_mapped_and_differentiated(self):
        after = lambda rate: energy(hijax.apply_tangent(CROSS, jax.grad(energy)(CROSS), rate))
        plain = lambda c, r: (jnp.outer(c, r) ** 2).sum()
        dc, dr = jax.grad(plain, (0, 1))(CROSS.column, CROSS.row)
        twin = lambda rate: plain(CROSS.column + rate * dc, CROSS.row + rate * dr)
        rates = jnp.array([-0.001, 0.002])
        close(jax.jit(jax.vmap(jax.grad(after)))(rates), jax.vmap(jax.grad(twin))(rates))

    def test_a_type_may_have_the_method_and_be_nested(self):
        class StepsTy(hijax.DerivedType):
            def apply_tangent(self, value, tangent, step):
                return Steps(value.count + jnp.round(step * tangent).astype(jnp.int32))

        @hijax.hitype("... n", type=StepsTy)
        class Steps:
            count: jax.Array = hijax.component("... n")

            def materialize(self):
                return self.count.astype(jnp.float32)

        value = AboveOne(Steps(PLACES))
        moved = jax.jit(hijax.apply_tangent)(value, AboveOne(jnp.array([0.2, 1.0, -1.6])), 2.0)
        np.testing.assert_array_equal(moved.excess.count, [5, 2, 0])

    @pytest.mark.parametrize(
        ("value", "tangent", "message"),
        [
            (Halves(PLACES), X[:3], "Give Halves a method `apply_tangent"),
            (Metres(X), Metres(X, "s"), "unit='s'"),
            (CROSS, jnp.ones((2, 3)), "Its tangent is a Cross"),
            (X, X[:1], r"float32\[1\]"),
            (X, X.astype("complex64") * 1j, "complex"),
            (PLACES, X[:3], "Pass None"),
            ([X, X], X, "structure"),
        ],
    )
    def test_a_wrong_tangent_is_an_error_with_its_path(self, value, tangent, message):
        with pytest.raises(TypeError, match=message) as caught:
            hijax.apply_tangent({"w": value}, {"w": tangent})
        assert "tree['w']" in caught.value.__notes__[0]


class TestPartials:
    def test_terms_are_summed_and_zeros_skipped(self):
        calls = []

        @hijax.primitive(linear=(0, 1))
        def times(x, y, *, by):
            return by * x * y

        def second(dot, result, x, y, *, by):
            calls.append(result)
            return times(x, dot, by=by)

        times.defjvps(lambda dot, _, x, y, *, by: times(dot, y, by=by), second)
        close(jax.grad(lambda x: times(x, 5.0, by=3))(2.0), 15)
        assert not calls
        close(jax.grad(jax.grad(lambda x: times(x, x * x, by=3)))(2.0), 36)

    def test_trees_and_none(self):
        f = hijax.primitive(lambda pair, z: {"sum": pair[0] + pair[1] + z})
        f.defjvps(lambda dots, *_: {"sum": 2 * dots[0] + dots[1]}, None)
        assert jax.grad(lambda x, z: f((x, 1.0), z)["sum"], (0, 1))(1.0, 1.0) == (2, 0)

    def test_mistakes(self):
        f = hijax.primitive(lambda x, y: x * y)
        f.defjvps(lambda dot, *_: dot)
        with pytest.raises(TypeError, match="each of the 2 arguments"):
            jax.jvp(f, (X, X), (X, X))
        f.defjvps(None, lambda dot, *_: dot[:1])
        with pytest.raises(TypeError, match=r"defjvps\[1\] gave a tangent of type float32\[1\]"):
            jax.jvp(f, (X, X), (X, X))
