"""Saving when things go wrong, and loading files that are damaged or hostile."""

import errno
import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_qarray import quantize

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or sets resource limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def test_swapped_arguments(path):
    with pytest.raises(TypeError, match=r"hijax.save\(path, tree\).* type dict"):
        hijax.save({"w": jnp.ones(2)}, path)
    assert not path.exists()


def python(code, path):
    return [sys.executable, "-c", "import sys; path = sys.argv[1]\n" + textwrap.dedent(code), path]


def write(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_tree(path, tree, dtype="U8"):
    """A file with one tensor of 4 bytes, named "t"."""
    metadata = {"hijax": f'{{"version": 1, "tree": {tree}}}'}
    tensor = {"dtype": dtype, "shape": [4], "data_offsets": [0, 4]}
    write(path, {"__metadata__": metadata, "t": tensor}, b"abcd")


def edit(path, old, new):
    """Change the text of a file's hijax metadata."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    assert old in header["__metadata__"]["hijax"]
    header["__metadata__"]["hijax"] = header["__metadata__"]["hijax"].replace(old, new)
    write(path, header, content[end:])


@linux
def test_a_kill_during_a_save_leaves_the_earlier_file(path):
    hijax.save(path, {"step": 1})
    code = "import hijax, numpy; hijax.save(path, numpy.zeros(2**30, 'uint8'))"
    with subprocess.Popen(python(code, path)) as child:
        try:
            written = lambda: sum(f.stat().st_blocks for f in path.parent.glob(".hijax-*/*"))
            while child.poll() is None and not written():
                time.sleep(0.002)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    assert hijax.load(path) == {"step": 1}
    hijax.save(path, {"step": 2})
    assert hijax.load(path) == {"step": 2}


@linux
def test_running_out_of_room_leaves_the_earlier_file_and_nothing_else(path):
    hijax.save(path, {"step": 1})
    code = """
        import hijax, numpy, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            hijax.save(path, numpy.ones(10_000))
        except OSError as error:
            print(error)
    """
    printed = subprocess.check_output(python(code, path), text=True)
    assert printed.startswith(f"[Errno {errno.EFBIG}] File too large, so nothing was saved")
    assert str(path) in printed
    assert hijax.load(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_that_shows_only_on_sync(path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    hijax.save(path, {"step": 1})
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space left on device, so nothing was saved"):
        hijax.save(path, {"step": 2})
    assert hijax.load(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]


@linux
def test_peak_memory_is_near_the_size_of_the_data(path):
    hijax.save(path, [np.ones(2**25, np.float32), jnp.ones(2**25)])
    code = """
        import hijax, jax, re
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 2**18
        jax.device_put(0.0)
        start = peak()
        tree = hijax.load(path)
        loaded = peak()
        hijax.save(path, tree)
        print(loaded - start, peak() - loaded)
    """
    loading, saving = map(float, subprocess.check_output(python(code, path)).split())
    assert 0.8 < loading < 1.15
    assert saving < 0.15


@linux
def test_saving_keeps_links_and_permissions(path):
    umask = os.umask(0o027)
    try:
        hijax.save(path, 1)
    finally:
        os.umask(umask)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o604)
    (link := path.with_name("latest")).symlink_to(path)
    hijax.save(link, 2)
    assert (link.is_symlink(), hijax.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o604)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/x'"):
        hijax.save(tmp_path / "absent" / "x", 1)
    with pytest.raises(FileNotFoundError, match="absent"):
        hijax.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="not a regular file"):
        hijax.save(tmp_path, 1)
    with pytest.raises(ValueError, match="not a regular file"):
        hijax.load(tmp_path)


def test_loaded_arrays_do_not_depend_on_the_file(path):
    hijax.save(path, jnp.ones(4096))
    loaded = hijax.load(path)
    path.write_bytes(b"")
    assert loaded.sum() == 4096


def test_every_truncation_is_reported(path):
    hijax.save(path, {"w": jnp.ones(4)})
    content = path.read_bytes()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="Cannot load .*tree.safetensors: .*truncated"):
            hijax.load(path)


def test_random_damage_is_a_value_error_or_harmless(path):
    hijax.save(path, {"w": quantize(jnp.ones((2, 6)), "int4", group_size=2), 1: (jnp.int4(1), 1j)})
    content, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(600):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.choice(list(b'0129-e.[]{}",a'))
        path.write_bytes(damaged)
        try:
            hijax.load(path)
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {path}: ")
            refused += 1
    assert refused > 400


def test_a_pickle_is_not_unpickled(path):
    path.write_bytes(b"cos\nmkdir\n(V" + os.fsencode(path.with_name("ran")) + b"\ntR.")
    with pytest.raises(ValueError, match="not a safetensors file"):
        hijax.load(path)
    assert not path.with_name("ran").exists()


@pytest.mark.parametrize("name", ["bait/Type", "bait.Type", "bait:Type", "bait"])
def test_a_module_that_the_file_names_is_not_imported(path, monkeypatch, name):
    path.with_name("bait.py").write_text("Type = int")
    monkeypatch.syspath_prepend(path.parent)
    hijax.save(path, quantize(jnp.ones((2, 2))))
    edit(path, "hijax-qarray/QArray", name)
    with pytest.raises(ValueError, match=f"the root has the type '{name}'"):
        hijax.load(path)
    assert "bait" not in sys.modules


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hijax-qarray/", "acme-sparse/", "needs the package 'acme-sparse'. Install it from where"),
        ("/QArray", "/QFuture", r"plugin 'qarray' \(hijax-qarray .*\) does not have. Upgrade"),
        ('"version":1', '"version":2', "format version 2.*up to version 1. Upgrade hijax-core"),
        ('"version":1', '"version":"1"', "is not a version and a tree"),
        ('{"version"', "{version", "it is not JSON"),
        ('"shape":[2,3]}', '"shape":[2,4000000000000]}', r"'w' do not fit.*they are int8\[2, 3\]"),
        ('"shape":[2,3]}', '"shape":[-2,3]}', r"\[-2, 3\] is not a shape"),
        ('"dtype":"int8"', '"dtype":"object"', "has no dtype 'object'"),
        (
            '"format_name","int8"',
            '"format_name","int9"',
            "do not make a hijax-qarray/QArray.*Unknown format",
        ),
        ('"static"', '"other"', "do not make a hijax-qarray/QArray .KeyError"),
        ('"w/affine"', '"w/qvalue"', "'w/qvalue' is not a tensor of this file, or is used twice"),
    ],
)
def test_metadata_that_does_not_fit(path, old, new, message):
    hijax.save(path, {"w": quantize(jnp.ones((2, 3)))})
    edit(path, old, new)
    with pytest.raises(ValueError, match=message):
        hijax.load(path)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        pytest.param("[" * 66 + "]" * 66, "more than 64 levels deep", id="deep"),
        pytest.param("[" * 10**6 + "]" * 10**6, "more than 64 levels deep", id="deeper"),
        ("null", "does not mention the tensor 't'"),
        ('{"pickle": "t"}', "is not a node"),
        ('{"float": "00"}', "is not a node"),
        ('{"bytes": "zz"}', "is not hexadecimal"),
        ('{"dict": [[1]]}', "is not a key and a value"),
        ('{"dict": [[[], 1]]}', "is not a new key"),
        ('{"dict": [[1, 1], [1, 2]]}', "is not a new key"),
        ('{"array": {"tensor": ["t"]}}', "is not an array"),
        ('{"array": {"tensor": "t", "form": "torch"}}', "'torch' is not one of"),
        ('{"array": {"tensor": "t", "dtype": "O"}}', "has no dtype 'O'"),
        ('{"array": {"tensor": "t", "dtype": "key<os.system>"}}', "has no dtype"),
        ('{"array": {"tensor": "t", "dtype": "complex128"}}', "cannot hold an array of complex128"),
    ],
)
def test_malformed_trees(path, tree, message):
    write_tree(path, tree)
    with pytest.raises(ValueError, match=message):
        hijax.load(path)


def test_booleans_are_zero_or_one(path):
    write_tree(path, '{"array": {"tensor": "t"}}', "BOOL")
    with pytest.raises(ValueError, match="a byte other than 0 and 1"):
        hijax.load(path)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ({"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}, "truncated or damaged"),
        ({"dtype": "F32", "shape": [4], "data_offsets": [0, 4]}, "truncated or damaged"),
        ({"dtype": "F4", "shape": [8], "data_offsets": [0, 4]}, "'t' has the packed dtype F4"),
        (["U8", [4], [0, 4]], "entry for 't' is not a JSON object"),
    ],
)
def test_tensors_that_cannot_be_read(path, tensor, message):
    write(path, {"t": tensor}, b"abcd")
    with pytest.raises(ValueError, match=message):
        hijax.load(path)


def test_save_and_load_have_the_same_size_limit(path):
    with pytest.raises(ValueError, match="the limit is 32 MiB. Keep bulk data in arrays"):
        hijax.save(path, "x" * 2**25)
    assert not list(path.parent.iterdir())
    write(path, {"__metadata__": {"hijax": "x" * 2**25}})
    with pytest.raises(ValueError, match="the limit is 32 MiB"):
        hijax.load(path)
