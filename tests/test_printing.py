"""How types and values print."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_hub import Codebook
from hijax_qarray import from_codes, quantize
from hijax_rank1 import LoRA, LowRank, Rank1
from hijax_sparse import sparse
from hijax_tuple import make_tup

X = np.ones((32, 32), np.float32)
DTYPES = jnp.float32, jnp.bfloat16


@hijax.hitype("... n")
class Rows:
    entries: jax.Array = hijax.component("... k n")
    counts: jax.Array = hijax.component("... n")
    label: object = None


def type_of(make):
    return jax.make_jaxpr(make)().out_avals[0]


def quantized():
    for format, axis, symmetric in itertools.product(
        ["int8", "int4"], [0, 1, (0, 1)], [True, False]
    ):
        yield lambda f=format, a=axis, s=symmetric: quantize(X, f, axis=a, symmetric=s)
    for axis, size in itertools.product([0, 1], [8, 16]):
        yield lambda a=axis, n=size: quantize(X, "int4", axis=a, group_size=n)
    codes, scales = np.ones((32, 32), np.int8), np.ones((32, 4), np.float32)
    for axis in (0, 1):
        yield lambda a=axis: from_codes(codes, scales, format="int4", blocks=(1, 8), packed_axis=a)
        yield lambda a=axis: from_codes(
            codes, quantize(scales, axis=a), format="int4", blocks=(1, 8)
        )
    for levels in [(0.0, 1.0, 2.0, 3.0), (0.0, 1.0, 2.0, 4.0)]:
        yield lambda t=levels: from_codes(codes, scales, format="table", blocks=(1, 8), levels=t)


def others():
    for dtype, rank in itertools.product(DTYPES, [1, 2]):
        left, right = np.ones((32, rank), dtype), np.ones((rank, 32), dtype)
        yield from (Rank1(left[:, 0], right[0]), LowRank(left, right))
        yield from (LoRA(X.astype(d), left, right, s) for d in DTYPES for s in (1.0, 2.0))
        yield sparse(np.tri(32, k=rank, dtype=np.float32).astype(dtype))
        yield make_tup(left, LowRank(left, right))
        for counts, label in itertools.product([np.int8, np.int32, *DTYPES], [None, 1, 1.0, "1"]):
            yield Rows(right, np.ones(32, counts), label)


def test_different_types_print_differently():
    printed = collections.defaultdict(set)
    for ty in [*map(type_of, quantized()), *map(jax.typeof, others())]:
        printed[ty.str_short()].add(ty)
    assert len(printed) > 90
    assert not [text for text, types in printed.items() if len(types) > 1]


def test_a_type_prints_only_what_is_unusual():
    assert str(jax.typeof(Rows(X[:2], X[0]))) == "Rows[32]{k=2}"
    unusual = Rows(X[:2].astype(jnp.bfloat16), np.ones(32, np.int8), "a")
    assert str(jax.typeof(unusual)) == "Rows[32]{bfloat16,k=2,counts=int8,label='a'}"


@pytest.mark.parametrize("cond", [jax.lax.cond, hijax.cond])
def test_branches_that_differ_name_both_types(cond):
    rows, columns = quantize(X), quantize(X, axis=0)
    with pytest.raises(TypeError, match=r"q8\[32,32\] but .* q8\[32,32\]\{axis=0\}") as raised:
        cond(True, lambda: rows, lambda: columns)
    assert "hijax._" not in str(raised.value)


@pytest.mark.parametrize(
    ("make", "text", "size"),
    [
        (lambda: quantize(X), "QArray(q8[32,32]", 32 * 32 + 32 * 4),
        (lambda: LowRank(X[:, :2], X[:2]), "LowRank(lr[32,32]{rank=2})", 2 * 64 * 4),
        (lambda: sparse(np.eye(3, dtype="f")), "SparseMatrix(sparse[3,3]{capacity=3})", 9 * 4),
        (lambda: make_tup(X, X[0]), "HiTup(Tup{float32[32,32],float32[32]})", 33 * 32 * 4),
    ],
)
def test_a_value_has_one_line_and_a_size(make, text, size):
    value = make()
    assert repr(value).startswith(text) and "\n" not in repr(value)
    assert value.nbytes == size == jax.jit(lambda x: x.nbytes)(value)


@pytest.mark.parametrize(
    ("dtype", "name"), [("float32", "iq2_xxs"), ("float16", "iq2_xxs<float16>")]
)
def test_a_codebook_shows_a_dtype_that_is_not_the_usual_one(dtype, name):
    codes = jnp.zeros((2, 32), jnp.uint8)
    assert str(jax.typeof(Codebook(codes, codes, jnp.ones((2, 8)), dtype))).startswith(
        f"{name}[2,256]"
    )
