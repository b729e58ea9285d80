"""Each check catches a plugin that is broken in the way that the check is for."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import hijax
from hijax.operations import Dot, Scale
from hijax_testing import Case, ConformanceError, check, check_names
from hijax_testing._subject import Mismatch, require_identical

pytestmark = pytest.mark.slow

P = jax.P
LEAKED = []


def vectors(key):
    return tuple(jax.random.normal(key, (2, 2, 3)))


def product_case(times=1, **methods):
    """`x * sin(y)` by hand, with some methods replaced."""

    class Product(hijax.HiPrim):
        def __init__(self, x, y):
            self.in_avals, self.out_aval, self.params = (x, y), self.result_type(x), {}
            super().__init__()

        def result_type(self, x):
            return x

        def expand(self, x, y):
            return x * jnp.sin(y)

        def jvp(self, primals, tangents):
            (x, y), (x_dot, y_dot) = primals, map(hijax.instantiate_zeros, tangents)
            return self(x, y), x_dot * jnp.sin(y) + x * jnp.cos(y) * y_dot

        lin, linearized = hijax.linearize_from_jvp

        def vjp_fwd(self, nzs_in, x, y):
            return self(x, y), (x, y)

        def vjp_bwd_retval(self, saved, g):
            x, y = saved
            return g * jnp.sin(y), g * x * jnp.cos(y)

        def batch(self, axis_data, args, dims):
            return apply(*(hijax.move_batch_axis(axis_data, *pair) for pair in zip(args, dims))), 0

    cls = type("Product", (Product,), methods)

    def apply(x, y):
        x, y = (
            jnp.broadcast_arrays(x, y)
            if not jax.sharding.get_abstract_mesh().manual_axes
            else (x + 0 * y, y + 0 * x)
        )
        for _ in range(times):
            result = cls(jax.typeof(x), jax.typeof(y))(x, y)
        return result

    return Case(
        "product",
        apply,
        vectors,
        lambda x, y: x * jnp.sin(y),
        primitive=cls,
        shardings=(P("i"), P("i")),
    )


def reversed_batch(self, axis_data, args, dims):
    x, y = (hijax.move_batch_axis(axis_data, *pair) for pair in zip(args, dims))
    return x * jnp.sin(y[::-1]), 0


def leaky(self, x, y):
    LEAKED.append(x)
    return x * jnp.sin(y)


WRONG_VALUE = {"expand": lambda self, x, y: -x * jnp.sin(y)}
WRONG_JVP = {
    "jvp": lambda self, p, t: (
        self(*p),
        -jax.jvp(self.expand, p, tuple(map(hijax.instantiate_zeros, t)))[1],
    )
}
WRONG_VJP = {"vjp_bwd_retval": lambda self, s, g: (g * jnp.sin(s[1]), -g * s[0] * jnp.cos(s[1]))}
WRONG_BATCH = {"batch": reversed_batch}

# For each check of an operation: the broken methods, and what the failure must say.
OPERATIONS = {
    **dict.fromkeys(["eager", "jit", "ahead_of_time"], (WRONG_VALUE, "expand.*expected:.*actual:")),
    "modes": (WRONG_BATCH, "The value of the result under vmap"),
    "one_equation": ({"times": 2}, "number of equations"),
    "declared_types": (
        {"result_type": lambda self, x: x.update(dtype=jnp.dtype("float16"))},
        "out_aval.*float16",
    ),
    "no_leaks": ({"expand": leaky}, "keeps a tracer.*Leaked"),
    "lowers_for_accelerators": (
        {"expand": lambda self, x, y: x * jnp.sin(y) + 0 * jnp.linalg.eigvals(x[:, :2]).real[0]},
        "not found for platform",
    ),
    **dict.fromkeys(
        ["jvp", "finite_differences"],
        (WRONG_JVP, "In Product, look at the jvp rule.*expected:.*actual:"),
    ),
    "linearize": (WRONG_JVP, "In Product, look at the jvp rule.*, from which the rest"),
    **dict.fromkeys(["vjp", "adjoint"], (WRONG_VJP, "backward rule.*expected:.*actual:")),
    "second_order": (
        {"vjp_fwd": lambda self, _, x, y: (self(x, y), lax.stop_gradient((x, y)))},
        "second derivative, taken forward over reverse, is wrong",
    ),
    "symbolic_zeros": ({"jvp": lambda self, p, t: jax.jvp(self.expand, p, t)}, "`Zero` tangents"),
    **dict.fromkeys(
        ["vmap", "vmap_nested", "vmap_and_derivatives", "export"],
        (WRONG_BATCH, "batch rule.*expected:.*actual:"),
    ),
    "vmap_axes": (
        {"batch": lambda self, a, xs, d: (xs[0] * jnp.sin(xs[1]), 0)},
        "axis 0 of its result",
    ),
    **dict.fromkeys(
        ["scan", "cond", "checkpoint", "compositions"], (WRONG_VJP, "gradient.* is wrong")
    ),
    "while_loop": (
        {"expand": lambda self, x, y: x * jnp.sin(y) if x.sum() else x},
        "only on concrete values",
    ),
    "explicit_sharding": (
        {"result_type": lambda self, x: hijax.ShapedArray(x.shape, x.dtype)},
        r"sharding in out_aval.*float32\[2@i,3\]",
    ),
    "sharded_vmap": (
        {"batch": lambda self, a, xs, d: (jax.reshard(xs[0] * jnp.sin(xs[1]), P()), 0)},
        "sharding",
    ),
    "shard_map": (
        {"result_type": lambda self, x: hijax.ShapedArray(x.shape, x.dtype)},
        "gradient would be wrong",
    ),
}


SOUND_PRODUCT = product_case()  # A case keeps its compiled reference from one check to the next.


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_broken_primitive(name):
    methods, message = OPERATIONS[name]
    assert check(SOUND_PRODUCT, [name])[0].status == "passed"
    with pytest.raises(
        ConformanceError, match=f"(?s)'product' fails the check '{name}'.*{message}"
    ):
        check(product_case(**methods), [name])


def pair_case(tangent="dense", view=None, **methods):
    """An array kept as two terms, whose type has some methods replaced."""

    @hijax.hitype("... n", tangent=tangent, type=type("PairTy", (hijax.DerivedType,), methods))
    class Pair:
        large: jax.Array = hijax.component("... n")
        small: jax.Array = hijax.component("... n")

        def materialize(self):
            return self.large + self.small / 8

    return Case(
        "pair", hijax.materialize, lambda key: (Pair(*vectors(key)),), lambda x: x, view=view
    )


base = hijax.DerivedType
SWAPPED = {"raise_val": lambda self, large, small: base.raise_val(self, small, large)}
REPEATED = {"raise_val": lambda self, large, small: base.raise_val(self, large, large)}


def first_block(self, spec):
    return base.lower_block_spec(self, dataclasses.replace(spec, index_map=lambda n: (0, 0, 0)))


@hijax.primitive(linear=0)
def lopsided(x):
    return x * 1


lopsided.defjvps(lambda x_dot, _, x: lopsided(x_dot))
lopsided.deftranspose(lambda cotangent, x: x.accum(2 * cotangent))


def hidden_nan(self, value):
    return jnp.where(True, value.materialize(), jnp.log(-jnp.abs(value.large)))


TYPES = {
    **dict.fromkeys(
        [
            "lowering",
            "jit",
            "vmap",
            "vmap_of_control_flow",
            "control_flow",
            "refs",
            "indexed_refs",
            "callbacks",
            "export",
            "devices",
            "shardings",
            "shard_map",
            "hi_export",
            "map",
            "collectives",
            "auto_axes",
        ],
        (SWAPPED, "expected:.*actual:"),
    ),
    "hi_callbacks": (REPEATED, "expected:.*actual:"),
    "pallas": ({"lower_block_spec": first_block}, "expected:.*actual:"),
    "equality": (
        {"__eq__": lambda self, other: True, "__hash__": lambda self: 0},
        "__eq__ or __hash__",
    ),
    "rank": ({"dec_rank": lambda self, size, spec: self}, "dec_rank of inc_rank differs"),
    "shards": ({"shard": lambda self, *args: self}, r"Look at shard\."),
    "tangents": (
        {"to_ct_aval": lambda self: self.dense.update(dtype=jnp.dtype("float16"))},
        "to_ct_aval.*float16",
    ),
    "vector_space": ({"tangent": "self", "vspace_add": lambda self, x, y: x}, r"y \+ x is wrong"),
    "apply_tangent": (
        {"tangent": "self", "apply_tangent": lambda self, x, t, step: self.vspace_add(x, t)},
        "A step of zero is wrong",
    ),
    "pickling": ({}, "must both pickle"),
    "storage": ({}, "hijax_types"),
    "debug_modes": ({"materialize": hidden_nan}, "NaN"),
    "custom_derivatives": (
        {"to_tangent_aval": lambda self: self.dense.update(shape=(1,))},
        "tangent type",
    ),
    "stacked_jacobians": (
        {"tangent": "self", "view": lambda value: lopsided(hijax.materialize(value))},
        "expected:.*actual:",
    ),
    "jacobians": (
        {
            "materialize": lambda self, value: value.materialize(),
            "to_tangent_aval": lambda self: self.dense.update(shape=(6,)),
        },
        "tangent type",
    ),
}


SOUND_PAIRS = {tangent: pair_case(tangent) for tangent in ("dense", "self")}


@pytest.mark.parametrize("name", TYPES)
def test_a_broken_type(name):
    methods, message = TYPES[name]
    if methods:
        sound = SOUND_PAIRS[methods.get("tangent", "dense")]
        assert check(sound, [f"type_{name}"])[0].status == "passed"
    with pytest.raises(ConformanceError, match=f"(?s)fails the check 'type_{name}'.*{message}"):
        check(pair_case(**methods), [f"type_{name}"])


@pytest.fixture
def hooks():
    def register(**functions):
        marked = {name: hijax.hookimpl(function) for name, function in functions.items()}
        hijax.register_plugin(types.SimpleNamespace(**marked), "broken")

    yield register
    hijax.unregister_plugin("broken")


@hijax.hitype("... n")
class Kept:
    values: jax.Array = hijax.component("... n")
    extra: jax.Array = hijax.component("... n")
    step: float = 1.0

    def materialize(self):
        return self.values * self.step + self.extra


def kept(step):
    """A type that has passed a check is not checked again, so each use has a step of its own."""
    return Case("kept", hijax.materialize, lambda key: (Kept(*vectors(key), step),), lambda x: x)


def test_a_value_that_changes_when_pickled(monkeypatch):
    assert check(kept(2.0), ["type_pickling"])[0].status == "passed"
    monkeypatch.setattr(
        Kept, "__reduce__", lambda self: (Kept, (self.extra, self.extra, self.step))
    )
    with pytest.raises(ConformanceError, match="(?s)a pickled value.*expected:.*actual:"):
        check(kept(3.0), ["type_pickling"])


def test_a_value_that_changes_when_stored(hooks, monkeypatch):
    hooks(hijax_types=lambda: {"broken/Kept": Kept})
    assert check(kept(2.0), ["type_storage"])[0].status == "passed"
    monkeypatch.setattr(
        Kept.Type, "raise_val", lambda self, _, extra: Kept(extra, extra, self.step)
    )
    with pytest.raises(ConformanceError, match="(?s)a loaded value.*expected:.*actual:"):
        check(kept(3.0), ["type_storage"])


def test_a_broken_kernel(hooks):
    case = product_case()
    hooks(
        hijax_kernel=lambda primitive, platform: (
            jnp.add if isinstance(primitive, case.primitive) else None
        )
    )
    with pytest.raises(
        ConformanceError, match="(?s)In Product, look at hijax_kernel.*expected:.*actual:"
    ):
        check(case, ["kernels"])


def test_a_broken_overload(hooks):
    negated = lambda dot: lambda *operands: -dot(*hijax.materialize(operands))
    hooks(
        hijax_overload=lambda operation, operand_types: (
            negated(operation) if isinstance(operation, Dot) else None
        )
    )
    with pytest.raises(ConformanceError, match="(?s)hijax_overload.*overload of Dot.*expected:"):
        check(pair_case(), ["type_overloads"])


def test_every_check_has_a_broken_plugin_here():
    covered = {*OPERATIONS, *(f"type_{name}" for name in TYPES), "kernels", "type_overloads"}
    in_test_laws = {"type_second_order", "type_many_steps", "rule_coverage", "rule_modes"}
    assert {*covered, *in_test_laws, "rule_second_order"} == set(check_names())


def test_expected_failures_are_strict():
    marked = lambda case, **marks: check(dataclasses.replace(case, **marks), ["vmap"])[0].status
    no_rule, wrong = product_case(batch=hijax.HiPrim.batch), product_case(**WRONG_BATCH)
    assert marked(no_rule, unsupported={"vmap": "define `batch`"}) == "unsupported"
    assert marked(wrong, known_faults={"vmap": "it reverses y"}) == "known fault"
    for case, marks, message in [
        (product_case(), {"known_faults": {"vmap": "fixed since"}}, "It passes, but is listed"),
        (product_case(), {"unsupported": {"vmap": "batch"}}, "but it passed"),
        (wrong, {"unsupported": {"vmap": "wrong"}}, "must raise an error like"),
        (no_rule, {"unsupported": {"vmap": "something else"}}, "must raise an error like"),
    ]:
        with pytest.raises(ConformanceError, match=message):
            marked(case, **marks)


def test_export_skips_a_rule_that_needs_the_batch_size_and_says_so():
    def row_by_row(self, axis_data, args, dims):
        x, y = (hijax.move_batch_axis(axis_data, *pair) for pair in zip(args, dims))
        return jnp.stack([self(x[n], y[n]) for n in range(axis_data.size)]), 0

    [outcome] = check(product_case(batch=row_by_row), ["export"])
    assert outcome.status == "skipped" and "only for a batch of one size" in outcome.detail


@pytest.mark.parametrize("name", ["jvp", "vjp", "finite_differences"])
def test_a_rule_that_is_right_only_for_real_tangents(name):
    def case(tangent):
        twice = hijax.primitive(name="twice")(lambda z: 2 * z)
        twice.defjvps(lambda dot, *_: 2 * tangent(dot))
        inputs = lambda key: (jax.random.normal(key, (3,), jnp.complex64),)
        return Case("twice", twice, inputs, lambda z: z + z)

    assert check(case(lambda dot: dot), [name])[0].status == "passed"
    with pytest.raises(ConformanceError, match="is wrong in"):
        check(case(jnp.conj), [name])


def test_a_type_that_has_passed_is_checked_again_on_other_values():
    @hijax.hitype("... n")
    class Box:
        x: jax.Array = hijax.component("... n")

        def materialize(self):
            return self.x

        def apply_tangent(self, tangent, step):
            return Box(jnp.abs(self.x + step * tangent))

    def case(sign):
        inputs = lambda key: (Box(sign * (5 + jax.random.uniform(key, (2,)))),)
        return Case("box", hijax.materialize, inputs, lambda x: x)

    assert check(case(1), ["type_apply_tangent"])[0].status == "passed"
    with pytest.raises(ConformanceError, match="A step of zero is wrong"):
        check(case(-1), ["type_apply_tangent"])


@pytest.mark.parametrize("other", [jnp.zeros((2, 1)), jnp.zeros(2, jnp.int32)], ids=str)
def test_the_same_bits_in_another_shape_or_dtype_are_not_identical(other):
    with pytest.raises(Mismatch):
        require_identical("x", jnp.zeros(2), other)


def test_a_key_among_the_arguments_is_no_fault():
    noisy = lambda key, x: x * jax.random.normal(key, (2,))
    case = Case("noisy", noisy, lambda key: (key, jnp.ones(2)), noisy)
    assert [outcome.status for outcome in check(case, ["vmap", "scan"])] == ["passed"] * 2


def test_a_rule_that_is_replaced_is_checked_again():
    @hijax.hitype("n", tangent="self")
    class Plain:
        x: jax.Array = hijax.component("n")
        materialize = lambda self: self.x

    case = Case("plain", hijax.materialize, lambda key: (Plain(jnp.ones(2)),), lambda x: x)
    hijax.overload(Plain, Scale)(lambda op, a, by: Plain(a.x * by))
    assert check(case, ["type_overloads"])[0].status == "passed"

    @hijax.overload(Plain, Scale)
    def forgetful(op, a, by):
        return Plain(a.x + 0 * by)

    with pytest.raises(ConformanceError, match=r"on Plain\[2\].* by the rule \S*forgetful"):
        check(case, ["type_overloads"])
