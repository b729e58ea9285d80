"""`@hitype`: what it derives, what can be overridden, and what it refuses."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax._jax.version import JAX
from hijax_testing import Case, parametrize_with_checks

P = jax.P
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


@hijax.hitype("... n n", name="diag", tangent="self")
class Diagonal:
    entries: jax.Array = hijax.component("... n")

    def materialize(self):
        return jnp.einsum("...i,ij->...ij", self.entries, jnp.eye(self.shape[-1], dtype=self.dtype))


@hijax.primitive
def diagonal(entries):
    return Diagonal(entries)


@hijax.primitive
def matmul(x, d):
    return x * jnp.broadcast_to(d.entries, x.shape)


@hijax.hitype("... m n")
class OneHot:
    """One entry in each row. The number of columns is static, and tangents are dense."""

    values: jax.Array = hijax.component("... m")
    columns: jax.Array = hijax.component("... m")
    n: int

    def materialize(self):
        return self.values[..., None] * jax.nn.one_hot(self.columns, self.n, dtype=self.dtype)

    def doubled(self):
        return 2 * hijax.materialize(self)


@hijax.primitive
def one_hot(values, columns, *, n):
    return OneHot(values, columns, n)


@hijax.primitive(like=lambda a: a.sum(axis=-1))
def row_sums(a):
    return a.values


def sparse(key):
    return jax.random.normal(key, (4,)), jax.random.randint(key, (4,), 0, 5)


def product_inputs(key):
    return jax.random.normal(key, (2, 4)), diagonal(jax.random.uniform(key, (4,)))


@parametrize_with_checks(
    Case(
        "matmul",
        matmul,
        product_inputs,
        jnp.matmul,
        primitive=matmul,
        unsupported={"type_storage": "no plugin"},
    ),
    Case(
        "one_hot",
        lambda values, columns: row_sums(one_hot(values, columns, n=5)),
        sparse,
        lambda values, columns: values,
        shardings=(P("i"), P("i")),
    ),
)
def test_conformance(case, check):
    check(case)


def test_the_diagonal_type_takes_at_most_30_lines():
    parts = Diagonal, diagonal.__wrapped__, matmul.__wrapped__
    assert sum(len(inspect.getsource(part).splitlines()) + 2 for part in parts) <= 30


@pytest.mark.promotes
def test_the_diagonal_type_under_jaxs_own_transformations(hijax_mesh):
    x, v = jnp.arange(16.0).reshape(2, 8), jnp.arange(8.0)
    # Before 0.12, JAX's own cannot return a hi cotangent.
    checkpoint = jax.checkpoint if JAX >= (0, 12) else hijax.checkpoint
    f = lambda v: jnp.sum(checkpoint(lambda d: matmul(x, d))(diagonal(v)))
    close(jax.jit(jax.grad(f))(v), x.sum(0))
    stack = jax.vmap(diagonal)(jnp.stack([v, -v]))
    close(jax.lax.scan(lambda c, d: (matmul(c, d), None), x, stack, length=2)[0], -x * v**2)
    sharded = hijax.shard_map(matmul, in_specs=(P(None, "i"), P("i")), out_specs=P(None, "i"))
    args = hijax.device_put((x, diagonal(v)), (P(None, "i"), P("i")))
    close(jax.grad(lambda *args: sharded(*args).sum(), 1)(*args).entries, x.sum(0))


def test_printing_and_shapes():
    d = diagonal(jnp.ones((2, 3), jnp.bfloat16))
    assert str(jax.typeof(d)) == "diag[2,3,3]{bfloat16}"
    assert (d.shape, d.ndim, d.size, d.dtype, len(d)) == ((2, 3, 3), 3, 18, jnp.bfloat16, 2)
    assert hijax.nbytes({"d": d, "other": np.zeros(2, np.int8), "name": "x"}) == 14


EXPRESSIONS = [
    lambda a: a @ jnp.arange(5.0),
    lambda a: jnp.arange(4.0) @ a,
    lambda a: np.ones(4, np.float32) @ a,
    lambda a: a.T,
    lambda a: a.mT * 2 - 1,
    lambda a: 1 / (a**2 + 1),
    lambda a: a[1:, ::2],
    lambda a: a[jnp.array([3, 0])],
    lambda a: a.reshape(2, 10).sum(axis=0),
    lambda a: jnp.tanh(a),
    lambda a: (a == 0) & (a >= 0),
    lambda a: jnp.stack(hijax.materialize(list(a))),
    lambda a: -abs(a).astype(jnp.float16),
]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_and_tracers_act_as_arrays(expression, wrap):
    a = one_hot(*sparse(jax.random.key(0)), n=5)
    close(hijax.materialize(wrap(expression)(a)), expression(hijax.materialize(a)))


def test_methods_and_static_fields_work_on_tracers():
    a = one_hot(*sparse(jax.random.key(0)), n=5)
    close(hijax.materialize(jax.jit(lambda a: a.doubled() * a.n)(a)), 10 * hijax.materialize(a))


def test_batch_axes_can_be_mapped_sliced_and_moved():
    v = jnp.arange(24.0).reshape(2, 3, 4)
    d = diagonal(v)
    close(jax.vmap(lambda d: d, 1, 0)(d).entries, v.transpose(1, 0, 2))
    close(hijax.vmap(lambda d: d, -3, 1)(d).entries, v)
    close(d[1, ::2].entries, v[1, ::2])
    close(d.reshape(6, 4, 4).entries, v.reshape(6, 4))


@pytest.mark.parametrize("vmap", [jax.vmap, hijax.vmap])
@pytest.mark.parametrize("axes", [(1, 0), (0, 2)])
def test_other_axes_cannot_be_mapped(vmap, axes):
    with pytest.raises(ValueError, match="Only batch axes can be mapped"):
        vmap(lambda d: d, *axes)(diagonal(jnp.ones((3, 3))))


def test_an_axis_that_no_component_has_cannot_be_sharded(hijax_mesh):
    with pytest.raises(ValueError, match=r"no component follows that axis.*are \[0\]"):
        hijax.device_put(one_hot(jnp.ones(8), jnp.arange(8), n=8), P(None, "i"))


def test_any_derived_piece_can_be_overridden():
    class Loud(hijax.DerivedType):
        def str_short(self, *args, **kwargs):
            return super().str_short(*args, **kwargs).upper()

    @hijax.hitype("n", type=Loud, name="vec")
    class Vector:
        x: jax.Array = hijax.component("n")

        def __matmul__(self, other):
            return hijax.unpack(self)[0].sum() + other

    assert str(jax.typeof(Vector([1.0, 2.0]))) == "VEC[2]"
    close(jax.jit(lambda v: v @ 1.0)(Vector([1.0, 2.0])), 4)


def test_derivatives_that_would_be_wrong_are_refused():
    a = one_hot(*sparse(jax.random.key(0)), n=5)
    first = hijax.primitive(name="first")(lambda x, a: x * a.values[0])
    close(jax.grad(first)(1.0, a), a.values[0])
    with pytest.raises(NotImplementedError, match="first: its body reads the components.*`like=`"):
        jax.grad(first, 1)(1.0, a)
    with pytest.raises(TypeError, match="Cannot differentiate the components of OneHot"):
        jax.grad(lambda a: hijax.unpack(a)[0].sum())(a)
    with pytest.raises(TypeError, match="Cannot differentiate the components of OneHot"):
        jax.grad(lambda a: hijax.from_arrays(hijax.to_arrays(a)).sum())(a)
    largest = hijax.primitive(lambda x: OneHot(x.max(-1), x.argmax(-1), x.shape[-1]))
    with pytest.raises(NotImplementedError, match="rounds its input into integer components"):
        jax.grad(lambda x: largest(x).sum())(jnp.eye(2))


def test_components_may_be_looked_at_inside_grad():
    a = one_hot(*sparse(jax.random.key(0)), n=5)

    def f(a):
        jax.debug.callback(lambda _: None, hijax.to_arrays(a))
        return a.sum()

    close(jax.jit(jax.grad(f))(a), np.ones((4, 5)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OneHot(jnp.ones(2), jnp.arange(3), 4), "disagree: m is 2 in `values`, but 3"),
        (lambda: Diagonal(1.0), r"Diagonal.entries must have the axes '... n', but has shape \(\)"),
        (lambda: Diagonal("abc"), "must be an array, but got a str"),
        (lambda: jax.jit(Diagonal)(jnp.ones(2)), "constructed around traced arrays"),
        (lambda: jax.jit(lambda d: d.entries)(Diagonal([1.0])), "Cannot read `.entries`"),
        (lambda: hijax.hitype("m, n"), "Cannot read the axes"),
        (lambda: hijax.hitype("n", tangent="sparse"), '"dense" or "self"'),
        (lambda: hijax.hitype("n")(type("Empty", (), {})), "Empty has no components"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("axes", "field", "message"),
    [
        ("m n", "x", "axis 'm' of Bad has no size"),
        ("... n", "x", "or of none"),
        ("n", "format", "Rename"),
    ],
)
def test_bad_declarations(axes, field, message):
    body = {"__annotations__": {field: jax.Array}, field: hijax.component("n")}
    with pytest.raises(TypeError, match=message):
        hijax.hitype(axes)(type("Bad", (), body))


def test_materialize_is_checked():
    @hijax.hitype("n n")
    class Flat:
        x: jax.Array = hijax.component("n")

        def materialize(self):
            return self.x

    with pytest.raises(TypeError, match=r"Flat.materialize returned float32\[2\].*float32\[2,2\]"):
        hijax.materialize(Flat([1.0, 2.0]))


@hijax.hitype("... n")
class Offset:
    data: jax.Array = hijax.component("... n")
    factor: float = 1

    def materialize(self):
        return self.data + jnp.int8(100) * self.factor


@pytest.mark.promotes
def test_an_integer_and_an_equal_float_are_different_static_fields():
    for factor in 2, 2.0:
        value = Offset(jnp.ones(2), factor)
        assert type(hijax.jit(lambda x: x)(value).factor) is type(factor)
        np.testing.assert_array_equal(jax.jit(hijax.materialize)(value), value.materialize())


def test_sum_match_does_not_sum_components():
    with pytest.raises(ValueError, match="not the sum of its components"):
        hijax.vmap(lambda x: x, out_axes=None, sum_match=True)(Offset(jnp.ones((3, 2))))


@pytest.mark.promotes
def test_branches_take_one_operand_by_keyword():
    value, same = Offset(jnp.ones(2)), hijax.materialize
    np.testing.assert_array_equal(hijax.cond(True, same, same, operand=value), [101, 101])
    np.testing.assert_array_equal(hijax.switch(0, [same], operand=value), [101, 101])


def test_materialize_as_a_method_of_a_tracer_names_the_function():
    with pytest.raises(TypeError, match=r"Use `hijax.materialize\(x\)`"):
        jax.jit(lambda x: x.materialize())(Offset(jnp.ones(2)))


@pytest.mark.promotes
def test_like_is_enough_for_a_product_that_is_also_an_overload():
    @hijax.primitive(like=jnp.matmul)
    def product(x, w):
        return x @ w.materialize()

    class Plugin:
        @hijax.hookimpl
        def hijax_overload(self, operation, operand_types):
            is_dot = isinstance(operation, hijax.operations.Dot)
            return product if is_dot and isinstance(operand_types[1], Offset.Type) else None

    hijax.register_plugin(Plugin(), "offset")
    try:
        found = jax.grad(lambda x: product(x, Offset(jnp.ones((2, 3)))).sum())(jnp.ones((1, 2)))
    finally:
        hijax.unregister_plugin("offset")
    np.testing.assert_array_equal(found, [[303, 303]])


def test_sum_match_needs_a_type_that_adds_by_components():
    class LogTy(hijax.DerivedType):
        def vspace_add(self, x, y):
            return hijax.pack(Log, jnp.logaddexp(*hijax.unpack(x), *hijax.unpack(y)))

    @hijax.hitype("... n", tangent="self", type=LogTy)
    class Log:
        data: jax.Array = hijax.component("... n")

    total = hijax.vmap(lambda x: x, out_axes=None, sum_match=True)
    close(total(Diagonal(jnp.ones((3, 2)))).entries, [3, 3])
    with pytest.raises(ValueError, match="not the sum of its components"):
        total(Log(jnp.ones((3, 2))))
