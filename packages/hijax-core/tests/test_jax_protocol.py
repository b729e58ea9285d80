"""Code that was written for `jax.experimental.hijax` runs on hijax's classes."""

import dataclasses

import jax
import jax.experimental.hijax as upstream  # noqa: TID251
import jax.numpy as jnp
import numpy as np
import pytest

import hijax

IS_OLDEST = not hasattr(upstream, "HiPrim")
needs_newer_jax = pytest.mark.skipif(IS_OLDEST, reason="JAX 0.10 has no such feature")
THEIRS = getattr(upstream, "HiPrim", None) or upstream.VJPHiPrimitive
X = jnp.array([1.0, -5.0, 2.0])
close = lambda actual, expected: np.testing.assert_allclose(actual, expected, rtol=1e-6)


def make(*example, base=hijax.HiPrim, out=None, params=None, **methods):
    """A primitive for arguments like `example`. By default it is the identity of the first."""

    def __init__(self):
        self.in_avals, self.params = jax.tree.map(jax.typeof, example), params or {}
        self.out_aval = self.in_avals[0] if out is None else jax.tree.map(jax.typeof, out)
        base.__init__(self)

    return type("Op", (base,), {"__init__": __init__, "expand": lambda _, x, *r: x, **methods})()


def public(namespace):
    return {name for name in dir(namespace) if not name.startswith("_")}


def test_every_public_name_and_method_of_jaxs_has_a_counterpart():
    assert not {name for name in public(upstream) if not hasattr(hijax, name)}
    assert public(make(X, base=THEIRS)) - public(make(X)) <= {"physicalize"}
    assert not public(upstream.HiType) - public(hijax.HiType)


@needs_newer_jax
def test_a_name_that_jax_dropped_says_so():
    with pytest.raises(AttributeError, match=r"only with JAX 0\.10\. Use hijax\.HiPrim"):
        _ = hijax.HiPrimitive


def test_a_method_that_is_never_called_is_reported():
    with pytest.warns(UserWarning, match="Op.physicalize will never be called"):
        make(X, physicalize=lambda self, context, x: x)


def test_check_runs_on_construction_with_the_params_set():
    def check(self, ty):
        if ty.size > self.limit:
            raise ValueError("too long")

    make(X, params={"limit": 3}, check=check)
    with pytest.raises(ValueError, match="too long"):
        make(X, params={"limit": 2}, check=check)
    assert make(X, check=lambda self: "the author's own").check() == "the author's own"


def test_staging_and_printing_can_be_overridden():
    staging = lambda self, trace, source, x: 2 * hijax.HiPrim.staging(self, trace, source, x)
    op = make(X, params={"secret": 1}, staging=staging, pp_params=lambda self: {"shown": 7})
    assert "Op[shown=7]" in str(jax.make_jaxpr(op)(X))
    close(jax.jit(op)(X), 2 * X)


def exp_forward(self, _, x):
    return (y := self(x)), 1.0, True, {"slope": y}


EXP = {"expand": lambda _, x: jnp.exp(x)}
BACKWARD = {"vjp_fwd": exp_forward, "vjp_bwd": lambda s, r, n, g, to: to.accum(r * g * n["slope"])}
LINEAR = {"lin": exp_forward, "linearized": lambda s, r, named, t: r * t * named["slope"]}
DERIVED = dict(zip(("vjp_fwd", "vjp_bwd_retval"), hijax.vjp_from_lin), jvp=hijax.jvp_from_lin)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("rules", [BACKWARD, LINEAR | DERIVED], ids=["vjp", "lin"])
def test_structured_residuals_reach_the_second_rule(rules, wrap):
    op = wrap(make(X, **EXP, **rules))
    close(jax.vjp(op, X)[1](X)[0], X * jnp.exp(X))
    if "lin" in rules:
        close(jax.linearize(op, X)[1](X), X * jnp.exp(X))
        close(jax.jvp(op, (X,), (X,))[1], X * jnp.exp(X))


@needs_newer_jax
def test_structured_residuals_are_shown_as_jax_shows_its_own():
    ours, theirs = (
        jax.vjp(make(X, base=base, **EXP, **BACKWARD), X)[1].structured_residuals
        for base in (hijax.HiPrim, THEIRS)
    )
    assert len(jax.tree.leaves(theirs)) == 1
    jax.tree.map(close, ours, theirs)


def test_structured_residuals_need_a_rule_that_takes_them():
    op = make(X, vjp_fwd=exp_forward, vjp_bwd_retval=lambda s, r, g: (g,))
    with pytest.raises(TypeError, match=r"vjp_bwd\(residuals, structured"):
        jax.vjp(op, X)[1](X)


def report(self, _, g, into):
    into.accum(g)
    return {"peak": abs(g).max()}


forward = lambda self, _, *args: (self(*args), None)
LOGGING = {
    "vjp_bwd": {"vjp_fwd": forward, "vjp_bwd": report},
    "vjp_bwd_retval_logs": {
        "vjp_fwd": forward,
        "vjp_bwd_retval_logs": lambda s, _, g: ((g,), {"peak": abs(g).max()}),
    },
    "transpose": {
        "transpose": lambda self, g, into: report(self, None, g, into),
    },
}


@pytest.mark.parametrize("rule", LOGGING)
def test_a_backward_rule_may_log(rule):
    op = make(X, batch_dim_rule=lambda s, _, dims: dims[0], **LOGGING[rule])
    if rule == "transpose":
        linear, op = op, hijax.primitive(name="same")(lambda x: x)
        op.defjvps(lambda dot, *_: linear(dot))
    if IS_OLDEST:
        with pytest.raises(NotImplementedError, match=r"logs, which need JAX 0\.11"):
            jax.vjp(op, X)[1](X)
        return
    for f in op, jax.jit(op):
        (cotangent,), logs = jax.vjp(f, X)[1].with_logs(X)
        close(cotangent, X)
        assert logs == {"peak": 5}
    rows = jnp.stack([X, 2 * X])
    close(jax.vjp(jax.vmap(op), rows)[1].with_logs(rows)[1]["peak"], [5, 10])


def test_a_rule_can_tell_the_kind_of_its_accumulator():
    def backward(self, _, g, into):
        if isinstance(into, hijax.RefAccum):
            into.inst().ref[:1] += g[:1]
        elif isinstance(into, hijax.ValAccum):
            into.val = hijax.instantiate_zeros(into.val) + 2 * g

    pull = jax.vjp(make(X, vjp_fwd=forward, vjp_bwd=backward), X)[1]
    close(pull(X)[0], 2 * X)
    pull.with_refs(total := jax.new_ref(jnp.ones(3)))(X)
    close(total[...], [2, 1, 1])


def test_forward_rules_can_ask_to_see_constants():
    seen = []
    rules = {
        "vjp_fwd": lambda self, moving, x: (seen.append(moving) or x, None),
        "vjp_bwd_retval": lambda s, r, g: (g,),
    }
    gradient = lambda op: jax.grad(lambda y: y * op(X).sum())(1.0)
    assert gradient(make(X, **rules)) == -2 and not seen
    if IS_OLDEST:
        with pytest.raises(NotImplementedError, match=r"JAX 0\.11"):
            make(X, skip_linearization_on_zero_tangents=False)
    else:
        assert gradient(make(X, skip_linearization_on_zero_tangents=False, **rules)) == -2
        assert seen == [(False,)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    first: jax.Array
    second: jax.Array


def test_tuples_may_stand_for_any_container():
    op = make(
        Pair(X, X),
        [X, X],
        vjp_fwd=lambda self, _, *args: (self(*args), None, (True, False)),
        vjp_bwd_retval=lambda s, r, g: [(3 * g.first, None), None],
        batch=lambda self, _, args, dims: (args[0], (0, None)),
    )
    total = lambda x: (lambda out: out.first + out.second)(op(Pair(x, x), [x, x])).sum()
    close(jax.grad(total)(X), [3, 3, 3])
    close(jax.vmap(lambda x: op(Pair(x, X), [X, X]).second, out_axes=None)(jnp.eye(3)), X)


def test_batch_dim_rule_maps_the_other_rules():
    op = make(
        X,
        X,
        out=(X, X),
        expand=lambda _, x, y: (x * y, y),
        vjp_fwd=forward,
        vjp_bwd_retval=lambda s, r, g: (7 * g[0], None),
        batch_dim_rule=lambda self, _, dims: (1, dims[1]),
    )
    mapped = lambda rows: jax.vmap(op, (0, None), (0, None))(rows, X)
    jax.tree.map(close, mapped(jnp.eye(3)[:2]), (jnp.eye(3)[:2] * X[None], X))
    close(jax.grad(lambda rows: mapped(rows)[0].sum())(jnp.eye(3)[:2]), jnp.full((2, 3), 7))


@hijax.hitype("... n", tangent="self")
class Row:
    entries: jax.Array = hijax.component("... n")


@pytest.mark.parametrize("wrap", [lambda x: x, Row], ids=["array", "hi value"])
def test_the_helpers_of_a_batch_rule(wrap):
    entries = lambda x: jax.tree.leaves(hijax.to_arrays(x))[0]
    rows, found = jnp.arange(6.0).reshape(2, 3), {}

    def batch(self, axis, args, dims):
        found["front"] = hijax.bdims_at_front(axis, args, dims)
        found["types"] = hijax.unmap_avals(axis, self.in_avals, (0, None, -1))
        zero = hijax.Zero(jax.typeof(rows.T))
        inner = lambda x, y, z, zero: (y, zero, z)
        in_axes = (*dims, 1)
        found["mapped"] = hijax.vmap_rule(axis, inner, in_axes, (0, 0, None), sum_match=True)(
            *args, zero
        )
        with pytest.raises(ValueError, match="sum_match"):
            hijax.vmap_rule(axis, inner, in_axes, None)(*args, zero)
        return args[0], dims[0]

    hijax.vmap(make(wrap(X), wrap(X), X, batch=batch), (0, None, 1))(wrap(rows), wrap(X), rows.T)
    jax.tree.map(close, list(map(entries, found["front"])), [rows, jnp.stack([X, X]), rows])
    assert found["types"] == tuple(map(jax.typeof, (wrap(rows), wrap(X), rows.T)))
    spread, zero, total = found["mapped"]
    close(entries(spread), jnp.stack([X, X]))
    close(total, rows.sum(0))
    assert zero.aval == jax.typeof(rows)
