"""Types that mean more than their array: catch-all rules, promotion, and rules for functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import helpers
import hijax
from helpers import normal
from hijax import operations as ops

close = functools.partial(helpers.alike, rtol=2e-5)
MODES = {"eager": lambda f: f, "jax.jit": jax.jit, "hijax.jit": hijax.jit}


def wrapper(tangent="self", promotes=True):
    @hijax.hitype("...", tangent=tangent, implicit=False)
    class Box:
        v: jax.Array = hijax.component("...")

        def materialize(self):
            return self.v

        if promotes:
            promote = classmethod(lambda cls, array, like: cls(array))

    return Box


def with_catch_all(cls, target=ops.Operation):
    @hijax.overload(cls, target)
    def anything(op, *xs):
        return jax.tree.map(cls, op(*(x.v if isinstance(x, cls) else x for x in xs)))

    return cls


Box, DenseBox = with_catch_all(wrapper()), with_catch_all(wrapper("dense"))
OnlyMax = wrapper()
hijax.overload(OnlyMax, ops.Elementwise)(
    lambda op, x, *rest: OnlyMax(op(x.v, *rest)) if op.name in ("max", "mul") else NotImplemented
)
doubled = hijax.primitive(lambda x: 2 * x, name="doubled")

ANY_CODE = {
    "sort": lambda x: jnp.sort(x, axis=0),
    "argsort and gather": lambda x: jnp.take_along_axis(x, jnp.argsort(x), axis=1),
    "take with fill": lambda x: jnp.take(x, jnp.array([0, 9]), axis=0, fill_value=7),
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "fft": lambda x: jnp.abs(jnp.fft.rfft(x)),
    "window": lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "VALID"),
    "solve": lambda x: jnp.linalg.solve(x @ x.T + 3 * jnp.eye(3), x),
    "softmax and relu": lambda x: jax.nn.softmax(jax.nn.relu(x)),
    "a primitive": doubled,
    "branch": lambda x: lax.cond(x[0, 0] > 0, lambda: x, lambda: jnp.ones((3, 4))),
    "loop": lambda x: lax.scan(lambda c, row: (c + row, None), jnp.zeros(4), x)[0],
}


@pytest.mark.promotes
@pytest.mark.parametrize("name", ANY_CODE)
@pytest.mark.parametrize("cls", [Box, DenseBox], ids=["own tangent", "dense tangent"])
def test_a_catch_all_rule_carries_a_wrapper_through_any_code(cls, name):
    f, x = ANY_CODE[name], normal(3, 4)

    def loss(x, f):
        y = f(x)
        return jnp.sin(hijax.materialize(y)).sum(), y

    lifted = lambda x: hijax.lift(f)(hijax.pack(cls, x))
    run = lambda f: jax.jit(jax.grad(functools.partial(loss, f=f), has_aux=True))(x)
    found = run(lifted)
    assert isinstance(found[1], cls)
    close(found, run(f))


def test_a_wrapper_decides_when_a_loop_ends():
    halve = lambda x: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)
    close(hijax.lift(halve)(Box(jnp.arange(9.0))).v, jnp.arange(9.0) / 8)


def test_a_primitive_record_has_its_name_and_params():
    seen = []
    cls = wrapper()
    hijax.overload(cls, ops.Primitive)(lambda op, *xs: seen.append(op) or NotImplemented)
    with pytest.raises(hijax.MaterializationError, match=r"no rule takes Primitive\('sort'\)"):
        hijax.lift(lambda x: lax.sort(x, 0))(cls(normal(3, 4)))
    assert (seen[0].name, seen[0].params["dimension"]) == ("sort", 0)
    close(seen[0](normal(3, 4)), [np.sort(normal(3, 4), 0)])

    # What has a record of its own is not offered a second time.
    with pytest.raises(hijax.MaterializationError, match="Elementwise"):
        hijax.lift(jnp.sin)(cls(normal(3)))
    assert len(seen) == 1


MEETINGS = {
    "where": lambda x: jnp.where(jnp.arange(4) < 2, x, 0.0),
    "where, swapped": lambda x: jnp.where(jnp.arange(4) < 2, jnp.ones(4), x),
    "concatenate": lambda x: jnp.concatenate([jnp.ones(2), x]),
    "stack": lambda x: jnp.stack([x, jnp.ones(4)]),
    "written into an array": lambda x: jnp.ones((2, 4)).at[1].set(x),
    "scattered over": lambda x: x.at[jnp.array([0, 2])].set(jnp.ones(2)),
    "branch": lambda x: lax.cond(False, lambda: x, lambda: jnp.ones(4)),
    "first branch": lambda x: lax.cond(False, lambda: jnp.ones(4), lambda: x),
    "carry": lambda x: lax.scan(lambda c, y: (y, c), jnp.zeros(()), x),
    "carry that is reset": lambda x: lax.fori_loop(0, 2, lambda _, c: jnp.ones(4), x),
    "while": lambda x: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, x[c[0]]), (0, jnp.zeros(()))
    )[1],
}


@pytest.mark.parametrize("name", MEETINGS)
def test_promote_takes_in_a_plain_array(name):
    f, x = MEETINGS[name], normal(4)
    found = hijax.lift(f)(OnlyMax(x))
    assert all(isinstance(y, OnlyMax) for y in jax.tree.leaves(found))
    close(found, f(x))
    with pytest.raises(hijax.MaterializationError):
        hijax.lift(f)(wrapper(promotes=False)(x))


def test_promote_sees_static_fields_and_may_decline():
    @hijax.hitype("...", tangent="self", implicit=False)
    class Tagged:
        v: jax.Array = hijax.component("...")
        tag: str
        materialize = lambda self: self.v

        @classmethod
        def promote(cls, array, like):
            return {"good": cls(array, like.tag), "wrong": array}.get(like.tag, NotImplemented)

    for f in map(hijax.lift, (MEETINGS["carry"], MEETINGS["stack"])):
        assert jax.tree.leaves(f(Tagged(normal(4), "good")))[0].tag == "good"
        with pytest.raises(hijax.MaterializationError):
            f(Tagged(normal(4), "shy"))
        with pytest.raises(TypeError, match="must return a value of its own class"):
            f(Tagged(normal(4), "wrong"))


clipped = jax.custom_vjp(lambda x: x * 3)
clipped.defvjp(lambda x: (x * 3, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
curved = jax.custom_jvp(lambda x: x * 3)
curved.defjvp(lambda p, t: (curved(*p), t[0] * jnp.sin(p[0])))


@pytest.mark.parametrize("f", [jax.nn.relu, clipped, curved], ids=["relu", "vjp", "jvp"])
def test_a_custom_function_keeps_the_type_and_its_own_rule(f, defaults):
    x = jnp.array([-1.0, 0.0, 2.0])  # At 0, relu's rule gives 0 and that of `max` gives a half.
    assert isinstance(hijax.lift(f)(OnlyMax(x)), OnlyMax)
    lifted = lambda x: hijax.materialize(hijax.lift(f)(hijax.pack(OnlyMax, x)))
    slope = lambda f: jax.grad(lambda x: jnp.exp(f(x)).sum())
    close(slope(lifted)(x), slope(f)(x))
    close(jax.jit(jax.jacrev(slope(lifted)))(x), jax.jacrev(slope(f))(x))


def test_a_custom_rule_that_cannot_move_a_types_fields_is_refused():
    @hijax.hitype("...", tangent="self", implicit=False)
    class Range:
        low: jax.Array = hijax.component("...")
        high: jax.Array = hijax.component("...")
        materialize = lambda self: (self.low + self.high) / 2

    hijax.overload(Range, ops.Elementwise)(lambda op, x, y: Range(op(x.low, y), op(x.high, y)))
    x, relu = Range(jnp.array([-1.0]), jnp.array([2.0])), hijax.jit(hijax.lift(jax.nn.relu))
    close(hijax.unpack(relu(x)), (jnp.zeros(1), x.high))
    top = jax.grad(lambda x: hijax.unpack(hijax.lift(jax.nn.relu)(x))[1].sum())
    with pytest.raises(hijax.MaterializationError, match="Give the type a rule for that function"):
        top(x)
    hijax.overload(Range, jax.nn.relu)(lambda x: Range(jax.nn.relu(x.low), jax.nn.relu(x.high)))
    assert top(x).high == 1


def spy(function, rule=None):
    """A type whose rule for `function` adds 100, and which does everything else as an array does."""
    cls = with_catch_all(wrapper())
    hijax.overload(cls, function)(rule or (lambda x, **options: function(x.v, **options) + 100))
    return cls


MASK = np.arange(5) != 1
CALLS = [
    *((jnp.mean, o) for o in ({}, {"axis": -1}, {"axis": (2, 0), "keepdims": True})),
    (jnp.mean, {"axis": 1, "dtype": jnp.float16}),
    (jnp.mean, {"axis": 2, "where": MASK}),
    *((jnp.var, o) for o in ({}, {"axis": 1, "ddof": 1}, {"keepdims": True, "where": MASK})),
    (jnp.std, {"axis": (0, 1)}),
    *((jnp.median, o) for o in ({}, {"axis": (0, 2), "keepdims": True})),
    *((jax.nn.softmax, o) for o in ({}, {"axis": 0}, {"axis": None})),
    (jax.nn.logsumexp, {"axis": 1, "keepdims": True}),
    (jnp.average, {"axis": 2, "weights": jnp.arange(5.0)}),
]


@pytest.mark.promotes
@pytest.mark.parametrize(
    ("function", "options"), CALLS, ids=lambda x: getattr(x, "__name__", str(x))
)
def test_a_function_rule_runs_with_its_options(function, options):
    x, call = normal(3, 4, 5), functools.partial(function, **options)
    value = spy(function)(x)
    for f in call, jax.jit(call), lambda x: lax.cond(True, call, call, x):
        helpers.alike(hijax.lift(f)(value), call(x) + 100, rtol=1e-3)


def test_a_function_rule_runs_for_each_call_and_for_no_lookalike():
    x = normal(3, 4)
    value = spy(jnp.mean)(x)
    close(value.mean(0), x.mean(0) + 100)
    close(
        hijax.lift(lambda x: [x.mean(n) for n in (0, 1)])(value), [x.mean(n) + 100 for n in (0, 1)]
    )
    close(hijax.lift(jax.vmap(jnp.mean))(value), x.mean(1) + 100)
    close(hijax.lift(lambda x: x.sum() / 12)(value), x.mean())
    close(hijax.lift(jnp.std)(spy(jnp.var)(x)), jnp.sqrt(x.var() + 100))


def test_a_rule_for_a_function_of_ones_own():
    def centred(x):
        return x - x.max()

    x = normal(3)
    close(hijax.lift(lambda x: 2 * centred(x))(spy(centred)(x)), 2 * (centred(x) + 100))


def test_a_rule_that_declines_leaves_the_steps_to_the_other_rules():
    x = normal(3, 4)
    for function in jnp.mean, jnp.var:
        value = spy(function, lambda x, **_: NotImplemented)(x)
        close(hijax.lift(functools.partial(function, axis=0))(value), function(x, 0))


def test_a_call_that_a_rule_cannot_be_given_is_an_error():
    value = spy(jnp.mean, lambda x: x.v.mean())(normal(3, 4))
    with pytest.raises(hijax.MaterializationError, match="does not take the options axis"):
        value.mean(0)
    with pytest.raises(hijax.MaterializationError, match="cannot make out the call"):
        hijax.lift(lambda x: jnp.var(x, mean=jnp.ones((1, 1))))(spy(jnp.var)(normal(3, 4)))


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (lambda x: jnp.sin(x) + 1, "several operations"),
        (np.mean, "only JAX's functions"),
        (jnp.asarray, "computes nothing"),
        (float, "a class"),
    ],
)
def test_registering_a_rule_that_cannot_be_reached_says_so(target, reason):
    with pytest.warns(UserWarning, match=f"will not run: .*{reason}"):
        hijax.overload(wrapper(), target)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tangent", ["self", "dense"])
@pytest.mark.parametrize("traced", [False, True])
def test_a_rule_gets_the_same_kind_of_operand_in_every_mode(traced, tangent, mode):
    cls, kinds = wrapper(tangent), set()

    @hijax.overload(cls, ops.Add, traced=traced)
    def add(op, x, y):
        kinds.update(isinstance(z, cls) for z in (x, y))
        return hijax.pack(cls, hijax.unpack(x)[0] + hijax.unpack(y)[0])

    x = cls(normal(3))
    close(MODES[mode](lambda y: hijax.lift(jnp.add)(x, y))(x), 2 * x.v)
    assert kinds == {not traced}


@pytest.mark.parametrize(("traced", "slope"), [(False, 1), (True, 5)])
def test_only_a_traced_rule_takes_derivatives_from_its_primitives(traced, slope):
    cls, total = wrapper("dense"), hijax.primitive(lambda x: x.v.sum())
    total.defjvps(lambda t, *_: 5 * t.sum())
    hijax.overload(cls, ops.Reduce, traced=traced)(lambda op, x: total(x))
    assert (jax.grad(hijax.lift(jnp.sum))(cls(normal(3))) == slope).all()


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16"])
def test_a_values_dtype_is_that_of_its_array(dtype):
    value = Box(jnp.ones(2, dtype))
    assert value.dtype == dtype and repr(value) == f"Box(Box[2]{{{dtype}}})"


def test_a_constructor_under_jit_names_the_function_to_call():
    with pytest.raises(TypeError, match=r"hijax.pack\(Box, \.\.\.\)"):
        jax.jit(Box)(normal(3))


def test_a_custom_rule_moves_a_field_that_is_not_the_array_itself():
    @hijax.hitype("...", tangent="self", implicit=False)
    class Halves:
        count: jax.Array = hijax.component("...")
        materialize = lambda self: self.count / 2

    hijax.overload(Halves, ops.Elementwise)(lambda op, x, y: Halves(op(x.count, y)))
    lifted = lambda x: hijax.materialize(hijax.lift(curved)(hijax.pack(Halves, 2 * x)))
    close(jax.grad(lambda x: lifted(x).sum())(x := jnp.array([-1.0, 2.0])), jnp.sin(x))
