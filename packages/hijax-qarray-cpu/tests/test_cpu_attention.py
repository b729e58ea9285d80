"""`lift` gives attention to one kernel, however it is written, and leaves alone what is not attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
import hijax.export
from hijax_qarray import quantize
from hijax_qarray_cpu import _library

pytestmark = pytest.mark.promotes

KV, GROUP = 2, 3


def inputs(rows=1, length=70, width=24, start=40, value_width=None):
    """Queries [row, head, feature], a cache [position, head, feature], and a causal mask."""
    rng = np.random.default_rng(0)
    shapes = (rows, KV * GROUP, width), (length, KV, width), (length, KV, value_width or width)
    mask = np.arange(length) <= start + np.arange(rows)[:, None]
    return *(rng.normal(size=shape).astype(np.float32) for shape in shapes), mask


def reference(q, k, v, mask):
    k, v = (np.repeat(np.asarray(x, np.float64), GROUP, 1) for x in (k, v))
    logits = np.where(mask, np.einsum("thd,shd->hts", q, k) / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)


def by_hand(x, axis=-1):
    e = jnp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def grouped(q, k, v, mask, softmax=jax.nn.softmax, fill=-jnp.inf):
    q = q.reshape(len(q), KV, GROUP, -1) / q.shape[-1] ** 0.5
    weights = softmax(jnp.where(mask, jnp.einsum("thgd,shd->hgts", q, k), fill))
    return jnp.einsum("hgts,shd->thgd", weights, v).reshape(len(q), KV * GROUP, -1)


def repeated(q, k, v, mask, repeat=lambda x: jnp.repeat(x, GROUP, 0)):
    q, k, v = q.swapaxes(0, 1), repeat(k.swapaxes(0, 1)), repeat(v.swapaxes(0, 1))
    scores = q @ k.mT / jnp.sqrt(q.shape[-1]) + jnp.where(mask, 0, -1e9)
    return (by_hand(scores) @ v).swapaxes(0, 1)


def merged_between(q, k, v, mask):
    scores = jnp.einsum("btkgd,bskd->btkgs", q.reshape(1, len(q), KV, GROUP, -1), k[None])
    scores = scores.reshape(1, len(q), KV * GROUP, -1) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(~mask[None, :, None], -2e38, scores))
    weights = weights.reshape(1, len(q), KV, GROUP, -1)
    return jnp.einsum("btkgs,bskd->btkgd", weights, v[None]).reshape(len(q), KV * GROUP, -1)


def keys_first(q, k, v, mask):
    scores = jnp.einsum("shd,thgd->shgt", k, q.reshape(len(q), KV, GROUP, -1)) / q.shape[-1] ** 0.5
    weights = by_hand(jnp.where(mask.T[:, None, None], scores, -jnp.inf), 0)
    return jnp.einsum("shd,shgt->thgd", v, weights).reshape(len(q), KV * GROUP, -1)


def built_in(q, k, v, mask):
    return jax.nn.dot_product_attention(q, k, v, mask=mask[None])


def head_by_head(q, k, v, mask):
    def one(q, k, v):
        return jax.nn.softmax(jnp.where(mask, q @ k.T / q.shape[-1] ** 0.5, -jnp.inf)) @ v

    return jax.vmap(one, 1, 1)(q, jnp.repeat(k, GROUP, 1), jnp.repeat(v, GROUP, 1))


STYLES = grouped, repeated, merged_between, keys_first, built_in, head_by_head, jax.jit(grouped)


def run(f, *args, calls=1):
    lowered = hijax.jit(f).lower(*args)
    text = lowered.as_text()
    assert text.count("hijax_qarray_cpu_attention") == calls
    assert not calls or ("dot_general" not in text and "exponential" not in text)
    return np.asarray(lowered.compile()(*args), np.float64)


def lifted(f, *args, calls=1):
    return run(hijax.lift(f, strict=True), *args, calls=calls)


def assert_close(found, expected, tolerance=3e-6):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("style", STYLES, ids=lambda f: f.__name__)
def test_each_way_to_write_it_is_one_call(style, rows):
    args = inputs(rows)
    assert_close(lifted(style, *args), reference(*args))


@pytest.mark.parametrize("isa", _library.available_instruction_sets())
@pytest.mark.parametrize(
    "sizes",
    [(1, 900, 64, 700), (2, 300, 7, 270, 45), (21, 130, 32, 100), (5, 9, 3, 0), (1, 33, 16, 0)],
    ids=str,
)
def test_sizes(sizes, isa, monkeypatch):
    monkeypatch.setenv("HIJAX_CPU_ISA", isa)
    jax.clear_caches()
    args = inputs(*sizes)
    assert_close(lifted(grouped, *args), reference(*args))


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize(
    "store",
    [
        quantize,
        functools.partial(quantize, group_size=16, scale_dtype="float16"),
        functools.partial(quantize, axis=(0, 2)),
        lambda x: jnp.asarray(x, jnp.bfloat16),
        lambda x: jnp.asarray(x, jnp.float16),
    ],
    ids=["int8", "int8 in groups", "int8 by head", "bfloat16", "float16"],
)
def test_narrow_caches_are_read_in_place(store, rows):
    q, k, v, mask = inputs(rows)
    k, v = store(k), store(v)
    expected = reference(q, *hijax.materialize((k, v)), mask)
    assert_close(lifted(grouped, q, k, v, mask), expected)
    assert_close(run(hijax.lift(repeated), q, k, v, mask), expected)


def test_another_format_keeps_its_products():
    q, k, v, mask = inputs()
    k, v = quantize(k, "int4"), quantize(v, "int4")
    expected = reference(q, *hijax.materialize((k, v)), mask)
    assert_close(lifted(grouped, q, k, v, mask, calls=0), expected)


@pytest.mark.parametrize("style", [grouped, repeated, built_in], ids=lambda f: f.__name__)
def test_only_the_filled_part_is_read(style):
    q, k, v, mask = inputs()
    mask[:, :9] = mask[:, 20] = False
    expected = reference(q, k, v, mask)
    k[:9] = v[:9] = k[41:] = v[41:] = np.nan
    assert_close(lifted(style, q, k, v, mask), expected)


@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize("fill", [-np.inf, -1e30, -3.0, 0.0])
def test_any_mask_means_what_it_does_to_xla(fill, rows):
    q, k, v, _ = inputs(rows, 600)
    mask = np.random.default_rng(1).random((rows, 600)) < 0.5
    mask[0], mask[1, :400] = False, False
    f = functools.partial(grouped, fill=fill)
    assert_close(lifted(f, q, k, v, mask), f(q, k, v, mask))


def test_a_bias_for_each_head_beside_a_mask():
    q, k, v, mask = inputs(6)
    bias = np.random.default_rng(1).normal(size=(KV * GROUP, 1, 70)).astype(np.float32)
    f = lambda q, k, v, b, m: jax.nn.dot_product_attention(q, k, v, b, m[None])
    assert_close(lifted(f, q, k, v, bias, mask), f(q, k, v, bias, mask))


def test_a_key_that_is_not_a_number_spoils_its_head():
    q, k, v, mask = inputs(length=600, start=500)
    k[300, 0, 0] = np.nan
    assert_close(lifted(grouped, q, k, v, mask), reference(q, k, v, mask))


def exp_of(x):
    return jnp.exp(x - x.max(-1, keepdims=True))


NEAR_MISSES = {
    "another axis": lambda x: by_hand(x, -2),
    "another sum": lambda x: (e := exp_of(x)) / (2 * e).sum(-1, keepdims=True),
    "another row's sum": lambda x: (e := exp_of(x)) / e.sum(-1, keepdims=True).swapaxes(1, 2),
    "sums along the row": lambda x: (e := exp_of(x)) / e.sum(-1)[..., None, :],
    "one sum for all": lambda x: (e := exp_of(x)) / e.sum((-2, -1), keepdims=True),
    "a sink": lambda x: (e := exp_of(x)) / (1 + e.sum(-1, keepdims=True)),
    "a constant sum": lambda x: (e := exp_of(x)) / jax.lax.stop_gradient(e.sum(-1, keepdims=True)),
    "a cap": lambda x: by_hand(jnp.tanh(x)),
    "a scaled fill": lambda x: by_hand(x * 0.5),
    "a shifted fill": lambda x: by_hand(x + jnp.arange(3.0)),
    "rounded weights": lambda x: by_hand(x).astype(jnp.float8_e4m3fn).astype(x.dtype),
    "transposed weights": lambda x: by_hand(x).mT,
    "regrouped rows": lambda x: by_hand(x).swapaxes(0, 1).reshape(x.shape),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_is_nearly_attention_is_left_alone(name):
    args = inputs(3, 3, start=0)  # Equal sizes let one axis pass for another.
    f = functools.partial(grouped, softmax=NEAR_MISSES[name], fill=-2.0)
    assert_close(lifted(f, *args, calls=0), f(*args))


def test_heads_that_are_tiled_or_exchanged_stay_so():
    args = inputs(3)
    tiled = functools.partial(repeated, repeat=lambda x: jnp.tile(x, (GROUP, 1, 1)))
    exchanged = functools.partial(grouped, softmax=lambda x: by_hand(x).swapaxes(1, 2))
    for f in tiled, exchanged:
        assert_close(lifted(f, *args), f(*args))


@pytest.mark.parametrize("store", [jnp.asarray, quantize])
def test_transformations_of_a_traced_call(store):
    q, k, v, mask = inputs(2)
    k, v = store(k), store(v)
    dense = hijax.materialize((k, v))
    ours = hijax.jit(hijax.lift(lambda q, k, v: grouped(q, k, v, mask), strict=True))
    theirs = lambda q, k, v: grouped(q, k, v, mask)
    slopes = lambda f: hijax.jit(jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2)))
    for found, expected in zip(slopes(ours)(q, k, v), slopes(theirs)(q, *dense)):
        assert_close(found, expected)
    batch = np.stack([q, -q])
    mapped = lambda f: hijax.vmap(f, in_axes=(0, None, None))
    assert_close(run(mapped(ours), batch, k, v), mapped(theirs)(batch, *dense))
    # An outer lift gives its quantized arrays to what an inner one took for plain ones.
    assert_close(lifted(hijax.lift(theirs), q, k, v), theirs(q, *dense))
    assert_close(hijax.export.export(ours)(q, k, v).call(q, k, v), theirs(q, *dense))


def test_it_is_linear_in_the_values():
    q, k, v, mask = inputs(2)
    pulled = lambda f: jax.linear_transpose(lambda v: f(q, k, v, mask), v)(q)[0]
    assert_close(pulled(jax.jit(hijax.lift(grouped))), pulled(grouped))


def test_without_kernels_the_program_is_as_written():
    args = inputs()
    with hijax.use_kernels(False):
        assert_close(lifted(grouped, *args, calls=0), reference(*args))


def test_the_portable_code_leaves_many_rows_to_xla(monkeypatch):
    def is_kernel(rows):
        lowered = hijax.jit(hijax.lift(lambda *xs: grouped(*xs))).lower(*inputs(rows))
        return "hijax_qarray_cpu_attention" in lowered.as_text()

    assert is_kernel(48) == (_library.instruction_set() != "portable")
    monkeypatch.setenv("HIJAX_CPU_ISA", "portable")
    assert is_kernel(40) and not is_kernel(44)
