"""`@primitive` on the classic problems of custom derivatives, and what it refuses to derive."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax

close = functools.partial(np.testing.assert_allclose, rtol=1e-5)


def slope(f, x):
    return jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def test_numerical_stability():
    softplus = hijax.primitive(lambda x: jnp.log(1 + jnp.exp(x)))
    assert jnp.isnan(jax.grad(softplus)(100.0))
    softplus = hijax.primitive(lambda x: jnp.log(1 + jnp.exp(x)))
    softplus.defjvp(lambda xs, dots: (softplus(*xs), jax.nn.sigmoid(*xs) * dots[0]))
    close(jax.jit(jax.vmap(jax.grad(softplus)))(jnp.array([0.0, 100.0])), [0.5, 1])
    close(jax.grad(lambda x: jax.vmap(softplus)(x).sum())(jnp.array([0.0, 100.0])), [0.5, 1])
    close(jax.hessian(softplus)(0.0), 0.25)


def test_a_convention_at_a_boundary_gives_both_modes():
    f = hijax.primitive(lambda x: x / (1 + jnp.sqrt(x)))
    f.defvjp(
        lambda x: (f(x), jnp.sqrt(x)), lambda root, g: (g * (root + 2) / (2 * (root + 1) ** 2),)
    )
    close([jax.grad(f)(0.0), slope(f, 0.0), jax.jit(lambda x: slope(f, x))(0.0)], [1, 1, 1])
    close(jax.linearize(f, 4.0)[1](1.0), 2 / 9)


@hijax.primitive
def clip_gradient(limit, x):
    return x


clip_gradient.defvjp(
    lambda limit, x: (clip_gradient(limit, x), limit),
    lambda limit, g: (None, jnp.clip(g, -limit, limit)),
)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_gradient_clipping(wrap):
    f = wrap(lambda limit, x: 10 * clip_gradient(limit, x))
    limits = jnp.array([0.75, 20.0])
    close(jax.grad(f, 1)(0.75, 1.0), 0.75)
    close(jax.vmap(jax.grad(f, 1), (0, None))(limits, 1.0), [0.75, 10])
    close(jax.grad(lambda x: jax.vmap(f, (0, None))(limits, x).sum())(1.0), 10.75)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "backward",
    [lambda g: jnp.clip(g, -1, 1), lambda g: g * g, lambda g: g + 1, lambda g: jnp.ones_like(g)],
)
def test_forward_mode_is_refused_for_a_backward_rule_that_is_not_linear(backward, wrap):
    f = hijax.primitive(name="odd")(lambda x: x)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (backward(g),))
    with pytest.raises(NotImplementedError, match="jvp rule for odd.*not linear.*defjvp"):
        wrap(lambda x: slope(f, x))(1.0)


def test_a_backward_rule_may_mask_and_add_zeros():
    f = hijax.primitive(lambda x: jnp.maximum(x, 0))
    f.defvjp(lambda x: (f(x), x), lambda x, g: (jnp.where(x > 0, g, 0) + jnp.zeros_like(x),))
    close(jax.jit(lambda x: slope(f, x))(jnp.array([-1.0, 2.0])), [0, 1])


def test_debugging_the_backward_pass_sees_concrete_values():
    seen = []
    spy = hijax.primitive(lambda x: x)
    spy.defvjp(lambda x: (spy(x), x), lambda x, g: (seen.append((float(x), float(g))) or g,))
    jax.grad(lambda x: jnp.sin(spy(x**2)))(3.0)
    close(seen, [(9, np.cos(9))])


def test_implicit_differentiation():
    @hijax.primitive
    def fixed_point(a, guess, *, f):
        step = lambda pair: (pair[1], f(a, pair[1]))
        return jax.lax.while_loop(lambda p: abs(p[0] - p[1]) > 1e-6, step, (guess, f(a, guess)))[1]

    def forward(a, guess, *, f):
        x = fixed_point(a, guess, f=f)
        return x, (a, x)

    def backward(saved, g, *, f):
        def update(packed, u):
            a, x, g = packed
            return g + jax.vjp(f, a, x)[1](u)[1]

        return jax.vjp(f, *saved)[1](fixed_point((*saved, g), g, f=update))[0], None

    fixed_point.defvjp(forward, backward)
    root = lambda a: fixed_point(a, a, f=lambda a, x: (x + a / x) / 2)
    close(
        [root(2.0), jax.grad(root)(2.0), jax.grad(jax.grad(root))(2.0)],
        [2**0.5, 2**-1.5, -(2**-3.5)],
    )
    close(jax.jit(jax.vmap(jax.grad(root)))(jnp.array([1.0, 4.0])), [0.5, 0.25])


def test_rules_from_the_body_keep_the_rules_of_what_it_calls():
    outer = hijax.primitive(lambda x: 10 * clip_gradient(0.5, x))
    close(jax.grad(outer)(1.0), 0.5)


def test_pytrees_params_and_defaults():
    @hijax.primitive
    def power(pair, offset=1.0, *, n=2):
        return {"y": pair[0] ** n + pair[1] + offset, "count": jnp.int32(n)}

    close(power((3.0, 1.0))["y"], 11)
    close(jax.grad(lambda p: power(p, offset=0.0, n=3)["y"])((2.0, 1.0)), [12, 1])
    close(jax.vmap(power)((jnp.arange(2.0), jnp.ones(2)))["count"], [2, 2])
    assert len(jax.make_jaxpr(power)((1.0, 1.0)).eqns) == 1


def test_linear_arguments_can_be_transposed():
    @hijax.primitive(linear=(0, 1))
    def convolve(x, kernel):
        return jnp.convolve(x, kernel)

    f = hijax.primitive(lambda x, kernel: jnp.convolve(x, kernel))
    f.defjvp(lambda p, t: (f(*p), convolve(t[0], p[1]) + convolve(p[0], t[1])))
    x, kernel = jnp.arange(4.0), jnp.array([1.0, -2.0])
    for derivative in jax.grad, jax.hessian, lambda g, n: jax.jacrev(jax.grad(g, n), n):
        loss = lambda g: lambda x, k: jnp.sum(jnp.sin(jax.vmap(g, (0, None))(x[None], k)))
        found, wanted = (derivative(loss(g), (0, 1))(x, kernel) for g in (f, jnp.convolve))
        jax.tree.map(functools.partial(close, atol=1e-5), found, wanted)


def doubled(x, times):
    step = lambda carry: (carry[0] + 1, 2 * carry[1])
    return jax.lax.while_loop(lambda carry: carry[0] < times, step, (0, x))[1]


double = hijax.primitive(doubled)
double.deftranspose(lambda cotangent, x, times: x.accum(double(cotangent, times)))
add = hijax.primitive(linear=(0, 1))(lambda x, y: x + y)


@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_body_with_a_loop_is_transposed_by_the_rule_of_the_primitive_around_it(compile_):
    f = hijax.primitive(linear=0)(lambda x, w, times: (w * double(x, times)[::-1], x))
    pull = lambda w, times, y: jax.linear_transpose(lambda x: f(x, w, times)[0], y)(y)[0]
    w, y = jnp.array([1.0, 3]), jnp.array([5.0, 7])
    close(compile_(pull)(w, 3, y), [168, 40])
    close(compile_(jax.vmap(pull, (None, 0, None)))(w, jnp.arange(2), y), [[21, 5], [42, 10]])
    close(compile_(jax.grad(lambda y: pull(w, 3, y).sum()))(y), [8, 24])


@pytest.mark.parametrize(
    ("options", "body", "message"),
    [
        ({}, lambda x: 2 * x, "`linear=` or `deftranspose`"),
        ({"linear": 0}, jnp.sin, "Cannot derive the transpose of f"),
        ({"linear": 0}, lambda x: x + 1, "adds a term"),
        ({"linear": 0}, lambda x: add(double(x, 2), 1.0), "adds a term"),
        ({"linear": 0}, lambda x: doubled(x, 2), "Cannot derive the transpose of f"),
    ],
)
def test_transposition_is_refused(options, body, message):
    f = hijax.primitive(name="f", **options)(lambda x: body(x))
    with pytest.raises(NotImplementedError, match=message):
        jax.linear_transpose(f, 1.0)(1.0)


def test_out_type_allows_branching_on_values():
    body = lambda x: x if x > 0 else -x
    with pytest.raises(jax.errors.ConcretizationTypeError, match="out_type="):
        hijax.primitive(body)(-1.0)
    close(jax.grad(hijax.primitive(out_type=lambda x: x)(body))(-1.0), -1)


def test_effects_in_the_body_are_kept():
    seen = []
    f = hijax.primitive(lambda x: jax.debug.callback(seen.append, x) or x)
    jax.jit(lambda x: f(x) is None)(1.0)
    jax.effects_barrier()
    assert seen == [1.0]


def test_a_collective_in_the_body():
    centre = hijax.primitive(lambda x: x - jax.lax.pmean(x, "rows"))
    close(jax.vmap(centre, axis_name="rows")(jnp.arange(3.0)), [-1, 0, 1])


def test_mistakes():
    with pytest.raises(TypeError, match="closes over a traced value"):
        jax.jit(lambda y: hijax.primitive(lambda x: x * y)(1.0))(2.0)
    with pytest.raises(TypeError, match="static params must be keyword-only"):
        hijax.primitive(lambda x, mode: x)(1.0, "fast")
    with pytest.raises(TypeError, match="'sizes'.*must be hashable"):
        hijax.primitive(lambda x, *, sizes: x)(1.0, sizes=[1])


@pytest.mark.promotes
def test_an_integer_and_an_equal_float_are_different_params():
    def body(x, *, factors):
        return (x * factors[0][0]).astype(jnp.float32)

    class Times(hijax.HiPrim):
        def __init__(self, ty, factors):
            self.in_avals, self.out_aval = (ty,), ty.update(dtype=jnp.dtype("float32"))
            self.params = {"factors": factors}
            super().__init__()

        def expand(self, x):
            return body(x, factors=self.factors)

    x, both = jnp.int8(100), [((2,),), ((2.0,),)]
    for f in hijax.primitive(body), lambda x, factors: Times(jax.typeof(x), factors)(x):
        run = lambda x, f=f: [f(x, factors=factors) for factors in both]
        close([run(x), jax.jit(run)(x)], [[-56, 200]] * 2)
    assert Times(jax.typeof(x), both[0]) != Times(jax.typeof(x), both[1])


@hijax.hitype("... n", tangent="self")
class Pair:
    first: jax.Array = hijax.component("... n")
    second: jax.Array = hijax.component("... n")


@pytest.mark.parametrize("kind", ["defjvp", "defjvps", "defvjp"])
def test_a_rule_reads_fields_and_constructs_in_every_mode(kind):
    f = hijax.primitive(lambda p: Pair(p.first, p.second**2))
    # The rule's slope is not the body's, and what it constructs must survive a `jit`.
    term = lambda dot, p: jax.jit(lambda x: x)(Pair(dot.first, second=3 * p.second * dot.second))
    if kind == "defjvp":
        f.defjvp(lambda primals, dots: (f(*primals), term(*dots, *primals)))
    elif kind == "defjvps":
        f.defjvps(lambda dot, _, p: term(dot, p))
    else:
        f.defvjp(lambda p: (f(p), p), lambda p, g: (term(g, p),))
    outer = hijax.primitive(lambda x: hijax.unpack(f(Pair(x[None], x[None])))[1][0])
    plain = lambda x: hijax.unpack(f(hijax.pack(Pair, x[None], x[None])))[1][0]
    for g in plain, outer:
        close(slope(g, 2.0), 6)
        close(jax.grad(g)(2.0), 6)
        close(jax.jit(jax.vmap(jax.grad(g)))(jnp.array([1.0, 2.0])), [3, 6])
        close(jax.jit(jax.grad(jax.grad(g)))(2.0), 3)


def test_a_primitive_prints_with_its_static_arguments():
    class Power(hijax.HiPrim):
        def __init__(self, **params):
            self.in_avals, self.out_aval, self.params = (jax.typeof(1.0),), jax.typeof(1.0), params
            super().__init__()

    assert (repr(Power(n=2)), repr(Power())) == ("Power[n=2]", "Power")
