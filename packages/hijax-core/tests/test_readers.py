"""`hijax_reader` and `read_contents`, with a format that is made up here."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import hijax
from hijax._cli import main
from hijax_qarray import quantize

WEIGHT = np.arange(64, dtype=np.float32).reshape(8, 8)


class Toy:
    def __init__(self):
        self.reads = []

    def entry(self, name, value, ty, label=""):
        return hijax.Entry(ty, 10, lambda: self.reads.append(name) or value, label)

    @hijax.hookimpl
    def hijax_reader(self, path):
        if path.endswith(".broken"):
            raise ValueError("its third tensor is missing.")
        if not path.endswith(".toy"):
            return None
        q = hijax.device_get(quantize(jnp.asarray(WEIGHT)))
        entries = {
            "w": self.entry("w", WEIGHT, jax.ShapeDtypeStruct((8, 8), np.float32)),
            "q": self.entry("q", q, jax.typeof(q), "Q8"),
        }
        return hijax.Contents("a toy", entries, {"words": ["a"] * 1000})


@pytest.fixture
def toy(plugin, tmp_path):
    plugin(reader := Toy(), "toy")
    reader.path = tmp_path / "model.toy"
    reader.path.write_text("toy")
    return reader


def test_a_plugins_format_loads_as_a_flat_dict_on_devices(toy):
    tree = hijax.load(toy.path)
    assert list(tree) == toy.reads == ["w", "q"]
    assert isinstance(tree["w"], jax.Array) and isinstance(tree["q"].qvalue, jax.Array)
    np.testing.assert_array_equal(tree["w"], WEIGHT)
    np.testing.assert_array_equal(tree["q"].qvalue, quantize(jnp.asarray(WEIGHT)).qvalue)


def test_like_shards_entries(toy):
    rows = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    like = dict.fromkeys("wq", jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=rows))
    tree = hijax.load(toy.path, like=like)
    for array in (tree["w"], tree["q"].qvalue, tree["q"].scale):
        assert array.addressable_shards[0].data.shape[0] == 2


@pytest.mark.parametrize(
    ("like", "message"),
    [({"w": WEIGHT}, r"`like` lacks \['q'\]"), ({"w": WEIGHT, "q": WEIGHT[:2]}, "at 'q' the file")],
)
def test_like_is_checked_before_anything_is_read(toy, like, message):
    with pytest.raises(ValueError, match=f"Cannot load .*model.toy: .*{message}"):
        hijax.load(toy.path, like=like)
    assert not toy.reads


def test_progress_shows_only_on_a_terminal(toy, capsys, monkeypatch):
    hijax.load(toy.path)
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    hijax.load(toy.path)
    assert "B/s" in capsys.readouterr().err


def test_a_readers_error_gains_the_path(toy):
    broken = toy.path.rename(toy.path.with_suffix(".broken"))
    with pytest.raises(ValueError, match=r"Cannot load .*model.broken: its third tensor"):
        hijax.load(broken)


def test_readers_are_not_asked_about_safetensors(toy):
    hijax.save(toy.path, [1])
    assert hijax.load(toy.path) == [1]


def test_inspect_lists_entries_and_metadata_without_reading(toy, capsys):
    assert main(["inspect", str(toy.path)]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "key value",
        "words ['a', 'a', 'a', 'a', 'a', 'a', ...]",
        "",
        "path type shape bytes",
        "w float32 [8, 8] 10",
        "q Q8 [8, 8] 10",
        "",
        "2 leaves, 20 bytes of data, in a toy.",
    ]
    assert not toy.reads


def test_well_known_formats_name_the_package_that_reads_them(tmp_path):
    # With 123 tensors, the ninth byte of a GGUF file is the brace that opens a safetensors header.
    (tmp_path / "a.gguf").write_bytes(b"GGUF\3\0\0\0{" + bytes(15))
    (tmp_path / "a.index.json").write_text("{}")
    code = (
        "from hijax._cli import main\nfor p in 'a.gguf', 'a.index.json', '.': main(['inspect', p])"
    )
    env = {**os.environ, "HIJAX_PLUGINS": ""}
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True)
    assert done.stderr.decode().count("needs the package 'hijax-hub'") == 3


def test_contents_of_safetensors(tmp_path):
    safetensors.numpy.save_file({"w": WEIGHT}, tmp_path / "plain", {"format": "pt"})
    found = hijax.read_contents(tmp_path / "plain")
    assert (found.metadata, found.entries["w"].nbytes) == ({"format": "pt"}, 256)
    assert found.entries["w"].type == jax.ShapeDtypeStruct((8, 8), np.float32)
    np.testing.assert_array_equal(found.entries["w"].read(), WEIGHT)
    loaded = hijax.load(found)["w"]
    assert isinstance(loaded, jax.Array) and np.array_equal(loaded, WEIGHT)


def test_contents_of_a_checkpoint_until_it_is_replaced(tmp_path):
    q = quantize(jnp.asarray(WEIGHT))
    hijax.save(tmp_path / "file", {"a": {"q": q}, "a/q": WEIGHT, "n": 3})
    value, array = hijax.read_contents(tmp_path / "file").entries.values()
    assert value.type == jax.typeof(q)
    np.testing.assert_array_equal(hijax.materialize(value.read()), hijax.materialize(q))
    np.testing.assert_array_equal(array.read(), WEIGHT)
    hijax.save(tmp_path / "file", {"other": WEIGHT})
    with pytest.raises(ValueError, match="Cannot load .*file: it changed before"):
        array.read()
