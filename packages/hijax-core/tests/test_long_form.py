"""A type written by hand, with no array-like surface and a mapping spec that is not an integer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax._jax.version import JAX
from hijax_testing import Case, parametrize_with_checks

P = jax.P


@dataclasses.dataclass(frozen=True)
class Centred:
    """Rows as their means and the deviations from them."""

    deviations: jax.Array
    means: jax.Array


@dataclasses.dataclass(frozen=True)
class Leading(hijax.MappingSpec):
    pass


@dataclasses.dataclass(frozen=True)
class CentredP(hijax.HiPspec):
    rows: P

    def to_lo(self):
        return self.rows, self.rows


@dataclasses.dataclass(frozen=True)
class CentredTy(hijax.HiType):
    shape: tuple
    sharding: jax.NamedSharding

    def array(self, drop=None):
        sharding = self.sharding.update(spec=P(*self.sharding.spec[:drop]))
        return hijax.ShapedArray(self.shape[:drop], jnp.dtype("float32"), sharding=sharding)

    def lo_ty(self):
        return [self.array(), self.array(-1)]

    def lower_val(self, value):
        return [value.deviations, value.means]

    def raise_val(self, deviations, means):
        return Centred(deviations, means)

    def to_tangent_aval(self):
        return self.array()

    def leading_axis_spec(self):
        return Leading()

    def dec_rank(self, size, spec):
        assert isinstance(spec, Leading) and size == self.shape[0]
        return like(self.array().dec_rank(size, 0))

    def inc_rank(self, size, spec):
        assert isinstance(spec, Leading)
        return like(self.array().inc_rank(size, 0))

    def shard(self, mesh, manual_axes, check_vma, spec):
        return like(self.array().shard(mesh, manual_axes, check_vma, spec.to_lo()[0]))

    def unshard(self, mesh, check_vma, spec):
        return like(self.array().unshard(mesh, check_vma, spec.to_lo()[0]))

    def str_short(self, short_dtypes=False, mesh_axis_types=False):
        return f"centred{list(self.shape)}"


def like(aval):
    return CentredTy(aval.shape, aval.sharding)


hijax.register_hitype(Centred, lambda value: like(jax.typeof(value.deviations)))


class Conversion(hijax.HiPrim):
    def jvp(self, primals, tangents):
        return self(*primals), tangents[0]

    lin, linearized = hijax.linearize_from_jvp

    def vjp_fwd(self, nzs_in, x):
        return self(x), None

    def vjp_bwd_retval(self, _, g):
        return (g,)


class Centre(Conversion):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), like(aval), {}
        super().__init__()

    def expand(self, x):
        return Centred(x - x.mean(-1, keepdims=True), x.mean(-1))

    def batch(self, axis_data, args, dims):
        return centre(hijax.move_batch_axis(axis_data, *args, *dims)), Leading()


class Restore(Conversion):
    def __init__(self, ty):
        self.in_avals, self.out_aval, self.params = (ty,), ty.array(), {}
        super().__init__()

    def expand(self, value):
        return value.deviations + value.means[..., None]

    def batch(self, axis_data, args, dims):
        assert dims[0] in (None, Leading())
        return restore(*args), None if dims[0] is None else 0


def centre(x):
    return Centre(jax.typeof(x))(x)


def restore(value):
    return Restore(jax.typeof(value))(value)


def rows(*shape):
    return jnp.arange(float(np.prod(shape))).reshape(shape) ** 1.5


CASE = Case(
    "restore",
    restore,
    lambda key: (centre(jax.random.normal(key, (4, 3))),),
    lambda x: x,
    primitive=Restore,
    view=restore,
    shardings=(P("i"),),
    unsupported={"type_storage": "no plugin"},
    known_faults={"compositions": "scan batches a hi residual with an integer axis"}
    if not (0, 12) <= JAX < (0, 12, 2) and not jax.config.jax_remat3
    else {},
)


@parametrize_with_checks(CASE)
def test_conformance(case, check):
    check(case)


def test_jax_transformations_with_the_types_own_specs():
    x = rows(4, 2, 3)
    stack = jax.vmap(centre, out_axes=Leading())(x)
    np.testing.assert_allclose(jax.vmap(restore, Leading(), axis_size=4)(stack), x, rtol=1e-6)
    total, ys = jax.lax.scan(lambda c, v: (c + restore(v).sum(), v), 0.0, stack, length=4)
    np.testing.assert_allclose(total, x.sum(), rtol=1e-6)
    assert jax.typeof(ys) == jax.typeof(stack)


@pytest.mark.parametrize("shard_map", [jax.shard_map, hijax.shard_map])
def test_shard_map_with_the_types_own_spec(shard_map, hijax_mesh):
    x, spec = jax.device_put(rows(8, 3), P("i")), CentredP(P("i"))
    value = jax.jit(shard_map(centre, in_specs=P("i"), out_specs=spec))(x)
    assert value.means.sharding.spec == P("i")
    back = jax.jit(shard_map(restore, in_specs=spec, out_specs=P("i")))(value)
    np.testing.assert_allclose(back, x, rtol=1e-6)


def test_a_gradient_that_unrecorded_varying_axes_would_corrupt_is_refused(hijax_mesh):
    x = jax.device_put(rows(8, 3), P("i"))

    def gradient(check_vma):
        f = jax.shard_map(lambda x: restore(centre(x)), out_specs=P("i"), check_vma=check_vma)
        return jax.jit(jax.grad(lambda x: f(x).sum()))(x)

    np.testing.assert_array_equal(gradient(False), np.ones((8, 3)))
    with pytest.raises(TypeError, match="does not record its components' varying axes"):
        gradient(True)


def test_vmap_of_a_scan_that_closes_over_a_mapped_value():
    def f(value):
        return hijax.scan(lambda c, _: (c + restore(value), None), jnp.zeros(3), length=2)[0]

    np.testing.assert_allclose(hijax.vmap(f)(centre(rows(4, 3))), 2 * rows(4, 3), rtol=1e-6)


def test_only_the_leading_axis_can_be_mapped():
    value = centre(rows(2, 2, 3))
    np.testing.assert_allclose(hijax.vmap(restore, -3)(value), rows(2, 2, 3), rtol=1e-6)
    with pytest.raises(ValueError, match="no spec for that axis"):
        hijax.vmap(restore, 1)(value)


def test_a_type_with_integer_specs_takes_each_axis_that_it_has(monkeypatch):
    monkeypatch.setattr(CentredTy, "leading_axis_spec", lambda self: 0)
    ty = jax.typeof(Centred(jnp.ones((2, 3)), jnp.ones(2)))
    assert [ty.axis_spec(axis) for axis in (-2, -1, 0, 1)] == [0, 1, 0, 1]
    for axis in -3, 2:
        with pytest.raises((TypeError, ValueError), match="axis"):
            ty.axis_spec(axis)


def test_it_passes_through_materialize_and_lift():
    value = centre(rows(2, 3))
    assert hijax.materialize(value) is value
    assert hijax.lift(lambda v: v)(value) is value


def test_reading_a_component_of_a_tracer():
    with pytest.raises(
        AttributeError, match=r"Cannot read `.means` of a traced.*primitive's `expand`"
    ):
        jax.jit(lambda x: centre(x).means)(rows(2, 3))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap, hijax.jit])
def test_constructing_around_tracers_fails_at_first_use(transform):
    with pytest.raises(TypeError, match="A Centred was constructed around traced arrays"):
        transform(lambda x: restore(Centred(x, x.sum(-1))).sum())(rows(2, 3))


@pytest.mark.parametrize(
    ("method", "use"),
    [
        ("to_tangent_aval", lambda v: jax.grad(lambda v: restore(v).sum())(v)),
        ("dec_rank", lambda v: jax.vmap(restore, Leading(), axis_size=2)(v)),
        ("leading_axis_spec", lambda v: hijax.scan(lambda c, x: (c, None), 0, v)),
        ("lower_val", lambda v: jax.jit(lambda v: v)(v)),
    ],
)
def test_a_missing_type_method_is_named(method, use, monkeypatch):
    value = centre(rows(2, 5))
    monkeypatch.delattr(CentredTy, method)
    with pytest.raises(NotImplementedError, match=f"Define `{method}` on CentredTy"):
        use(value)


def test_two_packages_cannot_register_one_class():
    typeof = lambda value: like(jax.typeof(value.deviations))
    hijax.register_hitype(Centred, typeof)  # As when a notebook cell runs twice.
    rival = lambda value: typeof(value)
    rival.__module__ = "rival.types"
    with pytest.raises(hijax.PluginConflictError, match="test_long_form and rival.types"):
        hijax.register_hitype(Centred, rival)


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_gradient_inside_shard_map_is_summed_over_the_shards(made_inside, hijax_mesh):
    x = jax.device_put(rows(8, 3), P("i"))

    def body(w, value):
        value = centre(value) if made_inside else value
        return jax.grad(lambda w: (restore(value) * w[None]).sum())(w)

    f = hijax.shard_map(body, in_specs=(P(), P("i")), out_specs=P())
    found = f(jnp.ones(3), x if made_inside else centre(x))
    np.testing.assert_allclose(found, np.sum(np.asarray(x), 0), rtol=1e-5)


def test_shard_map_still_checks_that_a_result_is_replicated(hijax_mesh):
    value = centre(jax.device_put(rows(8, 3), P("i")))
    with pytest.raises(ValueError, match="require replication"):
        hijax.shard_map(restore, in_specs=P("i"), out_specs=P())(value)


def test_a_type_can_be_tried_outside_jit_before_it_can_be_lowered():
    @dataclasses.dataclass(frozen=True)
    class Note:
        pitch: float

    NoteTy = dataclasses.make_dataclass("NoteTy", [], bases=(hijax.HiType,), frozen=True)
    hijax.register_hitype(Note, lambda note: NoteTy())

    class Octave(hijax.HiPrim):
        def __init__(self):
            self.in_avals, self.out_aval, self.params = (NoteTy(),), NoteTy(), {}
            super().__init__()

        def expand(self, note):
            return Note(2 * note.pitch)

    assert Octave()(Note(220.0)) == Note(440.0)
    with pytest.raises(NotImplementedError, match="Lowering needs"):
        jax.jit(Octave())(Note(220.0))
