"""The `hijax-qarray` command."""

import os
import shlex
import sys
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import hijax
from hijax_qarray import QArray, quantize

main = metadata.distribution("hijax-qarray").entry_points["hijax-qarray"].load()

W = np.random.default_rng(0).normal(size=(70, 6)).astype(np.float32)
TENSORS = {
    "h.0.weight": W,
    "h.1.weight": W.astype(jnp.bfloat16),
    "h.bias": W[0],
    "h.ids": np.array([[2**40, 1]]),
    "h.small": W.astype(jnp.float8_e4m3fn),
    "embedding": W + 1,
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file(TENSORS, "in")

    def run(arguments):
        try:
            status = main(shlex.split(arguments))
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return status, [" ".join(line.split()) for line in out.splitlines()], err.splitlines()

    return run


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--axis -2", dict(axis=-2)),
        ("--format int4 --group-size 32 --axis -2", dict(format="int4", group_size=32, axis=-2)),
        ("--format nf4 --axis -2,-1 --group-size 4", dict(format="nf4", axis=(0, 1), group_size=4)),
        ("--format fp8_e4m3 --axis none", dict(format="fp8_e4m3", axis=None)),
        (
            "--axis 0 --format int5 --scale-dtype float16 --calibration signed",
            dict(axis=0, format="int5", scale_dtype="float16", calibration="signed"),
        ),
        ("--axis 0 --format nvfp4", dict(axis=0, format="nvfp4")),
        ("--axis 0 --asymmetric", dict(axis=0, symmetric=False)),
        (
            "--axis 0 --format int4 --calibration mse",
            dict(axis=0, format="int4", calibration="mse"),
        ),
    ],
)
def test_flags_reach_quantize(run, flags, options):
    assert run(f"in out --select 0.weight {flags}")[0] == 0
    found, expected = hijax.load("out")["h.0.weight"], quantize(W, **options)
    assert jax.typeof(found) == jax.typeof(expected)
    np.testing.assert_array_equal(hijax.materialize(found), hijax.materialize(expected))


def test_the_other_tensors_are_copied_and_the_table_is_right(run):
    status, out, err = run("in out --select ^h --axis 0")
    assert (status, err) == (0, [])
    tree = hijax.load("out")
    assert tree.keys() == TENSORS.keys()
    assert isinstance(tree["h.1.weight"], QArray) and tree["h.1.weight"].dtype == jnp.bfloat16
    assert isinstance(tree["embedding"], jax.Array)
    for name in ("h.bias", "h.ids", "h.small", "embedding"):
        assert tree[name].dtype == TENSORS[name].dtype
        assert np.asarray(tree[name]).tobytes() == TENSORS[name].tobytes()
    error = np.linalg.norm(hijax.materialize(tree["h.0.weight"]) - W) / np.linalg.norm(W)
    assert out[1] == f"h.0.weight q8[70,6]{{axis=0}} {error:.2%} 1,680 444"
    assert out[4:] == [
        "Copied h.bias unchanged: it has fewer than two axes.",
        "Copied h.ids unchanged: its dtype is I64.",
        "Copied h.small unchanged: its dtype is F8_E4M3.",
        "Wrote out: 2 of 6 tensors quantized, 4,660 -> 3,028 bytes (65.0%).",
    ]


def test_zero_empty_and_non_finite_tensors(run):
    hijax.save("odd", {"a": {"zero": 0 * W, "empty": W[:0], "nan": W * np.nan}, "step": 3})
    status, out, _ = run("odd out --select a/ --axis 1")
    assert status == 0
    assert [line.split()[2] for line in out[1:4]] == ["0.00%", "nan%", "0.00%"]
    assert "without its other leaves" in out[5]
    assert out[6].startswith("Warning: a/nan holds NaN or infinity")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in out --select kernel --axis 0", "matches none of the 6 tensors, such as ['embedding',"),
        ("in out --select bias --axis 0", "matches only tensors such as ['h.bias']"),
        ("in out --select ( --axis 0", "is not a regular expression"),
        ("in out --select h --axis 2", "Cannot quantize h.0.weight, of shape [70, 6]: axis=2"),
        ("in out --select h --axis 0 --group-size 0", "must be a positive integer"),
        ("in out --select h --axis none --group-size 4", "With group_size, name the axis"),
        ("in out --select h --axis rows", "'rows' is not an integer"),
        ("in out --select h --axis 0 --format int9", "nf4"),
        ("in out", "required: --select, --axis"),
        ("in ./in --select h --axis 0", "OUT is the same file as IN"),
        ("in link --select h --axis 0", "OUT is the same file as IN"),
        ("in . --select h --axis 0", ". is a folder"),
        ("in absent/out --select h --axis 0", "The folder absent does not exist"),
        ("absent out --select h --axis 0", "absent is not a file"),
        ("text out --select h --axis 0", "text: it is not a safetensors file"),
        ("quantized out --select h --axis 0", "quantized is already quantized"),
        (". in --select h --axis 0", "in may be a part of ."),
    ],
)
def test_mistakes_take_one_line_and_write_nothing(run, tmp_path, arguments, message):
    os.link("in", "link")
    (tmp_path / "text").write_text("plain text")
    hijax.save("quantized", {"h": quantize(W)})
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    status, out, (line,) = run(arguments)
    assert status != 0 and not out
    assert line.startswith("hijax-qarray: ") and message in line
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_every_dtype_and_value_is_carried_over(run):
    others = {
        "loss": np.array(0.1),
        "wide": np.float64(W) / 3,
        "mask": W > 0,
        "count": np.array(2**63, np.uint64),
        "phase": np.complex64(W),
        "done": quantize(W, "int4"),
    }
    hijax.save("mixed", {"weight": np.float64(W), "key": jax.random.key(7), **others})
    assert run("mixed out --select weight|done|key|mask --axis 0")[0] == 0
    tree = hijax.load("out")
    assert isinstance(tree["weight"], QArray) and isinstance(tree["done"], QArray)
    assert tree["key"] == jax.random.key(7)
    for name, value in others.items():
        assert tree[name].dtype == value.dtype
        np.testing.assert_array_equal(*hijax.materialize([tree[name], value]))


def test_the_scales_of_other_tensors_are_left_alone(run):
    scales = dict.fromkeys(["a.weight_scale", "a.weight_scale_inv", "b.scales", "b.biases"], W)
    codes = {"a.weight": W.astype(jnp.float8_e4m3fn), "b.weight": np.uint32(abs(W))}
    safetensors.numpy.save_file(scales | codes | {"c.weight": W, "c.scale": W}, "partly")
    status, out, _ = run("partly out --select . --axis 0")
    assert status == 0
    assert "Copied a.weight_scale unchanged: it holds the scales of another tensor." in out
    tree = hijax.load("out")
    assert {name for name in tree if isinstance(tree[name], QArray)} == {"c.weight", "c.scale"}


def test_a_closed_pipe_ends_it_quietly(run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert run("in out --select weight --axis 0") == (0, [], [])
    assert isinstance(hijax.load("out")["h.0.weight"], QArray)


def test_a_budget_is_met_and_beats_the_format_of_that_size(run):
    random = np.random.default_rng(0)
    tensors = {name: random.normal(size=(16, 512)).astype(np.float32) for name in "ab"}
    safetensors.numpy.save_file(tensors | {"bias": W[0]}, "in")
    assert run("in out --select ^[ab]$ --axis -1 --bits 4.7")[0] == 0
    found = hijax.load("out")
    assert 4.5 < 8 * hijax.nbytes([found["a"], found["b"]]) / (2 * 16 * 512) <= 4.7
    error = lambda get: sum(np.square(get(n).materialize() - w).sum() for n, w in tensors.items())
    plain = lambda name: quantize(tensors[name], "int4", group_size=32, calibration="signed")
    assert error(found.get) < 0.7 * error(plain)
    assert run(f"in out --select ^[ab]$ --axis -1 --size {hijax.nbytes(found) / 1e6}")[0] == 0
    assert hijax.nbytes(hijax.load("out")) == hijax.nbytes(found)
    status, _, [message] = run("in out --select ^[ab]$ --axis -1 --bits 2")
    assert status == 1 and "The least is bits=2.157" in message
