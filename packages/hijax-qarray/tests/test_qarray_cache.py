"""A quantized array as a KV cache."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from hijax_qarray import QArray, dequantize, from_codes, quantize, quantize_tree, to_codes

rng = np.random.default_rng(0)
OLD, NEW = (rng.standard_normal((3, 2, n, 32), np.float32) for n in (8, 2))


def by_ref(cache, new, at):
    ref = jax.new_ref(cache)
    ref[:, :, jax.ds(at, 2)] = new
    return ref[...]


def by_slice(cache, new, at):
    return lax.dynamic_update_slice_in_dim(cache, new, at, 2)


WRITES = [
    hijax.lift(by_slice, strict=True),
    lambda cache, new, at: cache.at[:, :, 5:7].set(new),
    lambda cache, new, at: cache.at[:, :, at + jnp.arange(2)].set(new),
    by_ref,
]


@pytest.mark.parametrize(
    ("format", "rounds", "is_dense"),
    [
        ("int8", False, False),
        ("int8", True, False),
        ("int8", True, True),
        ("uint3", True, True),
        ("mxfp4", True, True),
        ("nvfp4", True, True),
    ],
)
def test_a_write_keeps_the_type_and_the_other_entries(format, rounds, is_dense):
    cache = quantize(OLD, format, round_writes=rounds)
    block = quantize(NEW, format, round_writes=is_dense)
    wanted = np.array(dequantize(cache))
    wanted[:, :, 5:7] = dequantize(block)
    every = hijax.jit(lambda *args: [write(*args) for write in WRITES])
    for found in every(cache, NEW if is_dense else block, 5):
        assert jax.typeof(found) == jax.typeof(cache)
        np.testing.assert_array_equal(dequantize(found), wanted)


@pytest.mark.parametrize("write", [hijax.lift(by_slice), *WRITES])
def test_a_dense_write_is_refused_unless_rounding_was_asked_for(write):
    with pytest.raises(TypeError, match="round_writes=True"):
        write(quantize(OLD), NEW, 5)


def test_rows_that_were_looked_up_can_be_written_into():
    table, tokens = quantize(OLD[0, 0]), jnp.array([3, 1, 4])
    for f in (
        lambda table: table[tokens].at[1].set(NEW[0, 0, 0]),
        lambda table: lax.dynamic_update_slice(table[tokens], NEW[0, 0], (1, 0)),
    ):
        np.testing.assert_array_equal(hijax.lift(f)(table), f(dequantize(table)))


@pytest.mark.parametrize("rounds", [False, True])
def test_a_write_into_the_dense_array_is_exact(rounds):
    cache, write = quantize(OLD, round_writes=rounds), lambda q: by_slice(dequantize(q), NEW, 5)
    np.testing.assert_array_equal(hijax.jit(write)(cache)[:, :, 5:7], NEW)


def test_other_writes_that_cannot_stay_quantized_are_refused():
    cache, rounding = quantize(OLD), quantize(OLD, round_writes=True)
    with pytest.raises(TypeError, match="along axis 3 share"):
        rounding.at[..., jnp.array([1, 5])].set(0.5)
    with pytest.raises(TypeError, match="Read, combine and set"):
        rounding.at[1].add(1.0)
    with pytest.raises(TypeError, match="along axis 2 share"):
        join = hijax.lift(lambda cache: jnp.concatenate([cache, NEW], 2))
        join(quantize(OLD, axis=2, round_writes=True))
    with pytest.raises(TypeError, match="Quantize it in the same way"):
        hijax.lift(by_slice)(cache, quantize(NEW, "uint3"), 5)
    with pytest.raises(TypeError, match="Convert it"):
        by_ref(cache, quantize(NEW, "uint3"), 5)


@pytest.mark.parametrize("rounds", [False, True])
def test_reordering_cropping_and_appending_keep_every_bit(rounds):
    cache, block = quantize(OLD, round_writes=rounds), quantize(NEW)
    f = lambda cache, new: jnp.concatenate([cache[jnp.array([1, 1, 0])][:, :, :5], new], axis=2)
    found = hijax.lift(f, strict=not rounds)(cache, NEW if rounds else block)
    assert found.round_writes == rounds
    np.testing.assert_array_equal(found.qvalue, f(cache.qvalue, block.qvalue))
    np.testing.assert_array_equal(found.scale, f(cache.scale, block.scale))


@pytest.mark.parametrize("format", ["nf4", "uint3"])
def test_padding_makes_room(format):
    cache, grow = quantize(OLD, format), lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, 4), (0, 0)))
    found = hijax.jit(hijax.lift(grow, strict=True))(cache)
    assert isinstance(found, QArray) and (dequantize(found) == grow(dequantize(cache))).all()


def test_groups_along_time_are_written_whole_or_not_at_all():
    options = {"format": "int4", "axis": 2, "group_size": 2, "round_writes": True}
    cache, block = quantize(OLD, **options), quantize(NEW, **options)
    wanted = by_slice(dequantize(cache), dequantize(block), 4)
    for new in NEW, block:
        found = cache.at[:, :, 4:6].set(new)
        assert jax.typeof(found) == jax.typeof(cache) and (dequantize(found) == wanted).all()
    with pytest.raises(TypeError, match="write whole groups"):
        cache.at[:, :, 5:7].set(NEW)


def test_derivatives_pass_straight_through_a_rounded_write():
    cache, weights = quantize(OLD, round_writes=True), jnp.arange(32.0)
    loss = lambda cache, new, at: (by_slice(cache, new, at) @ weights).sum()
    slopes = lambda f: jax.vmap(jax.grad(f, (0, 1)), (None, None, 0))
    found = hijax.jit(slopes(hijax.lift(loss, strict=True)))(cache, NEW, jnp.array([0, 7]))
    for got, wanted in zip(found, slopes(loss)(OLD, NEW, jnp.array([0, 7]))):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    "write", [by_slice, lambda cache, new, at: cache.at[:, :, at].set(new[:, :, 0])]
)
def test_a_donated_cache_is_written_in_place_and_never_decoded_whole(write):
    shape = (1, 4, 4096, 64)
    codes, scale = np.zeros(shape, np.int8), np.ones(shape[:-1], np.float32)
    cache = from_codes(codes, scale, format="int8", blocks=(None,), round_writes=True)

    def attend(cache, new, at):
        cache = write(cache, new, at)
        weights = jax.nn.softmax(jnp.einsum("bhqd,bhtd->bhqt", new, cache))
        return cache, jnp.einsum("bhqt,bhtd->bhqd", weights, cache)

    def memory(f):
        step = hijax.jit(hijax.lift(f, strict=True), donate_argnums=0)
        return step.lower(cache, jnp.ones((1, 4, 1, 64)), 5).compile().memory_analysis()

    assert memory(write).alias_size_in_bytes == hijax.nbytes(cache)
    assert memory(write).temp_size_in_bytes < hijax.nbytes(cache) / 50
    assert memory(attend).temp_size_in_bytes < hijax.nbytes(cache)


def test_the_option_is_kept(tmp_path):
    cache = quantize_tree({"k": OLD}, select="k", axis=-1, round_writes=True)["k"]
    hijax.save(tmp_path / "cache.safetensors", {"k": cache})
    loaded = hijax.load(tmp_path / "cache.safetensors")["k"]
    for again in loaded, pickle.loads(pickle.dumps(cache)), from_codes(**to_codes(cache)._asdict()):
        assert isinstance(again, QArray) and again.round_writes
    assert str(jax.typeof(cache)) == "q8[3,2,8,32]{round_writes}"
    assert "round_writes" not in jax.typeof(quantize(OLD)).to_json()["static"]
