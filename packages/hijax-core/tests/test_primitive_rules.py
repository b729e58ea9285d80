"""`HiPrim` on arrays: each kind of rule, and the helpers that derive one from another."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.interpreters import partial_eval as pe

import hijax
from helpers import turned_on
from hijax import GradAccum, HiPrim, NullAccum, Zero, instantiate_zeros

close = functools.partial(np.testing.assert_allclose, rtol=1e-5)


class LikeFirst(HiPrim):
    """A primitive whose result has the type of its first argument."""

    def __init__(self, *avals, **params):
        self.in_avals, self.out_aval, self.params = avals, avals[0], params
        super().__init__()

    @classmethod
    def of(cls, *args, **params):
        return cls(*jax.tree.map(jax.typeof, args), **params)(*args)


class Cube(LikeFirst):
    def expand(self, x):
        return x**3


class CubeJVP(Cube):
    def jvp(self, primals, tangents):
        return self(*primals), 3 * primals[0] ** 2 * tangents[0]


class CubeLin(Cube):
    def lin(self, nzs_in, x):
        return self(x), 3 * x**2

    def linearized(self, slope, x_dot):
        return slope * x_dot


class CubeVJP(Cube):
    def vjp_fwd(self, nzs_in, x):
        return self(x), x

    def vjp_bwd_retval(self, x, g):
        return (3 * x**2 * g,)


class ThroughLin(CubeJVP):
    lin, linearized = hijax.linearize_from_jvp
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_lin


class StraightFromJVP(CubeJVP):
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_jvp


class AllFromLin(CubeLin):
    jvp = hijax.jvp_from_lin
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_lin


class BackwardFromLin(CubeLin):
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_lin


def through_cond(f):
    return lambda x: jax.lax.cond(x > 0, f, jnp.sin, x)


def through_scan(f):
    return lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=1)[0]


WRAPPERS = [lambda f: f, jax.jit, jax.checkpoint, through_cond, through_scan]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("cls", [CubeVJP, ThroughLin, StraightFromJVP, AllFromLin, BackwardFromLin])
def test_reverse_mode_to_second_order(cls, wrap):
    f = wrap(cls.of)
    close([f(2.0), jax.grad(f)(2.0), jax.grad(jax.grad(f))(3.0)], [8, 12, 18])


@pytest.mark.parametrize("cls", [CubeJVP, ThroughLin, StraightFromJVP, AllFromLin])
def test_forward_mode_to_second_order(cls):
    close(jax.jit(jax.jacfwd(lambda x: jax.jvp(cls.of, (x,), (1.0,))[1]))(3.0), 18)


@pytest.mark.parametrize("cls", [CubeLin, ThroughLin, AllFromLin])
def test_linearize(cls):
    y, linear = jax.linearize(cls.of, 2.0)
    close([y, linear(0.5)], [8, 6])


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_each_mode_keeps_its_own_rule(wrap):
    class Both(CubeJVP, CubeVJP):
        def vjp_bwd_retval(self, x, g):
            return (jnp.clip(100 * g, -1, 1),)

    f = wrap(Both.of)
    close([jax.jvp(f, (2.0,), (1.0,))[1], jax.grad(f)(2.0)], [12, 1])


def test_it_is_one_equation_that_shows_its_params():
    jaxpr = jax.make_jaxpr(lambda x: Cube.of(x, note="hello"))(1.0)
    assert len(jaxpr.eqns) == 1
    assert "Cube[note=hello]" in str(jaxpr)


def test_expand_runs_once_for_each_eager_call_and_once_under_jit():
    calls = []

    class Counted(LikeFirst):
        def expand(self, x):
            calls.append(x)
            return x

    Counted.of(1.0)
    assert len(calls) == 1
    compiled = jax.jit(lambda x: Counted.of(x))
    compiled(1.0), compiled(2.0)
    assert len(calls) == 2


def test_eager_rules_may_branch_on_values():
    class Leaky(LikeFirst):
        def expand(self, x):
            return x if x > 0 else x / 4

        def vjp_fwd(self, nzs_in, x):
            return self(x), x

        def vjp_bwd_retval(self, x, g):
            return (g if x > 0 else g / 4,)

    close([jax.grad(Leaky.of)(1.0), jax.grad(Leaky.of)(-1.0)], [1, 0.25])


def test_a_result_may_be_a_constant():
    class Ones(LikeFirst):
        def expand(self, x):
            return np.ones(x.shape, x.dtype)

    close(jax.jit(lambda x: Ones.of(x) * 2)(jnp.zeros(2)), [2, 2])


def test_array_constants_in_expand_inside_shard_map(hijax_mesh):
    class Ramp(LikeFirst):
        def expand(self, x):
            return x * np.arange(3, dtype=np.float32)[None]

    f = jax.shard_map(Ramp.of, out_specs=jax.P("i"))
    x = jax.device_put(jnp.ones((8, 3)), jax.P("i"))
    close(jax.jit(f)(x), np.tile([0, 1, 2], (8, 1)))


def test_equality_includes_types_and_params():
    vector, scalar = jax.typeof(jnp.ones(2)), jax.typeof(jnp.ones(()))
    assert Cube(vector, k=1) == Cube(vector, k=1)
    assert hash(Cube(vector, k=1)) == hash(Cube(vector, k=1))
    assert Cube(vector, k=1) != Cube(vector, k=2)
    assert Cube(vector) != Cube(scalar)


Polar = collections.namedtuple("Polar", "radius angle")


def test_pytree_signatures_and_zero_cotangents():
    seen = []

    class Cartesian(HiPrim):
        def __init__(self, point):
            self.in_avals, self.params = (point,), {}
            self.out_aval = {"x": point.radius, "y": point.radius}
            super().__init__()

        def expand(self, p):
            return {"x": p.radius * jnp.cos(p.angle), "y": p.radius * jnp.sin(p.angle)}

        def vjp_fwd(self, nzs_in, p):
            return self(p), p

        def vjp_bwd_retval(self, p, g):
            seen.append(g["y"])
            return jax.vjp(self.expand, p)[1]({k: instantiate_zeros(v) for k, v in g.items()})

    f = lambda p: Cartesian(jax.tree.map(jax.typeof, p))(p)["x"]
    close(jax.grad(f)(Polar(2.0, 0.5)), [np.cos(0.5), -2 * np.sin(0.5)])
    assert isinstance(seen[0], Zero)


class Product(LikeFirst):
    def expand(self, x, y):
        return x * y


def test_nzs_in_and_accumulators():
    seen = []

    class Accumulating(Product):
        def vjp_fwd(self, nzs_in, x, y):
            seen.append(nzs_in)
            return self(x, y), (x, y)

        def vjp_bwd(self, saved, g, x_sum, y_sum):
            seen.append([isinstance(total, NullAccum) for total in (x_sum, y_sum)])
            x_sum.accum(g * saved[1])
            y_sum.accum(g * saved[0] / 2)
            y_sum.accum(g * saved[0] / 2)

    close(jax.grad(Accumulating.of, 1)(2.0, 5.0), 2)
    assert seen == [(False, True), [True, False]]


def test_a_constant_has_a_zero_tangent_of_its_type():
    class Sparse(Product):
        def jvp(self, primals, tangents):
            assert isinstance(tangents[1], Zero) and tangents[1].aval.shape == (2,)
            return self(*primals), tangents[0] * primals[1]

    ones = jnp.ones(2)
    close(jax.jvp(lambda x: Sparse.of(x, 3 * ones), (ones,), (ones,))[1], [3, 3])


def test_transpose():
    class Linear(Product):
        def transpose(self, g, x, y):
            assert isinstance(x, GradAccum)
            x.accum(g * y)

    close(jax.linear_transpose(lambda x: Linear.of(x, 3.0), 1.0)(2.0), [6])


def test_batch_rule_sees_dims_and_unbatched_calls():
    seen = []

    class Batched(Product):
        def batch(self, axis_data, args, dims):
            seen.append(dims)
            return Batched.of(*(hijax.move_batch_axis(axis_data, *x) for x in zip(args, dims))), 0

    x = jnp.arange(6.0).reshape(2, 3)
    close(jax.vmap(Batched.of, (1, None))(x, x[:, 0]), x.T * x[None, :, 0])
    close(jax.vmap(lambda _: Batched.of(2.0, 3.0))(x), [6, 6])
    assert seen == [(1, None), (None, None)]


@pytest.mark.parametrize("extra", [(), ("live_ins",)])
def test_dce_replaces_the_primitive(extra):
    class Pair(HiPrim):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval, aval), (aval, aval), {}
            super().__init__()

        def expand(self, x, y):
            return x**3, jnp.tan(y)

        def drop(self, used):
            if used == (True, False):
                return (True, False), (True, False), Cube(self.in_avals[0])
            return True, True, self

        dce = (lambda self, used, live: self.drop(used)) if extra else drop

    f = hijax.jit(lambda x: Pair(jax.typeof(x))(x, x)[0])
    close(f(2.0), 8)
    kept = pe.dce_jaxpr(jax.make_jaxpr(f.__wrapped__)(2.0).jaxpr, [True])[0]
    assert "Cube" in str(kept) and "Pair" not in str(kept)


@pytest.mark.parametrize("saves", [False, True])
def test_remat_rule_is_used(saves):
    used = []

    class Saving(ThroughLin):
        def remat(self, policy, x):
            used.append(policy)
            return (self(x), (), lambda _, x: self(x)) if saves else (self(x), self)

    with turned_on("jax_remat3"):
        policy = jax.checkpoint_policies.save_only_these_names("kept")
        close(jax.grad(jax.checkpoint(lambda x: Saving.of(x) * x, policy=policy))(2.0), 32)
    assert used and used[0] is policy


def test_checkify_sees_inside_expand():
    class Log(LikeFirst):
        def expand(self, x):
            return jnp.log(x)

    checked = jax.jit(checkify.checkify(Log.of, checkify.nan_checks))
    assert checked(1.0)[0].get() is None
    assert "nan generated by primitive: log" in checked(-1.0)[0].get()


class Supplier:
    def __init__(self, slope):
        self.slope = slope

    @hijax.hookimpl
    def hijax_rule(self, primitive, transformation):
        if isinstance(primitive, Cube) and transformation == "jvp":
            return lambda primals, tangents: (primitive(*primals), self.slope * tangents[0])
        return None


def test_a_plugin_supplies_only_a_missing_rule(plugin):
    plugin(Supplier(7.0), "first")
    close([jax.jvp(cls.of, (2.0,), (1.0,))[1] for cls in (Cube, CubeJVP)], [7, 12])
    plugin(Supplier(8.0), "second")
    with pytest.raises(hijax.PluginConflictError, match="'first' and 'second'.*jvp rule of Cube"):
        jax.jvp(Cube.of, (2.0,), (1.0,))


def test_kernels_follow_the_platform_and_the_switch(plugin):
    class Kernels:
        @hijax.hookimpl
        def hijax_kernel(self, primitive, platform):
            return jnp.cos if isinstance(primitive, Cube) and platform == "cpu" else None

    plugin(Kernels(), "kernels")
    f = jax.jit(lambda x: Cube.of(x))
    close([Cube.of(0.0), f(0.0)], [1, 1])
    with hijax.use_kernels(False):
        close([Cube.of(0.0), f(0.0)], [0, 0])
    assert "cosine" not in f.trace(0.0).lower(lowering_platforms=("tpu",)).as_text()
