"""A mistake in a primitive fails where it is made, with the cause and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax._jax import version

X = jnp.ones


def build(in_avals=None, out_aval=None, params=None, **methods):
    """An instance of a primitive named Op, by default the identity on three floats."""
    aval = jax.typeof(X(3))

    def __init__(self):
        self.in_avals = (aval,) if in_avals is None else in_avals
        self.out_aval, self.params = out_aval or aval, params or {}
        hijax.HiPrim.__init__(self)

    return type(
        "Op", (hijax.HiPrim,), {"__init__": __init__, "expand": lambda _, x: x, **methods}
    )()


def forward(self, nzs_in, x):
    return self(x), None


push = lambda op: jax.jvp(op, (X(3),), (X(3),))
pull = lambda op: jax.grad(lambda x: op(x).sum())(X(3))
batch = lambda op: jax.vmap(op)(X((2, 3)))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (lambda: [X(4)], r"Op expected args\[0\] to be float32\[3\].*got float32\[4\].*jax.typeof"),
        (lambda: [X(3, int)], r"float32\[3\].*got int32\[3\]"),
        (lambda: [X(3), X(3)], "one entry per argument"),
        (lambda: ["three"], "argument of Op is a str"),
    ],
)
def test_arguments_are_checked(args, message):
    with pytest.raises(TypeError, match=message):
        build()(*args())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, hijax.jit])
@pytest.mark.parametrize(
    ("expand", "message"),
    [
        (
            lambda _, x: x[:2],
            r"Op.expand gave a result of type float32\[2\].*call for float32\[3\]",
        ),
        (lambda _, x: x.astype("bfloat16"), r"bfloat16\[3\]"),
        (lambda _, x: (x, x), "result of Op.expand is a tuple"),
        (lambda _, x: None, "result of Op.expand is a NoneType"),
    ],
)
def test_expand_is_checked(expand, message, wrap):
    op = build(expand=expand)
    with pytest.raises(TypeError, match=message):
        wrap(lambda x: op(x))(X(3))


def test_a_false_sharding_is_caught(hijax_mesh):
    x = jax.device_put(X(8), jax.P("i"))
    op = build((jax.typeof(x),), jax.typeof(x), expand=lambda _, x: jax.reshard(x, jax.P()))
    with pytest.raises(TypeError, match=r"type float32\[8\].*call for float32\[8@i\]"):
        op(x)


@pytest.mark.parametrize(
    ("methods", "use", "message"),
    [
        (
            {"jvp": lambda s, p, t: (s(*p), t[0][:2])},
            push,
            r"Op.jvp gave a tangent of type float32\[2\]",
        ),
        ({"jvp": lambda s, p, t: t[0]}, push, r"Op.jvp must return a pair \(result, tangent\)"),
        (
            {"vjp_fwd": forward, "vjp_bwd_retval": lambda s, r, g: g},
            pull,
            "a tuple of 1 cotangents",
        ),
        (
            {"vjp_fwd": forward, "vjp_bwd_retval": lambda s, r, g: (g.sum(),)},
            pull,
            r"Op.vjp_bwd_retval gave a cotangent for input 0 of type float32\[\]",
        ),
        (
            {"vjp_fwd": forward, "vjp_bwd_retval": lambda s, r, g: (g.astype("float16"),)},
            pull,
            r"float16\[3\]",
        ),
        (
            {"vjp_fwd": forward, "vjp_bwd": lambda s, r, g, a: (g,)},
            pull,
            "name it `vjp_bwd_retval`",
        ),
        (
            {"vjp_fwd": forward, "vjp_bwd": lambda s, r, g, a: a.accum(g[:1])},
            pull,
            "Op.vjp_bwd gave",
        ),
        (
            {"batch": lambda s, a, xs, d: (xs[0], 1)},
            batch,
            "axis 1 of its result.*must have size 2",
        ),
        (
            {"batch": lambda s, a, xs, d: (xs[0], None)},
            batch,
            r"Op.batch gave elements of type float32\[2,3\]",
        ),
    ],
)
def test_rules_are_checked(methods, use, message):
    with pytest.raises(TypeError, match=message):
        use(build(**methods))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("use", "method"),
    [
        (push, "jvp"),
        (pull, "vjp_fwd"),
        (batch, "batch"),
        (lambda op: jax.linearize(op, X(3))[0], "lin"),
        (lambda op: jax.linear_transpose(op, X(3))(X(3)), "transpose"),
    ],
)
def test_a_missing_rule_is_named(use, method, wrap):
    with pytest.raises(NotImplementedError, match=f"of Op needs a rule. On Op, define `{method}`"):
        wrap(lambda: use(build()))()


def test_one_mode_is_not_derived_from_the_other_unasked():
    with pytest.raises(NotImplementedError, match="vjp_fwd"):
        pull(build(jvp=lambda s, p, t: (s(*p), t[0])))
    with pytest.raises(NotImplementedError, match="`jvp`"):
        jax.jit(lambda: push(build(vjp_fwd=forward, vjp_bwd_retval=lambda s, r, g: (g,))))()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"sizes": [1]}}, "'sizes' of Op must be hashable, but is a list"),
        ({"params": {"batch": 3}}, "would hide Op.batch"),
        ({"in_avals": (3.0,)}, "Op.in_avals must hold types"),
        ({"vjp_bwd": forward, "vjp_bwd_retval": forward}, "both `vjp_bwd` and `vjp_bwd_retval`"),
        ({"jvp": hijax.jvp_from_lin, "lin": hijax.linearize_from_jvp[0]}, "in a circle"),
    ],
)
def test_definitions_are_checked(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(**options)


def test_a_pair_of_helpers_must_be_unpacked():
    with pytest.raises(TypeError, match="Unpack it in the class body"):
        pull(build(vjp_fwd=hijax.vjp_from_jvp))


def test_an_incomplete_init():
    class Forgetful(hijax.HiPrim):
        def __init__(self, call_super):
            self.in_avals = ()
            if call_super:
                super().__init__()

    with pytest.raises(AttributeError, match="Forgetful must set `self.out_aval`"):
        Forgetful(True)
    with pytest.raises(TypeError, match=r"must end by calling `super\(\).__init__\(\)`"):
        Forgetful(False)()


def test_a_result_that_hides_its_varying_axes_cannot_be_differentiated(hijax_mesh):
    def body(x):
        plain = hijax.ShapedArray(x.shape, x.dtype)
        backward = lambda s, r, g: (g * r,)
        op = build(
            (jax.typeof(x),), plain, vjp_fwd=lambda s, _, x: (s(x), x), vjp_bwd_retval=backward
        )
        return op(x)

    f = jax.shard_map(body, out_specs=jax.P("i"))
    with pytest.raises(TypeError, match="the gradient would be wrong. Pass check_vma=False"):
        jax.jit(jax.grad(lambda x: f(x).sum()))(jax.device_put(X(8), jax.P("i")))


@pytest.mark.parametrize(
    "unsupported", ["0.9.2", "0.10.1", "0.13.0", "0.13.0.dev20270101", "1.0.0"]
)
def test_an_unsupported_jax_names_the_range(unsupported, monkeypatch):
    monkeypatch.delenv("HIJAX_TRY_NEWER_JAX", raising=False)
    with pytest.raises(ImportError, match=f"supports JAX 0.10.2 to 0.12.x, but JAX {unsupported}"):
        version.parse(unsupported)


def test_a_size_that_is_no_integer():
    @hijax.hitype("n")
    class Padded:
        data: jax.Array = hijax.component("k")
        n: int

    assert jax.typeof(Padded(jnp.ones(2), np.int64(3))).shape == (3,)
    with pytest.raises(
        TypeError, match="Padded.n is an axis's size, so it must be an int, not 3.0"
    ):
        Padded(jnp.ones(2), 3.0)


def test_a_field_of_an_array():
    @hijax.hitype("n", tangent="self")
    class Wrapped:
        numbers: jax.Array = hijax.component("n")
        materialize = lambda self: self.numbers

    with pytest.raises(
        AttributeError, match=r"first reads `.numbers` of a float32\[2\].*pass a hi value"
    ):
        hijax.primitive(name="first")(lambda x: x.numbers[0])(jnp.ones(2))
    with pytest.raises(AttributeError, match="Inside hijax.lift a hi value is an array.*unpack"):
        hijax.lift(lambda x: x.numbers)(Wrapped(jnp.ones(2)))


def diagonal():
    @hijax.hitype("n n", tangent="self")
    class Diagonal:
        d: jax.Array = hijax.component("n")
        materialize = lambda self: jnp.diag(self.d)

    return Diagonal(X(3))


def test_a_rule_without_the_record():
    a = diagonal()
    with pytest.raises(TypeError, match=r"\(a, x\) has too few.*MatMul takes the record first"):
        hijax.overload(type(a), hijax.operations.MatMul)(lambda a, x: x)
    hijax.overload(type(a), hijax.operations.Elementwise)(lambda a, b: a)
    with pytest.raises(TypeError, match="takes the record first.*2 operands"):
        a * a


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda op, a, x: a @ x, RecursionError, "MatMul, the rule .*<lambda> calls itself"),
        (lambda op, a, x: None, hijax.MaterializationError, "declined by the rule .*`return`"),
    ],
)
def test_a_rule_that_gives_no_answer_is_named(rule, error, message):
    a = diagonal()
    hijax.overload(type(a), hijax.operations.MatMul)(rule)
    with pytest.raises(error, match=message):
        hijax.lift(lambda a: a @ X((3, 2)), strict=True)(a)


def test_an_array_as_the_cotangent_of_a_hi_value():
    trace = hijax.primitive(name="trace")(lambda a: a.d.sum())
    trace.defvjp(lambda a: (trace(a), None), lambda _, g: (g * X(3),))
    with pytest.raises(TypeError, match="trace.defvjp gave a cotangent.*from its components"):
        jax.grad(trace)(diagonal())


def test_an_array_in_a_static_field():
    @hijax.hitype("n")
    class Shifted:
        data: jax.Array = hijax.component("n")
        shift: jax.Array

    with pytest.raises(TypeError, match="Shifted.shift is a static field.*hijax.component"):
        Shifted(X(2), X(2))


def test_a_list_of_names_to_select():
    with pytest.raises(TypeError, match="`select` is a regular expression"):
        hijax.map_selected(lambda _, x: x, {"up": jnp.ones(2)}, ["up"])


def test_saving_under_the_name_of_another_format(tmp_path):
    with pytest.warns(UserWarning, match="safetensors file, despite its name.*save_gguf"):
        hijax.save(tmp_path / "model.gguf", {"w": jnp.ones(2)})
