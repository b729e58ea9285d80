"""Refs of hi values, and the other places where one value could be taken for another."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax._jax import refs

equal = np.testing.assert_array_equal


class ScaledTy(hijax.DerivedType):
    def written(self, update):
        is_array = isinstance(jax.typeof(update), hijax.ShapedArray)
        return scaled(update, rounds=True) if self.rounds and is_array else super().written(update)


@hijax.hitype("... n", type=ScaledTy)
class Scaled:
    digits: jax.Array = hijax.component("... n")
    factor: jax.Array = hijax.component("...")
    rounds: bool = False

    def materialize(self):
        return self.digits.astype(jnp.float32) * self.factor[..., None]


@hijax.primitive(like=lambda x, *, rounds: x)
def scaled(x, *, rounds=False):
    factor = jnp.abs(x).max(axis=-1) / 100
    return Scaled(jnp.round(x / factor[..., None]).astype(jnp.int8), factor, rounds)


@hijax.hitype("... n", tangent="self")
class Offset:
    inner: jax.Array = hijax.component("... n")
    shift: jax.Array = hijax.component("...")

    def materialize(self):
        return hijax.materialize(self.inner) + self.shift[..., None]


def normal(shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def flat(shape, seed=0):
    return scaled(normal(shape, seed))


def nested(shape, seed=0):
    return Offset(flat(shape, seed), normal(shape[:-1], seed + 1))


INDICES = {
    "integer": lambda i: 2,
    "traced": lambda i: (slice(None), i),
    "every batch axis": lambda i: (i, 0, 1),
    "slice": lambda i: np.s_[1:5:2, :, 1:],
    "window": lambda i: jax.ds(i, 2),
    "array": lambda i: (slice(1, 3), jnp.array([[2], [0]]) + 0 * i),
    "arrays apart": lambda i: (jnp.array([3, 0]) + i, slice(None), jnp.array([1, 0])),
    "everything": lambda i: slice(None),
}


@pytest.mark.parametrize(("make", "compile_"), [(flat, lambda f: f), (nested, jax.jit)])
@pytest.mark.parametrize("name", INDICES)
def test_indexing_agrees_with_a_ref_of_the_array(name, make, compile_):
    def run(value, update, i):
        ref, index = jax.new_ref(value), INDICES[name](i)
        before = ref[index]
        swapped = jax.ref.swap(ref, index, update)
        return before, swapped, ref[...]

    value = make((5, 3, 2, 4))
    update = make(jax.new_ref(hijax.materialize(value))[INDICES[name](1)].shape, seed=2)
    found = compile_(run)(value, update, 1)
    assert list(map(jax.typeof, found)) == list(map(jax.typeof, (update, update, value)))
    jax.tree.map(equal, hijax.materialize(found), run(*hijax.materialize((value, update)), 1))


def test_a_view_is_written_in_place_by_a_loop():
    value, rows = flat((2, 4, 3)), flat((3, 3), seed=1)
    ref = jax.new_ref(value)

    @jax.jit
    def fill(ref, rows):
        def put(i, row):
            ref.at[1].at[1:][i] = row
            return i + 1, None

        hijax.scan(put, 0, rows)

    fill(ref, rows)
    equal(hijax.materialize(ref[...]), value.materialize().at[1, 1:].set(rows.materialize()))


def test_indexed_refs_can_be_mapped_and_differentiated():
    def moved(value):
        ref = jax.new_ref(value)
        ref[0] = ref[2]
        return hijax.materialize(ref[:2])

    value, loss = flat((2, 3, 4)), lambda value: (moved(value) ** 2).sum()
    equal(hijax.vmap(moved)(value), jax.vmap(moved)(value.materialize()))
    equal(jax.grad(loss)(value[0]), jax.grad(loss)(value.materialize()[0]))


@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit])
def test_a_type_decides_what_may_be_written(compile_):
    @compile_
    def write(value, update):
        ref = jax.new_ref(value)
        ref[1:2] = update
        return ref[1:2]

    row, rounding = normal((1, 4), seed=3), scaled(normal((3, 4)), rounds=True)
    equal(write(rounding, row).digits, scaled(row).digits)
    with pytest.raises(TypeError, match=r"float32\[1,4\] in place of a Scaled\[1,4\]"):
        write(flat((3, 4)), row)
    with pytest.raises(TypeError, match=r"rounds=False.*rounds=True"):
        write(rounding, scaled(row))
    with pytest.raises(ValueError, match="shapes differ"):
        write(rounding, row[0])


def test_only_batch_axes_can_be_indexed():
    with pytest.raises(ValueError, match=r"axis 1 .* are \[0\]"):
        jax.new_ref(flat((3, 4)))[0, :2]


@hijax.hitype("...", tangent="self")
class Short:
    amount: jax.Array = hijax.component("...")
    unit: str


@dataclasses.dataclass(frozen=True)
class Long:
    amount: jax.Array
    unit: str


@dataclasses.dataclass(frozen=True)
class LongTy(hijax.HiType):
    array: hijax.ShapedArray
    unit: str

    def lo_ty(self):
        return [self.array]

    def lower_val(self, value):
        return [value.amount]

    def raise_val(self, amount):
        return Long(amount, self.unit)

    def to_tangent_aval(self):
        return self


hijax.register_hitype(Long, lambda x: LongTy(jax.typeof(x.amount), x.unit))
twice = hijax.primitive(lambda x: type(x)(2 * x.amount, x.unit), name="twice")
twice.defjvps(lambda dot, *_: twice(dot))


def write(held, given):
    ref = jax.new_ref(held)
    ref[...] = given
    return ref[...]


ROUTES = {
    "ref": write,
    "ref under jit": jax.jit(write),
    "compiled": lambda a, b: jax.jit(lambda *xs: twice(xs[1])).lower(a, a).compile()(a, b),
    "compiled by hijax": lambda a, b: hijax.jit(twice).lower(a).compile()(b),
    "jvp": lambda a, b: jax.jvp(twice, (a,), (b,))[1],
    "jvp of jit": lambda a, b: jax.jvp(jax.jit(twice), (a,), (b,))[1],
    "jit of jvp of jit": jax.jit(lambda a, b: jax.jvp(jax.jit(twice), (a,), (b,))[1]),
}


@pytest.mark.parametrize("cls", [Short, Long])
@pytest.mark.parametrize("route", ROUTES)
def test_a_value_is_never_relabelled(route, cls):
    metres, seconds = cls(jnp.float32(3), "m"), cls(jnp.float32(1), "s")
    assert ROUTES[route](metres, metres).unit == "m"
    with pytest.raises(TypeError, match=r"unit='s'|, 's'|hi values of other types"):
        ROUTES[route](metres, seconds)


def test_an_array_is_not_written_as_a_component():
    with pytest.raises(TypeError, match=r"Cannot write a float32\[\] into a ref"):
        write(Short(jnp.float32(3), "m"), jnp.float32(1))


def test_a_compiled_function_checks_its_refs():
    metres, seconds = (jax.new_ref(Short(jnp.float32(1), unit)) for unit in "ms")
    compiled = jax.jit(lambda ref: ref[...]).lower(metres).compile()
    with pytest.raises(TypeError, match="compiled for"):
        compiled(seconds)


halved = hijax.primitive(lambda x: Scaled(x.digits, x.factor / 2))
DERIVED = {
    "a primitive": halved,
    "a mapped primitive": hijax.vmap(halved),
    "a component": hijax.primitive(lambda x: x.factor),
    "a differentiated primitive": lambda x: jax.vjp(lambda y: (halved(x), y), 1.0)[0][0],
}


@pytest.mark.parametrize("name", DERIVED)
def test_donating_a_value_spares_what_was_made_from_it(name):
    value, expected = flat((2, 3)), hijax.materialize(DERIVED[name](flat((2, 3))))
    made = DERIVED[name](value)
    hijax.jit(lambda x: x, donate_argnums=0)(value)
    assert value.digits.is_deleted()
    equal(hijax.materialize(made), expected)


def test_containers_copy_nothing():
    value = flat((2, 3))
    held = hijax.pack(Offset, value, value.factor)
    first = hijax.primitive(aliases=True)(lambda x: x.inner)
    assert hijax.unpack(held)[0].digits is first(held).digits is value.digits


def scale_in_place(ref, factor):
    ref[...] = factor * ref[...]
    return jnp.sin(ref[...])


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        hijax.jit,
        jax.grad,
        lambda f: jax.grad(jax.jit(f)),
        lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])),
    ],
)
@pytest.mark.parametrize("out_type", [None, lambda ref, factor: factor])
def test_a_primitive_that_writes_to_a_ref_keeps_its_write(transform, out_type):
    def run(write, x):
        ref = jax.new_ref(x)
        first = write(ref, x)
        jax.lax.scan(lambda c, _: (c, write(ref, x)), (), length=2)
        return first + ref[...]

    ours = hijax.primitive(out_type=out_type)(scale_in_place)
    found, expected = (
        transform(lambda x, write=write: run(write, x))(jnp.float32(1.5))
        for write in (ours, scale_in_place)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_backward_rule_of_a_write_runs_although_it_has_no_result(wrap):
    class Halve(hijax.HiPrim):
        def __init__(self, ref_type):
            self.in_avals, self.out_aval, self.params = (ref_type,), (), {}
            self.effects = refs.writes([0])
            super().__init__()

        def expand(self, ref):
            ref[...] /= 2
            return ()

        def vjp_fwd(self, nonzero, ref):
            return self(ref), None

        def vjp_bwd(self, saved, cotangent, total):
            total.ref[...] /= 2

    def halved(x):
        ref = jax.new_ref(x)
        Halve(jax.typeof(ref))(ref)
        return ref[...] ** 2

    assert jax.grad(wrap(halved))(3.0) == 1.5


def test_a_ref_refuses_another_type_whose_methods_come_from_a_mixin():
    @dataclasses.dataclass(frozen=True)
    class Price:
        amount: jax.Array
        currency: str

    class Scalar:
        lo_ty = lambda self: [hijax.ShapedArray((), jnp.dtype("float32"))]
        lower_val = lambda self, value: [value.amount]
        raise_val = lambda self, amount: Price(amount, self.currency)

    @dataclasses.dataclass(frozen=True)
    class PriceTy(Scalar, hijax.HiType):
        currency: str

    hijax.register_hitype(Price, lambda price: PriceTy(price.currency))
    ref = jax.new_ref(Price(jnp.float32(1), "yen"))
    ref[...] = Price(jnp.float32(2), "yen")
    with pytest.raises(TypeError, match="Cannot write"):
        ref[...] = Price(jnp.float32(3), "euro")
    assert ref[...].amount == 2
