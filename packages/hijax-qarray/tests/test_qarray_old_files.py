"""What version 0.1.0 stored, and the bits that it gave.

The files in data/ come from running this file with version 0.1.0 installed. Orbax's
commit_success.txt, which names a folder, is emptied afterwards.
"""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_qarray import QArray, dequantize, from_codes, matmul_q, quantize, to_codes

DATA = pathlib.Path(__file__).absolute().parent / "data"
# One of the arrays in 0.1.0-limits.safetensors whose codes overflow.
SATURATING = 1


def quantized():
    # Whole numbers, scrambled by a prime, so that the input is the same with every NumPy.
    x = jnp.float32((np.arange(7 * 9).reshape(7, 9) * 7919 % 257) - 120) / 16
    values = {name: quantize(x, name) for name in ("int8", "int4", "nf4", "fp8_e4m3", "fp8_e5m2")}
    return values | {
        "groups": quantize(x.astype(jnp.bfloat16), "int4", axis=0, group_size=4, symmetric=False),
        "blocks": quantize(x.astype(jnp.float16), "nf4", axis=(0, 1), group_size=4).T,
    }


def check(found):
    dense = hijax.load(DATA / "0.1.0.safetensors")["dense"]
    for name, q in quantized().items():
        assert jax.typeof(found[name]) == jax.typeof(q)
        np.testing.assert_array_equal(dequantize(found[name]), dense[name])
        if q.symmetric:  # The last bit of the other scales depends on the processor.
            np.testing.assert_array_equal(found[name].qvalue, q.qvalue)
            np.testing.assert_array_equal(found[name].affine, q.affine)


def test_a_file_opens_unchanged():
    check(hijax.load(DATA / "0.1.0.safetensors")["quantized"])


def test_an_orbax_checkpoint_opens_unchanged():
    import orbax.checkpoint as orbax

    like = hijax.to_arrays(quantized())
    check(hijax.from_arrays(orbax.StandardCheckpointer().restore(DATA / "0.1.0.orbax", like)))


def near_the_limit():
    """Arrays whose largest entries are their dtype's, quantized in the ways that can overshoot."""
    x = np.clip((np.arange(24 * 16).reshape(24, 16) * 7919 % 257 - 120) / 100, -1, 1)
    ways = [{"symmetric": False}, {"calibration": "mse"}]
    ways += [ways[0] | ways[1], ways[0] | {"key": jax.random.key(0)}]
    return [
        quantize(jnp.asarray(x * float(jnp.finfo(dtype).max), dtype), format, **options)
        for dtype in (jnp.float16, jnp.bfloat16, jnp.float32)
        for format in ("int8", "int4", "nf4", "fp8_e4m3", "fp8_e5m2")
        for options in ways
    ]


@pytest.mark.promotes
def test_entries_that_it_rounded_past_their_range_stay_finite():
    stored = hijax.load(DATA / "0.1.0-limits.safetensors")
    for q, dense in zip(stored["quantized"], stored["dense"]):
        assert jnp.isfinite(dense).all()
        np.testing.assert_array_equal(dequantize(q), dense)
    q, dense = stored["quantized"][4], np.float32(stored["dense"][4])
    assert ((7 - q.zero_point) * q.scale > 65520).any()
    np.testing.assert_array_equal(dequantize(-q), -dense)
    with hijax.use_kernels(False):
        np.testing.assert_allclose(matmul_q(q, jnp.eye(16)), dense, rtol=1e-3)


@pytest.mark.promotes
def test_only_arrays_that_need_it_saturate_and_they_stay_so(tmp_path):
    stored = hijax.load(DATA / "0.1.0-limits.safetensors")
    assert {q.saturates for q in stored["quantized"]} == {False, True}
    q, dense = stored["quantized"][SATURATING], stored["dense"][SATURATING]
    assert q.saturates and np.isinf(dequantize(q * 1.02)).any()
    hijax.save(tmp_path / "again.safetensors", q)
    entry = hijax.read_contents(DATA / "0.1.0-limits.safetensors").entries[
        f"quantized/{SATURATING}"
    ]
    unpickled = object.__new__(QArray)
    unpickled.__setstate__({k: v for k, v in q.__getstate__().items() if k != "saturates"})
    for again in hijax.load(tmp_path / "again.safetensors"), entry.read(), unpickled:
        np.testing.assert_array_equal(dequantize(again), dense)


def test_an_old_array_inside_another_value_saturates_too(tmp_path):
    from hijax_tuple import make_tup

    stored, path = hijax.load(DATA / "0.1.0-limits.safetensors"), tmp_path / "old.safetensors"
    plain = from_codes(**to_codes(stored["quantized"][SATURATING])._asdict())
    assert np.isinf(dequantize(plain)).any()
    hijax.save(path, make_tup(jnp.ones(2), plain))
    path.write_bytes(path.read_bytes().replace(b"revision", b"whatever"))
    np.testing.assert_array_equal(dequantize(hijax.load(path)[1]), stored["dense"][SATURATING])


def test_so_does_one_in_an_orbax_checkpoint_of_a_release(tmp_path):
    import orbax.checkpoint as orbax

    from hijax.orbax import Checkpointer

    stored = hijax.load(DATA / "0.1.0-limits.safetensors")
    tree = {"w": from_codes(**to_codes(stored["quantized"][SATURATING])._asdict())}
    with orbax.StandardCheckpointer() as old, Checkpointer() as new:
        old.save(tmp_path / "old", hijax.to_arrays(tree))
        new.save(tmp_path / "new", tree)
        old.wait_until_finished(), new.wait_until_finished()
        with pytest.warns(UserWarning, match="records no types"):
            found = new.restore(tmp_path / "old", tree)["w"]
        np.testing.assert_array_equal(dequantize(found), stored["dense"][SATURATING])
        assert np.isinf(dequantize(new.restore(tmp_path / "new", tree)["w"])).any()


def test_types_that_it_had_are_still_written_as_it_reads_them():
    names = ["format_name", "dtype", "symmetric", "trailing_blocks", "packed_axis", "padded"]
    for q in quantized().values():
        assert list(jax.typeof(q).to_json()["static"]) == names


def test_the_constructor_and_the_attributes():
    codes, scale, zero_point = np.uint8([[0x9F, 0x03]]), np.float32([[2, 4]]), [[1, -1]]
    q = QArray(codes, scale, zero_point, format="int4", blocks=(2,), packed_axis=1, padded=True)
    np.testing.assert_array_equal(dequantize(q), [[-4, -16, 16]])
    np.testing.assert_array_equal(q.affine, [[[2, 1], [4, -1]]])
    assert (q.format_name, q.symmetric, q.blocks, q.packed_axis) == ("int4", False, (1, 2), -1)
    assert q.padded is True and q.levels is None and q.zero_point.dtype == jnp.float32


if __name__ == "__main__":
    import orbax.checkpoint as orbax

    values = near_the_limit()
    stored = {"quantized": values, "dense": hijax.materialize(values)}
    hijax.save(DATA / "0.1.0-limits.safetensors", stored)
    values = quantized()
    dense = hijax.materialize(values)
    hijax.save(DATA / "0.1.0.safetensors", {"quantized": values, "dense": dense})
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(DATA / "0.1.0.orbax", hijax.to_arrays(values))
