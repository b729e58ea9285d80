"""No device builds its part of a dense weight, whoever chooses the shardings."""

import re

import jax
import jax.numpy as jnp
import pytest

import hijax
from helpers import close, fused, normal, wide
from hijax_qarray import from_codes, matmul_q, quantize, to_codes

P = jax.P


def placed(value, *spec):
    mesh = jax.make_mesh((2, 2), ("i", "j"), (jax.sharding.AxisType.Auto,) * 2)
    return hijax.device_put(value, jax.NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize(
    ("weight", "rows"),
    [((None, ("i", "j")), ()), (("i", "j"), (None, "i")), ((None, "j"), ("i",))],
    ids=["columns", "both", "rows and columns"],
)
def test_a_product_on_auto_axes_needs_little_memory(weight, rows):
    q, x = quantize(normal(1024, 1024), "int4", axis=0, group_size=32), normal(6, 1024)
    args = placed(x, *rows), placed(q, *weight)
    compiled = fused(jnp.matmul).lower(*args).compile()
    close(compiled(*args), wide(x) @ wide(q))
    assert compiled.memory_analysis().temp_size_in_bytes < q.size * 4 / 4 / 4


def with_nested_scales(w):
    codes = to_codes(quantize(w, "int4", axis=0, group_size=16))
    scale = quantize(codes.scale, "int6", axis=0, group_size=4)
    return from_codes(codes.codes, scale, format="int4", blocks=(16, 1))


@pytest.mark.parametrize(
    "make",
    [
        with_nested_scales,
        lambda w: quantize(w, "int3", axis=1, group_size=24, symmetric=False),
        lambda w: quantize(w, "nf4", axis=None),
    ],
    ids=["nested", "zero points", "one scale"],
)
def test_a_product_and_its_gradient_on_auto_axes(make):
    q, x = make(normal(128, 96)), normal(4, 128)
    f = lambda x, w: jnp.sin(x @ w).sum()
    found = hijax.jit(jax.value_and_grad(hijax.lift(f)))(placed(x), placed(q, "i", "j"))
    for got, want in zip(found, jax.value_and_grad(f)(x, hijax.materialize(q))):
        close(got, want)
    close(matmul_q(placed(x), placed(q, "i", "j")), wide(x) @ wide(q))


def test_a_product_on_auto_axes_can_be_exported():
    x, q = placed(normal(2, 128)), placed(quantize(normal(128, 96), axis=0), None, "i")
    close(hijax.export.export(matmul_q)(x, q).call(x, q), wide(x) @ wide(q))


@pytest.mark.parametrize("options", [{"axis": 1, "group_size": 32}, {"axis": 0}], ids=str)
def test_a_lookup_in_a_sharded_table_moves_only_its_rows(options, hijax_mesh):
    table, tokens = quantize(normal(256, 128), "int4", **options), jnp.array([[3, 200], [64, 3]])
    args = hijax.device_put(table, P("i")), tokens
    compiled = fused(lambda w, at: w.at[at].get(out_sharding=P())).lower(*args).compile()
    close(compiled(*args), wide(table)[[[3, 200], [64, 3]], :])
    assert not re.search(r"all-gather|f32\[(64|128|256),128\]", compiled.as_text())
