"""`hijax info` and `hijax inspect`."""

import collections
import json
import os
import subprocess
import sys
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import hijax
from hijax_qarray import quantize
from hijax_tuple import make_tup

main = metadata.distribution("hijax-core").entry_points["hijax"].load()


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


class Handwritten(hijax.HiPrim):
    def jvp(self, primals, tangents):
        return self(*primals), tangents[0]

    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_jvp


@hijax.primitive(linear=0)
def doubled(x):
    return 2 * x


class Demo:
    @hijax.hookimpl
    def hijax_primitives(self):
        return [Handwritten, doubled, len]

    @hijax.hookimpl
    def hijax_rule(self, primitive, transformation):
        if isinstance(primitive, Handwritten) and transformation == "batch":
            return len
        if isinstance(primitive, Handwritten) and transformation == "transpose":
            return len if primitive.in_avals[0].ndim else None
        if isinstance(primitive, doubled) and transformation == "batch":
            raise RuntimeError("a bug")

    @hijax.hookimpl
    def hijax_kernel(self):
        return None


@pytest.fixture
def demo():
    hijax.register_plugin(Demo(), "demo")
    yield
    hijax.unregister_plugin("demo")


def test_info_as_json(demo, capsys):
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["jax"] == metadata.version("jax")
    assert report["backend"]["devices"] == jax.device_count()
    assert {ty["name"]: ty["plugin"] for ty in report["types"]}["hijax-qarray/QArray"] == "qarray"
    assert "demo" in report["kernels"]
    rules = {primitive["name"]: primitive["rules"] for primitive in report["primitives"]}
    assert rules["Handwritten"] == {
        "jvp": "own",
        "vjp": "derived",
        "linearize": "missing",
        "batch": "plugin demo",
        "transpose": "depends on the arguments",
    }
    raised, listed = report["problems"]
    assert "RuntimeError('a bug')" in raised and "hijax plugin 'demo'" in raised
    assert "neither a HiPrim subclass nor a @primitive function" in listed


def test_info_as_tables(demo, capsys):
    assert main(["info"]) == 0
    printed = lines(capsys.readouterr().out)
    assert f"qarray hijax-qarray {metadata.version('hijax-qarray')} loaded" in printed
    assert "name plugin jvp vjp linearize batch transpose" in printed
    assert "doubled demo derived derived derived error derived" in printed
    assert any(line.startswith("Kernels: supplied by") and "demo" in line for line in printed)


def test_inspect_needs_no_plugin(tmp_path):
    q = quantize(jnp.ones((4, 64)), "int4", group_size=32)
    model = collections.OrderedDict(w=q, b=jnp.ones(300), act=jax.nn.relu)
    hijax.save(tmp_path / "file", {"m": model, "t": make_tup(quantize(jnp.ones((1, 2)))), "n": 3})
    command = [sys.executable, "-m", "hijax", "inspect", tmp_path / "file"]
    printed = subprocess.check_output(command, env={**os.environ, "HIJAX_PLUGINS": ""}, text=True)
    assert lines(printed) == [
        "path type shape bytes",
        "m/w qint4{groups=1x32} [4, 64] 160",
        "m/b float32 [300] 1,200",
        "m/act custom_jvp (not stored)",
        "t Tup{q8[1,2]} 6",
        "n int 3",
        "",
        "5 leaves, 1,366 bytes of data, in a hijax checkpoint.",
        "Loading it needs plugins with the types hijax-qarray/QArray, hijax-tuple/HiTup.",
    ]


def test_inspect_a_plain_file_and_escape_its_names(tmp_path, capsys):
    safetensors.numpy.save_file({"a\x1b[2J\n": np.ones((2, 3), np.int8)}, tmp_path / "file")
    assert main(["inspect", str(tmp_path / "file")]) == 0
    assert lines(capsys.readouterr().out)[1:] == [
        r"a\x1b[2J\n int8 [2, 3] 6",
        "",
        "1 leaf, 6 bytes of data, in plain safetensors.",
    ]


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"plain text", "not a safetensors file")]
)
def test_inspect_fails_in_one_line(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "file").write_bytes(content)
    assert main(["inspect", str(tmp_path / "file")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("hijax: ") and message in line


def test_info_asks_no_transpose_of_a_primitive_that_needs_none(capsys):
    assert main(["info"]) == 0
    (row,) = (line for line in lines(capsys.readouterr().out) if line.startswith("quantize "))
    assert row.endswith(" optional") and "missing" not in row


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.split() == ["hijax", hijax.__version__]
    assert hijax.__version__ == metadata.version("hijax-core")
