"""`calibrate`. Errors are measured by running the model, on inputs that calibration did not see."""

import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from helpers import import_nnx
from hijax_qarray import QArray, Transformed, calibrate, quantize, quantize_tree
from hijax_qarray._calibration import statistics

pytestmark = pytest.mark.filterwarnings("error:No input reached")

# Most tests use one shape and one format, which are then compiled once.
K, N = 32, 96
INT4 = {"format": "int4", "select": "w", "axis": -2, "group_size": 16}


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).normal(size=shape).astype(np.float32)


def inputs(*shape, seed=0, kind=0):
    """Correlated, and of very different sizes. Each `kind` has other correlations and sizes."""
    size = shape[-1]
    mixing = normal(size, size, seed=kind + 100) * 0.8 ** np.arange(size)[:, None]
    return (normal(*shape, seed=seed) @ mixing * np.exp(normal(size, seed=kind))).astype("float32")


def linear(p, x):
    return x @ p["w"]


def error(f, quantized, tree, x):
    found, expected = hijax.jit(hijax.lift(f, strict=True))(quantized, x), jax.jit(f)(tree, x)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def gain(f, tree, make, **changes):
    """The result; and its error, as a share of plain rounding's."""
    options = INT4 | changes
    found = calibrate(f, tree, [make(seed=1), make(seed=2)], **options)
    plain = quantize_tree(
        tree, **{k: v for k, v in options.items() if k not in ("method", "report")}
    )
    return found, error(f, found, tree, make(seed=3)) / error(f, plain, tree, make(seed=3))


def rows(**options):
    return inputs(128, K, **options)


def assert_same(a, b):
    assert jax.tree.map(jax.typeof, a) == jax.tree.map(jax.typeof, b)
    jax.tree.map(assert_array_equal, hijax.to_arrays(a), hijax.to_arrays(b))


def test_each_step_helps():
    tree = {"w": normal(K, N) * np.exp(normal(K, 1) / 2)}
    methods = "search", "awq", "rotation+awq", "plain", "best"
    found, gains = zip(*(gain(linear, tree, rows, method=method) for method in methods))
    search, awq, rotation, plain, best = gains
    assert [type(p["w"]) for p in found] == [QArray, Transformed, Transformed, QArray, Transformed]
    assert best < plain < search < 0.8 and best < min(awq, rotation) and awq < search
    assert best < 0.3
    assert jax.typeof(found[3]["w"]) == jax.typeof(quantize_tree(tree, **INT4)["w"])
    assert 8 * (hijax.nbytes(found[4]) - hijax.nbytes(found[3])) <= 0.1 * K * N


@pytest.mark.parametrize(
    "options",
    [
        {"format": "iq4_nl", "scale_dtype": "float16", "group_size": 24, "activations": "int8"},
        {"format": "int3", "symmetric": False, "group_size": None},
        {"format": "uint2", "round_writes": True},
        {"format": "mxfp4", "group_size": None},
        {"format": "nvfp4", "group_size": None},
        {"format": "fp8_e4m3", "axis": (0, 1)},
    ],
    ids=lambda options: options["format"],
)
def test_each_kind_of_format(options):
    tree = {"w": normal(K, N)}
    found, share = gain(linear, tree, rows, **options)
    base = found["w"] if options.get("round_writes") else found["w"].base
    assert jax.typeof(base) == jax.typeof(quantize_tree(tree, **INT4 | options)["w"])
    assert share < 0.6


def test_the_layout_does_not_matter():
    w, batches = normal(K, N), [rows()]
    expected = hijax.materialize(calibrate(linear, {"w": w}, batches, **INT4)["w"])
    f = lambda p, x: jax.vmap(jax.checkpoint(lambda x: p["w"] @ x))(x)
    found = calibrate(f, {"w": w.T}, batches, **INT4 | {"axis": -1})["w"]
    assert_allclose(hijax.materialize(found).T, expected, atol=1e-5)


def by_layer(**options):
    return np.stack([rows(kind=kind, **options) for kind in range(3)])


STACKED = {
    "scan": lambda w, x: lax.scan(lambda _, pair: (None, pair[1] @ pair[0]), None, (w, x))[1],
    "loop": lambda w, x: lax.fori_loop(0, 3, lambda n, y: y + x[n] @ w[n], jnp.zeros((128, N))),
    "batch": lambda w, x: jnp.einsum("eti,eio->eto", x[::-1], w[::-1]),
    "gather": lambda w, x: jnp.einsum("ti,tio->to", jnp.vstack(x), w[jnp.arange(384) // 128]),
    "ragged": lambda w, x: lax.ragged_dot(jnp.vstack(x), w, jnp.full(3, 128)),
}


@pytest.fixture(scope="module")
def one_by_one():
    alone = lambda w, x: hijax.materialize(calibrate(linear, {"w": w}, [x], **INT4)["w"])
    return np.stack(list(map(alone, normal(3, K, N), by_layer())))


@pytest.mark.parametrize("name", STACKED)
def test_each_matrix_of_a_stack_has_its_own_statistics(name, one_by_one):
    f, tree = lambda p, x: STACKED[name](p["w"], x), {"w": normal(3, K, N)}
    found = calibrate(f, tree, [by_layer()], **INT4)
    assert isinstance(found["w"], Transformed)
    assert_allclose(hijax.materialize(found["w"]), one_by_one, atol=1e-5)
    assert error(f, found, tree, by_layer(seed=1)) < 0.03


def test_weights_that_are_joined_before_the_product_stay_plain():
    f = lambda p, x: x @ jnp.concatenate([p["w1"], p["w2"]], axis=1)
    tree = {"w1": normal(K, N), "w2": normal(K, N, seed=1)}
    apart = lambda p, x: (x @ p["w1"], x @ p["w2"])
    assert_same(
        calibrate(f, tree, [rows()], **INT4),
        calibrate(apart, tree, [rows()], method="plain", **INT4),
    )


def test_weights_that_are_joined_both_ways_never_get_each_others_inputs():
    f = lambda p, x: x @ jnp.block([[p["w1"], p["w3"]], [p["w4"], p["w2"]]])
    tree = {f"w{n}": normal(K, N, seed=n) for n in range(1, 5)}
    with pytest.warns(UserWarning, match="No input reached w1, w2, w3, w4.*both of its axes"):
        found = calibrate(f, tree, [inputs(128, 2 * K)], **INT4)
    assert_same(found, quantize_tree(tree, **INT4))


def test_the_dense_weights_can_be_freed_afterwards():
    tree = {"w": jnp.asarray(normal(K, N))}
    dense, found = weakref.ref(tree["w"]), calibrate(linear, tree, [rows()], **INT4)
    del tree
    gc.collect()
    assert dense() is None and found["w"].shape == (K, N)


def test_a_product_inside_a_custom_derivative_is_seen():
    @jax.custom_jvp
    def product(x, w):
        return x @ w

    product.defjvps(lambda dx, _, x, w: dx @ w, lambda dw, _, x, w: x @ dw)
    assert gain(lambda p, x: product(x, p["w"]), {"w": normal(K, N)}, rows)[1] < 0.4


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution(groups):
    def f(p, x):
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, p["w"], (2, 1), "SAME", None, None, numbers, groups)

    def images(seed):
        x = inputs(8, 8, 8, 16, seed=seed).cumsum(axis=1)
        return np.tile(x, groups)

    found, share = gain(f, {"w": normal(3, 2, 16, 16)}, images)
    assert isinstance(found["w"], Transformed) and share < 0.4


def test_a_tied_embedding_keeps_its_rows():
    def f(p, batch):
        return p["w"][batch["tokens"]], batch["x"] @ p["w"].T

    tree, options = {"w": normal(N, K)}, INT4 | {"axis": -1}
    found = calibrate(f, tree, [{"tokens": np.arange(N), "x": rows()}], **options)
    plain, batch = quantize_tree(tree, **options), {"tokens": np.arange(N), "x": rows(seed=1)}
    share = lambda n: np.divide(
        *(error(lambda *a: f(*a)[n], q, tree, batch) for q in (found, plain))
    )
    assert share(0) < 1.1 and share(1) < 0.6


def test_a_weight_that_is_also_made_dense_keeps_its_entries():
    f, tree = lambda p, x: (x @ p["w"], jnp.tanh(p["w"])), {"w": normal(K, N)}
    found, plain = calibrate(f, tree, [rows()], **INT4), quantize_tree(tree, **INT4)
    distance = lambda q: np.linalg.norm(hijax.materialize(q["w"]) - tree["w"])
    assert distance(found) < 1.1 * distance(plain)
    assert error(linear, found, tree, rows(seed=1)) < 0.6 * error(linear, plain, tree, rows(seed=1))


def test_a_product_is_seen_through_a_scaling_and_a_sum():
    tree, sizes = {"w": normal(K, N)}, 2.0 ** np.round(normal(K))
    expected = calibrate(linear, tree, [rows() * sizes], **INT4)
    for f, x in (
        (lambda p, x: x @ (p["w"] * sizes[:, None]), rows()),
        (lambda p, x: x @ (normal(K, N, seed=1) + p["w"]), rows() * sizes),
    ):
        assert_same(calibrate(f, tree, [x], **INT4), expected)


def test_one_array_at_two_places_gives_one_value():
    f, w = lambda p, x: x[0] @ p["w1"] + x[1] @ p["w2"], normal(K, N)
    found = calibrate(f, {"w1": w, "w2": w}, [by_layer()], **INT4)
    assert found["w1"] is found["w2"]


def test_linen_attention():
    from flax import linen

    model = linen.MultiHeadDotProductAttention(num_heads=2, qkv_features=N)
    make = lambda seed: inputs(8, 16, N, seed=seed) / 16
    tree = jax.jit(model.init)(jax.random.key(0), make(0))
    axis = lambda path, _: 1 if "out" in path else 0
    found, share = gain(model.apply, tree, make, select="kernel", axis=axis)
    assert found["params"]["out"]["kernel"].exponents.shape == (2, N // 2)
    assert share < 0.5


def test_an_nnx_model_and_its_state_do_not_change():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(K, N, rngs=rngs), nnx.BatchNorm(N, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    state = lambda m: jax.tree.leaves(nnx.state(m, nnx.Any(nnx.BatchStat, nnx.RngCount)))
    before, kernel = list(map(np.array, state(model))), np.array(layers[0].kernel[...])
    found = calibrate(lambda m, x: m(x), model, [rows()] * 2, **INT4 | {"select": "kernel"})
    jax.tree.map(assert_array_equal, [state(model), state(found)], [before, before])
    assert_array_equal(layers[0].kernel[...], kernel)
    expected = calibrate(linear, {"w": kernel}, [rows()] * 2, **INT4)["w"]
    assert_same(found.layers[0].kernel.get_value(), expected)


def test_an_equinox_model_with_a_batch_that_is_not_all_arrays():
    import equinox as eqx

    model = eqx.nn.MLP(K, "scalar", N, 1, key=jax.random.key(0))
    f = lambda m, batch: getattr(jax, batch["how"])(m)(batch["x"])
    batches = ({"x": rows(), "how": "vmap"} for _ in range(2))
    options = INT4 | {"axis": -1}
    found = calibrate(f, model, batches, **options | {"select": "0/weight"})
    g = lambda p, x: x @ p["w"].T
    expected = calibrate(g, {"w": model.layers[0].weight}, [rows()] * 2, **options)["w"]
    assert_same(found.layers[0].weight, expected)
    assert found.activation is model.activation


def test_a_sharded_weight_comes_back_sharded():
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        f = lambda p, x: jnp.dot(x, p["w"], out_sharding=jax.P())
        tree = {"w": jax.device_put(normal(K, N), jax.P("i"))}
        found, share = gain(f, tree, rows)
    assert jax.typeof(found["w"]).sharding.spec == jax.P("i", None) and share < 0.4
    assert found["w"].exponents.sharding.spec == jax.P("i")


def test_little_memory_gives_the_same_result_from_a_generator(monkeypatch):
    def f(p, x):
        return STACKED["scan"](p["w"], x), x[0] @ p["w0"]

    tree, alive, most = {"w": normal(3, K, N), "w0": normal(K, N)}, weakref.WeakSet(), []
    batches = lambda: (by_layer(seed=seed) for seed in range(3))
    expected, add = calibrate(f, tree, list(batches()), **INT4), statistics._add

    def counting(moments, samples):
        alive.add(moments)
        most.append(len(alive))
        add(moments, samples)

    monkeypatch.setattr(statistics, "_add", counting)
    assert_same(calibrate(f, tree, batches(), max_bytes=4 * K * K, **INT4), expected)
    assert max(most) == 1


def test_weights_share_statistics_only_while_their_inputs_agree():
    f = lambda p, x: (x[0] @ p["w1"], x[1] @ p["w2"])
    batches, w = [np.stack([rows(), rows()]), by_layer(seed=1)[:2]], normal(K, N)
    found = calibrate(f, {"w1": w, "w2": w.copy()}, batches, **INT4)
    for n, name in enumerate(found):
        assert_same(found[name], calibrate(linear, {"w": w}, [x[n] for x in batches], **INT4)["w"])


def test_numbers_and_other_libraries_tensors_are_traced_once():
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return rows()

    def f(p, batch):
        traces.append(None)
        return batch[0] * batch[1] @ p["w"]

    counts = []
    for count in 1, 3:
        traces = []
        calibrate(f, {"w": normal(K, N)}, [(Tensor(), n + 1) for n in range(count)], **INT4)
        counts.append(len(traces))
    assert counts[0] == counts[1]


def test_old_batches_are_let_go():
    refs = []

    def batches():
        for seed in range(6):
            gc.collect(0)
            assert sum(ref() is not None for ref in refs) <= 2
            refs.append(weakref.ref(x := rows(seed=seed)))
            yield x

    calibrate(linear, {"w": normal(K, N)}, batches(), **INT4)
    assert len(refs) == 6


def test_the_report_has_the_errors_that_the_model_has(capsys):
    tree, reports = {"w": normal(K, N)}, []
    found = calibrate(linear, tree, [rows()], report=reports.append, progress=True, **INT4)
    [[cost]] = reports
    assert cost[:3] == ("w", 8 * hijax.nbytes(found) / (K * N), 128)
    assert_allclose(cost.error, error(linear, found, tree, rows()), rtol=1e-2)
    plain = quantize_tree(tree, **INT4)
    assert_allclose(cost.plain_error, error(linear, plain, tree, rows()), rtol=1e-3)
    assert f"{cost.error:.2%}" in str(reports[0]).splitlines()[1]
    assert "watching" in capsys.readouterr().err


def test_an_expert_that_no_token_reaches():
    f = lambda p, x: lax.ragged_dot(x, p["w"], jnp.array([100, 0, 28]))
    with pytest.warns(UserWarning, match=r"No input reached w\[1\] in"):
        found = calibrate(f, {"w": normal(3, K, N)}, [rows()], **INT4)["w"]
    plain = quantize(normal(3, K, N), "int4", axis=1, group_size=16)
    assert_array_equal(hijax.materialize(found)[1], hijax.materialize(plain)[1])
    assert found.exponents[0].any() and found.exponents[2].any()


def test_an_expert_in_a_branch_that_never_runs():
    f = lambda p, x: lax.cond(x[0, 0] < 1e9, lambda: x @ p["w1"], lambda: x @ p["w2"])
    tree = {"w1": normal(K, N), "w2": normal(K, N, seed=1), "w3": normal(16, 4)}
    with pytest.warns(UserWarning, match="No input reached w2, w3 in"):
        found = calibrate(f, tree, [rows()], **INT4)
    plain = quantize_tree(tree, **INT4)
    assert jax.typeof(found["w2"]) == jax.typeof(found["w1"])
    assert_same([found["w2"].base, found["w3"]], [plain["w2"], plain["w3"]])


@pytest.mark.parametrize("method", ["best", "plain"])
@pytest.mark.parametrize(
    "x",
    [normal(4, K), normal(128, K) * (np.arange(K) != 5), np.zeros((4, K), "float32")],
    ids=["4 samples", "a dead input", "only zeros"],
)
def test_poor_samples_do_no_harm(x, method):
    tree = {"w": normal(K, N)}
    with warnings.catch_warnings(action="ignore" if not x.any() else "error"):
        found = calibrate(linear, tree, [x], method=method, **INT4)
    for data in [normal(128, K, seed=1), x][: 1 + x.any()]:
        plain = error(linear, quantize_tree(tree, **INT4), tree, data)
        assert error(linear, found, tree, data) <= plain


def test_weights_that_plain_rounding_holds_exactly_stay_exact():
    w = np.clip(np.round(normal(K, N) * 3), -7, 7)
    w[::16] = -8
    found = calibrate(linear, {"w": w}, [rows()], calibration="signed", **INT4)
    assert_array_equal(hijax.materialize(found["w"]), w)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": iter([])}, "`batches` is empty"),
        ({"batches": {"x": rows()}}, r"pass \[batch\]"),
        ({"batches": [rows(), rows() * np.nan]}, "In batch 1, the inputs of 'w' hold a NaN"),
        ({"batches": [rows() * np.inf]}, "hold an infinity"),
        ({"batches": [np.full((128, K), 3e18, "float32")]}, "squares overflow"),
        ({"batches": [np.array(["text"])]}, "neither traced nor hashed"),
        ({"tree": {"w": normal(K, N) * np.inf}}, "At 'w'.*NaN or an infinity"),
        ({"select": "kernel"}, "matches no array"),
        ({"method": "gptq+magic"}, "Unknown method"),
        ({"key": 0}, "Drop `key`"),
        ({"max_bytes": 0}, "must be positive"),
        ({"f": lambda p, x: None}, "must return the model's outputs"),
        ({"f": {}}, "first takes a function"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"f": linear, "tree": {"w": normal(K, N)}, "batches": [rows()]}
    with pytest.raises((TypeError, ValueError), match=message):
        calibrate(**arguments | INT4 | changes)
