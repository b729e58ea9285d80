"""`@hijax.overload`, and what `lift` does for any type, on types that a stranger might write."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.sparse import linalg as iterative

import helpers
import hijax
from helpers import normal
from hijax import operations as ops
from hijax_qarray import matmul_q, quantize
from hijax_testing import Case, ConformanceError, check

P = jax.P


close = functools.partial(helpers.alike, rtol=3e-5)


def is_hi(x):
    return isinstance(jax.typeof(x), hijax.HiType)


def total(tree):
    floats = [x for x in jax.tree.leaves(hijax.materialize(tree)) if x.dtype.kind == "f"]
    return sum((jnp.cos(jnp.arange(x.size)).reshape(x.shape) * x).sum() for x in floats)


def agrees(f, *args, gradient=True, strict=True):
    """Strict `lift` of `f` gives the dense function's values and gradients. Returns its result."""

    @functools.partial(jax.jit, static_argnums=0)
    def run(g, *args):
        slope = jax.grad(lambda args: total(g(*args)))(args) if gradient else ()
        return g(*args), hijax.to_arrays(slope)

    found = run(hijax.lift(f, strict=strict), *args)
    close(found, run(lambda *args: f(*hijax.materialize(args)), *args))
    return found[0]


@hijax.hitype("... n n", tangent="self")
class Diagonal:
    d: jax.Array = hijax.component("... n")

    def materialize(self):
        return self.d[..., None] * jnp.eye(self.shape[-1])[(None,) * (self.d.ndim - 1)]


@hijax.overload(Diagonal, ops.MatMul)
def diagonal_product(op, a, columns):
    return a.d[:, None] * columns


@hijax.overload(Diagonal, ops.Scale)
def diagonal_scale(op, a, factor):
    return Diagonal(a.d * factor)


@hijax.overload(Diagonal, ops.AddDiagonal)
def diagonal_shift(op, a, entries):
    return Diagonal(a.d + jnp.broadcast_to(entries, a.d.shape))


@hijax.overload(Diagonal, jnp.linalg.solve)
def diagonal_solve(a, b):
    return b / a.d if isinstance(a, Diagonal) and (a.ndim, b.ndim) == (2, 1) else NotImplemented


@hijax.overload(Diagonal, jnp.linalg.slogdet)
def diagonal_slogdet(a):
    return jnp.sign(a.d).prod(-1), jnp.log(jnp.abs(a.d)).sum(-1)


@hijax.overload(Diagonal, functools.partial(jnp.linalg.cholesky, upper=True))
def diagonal_cholesky(a):
    return Diagonal(jnp.sqrt(a.d))


@hijax.hitype("... n")
class Rows:
    """Integers with a scale for each row. It has a dense tangent, and no rule of its own."""

    codes: jax.Array = hijax.component("... n")
    scale: jax.Array = hijax.component("...")

    def materialize(self):
        return self.codes.astype(jnp.float32) * self.scale[..., None]


def rows(*shape, seed=0):
    return Rows(
        (normal(*shape, seed=seed) * 9).astype(jnp.int8), normal(*shape[:-1], seed=seed + 1)
    )


@hijax.hitype("...", tangent="self", implicit=False)
class Length:
    value: jax.Array = hijax.component("...")
    unit: str

    def materialize(self):
        return self.value


@hijax.overload(Length, (ops.Elementwise, ops.Reduce, ops.Accumulate))
def length_rule(op, *xs):
    units = {x.unit for x in xs if isinstance(x, Length)}
    if len(units) > 1:
        raise TypeError(f"Cannot mix {sorted(units)}.")
    if op.name not in ("add", "sub", "mul", "max", "abs", "sum", "where", "lt"):
        return NotImplemented
    result = op(*(x.value if isinstance(x, Length) else x for x in xs))
    return result if op.name == "lt" else Length(result, *units)


def positive(n=4):
    return Diagonal(1 + jnp.abs(normal(n)))


I, J = jnp.array([3, 0, 3]), jnp.array([1, 2, 0])  # noqa: E741

ON_BATCH_AXES = {
    "split": lambda a, b: jnp.split(a, [1], axis=1),
    "unstack": lambda a, b: jnp.unstack(a, axis=1),
    "concatenate": lambda a, b: jnp.concatenate([a, b[:2]]),
    "stack": lambda a, b: jnp.stack([a, b], axis=1),
    "tile and repeat": lambda a, b: jnp.repeat(jnp.tile(a, (2, 1, 1)), 2, axis=1),
    "broadcast": lambda a, b: jnp.broadcast_to(a[:, :1], (2, 4, 3, 5)),
    "reverse": lambda a, b: a[::-1],
    "roll": lambda a, b: jnp.roll(a, 1, axis=0),
    "index array": lambda a, b: a[I.reshape(3, 1)],
    "second axis": lambda a, b: a[:, jnp.stack([J, J])],
    "mapped windows": lambda a, b: jax.vmap(lambda i: lax.dynamic_slice_in_dim(a, i, 2))(I),
    "two windows": lambda a, b: lax.dynamic_slice(a, (I[0], J[0], 0), (2, 2, 5)),
    "update slice": lambda a, b: lax.dynamic_update_slice(a, b[:2, :2], (I[0], J[0], 0)),
    "set a slice": lambda a, b: a.at[1:3].set(b[:2]),
    "set at an index": lambda a, b: a.at[:, J[0]].set(b[:, 0]),
    "set out of bounds": lambda a, b: a.at[I[:2] + 1].set(b[:2]),
    "set clipped": lambda a, b: a.at[I[:2] + 1].set(b[:2], mode="clip"),
    "set at pairs": lambda a, b: a.at[I, J].set(b[:3, 0]),
    "mapped update": lambda a, b: jax.vmap(
        lambda row, new, i: lax.dynamic_update_slice_in_dim(row, new, i, 0)
    )(a, b[:, :1], jnp.arange(4)),
    "where": lambda a, b: jnp.where((jnp.arange(3) > 0)[None, :, None], a, b),
    "labels": lambda a, b: lax.optimization_barrier((checkpoint_name(a, "a"), jax.device_put(b))),
}


@pytest.mark.parametrize("name", ON_BATCH_AXES)
def test_any_type_moves_along_its_batch_axes(name):
    f, a, b = ON_BATCH_AXES[name], rows(4, 3, 5), rows(4, 3, 5, seed=2)
    assert all(map(is_hi, jax.tree.leaves(agrees(f, a, b))))


@pytest.mark.parametrize("name", ON_BATCH_AXES)
def test_strict_changes_no_type(name):
    f, a = ON_BATCH_AXES[name], rows(4, 3, 5)
    assert jax.eval_shape(hijax.lift(f), a, a) == jax.eval_shape(hijax.lift(f, strict=True), a, a)


def test_repeated_writes_take_one_whole_value():
    a, b = rows(4, 5), rows(3, 5, seed=2)
    close(a.at[I].set(b)[3], hijax.materialize(b)[2])
    assert isinstance(a.at[I].set(b), Rows)


def test_values_that_differ_beyond_their_batch_axes_are_not_joined():
    with pytest.raises(hijax.MaterializationError, match="no rule takes Concatenate"):
        hijax.lift(jnp.concatenate)([Length(jnp.ones(2), "m"), Length(jnp.ones(2), "ft")])


LINEAR_ALGEBRA = {
    "products": lambda a, x: (a @ x, x @ a, jnp.einsum("ij,kjl->lik", a.T, normal(2, 4, 3))),
    "scalings": lambda a, x: (-a * x[0] / 2, jnp.broadcast_to(x[1], (4, 4)) * a),
    "waiting scalings": lambda a, x: (x @ (a * x), (x[:, None] * a / (3 + x**2)).T @ x),
    "shifts": lambda a, x: (a + x[0] * jnp.eye(4), jnp.diag(x) - a, a - jnp.eye(4) * x / 3),
    "solve": lambda a, x: jnp.linalg.solve(a + jnp.identity(4), x),
    "one of two results": lambda a, x: jax.jit(lambda a: jnp.linalg.slogdet(a)[1])(a),
    "in a loop": lambda a, x: lax.fori_loop(0, 2, lambda _, x: x * jnp.linalg.slogdet(a)[1], x),
    "in a while loop": lambda a, x: lax.stop_gradient(
        lax.while_loop(
            lambda s: s < 9, lambda s: s + jnp.linalg.slogdet(lax.stop_gradient(a))[1], 0.0
        )
    ),
    "bound options": lambda a, x: jnp.linalg.cholesky(a, upper=True),
    "cg": lambda a, x: iterative.cg(lambda v: a @ v, x, tol=1e-7)[0],
    "gmres": lambda a, x: iterative.gmres(a, x, tol=1e-7)[0],
    "bicgstab": lambda a, x: iterative.bicgstab(a, x, tol=1e-7)[0],
}


@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
@pytest.mark.promotes
def test_rules_for_records_and_functions(name):
    agrees(LINEAR_ALGEBRA[name], positive(), normal(4))


def test_a_shift_builds_no_identity_even_outside_jit():
    n = 200_000  # The identity would take 160 GB.
    shifted = hijax.lift(lambda a, s: a + s * jnp.eye(n), strict=True)(Diagonal(jnp.ones(n)), 2.0)
    assert (shifted.d == 3).all()


@pytest.mark.parametrize(
    "f",
    [
        jnp.linalg.cholesky,
        lambda a: a + jnp.eye(4, k=1),
        lambda a: a + jnp.eye(1),
        lambda a: a + jnp.eye(1) * jnp.eye(4) + jnp.eye(1) * jnp.ones((4, 1)),
        lambda a: a + jnp.diag(jnp.ones(3), 1),
        lambda a: a + (jnp.eye(4) + 1),
        jax.jit(lambda a: jnp.linalg.solve(a, a)),
    ],
)
def test_what_only_resembles_a_target_is_dense(f):
    close(hijax.lift(f)(positive()), f(hijax.materialize(positive())))
    with pytest.raises(hijax.MaterializationError):
        hijax.lift(f, strict=True)(positive())


@hijax.overload(Diagonal, jnp.trace)
def diagonal_trace(a):
    return a.d.sum() if a.ndim == 2 else NotImplemented


def test_a_call_with_more_arguments_than_the_rule_is_dense():
    assert hijax.lift(lambda a: jnp.trace(a, 1))(positive()) == 0
    agrees(jnp.trace, positive())


def test_a_function_of_the_same_name_is_not_the_target():
    @jax.jit
    def solve(a, b):
        return a @ b

    agrees(solve, positive(), normal(4))


@pytest.mark.parametrize(
    ("cls", "target", "message"),
    [(int, ops.Dot, "@hitype class"), (Rows, ops.Add(), "the class Add"), (Rows, "sin", "record")],
)
def test_mistaken_overloads(cls, target, message):
    with pytest.raises(TypeError, match=message):
        hijax.overload(cls, target)


@pytest.mark.parametrize("solver", [iterative.cg, iterative.gmres, iterative.bicgstab])
@pytest.mark.parametrize("wrap", [lambda f: f, hijax.jit], ids=["eager", "jit"])
def test_iterative_solvers_without_lift(solver, wrap):
    q, b = quantize(3 * jnp.eye(4) + 0.25), normal(4)
    f = lambda a, b: total(solver(lambda v: a @ v, b, tol=1e-7)[0])
    exact = lambda a, b: total(jnp.linalg.solve(a, b))
    close(
        wrap(jax.value_and_grad(f, (0, 1)))(q, b),
        jax.value_and_grad(exact, (0, 1))(hijax.materialize(q), b),
    )


def test_rules_apply_to_operators():
    a, x = positive(), normal(4)
    assert isinstance(2 * a, Diagonal)
    close(a @ x, a.d * x)
    assert "dot_general" not in str(jax.make_jaxpr(hijax.jit(lambda a, x: x @ a))(a, x))


def test_a_rule_reads_the_fields_of_a_type_with_dense_tangents():
    @hijax.hitype("... m n")
    class Codes:
        codes: jax.Array = hijax.component("... m n")
        materialize = lambda self: self.codes.astype("float32") / 4

    hijax.overload(Codes, ops.MatMul)(lambda op, a, x: op(a.codes.astype(x.dtype), x) / 4)
    agrees(lambda a, x: jnp.sin(x @ a), Codes(rows(4, 3).codes), normal(2, 4))


def upper(rule, **options):
    @hijax.hitype("... m n", **options)
    class Upper:
        full: jax.Array = hijax.component("... m n")
        materialize = lambda self: jnp.triu(self.full)

    hijax.overload(Upper, ops.MatMul)(lambda op, a, columns: rule(jnp.triu(a.full), columns))
    return Upper


@pytest.mark.parametrize("options", [{"tangent": "self"}, {}], ids=["own tangent", "dense tangent"])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_matmul_rule_serves_the_transposed_product(options, dtype):
    full, x = normal(3, 5, dtype=dtype), normal(2, 3, dtype=dtype)
    a = upper(jnp.matmul, **options)(full * (1 + 2j if dtype == "complex64" else 1))
    for f in (lambda a, x: x @ a), (lambda a, x: a.T @ x.T):
        size = lambda f: lambda a, x: jnp.abs(f(a, x)).sum()
        found = jax.jit(jax.value_and_grad(size(hijax.lift(f, strict=True)), 1))(a, x)
        expected = jax.value_and_grad(size(f), 1)(jnp.triu(a.full), x)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)


def test_a_matmul_rule_that_is_not_linear_is_not_transposed():
    a, x = upper(lambda a, x: a @ jnp.round(x))(normal(3, 3)), normal(3)
    close(hijax.lift(jnp.matmul)(x, a), x @ jnp.triu(a.full))
    with pytest.raises(hijax.MaterializationError, match="no rule takes Dot or TransposedMatMul"):
        hijax.lift(jnp.matmul, strict=True)(x, a)


@hijax.hitype("... m n")
class Whole:
    codes: jax.Array = hijax.component("... m n")

    def materialize(self):
        return self.codes.astype(jnp.float32)


@hijax.overload(Whole, ops.MatMul)
def rounding_product(op, a, columns):
    return op(a.codes.astype(jnp.float32), jnp.round(columns)) if isinstance(a, Whole) else None


@hijax.overload(Whole, ops.Elementwise)
def whole_maximum(op, a, *others):
    if op.name == "max" and others[0] == 0:
        return Whole(jnp.maximum(a.codes, 0))
    return (
        jnp.sum(a.materialize()) > a.codes.astype("float32") if op.name == "lt" else NotImplemented
    )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_a_rule_means_the_same_for_a_concrete_value_and_a_tracer(wrap):
    a, x = Whole(rows(3, 4).codes), jnp.arange(4.0)
    slope = jax.grad(lambda x, a: hijax.lift(jnp.matmul, strict=True)(a, x).sum())
    close(wrap(slope)(x, a), a.codes.sum(0).astype(jnp.float32))
    assert isinstance(wrap(hijax.lift(lambda a: jnp.maximum(a, 0.0)))(a), Whole)
    with pytest.raises(hijax.MaterializationError, match="asked for the array"):
        wrap(hijax.lift(lambda a: a < 1, strict=True))(a)


@pytest.mark.promotes
def test_a_narrower_array_meets_a_matmul_rule():
    agrees(jnp.matmul, positive(), normal(4).astype(jnp.bfloat16))


def test_indexing_on_an_explicit_mesh(hijax_mesh):
    table, tokens = rows(16, 4), jax.device_put(jnp.arange(8) * 2, P("i"))
    look = lambda table: table.at[tokens].get(out_sharding=P("i", None))
    assert jax.typeof(agrees(look, table, gradient=False)).sharding.spec[0] == "i"
    cache, block = hijax.device_put((rows(8, 3, 4), rows(8, 4, seed=2)), P("i"))
    write = lambda cache, block: cache.at[:, J[0]].set(block, out_sharding=P("i"))
    assert is_hi(agrees(write, cache, block, gradient=False))


def test_a_window_is_no_lookup_of_rows():
    q, window = (
        quantize(normal(8, 8), "int4", axis=0),
        lambda w: lax.dynamic_slice(w, (J[0], J[0]), (6, 6)),
    )
    with pytest.raises(hijax.MaterializationError):
        hijax.lift(lambda w: jnp.sin(window(w)), strict=True)(q)


def test_a_type_without_rules_comes_out_of_a_shard_map():
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    f = jax.shard_map(lambda a: a[::-1], mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    assert is_hi(hijax.lift(f)(rows(4, 3))) and is_hi(agrees(f, rows(4, 3)))


CONTROL = {
    "scan": lambda a: lax.scan(lambda c, _: (2 * c, c / 2), a, length=2),
    "nested loops": lambda a: lax.fori_loop(
        0, 2, lambda _, a: lax.fori_loop(0, 2, lambda i, a: a * (i + 0.5), a), a
    ),
    "cond": lambda a: lax.cond(normal() > 0, lambda: a, lambda: a + jnp.eye(4)),
    "switch": lambda a: lax.switch(1, [lambda a: a, lambda a: -a, lambda a: 2 * a], a),
    "checkpoint": lambda a: jax.checkpoint(lambda a: (a, 3 * a))(a),
    "shard_map": lambda a: jax.shard_map(
        lambda a: 2 * a,
        mesh=jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,)),
        in_specs=P("i"),
        out_specs=P("i"),
    )(jnp.stack([a, a])),
}


@pytest.mark.parametrize("name", CONTROL)
def test_a_value_keeps_its_type_through_control_flow(name):
    assert all(isinstance(x, Diagonal) for x in jax.tree.leaves(agrees(CONTROL[name], positive())))


def test_a_loop_hands_back_a_quantized_carry_under_plain_lift():
    def fill(cache, new):
        put = lambda c: (c[0] + 1, lax.dynamic_update_slice_in_dim(c[1], new, c[0], 0))
        return lax.while_loop(lambda c: c[0] < 3, put, (1, cache))[1]

    cache, new = quantize(normal(4, 8)), quantize(normal(1, 8))
    found = hijax.lift(fill)(cache, new)
    assert jax.typeof(found) == jax.typeof(cache)
    close(found, fill(*hijax.materialize((cache, new))))


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: lax.scan(lambda c, _: ((c[1], jnp.sin(c[0])), None), (a, b), length=3)[0],
        lambda a, b: lax.cond(normal() > 0, lambda: (a, b), lambda: (b, b + 1)),
    ],
)
def test_a_value_whose_type_changes_is_dense_and_reported_once(f, capsys):
    a, b = positive(), quantize(normal(4, 4))
    close(hijax.lift(f)(a, b), f(*hijax.materialize((a, b))))
    steps = hijax.explain(f, a, b)
    assert [s.path for s in steps if "not the same at every step" in s.reason].count("a") == 1


@pytest.mark.parametrize("inside", [False, True])
def test_a_batched_predicate(inside):
    def f(a, x):
        y = lax.cond(x[0] > 0, lambda: x @ a, lambda: -x @ a)
        step = lambda c: (c[0] + 1, jnp.concatenate([c[1][1:], c[1][:1]]))
        return y, lax.while_loop(lambda c: c[0] < x[1], step, (0, jnp.stack([a, 2 * a])))[1]

    q, xs = quantize(normal(4, 4)), jnp.array([[1.0, 1, 0, 2], [-1, 2, 3, 0]])
    mapped = hijax.vmap(hijax.lift(f, strict=True), (None, 0))
    mapped = hijax.lift(jax.vmap(f, (None, 0)), strict=True) if inside else mapped
    close(hijax.jit(mapped)(q, xs), jax.vmap(f, (None, 0))(hijax.materialize(q), xs))


def test_a_shard_that_would_cut_a_byte_is_dense():
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    f = jax.shard_map(lambda w: w + 1, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    q = quantize(normal(6, 4), "int4", axis=0)
    close(hijax.jit(hijax.lift(f))(q), f(hijax.materialize(q)))


def test_a_weight_is_fetched_from_host_memory_as_codes():
    f = hijax.lift(lambda w, x: x @ jax.device_put(w, jax.memory.Space.Device), strict=True)
    q, x = quantize(normal(8, 8), "int4", axis=0), normal(2, 8)
    close(hijax.jit(f)(hijax.device_put(q, jax.memory.Space.Host), x), x @ hijax.materialize(q))


def custom_functions():
    forward, reverse = jax.custom_jvp(lambda x, w: x @ w), jax.custom_vjp(lambda x, w: x @ w)
    forward.defjvp(lambda p, t: (forward(*p), 3 * t[0] @ p[1] + 5 * p[0] @ t[1]))
    reverse.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (3 * g @ r[1].T, 5 * r[0].T @ g))
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    return forward, reverse, lambda x, w: x @ clipped(w)


@pytest.mark.parametrize("which", range(3), ids=["jvp", "vjp", "hi result"])
def test_custom_derivatives_are_fused_and_keep_their_rules(which, defaults):
    f, x, q = custom_functions()[which], normal(2, 4), quantize(normal(4, 4))
    agrees(f, x, q)
    agrees(jax.vmap(f, (0, None)), normal(3, 2, 4), q)
    close(
        jax.grad(lambda x: total(hijax.lift(f, strict=True)(x, q)))(x),
        jax.grad(lambda x: total(f(x, hijax.materialize(q))))(x),
    )


def test_a_second_derivative_through_a_custom_function_with_a_hi_result():
    scaled = jax.custom_jvp(lambda w, s: w * s)
    scaled.defjvp(lambda p, t: (scaled(*p), 2 * t[0] * p[1] + 3 * p[0] * t[1]))
    f = lambda w, s, x: jnp.sin(x @ scaled(w, s))
    w, s, x = quantize(normal(4, 4)), normal(), normal(4)
    slope = lambda f: jax.grad(lambda w: total(jax.jvp(lambda s: f(w, s, x), (s,), (s,))[1]))
    close(slope(hijax.lift(f))(w), slope(f)(hijax.materialize(w)))


def test_a_scaling_inside_a_forward_rule_is_fused():
    plain = lambda x, w: x @ (w * x[0])
    f = jax.custom_jvp(plain)
    f.defjvp(lambda p, t: (f(*p), t[0] @ (p[1] * p[0][0])))
    agrees(f, normal(4), quantize(normal(4, 4)))


def test_a_root_that_depends_on_a_product():
    def f(a, b):
        newton = lambda g, x: lax.fori_loop(0, 60, lambda _, x: x - g(x) / 3, x)
        solve = lambda g, y: jnp.linalg.solve(jax.jacfwd(g)(y), y)
        return lax.custom_root(lambda x: a @ x + jnp.tanh(x) / 4 - b, b, newton, solve)

    a, b = positive(), normal(4)
    agrees(f, a, b, gradient=False)
    slope = lambda f, a: jax.jit(jax.grad(lambda b: total(f(a, b))))(b)
    close(slope(hijax.lift(f), a), slope(f, hijax.materialize(a)))


def test_a_custom_derivative_of_a_type_that_is_its_own_tangent():
    for f in custom_functions()[:2]:
        agrees(f, normal(2, 4), positive())


def test_strict_holds_inside_a_derivative_rule():
    f = jax.custom_vjp(lambda x, w: x @ w)
    f.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ jnp.sin(w), None))
    with pytest.raises(hijax.MaterializationError, match="`sin`"):
        jax.grad(lambda x: hijax.lift(f, strict=True)(x, positive()).sum())(normal(4))


@pytest.mark.parametrize("weight", [positive, lambda: quantize(normal(4, 4))])
@pytest.mark.parametrize("lift_inside", [False, True])
def test_checkpoint_policies_save_any_product(weight, lift_inside, defaults):
    policies, x = jax.checkpoint_policies, normal(2, 4)

    def saved(policy, w):
        block = lambda w, x: jnp.sin(jnp.sin(x @ w) @ w).sum()
        f = hijax.lift(jax.checkpoint(block, policy=policy), strict=True)
        if lift_inside:
            inner = lambda arrays, x: hijax.lift(block)(hijax.from_arrays(arrays), x)
            f = lambda w, x: jax.checkpoint(inner, policy=policy)(hijax.to_arrays(w), x)
        pull = jax.eval_shape(lambda w, x: jax.vjp(lambda x: f(w, x), x)[1], w, x)
        close(jax.jit(jax.grad(f, 1))(w, x), jax.grad(block, 1)(hijax.materialize(w), x))
        return sum(leaf.shape == x.shape for leaf in jax.tree.leaves(pull))

    offload = policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    for policy in policies.dots_saveable, policies.nothing_saveable, offload:
        assert saved(policy, weight()) == saved(policy, normal(4, 4))


logdet = hijax.primitive(lambda a: jnp.log(a.d).sum(), name="logdet")


class Trace(hijax.HiPrim):
    def __init__(self, ty):
        self.in_avals, self.out_aval, self.params = (ty,), hijax.ShapedArray((), ty.dtype), {}
        super().__init__()

    def expand(self, a):
        return a.d.sum()


@pytest.mark.parametrize(
    ("f", "of_entries"),
    [
        (lambda a: logdet(a[0]), lambda d: np.log(d[0]).sum()),
        (lambda a: logdet(2 * a[1] + jnp.eye(4)), lambda d: np.log(2 * d[1] + 1).sum()),
        (lambda a: hijax.unpack(a), lambda d: d),
        (lambda a: hijax.to_arrays(a[::-1]).components, lambda d: d[::-1]),
        (jax.vmap(logdet), lambda d: np.log(d).sum(1)),
        (lambda a: hijax.map(logdet, hijax.unlift(a)), lambda d: np.log(d).sum(1)),
    ],
)
def test_a_types_own_functions_take_what_stands_in_for_it(f, of_entries):
    entries = 1 + np.abs(normal(2, 4))
    close(hijax.lift(f, strict=True)(Diagonal(entries)), of_entries(entries))


def test_gradients_and_long_form_primitives_on_stand_ins():
    a = positive()
    close(jax.grad(hijax.lift(logdet))(a).d, 1 / a.d)
    close(hijax.lift(lambda a: Trace(jax.typeof(a))(a), strict=True)(a), a.d.sum())
    assert hijax.lift(hijax.nbytes)(a) == 16
    q, x = quantize(normal(2, 4, 4)), normal(4)
    close(hijax.lift(lambda q: matmul_q(x, q[0].T))(q), x @ hijax.materialize(q)[0].T)


@pytest.mark.parametrize("f", [lambda a: logdet(jnp.sin(a[0])), lambda a: lax.map(logdet, a)])
def test_an_array_that_stands_in_for_nothing_is_an_error(f):
    with pytest.raises(AttributeError, match="give the loop hijax.unlift of the value"):
        hijax.lift(f)(Diagonal(normal(2, 4)))


def test_a_type_that_is_not_implicit():
    x, y = Length(normal(3), "m"), Length(normal(3, seed=1), "m")
    found = agrees(lambda x, y: jnp.where(x < y, abs(x) - 2 * y, x).cumsum().sum(), x, y)
    assert found.unit == (jnp.ones(3) * x).unit == x[I - 1].unit == x[0].unit == "m"
    close(hijax.lift(lambda x: jnp.sin(hijax.materialize(x)))(x), jnp.sin(x.value))
    close(hijax.jit(lambda x: hijax.materialize(x) + 1)(x), x.value + 1)
    with pytest.raises(hijax.MaterializationError, match="implicit=False"):
        np.asarray(x)


def test_errors_of_a_type_that_is_not_implicit_name_the_line():
    def f(metres, feet):
        jnp.sin(feet)  # Nothing uses this.
        return metres + feet

    where, x = re.escape(f"{__file__}:{f.__code__.co_firstlineno + 2}"), Length(normal(3), "m")
    with pytest.raises(TypeError, match=f"Cannot mix .*\n.*`add` at {where}"):
        hijax.lift(f)(x, Length(normal(3), "ft"))
    with pytest.raises(hijax.MaterializationError, match=r"`exp` at .*test_overloads.py:\d+ needs"):
        hijax.lift(lambda x: lax.scan(lambda c, _: (jnp.exp(c), None), x, length=2))(x)


@pytest.mark.promotes
def test_explain_names_the_argument_the_reason_and_the_users_line(capsys):
    def model(params, x):
        jnp.linalg.inv(x)
        return jnp.linalg.inv(params["layers"][0]), params["layers"][1] * x[0] + 1

    hijax.explain(lambda a: jnp.linalg.inv(a), positive())
    steps = hijax.explain(model, {"layers": [positive(), positive()]}, normal(4, 4))
    first, second = (s for s in steps if not s.fused)
    line = f"{__file__}:{model.__code__.co_firstlineno + 2}"
    assert (first.path, first.source) == ("params['layers'][0]", line)
    assert (second.operation, second.path, second.source) == ("mul", "params['layers'][1]", line)
    assert "(in inv)" in first.reason and "no rule takes this scaling" in second.reason
    assert first.reason in capsys.readouterr().out
    hijax.explain(jnp.sin, normal(2))
    assert "there is no hi value among the arguments" in capsys.readouterr().out
    hijax.explain(lambda unused, x: jnp.sin(x), positive(), normal(2))
    assert "no hi value meets an operation" in capsys.readouterr().out


def test_a_rule_that_builds_the_array_is_reported():
    @hijax.hitype("... n", tangent="self")
    class Constant:
        value: jax.Array = hijax.component("...")
        n: int
        materialize = lambda self: jnp.broadcast_to(self.value[..., None], self.shape)

    hijax.overload(Constant, ops.Elementwise)(lambda op, c: jnp.full(c.shape, op(c.value)))
    hijax.overload(Constant, ops.Reduce)(lambda op, c: op(hijax.materialize(c)))
    for f, reason in (jnp.exp, "gave an array"), (jnp.sum, "asked for the array"):
        with pytest.raises(hijax.MaterializationError, match=reason):
            hijax.lift(f, strict=True)(Constant(1.0, 3))


def test_what_a_primitive_does_inside_is_its_own_affair():
    @hijax.hitype("... n", tangent="self")
    class Twice:
        half: jax.Array = hijax.component("... n")
        materialize = lambda self: 2 * self.half

    summed = hijax.primitive(lambda t: hijax.materialize(t).sum())
    hijax.overload(Twice, ops.Reduce)(lambda op, t: summed(t))
    assert hijax.lift(jnp.sum, strict=True)(Twice(jnp.ones(3))) == 6


def test_rows_of_a_table_are_legal_and_matrices_are_not():
    table, stack = rows(6, 5), Diagonal(normal(4, 3))
    found = agrees(lambda t: jnp.sin(t[jnp.arange(12).reshape(3, 4) % 6]) + t[2][None, None], table)
    assert not is_hi(found) and not is_hi(table[I]) and not is_hi(table[I[0]]) and is_hi(table[2])
    assert isinstance(hijax.lift(lambda s: s[I], strict=True)(stack), Diagonal)
    with pytest.raises(hijax.MaterializationError, match="`sin`"):
        hijax.lift(lambda s: jnp.sin(s[I]), strict=True)(stack)


def test_experts_out_of_bounds_are_filled_without_a_dense_copy():
    f = lambda w, x: jnp.einsum("d,kdf->kf", x, jnp.take(w, jnp.array([1, 7]), axis=0))
    found = agrees(f, quantize(normal(3, 4, 2), axis=1), normal(4), gradient=False)
    assert np.isnan(found).tolist() == [[False] * 2, [True] * 2]


@pytest.mark.parametrize(
    "make", [lambda: quantize(normal(3, 4, 4), axis=1), lambda: Diagonal(normal(3, 4))]
)
def test_an_expert_out_of_bounds_gives_no_other_a_derivative(make):
    i = jnp.array([0, 3])
    products = lambda w: jnp.einsum("d,kdf->kf", normal(4), jnp.take(w, i, axis=0))
    agrees(lambda w: jnp.where((i < 3)[:, None], products(w), 0), make(), strict=False)


@pytest.mark.parametrize("mode", [None, "clip"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: quantize(normal(3, 4), axis=1),
        lambda: quantize(normal(3, 4, 4), axis=1),
        lambda: Diagonal(normal(3, 4)),
    ],
    ids=["rows", "experts", "own tangent"],
)
def test_an_index_out_of_bounds_has_the_gradient_that_jax_gives(make, mode):
    w, i = make(), jnp.array([[1, 7], [-9, 2]])
    f = lambda w, i: (w.at[i].get(mode=mode) @ normal(4)).sum()
    lifted = hijax.lift(f, strict=not isinstance(w, Diagonal))
    found, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(g), (None, 0)))(w, i)
        for g in (lifted, lambda w, i: f(hijax.materialize(w), i))
    )
    close(hijax.materialize(found), hijax.materialize(expected))


@pytest.mark.parametrize("name", ["early", "zealous"])
def test_a_hook_is_asked_before_a_types_own_rules(name):
    class Hooks:
        @hijax.hookimpl
        def hijax_overload(self, operation, operand_types):
            return (lambda *_: jnp.float32(7)) if isinstance(operation, ops.Dot) else None

    hijax.register_plugin(Hooks(), name)
    try:
        assert quantize(jnp.ones(4)) @ jnp.ones(4) == 7
    finally:
        hijax.unregister_plugin(name)


@pytest.mark.parametrize(
    ("target", "rule", "message"),
    [
        (ops.Elementwise, lambda op, *xs: -xs[0] if op.name == "tanh" else None, "tanh"),
        (jnp.trace, lambda a: 2 * a.d.sum(), "trace"),
        (jnp.trace, lambda a: lax.stop_gradient(a.d).sum(), "gradient of the overload"),
    ],
)
def test_conformance_checks_every_overload(target, rule, message):
    @hijax.hitype("... n n", tangent="self")
    class Wrong:
        d: jax.Array = hijax.component("... n")
        materialize = Diagonal.materialize

    hijax.overload(Wrong, target)(rule)
    case = Case("wrong", jnp.sum, lambda key: (Wrong(jax.random.normal(key, 3)),), jnp.sum)
    with pytest.raises(ConformanceError, match=message):
        check(case, ["type_overloads"])


def test_conformance_passes_right_overloads():
    for make in positive, lambda: Length(normal(2, 3), "m"):
        case = Case("right", hijax.materialize, lambda key, make=make: (make(),), lambda x: x)
        assert check(case, ["type_overloads"])[0].status == "passed"
