"""`calibrate` with a budget. Divergences are measured on inputs that calibration did not see."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_qarray import QArray, Transformed, calibrate, quantize_model
from hijax_qarray._calibration import knapsack

pytestmark = pytest.mark.filterwarnings("error:No input reached")

# Every weight has one shape, and most tests two formats, which are then compiled once.
N, TWO = 128, ("int3", "int5")


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).normal(size=shape).astype(np.float32)


def weights(*names):
    return {name: normal(N, N, seed=n) / N**0.5 for n, name in enumerate(names)}


def rows(seed):
    return normal(256, N, seed=seed) * np.exp(normal(N) / 2)


def branches(p, x):
    """The two matrices have the same errors of their own, but one counts far more."""
    return x @ p["loud"].T + x @ p["quiet"].T / 16 + p["bias"][None]


TREE, BATCHES = weights("loud", "quiet") | {"bias": normal(N)}, [rows(1), rows(2)]


def run(f, tree, x):
    return hijax.jit(hijax.lift(f, strict=True))(tree, x)


def squared(f, quantized, tree, x):
    expected = jax.jit(f)(tree, x)
    return float(np.square(run(f, quantized, x) - expected).sum() / np.square(expected).sum())


def kl(f, quantized, tree, x):
    p, q = jax.nn.log_softmax(jax.jit(f)(tree, x)), jax.nn.log_softmax(run(f, quantized, x))
    return float((jnp.exp(p) * (p - q)).sum(-1).mean())


def bits_of(tree):
    chosen = [x for x in tree.values() if isinstance(x, QArray | Transformed)]
    return 8 * hijax.nbytes(chosen) / sum(x.size for x in chosen)


def format_of(w):
    return getattr(w, "base", w).format_name


def assert_same(a, b):
    assert jax.tree.map(jax.typeof, a) == jax.tree.map(jax.typeof, b)
    jax.tree.map(assert_array_equal, hijax.to_arrays(a), hijax.to_arrays(b))


@pytest.fixture(scope="module")
def mixed():
    reports = []
    return calibrate(branches, TREE, BATCHES, TWO, bits=4.5, report=reports.append), *reports


def test_bits_go_where_they_change_the_output_most(mixed):
    found, _ = mixed
    assert [format_of(found[name]) for name in ("loud", "quiet")] == ["int5", "int3"]
    assert found["bias"] is TREE["bias"] and bits_of(found) <= 4.5
    even = calibrate(branches, TREE, BATCHES, "iq4_nl")
    assert bits_of(even) >= 4.5 and even["loud"].base.blocks == (1, 32)
    assert squared(branches, found, TREE, rows(3)) < 0.6 * squared(branches, even, TREE, rows(3))


def test_the_report_is_ranked_by_the_effect_that_each_weight_has_alone(mixed):
    found, costs = mixed
    assert [cost.name for cost in costs] == ["loud", "quiet"] and costs[0].error < costs[1].error
    for cost in costs:
        alone = squared(branches, TREE | {cost.name: found[cost.name]}, TREE, BATCHES[0])
        assert_allclose(cost.effect, alone, rtol=0.2)
    assert "effect (squared)" in str(costs) and "int5" in str(costs).splitlines()[1]


def test_the_result_is_stored_exactly_and_has_kernels(mixed, tmp_path):
    hijax.save(tmp_path / "w.safetensors", mixed[0])
    assert_same(hijax.load(tmp_path / "w.safetensors"), mixed[0])
    x = rows(3)[:1]
    assert_allclose(run(branches, mixed[0], x), branches(hijax.materialize(mixed[0]), x), atol=1e-4)
    pytest.importorskip("hijax_qarray_cpu", reason="the kernels need a C++ compiler")
    text = hijax.jit(hijax.lift(branches)).lower(mixed[0], x).as_text()
    assert len(re.findall(r"custom_call @hijax", text)) == 2


def test_no_budget_is_exceeded_and_a_larger_one_does_better():
    limits = [3.3, 3.34, 3.9, 4.4, 16]
    trees = calibrate(branches, TREE, BATCHES, TWO, bits=limits, tuning_steps=0)
    assert all(bits_of(tree) <= limit for tree, limit in zip(trees, limits, strict=True))
    errors = [squared(branches, tree, TREE, rows(3)) for tree in trees[1:]]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 10


@pytest.mark.parametrize("unit", ["bits", "size"])
def test_a_budget_that_is_too_small_names_the_least(unit):
    tree = TREE | {"tied": TREE["loud"]}
    with pytest.raises(ValueError, match="cannot be met") as refusal:
        calibrate(branches, tree, BATCHES, TWO, **{unit: 3})
    least = float(
        re.search(r"least is \w+=([\d,]+(\.\d+)?)", str(refusal.value))[1].replace(",", "")
    )
    found = calibrate(branches, tree, BATCHES, TWO, tuning_steps=0, **{unit: least})
    used, margin = (bits_of(found), 0.002) if unit == "bits" else (hijax.nbytes(found), 1)
    assert least - margin < used <= least
    with pytest.raises(ValueError, match="cannot be met"):
        calibrate(branches, tree, BATCHES, TWO, **{unit: least - margin})


def test_little_memory_and_a_generator_give_the_same_result(mixed, capsys):
    found = calibrate(branches, TREE, iter(BATCHES), TWO, bits=4.5, max_bytes=1, progress=True)
    assert_same(found, mixed[0])
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("watching", "effects", "rounding", "tuning"))


def language_model(p, tokens):
    x = jnp.tanh(8 * p["table"][tokens])
    return (x + jnp.tanh(x @ p["layer"].T)) @ p["head"].T


def test_a_language_model_is_held_to_its_kl_divergence():
    tree, reports = weights("table", "layer", "head"), []
    tokens = np.random.default_rng(0).integers(N, size=(5, 256))
    found = calibrate(language_model, tree, tokens[:4], TWO, bits=3.4, report=reports.append)
    assert isinstance(found["table"], QArray) and reports[0].divergence == "kl"
    untuned = calibrate(language_model, tree, tokens[:4], TWO, bits=3.4, tuning_steps=0)
    before, after = (kl(language_model, q, tree, tokens[4]) for q in (untuned, found))
    assert after < before
    assert_allclose(sum(cost.effect for cost in reports[0]), after, rtol=0.25)


@pytest.mark.parametrize("options", [{"format": "int3", "symmetric": False}, {"format": "uint3"}])
def test_tuning_keeps_the_codes_and_helps_one_format_too(options):
    f = lambda p, x: jax.nn.relu(x @ p["a"].T) @ p["b"].T
    tree, options = weights("a", "b"), options | {"method": "search"}
    before, after = (calibrate(f, tree, BATCHES, tuning_steps=n, **options) for n in (0, 8))
    assert_array_equal(after["a"].qvalue, before["a"].qvalue)
    assert squared(f, after, tree, rows(3)) < squared(f, before, tree, rows(3))


def test_weights_that_are_joined_share_a_format():
    def f(p, x):
        y = x @ jnp.concatenate([p["loud"], p["quiet"]]).T
        return y[:, :N] + y[:, N:] / 16

    found = calibrate(f, TREE, BATCHES, TWO, bits=4.5, tuning_steps=0)
    assert format_of(found["loud"]) == format_of(found["quiet"]) == "int3"
    assert squared(f, found, TREE, rows(3)) < 0.05


def test_a_scanned_stack_and_an_idle_expert():
    def f(p, x):
        x = lax.scan(lambda x, w: (x @ w.T, None), x, p["stack"])[0]
        return lax.cond(x[0, 0] < 1e9, lambda: x, lambda: x @ p["idle"].T)

    tree = weights("idle") | {"stack": normal(2, N, N) / N**0.5}
    with pytest.warns(UserWarning, match="No input reached idle"):
        found = calibrate(f, tree, BATCHES, TWO, bits=5.4, tuning_steps=2)
    assert format_of(found["idle"]) == format_of(found["stack"]) == "int5"
    assert squared(f, found, tree, rows(3)) < 0.01


def test_a_convolution_in_bfloat16():
    def f(p, x):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(
            x, p["w"].astype(x.dtype), (1, 1), "SAME", None, None, numbers
        )

    tree = {"w": jnp.asarray(normal(3, 1, 64, 64), jnp.bfloat16)}
    found = calibrate(f, tree, [normal(4, 8, 8, 64)], "int3", bits=3.3, tuning_steps=2)
    assert bits_of(found) <= 3.3 and found["w"].dtype == jnp.bfloat16
    assert squared(f, found, tree, normal(4, 8, 8, 64, seed=1)) < 0.04


def test_shardings_are_kept():
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        f = lambda p, x: jnp.dot(x, p["w"], out_sharding=jax.P())
        tree = {"w": jax.device_put(normal(N, N), jax.P("i"))}
        found = calibrate(f, tree, BATCHES, "int3", bits=3.4, tuning_steps=2)
        assert squared(f, found, tree, rows(3)) < 0.04
    assert jax.typeof(found["w"]).sharding.spec == jax.P("i", None)


def test_the_plain_method_keeps_to_what_other_tools_can_hold():
    found = calibrate(branches, TREE, BATCHES, TWO, bits=4.5, method="plain", tuning_steps=0)
    assert [found[name].affine.dtype for name in ("loud", "quiet")] == [jnp.float16] * 2


def test_without_a_budget_it_finds_what_quantize_model_does():
    f = lambda p, x: branches(p | {"loud": p["loud"].reshape(N, N)}, x)
    tree = TREE | {"loud": TREE["loud"].reshape(N, 2, N // 2)}
    found = calibrate(f, tree, BATCHES, "iq4_nl", select="loud|bias", method="plain")
    expected = quantize_model(f, tree, BATCHES[0], "iq4_nl", select="loud|bias")
    assert jax.typeof(found["loud"]).input_axes == (1, 2)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)


def test_the_knapsack_finds_what_trying_everything_does():
    random = np.random.default_rng(0)
    sizes, losses = random.integers(1, 100, (6, 3)), random.random((6, 3))
    total = lambda table, choice: table[np.arange(6), choice].sum()
    for room in range(sizes.min(1).sum(), sizes.max(1).sum() + 40, 37):
        fitting = (c for c in itertools.product(range(3), repeat=6) if total(sizes, c) <= room)
        found = knapsack.best(list(sizes), list(losses), room)
        assert tuple(found) == min(fitting, key=lambda choice: total(losses, choice))


def looping(p, x):
    return lax.while_loop(lambda x: x[0, 0] > 1e9, jnp.tanh, branches(p, x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": 10**6}, "not as both"),
        ({"bits": "4"}, "is no budget"),
        ({"bits": float("nan")}, "is no budget"),
        ({"bits": []}, "is no budget"),
        ({"bits": None}, "give a budget"),
        ({"format": "mxfp4"}, "A budget cannot use mxfp4"),
        ({"symmetric": False}, "only symmetric"),
        ({"tuning_steps": -1}, "tuning_steps must be"),
        ({"divergence": "mse"}, "divergence must be"),
        ({"select": "bias"}, "found no weight"),
        ({"f": lambda p, x: branches(p, x).argmax(1)}, "must return an array of floats"),
        ({"f": lambda p, x: lax.stop_gradient(branches(p, x))}, "have no derivative"),
        ({"f": looping}, "need the gradient"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"f": branches, "tree": TREE, "batches": BATCHES, "format": TWO, "bits": 4.5}
    with pytest.raises(ValueError, match=message):
        calibrate(**arguments | changes)


def test_a_model_without_a_gradient_still_has_a_report():
    reports = []
    calibrate(looping, TREE, BATCHES, "iq4_nl", report=reports.append)
    assert all(np.isnan(cost.effect) and cost.error > 0 for cost in reports[0])
