"""What each release stored of the bundled types, and the arrays that those values stood for.

To add a release, name it in RELEASES and run this file. The files in data/ never change.
"""

import pathlib
import tempfile
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import host_normal, normal
from hijax_hub import Arranged, Codebook, Permuted, Scaled
from hijax_masked import masked
from hijax_qarray import Transformed, from_codes, quantize
from hijax_rank1 import LowRank, lora, outer
from hijax_rank1._parts import Shifted
from hijax_sparse import from_coo
from hijax_tuple import HiTup, make_tup

DATA = pathlib.Path(__file__).absolute().parent / "data"
RELEASES = ["0.1.1", "0.2.0"]


def examples():
    """A value for each type, and for each way in which a `QArray` lays out its components."""
    w = normal(2, 32)
    formats = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)]
    formats += ["nf4", "iq4_nl", "fp4", "fp8_e4m3", "fp8_e5m2", "mxfp4", "mxfp8", "nvfp4"]
    q = quantize(w, "int4", group_size=8, scale_dtype="float16")
    codes, scales = np.arange(64).reshape(2, 32) % 13, normal(2, 4)
    coded = lambda scale, **options: from_codes(codes, scale, blocks=(1, 8), **options)
    left, right = normal(2, 3), normal(3, 32)
    return {name: quantize(w, name) for name in formats} | {
        "padded": quantize(w[:, :13].astype("bfloat16"), "int3", group_size=4, symmetric=False).T,
        "settings": quantize(w, "int4", group_size=32, activations="int8", round_writes=True),
        "table": coded(scales, format="table", levels=np.sort(host_normal(16))),
        "zero points": coded(scales, format="uint4", zero_point=np.uint8(codes[:, :4])),
        "flat scales": coded(quantize(scales.ravel(), group_size=4), format="nf4"),
        "two levels": coded(quantize(scales), format="uint4", offset=quantize(scales**2, "uint6")),
        "transformed": Transformed(q, jnp.arange(32, dtype="int8"), jnp.array(True), "oi", -1, 8),
        "permuted": Permuted(q, jnp.arange(32) * 5 % 32),
        "scaled": Scaled(q, w[0], -1),
        "arranged": Arranged(q, (4, 2, 8), (0, 2)),
        "codebook": Codebook(*jnp.uint8([codes * 19, codes * 7]), normal(2, 8)),
        "rank1": outer(left[0], w[0]),
        "low rank": LowRank(left, right),
        "shifted": Shifted(left[:, 0], left, right[:, :2]),
        "lora": lora(q, left, right, scale=0.25),
        "sparse": from_coo([2, 0, 2, 1], [1, 3, 1, 0], w[0, :4], (3, 4)),
        "masked": masked(w, codes < 4),
        "tuple": make_tup(make_tup(q, jnp.arange(3)), w),
    }


def dense(value):
    return list(map(dense, value.elts)) if isinstance(value, HiTup) else hijax.materialize(value)


def check(values, stored):
    assert values.keys() == stored["dense"].keys()
    for name, value in values.items():
        pair = dense(value), stored["dense"][name]
        for found, wanted in zip(*map(jax.tree.leaves, pair), strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
            # Processors differ in the last bits of a sum of products.
            np.testing.assert_allclose(
                np.float64(found), np.float64(wanted), rtol=1e-5, atol=1e-5, err_msg=name
            )
    assert values["settings"].activations == "int8" and values["settings"].round_writes


@pytest.mark.parametrize("release", RELEASES)
def test_a_file_opens_unchanged(release):
    stored = hijax.load(DATA / f"{release}.safetensors")
    check(stored["values"], stored)


@pytest.mark.parametrize("release", RELEASES)
def test_an_orbax_checkpoint_opens_unchanged(release, tmp_path):
    from hijax.orbax import Checkpointer

    stored = hijax.load(DATA / f"{release}.safetensors")
    with zipfile.ZipFile(DATA / f"{release}.orbax.zip") as archive:
        archive.extractall(tmp_path)
    check(Checkpointer().restore(tmp_path, jax.tree.map(jax.typeof, stored["values"])), stored)


def test_every_bundled_type_is_in_the_newest_file():
    content = (DATA / f"{RELEASES[-1]}.safetensors").read_bytes()
    names = [name for _, types in hijax.call_hook("hijax_types") for name in types]
    bundled = [name for name in names if name.startswith("hijax-")]
    assert bundled and not [name for name in bundled if name.encode() not in content]


if __name__ == "__main__":
    from hijax.orbax import Checkpointer

    values = examples()
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(DATA / f"{RELEASES[-1]}.orbax.zip", "x", zipfile.ZIP_DEFLATED) as archive,
    ):
        with Checkpointer() as checkpointer:
            checkpointer.save(root := pathlib.Path(folder, "checkpoint"), values)
        (root / "commit_success.txt").write_text("")  # It names the folder.
        for path in filter(pathlib.Path.is_file, sorted(root.rglob("*"))):
            archive.write(path, path.relative_to(root))
    arrays = {name: dense(value) for name, value in values.items()}
    hijax.save(DATA / f"{RELEASES[-1]}.safetensors", {"values": values, "dense": arrays})
