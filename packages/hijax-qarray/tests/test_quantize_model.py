"""`quantize_model` on functions that use a weight in each way that it must follow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from helpers import close, normal
from hijax_qarray import QArray, quantize, quantize_model, quantize_tree
from hijax_qarray._models import converting

pytestmark = pytest.mark.promotes
TOKENS = np.arange(12).reshape(2, 6) * 5 % 37


def chosen(f, tree, batch, format="int4", **options):
    """The result and its report. It runs strictly, and as its dense twin does."""
    reports = []
    result = quantize_model(f, tree, batch, format, report=reports.append, **options)
    dense = jax.tree.map(hijax.materialize, result)
    close(hijax.jit(hijax.lift(f, strict=True))(result, batch), jax.jit(f)(dense, batch))
    return result, {choice.name: choice for choice in reports[0]}


def abstractly(f, shapes, batch, format="int4", **options):
    reports = []
    tree = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    convert = lambda tree: quantize_model(f, tree, batch, format, report=reports.append, **options)
    jax.make_jaxpr(convert)(tree)
    return {choice.name: choice for choice in reports[0]}


@jax.custom_vjp
def with_own_gradient(x, w):
    return x @ w


with_own_gradient.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))
with_own_tangent = jax.custom_jvp(lambda x, w: x @ w)
with_own_tangent.defjvps(lambda t, _, x, w: t @ w, lambda t, _, x, w: x @ t)


def convolved(x, w, layout):
    image = x.reshape(1, 2, 2, 64)
    return lax.conv_general_dilated(image, w, (1, 1), "SAME", None, None, ("NHWC", layout, "NHWC"))


def scanned(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), x, w)[0]


def looped(w, x):
    return lax.fori_loop(0, len(w), lambda n, x: jnp.tanh(x @ w[n].T / 8), x)


def routed(w, x):
    return jnp.einsum("ti,tio->to", x, w[jnp.argmax(x[:, :3], axis=1)])


heads = lambda x: x.reshape(4, 2, 32)
# A function of the weight and `x[4, 64]`, the weight's shape, and the blocks that share a scale.
USES = {
    "in, out": (lambda w, x: x @ w, (64, 48), (32, 1)),
    "out, in": (lambda w, x: x @ w.T, (48, 64), (1, 32)),
    "on the left": (lambda w, x: w @ x.T, (48, 64), (1, 32)),
    "scaled": (lambda w, x: x @ (w * 0.5 * x[0, :48]), (64, 48), (32, 1)),
    "query": (lambda w, x: jnp.einsum("td,dhk->thk", x, w), (64, 4, 8), (32, 1, 1)),
    "heads first": (lambda w, x: jnp.einsum("td,hdk->thk", x, w), (4, 64, 8), (1, 32, 1)),
    "output": (lambda w, x: jnp.einsum("thk,hkd->td", heads(x), w), (2, 32, 48), (1, 32, 1)),
    "to heads": (lambda w, x: jnp.einsum("td,hkd->thk", x, w.reshape(4, 8, 64)), (32, 64), (1, 32)),
    "from heads": (lambda w, x: x @ w.reshape(64, 48), (2, 32, 48), (1, 32, 1)),
    "sliced": (lambda w, x: x[:, :48] @ w[48:] + x[:, :48] @ w[:48], (96, 40), (48, 1)),
    "split": (lambda w, x: [x @ part for part in jnp.split(w, 3, axis=1)], (64, 48), (32, 1)),
    "indexed": (lambda w, x: (x @ w[0]) * (x @ w[1]), (2, 64, 48), (1, 32, 1)),
    "scanned": (scanned, (3, 64, 64), (1, 32, 1)),
    "looped": (looped, (3, 64, 64), (1, 1, 32)),
    "mapped": (lambda w, x: jax.vmap(lambda w: x @ w, 2)(w), (64, 48, 2), (32, 1, 1)),
    "remat": (lambda w, x: jax.checkpoint(jax.jit(jnp.dot))(x, w), (64, 48), (32, 1)),
    "cond": (lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w), (64, 48), (32, 1)),
    "custom_vjp": (lambda w, x: with_own_gradient(x, w), (64, 48), (32, 1)),
    "custom_jvp": (lambda w, x: with_own_tangent(x, w), (64, 48), (32, 1)),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 3])), (2, 64, 48), (1, 32, 1)),
    "routed": (routed, (3, 64, 48), (1, 32, 1)),
    "HWIO": (lambda w, x: convolved(x, w, "HWIO"), (3, 3, 64, 8), (1, 1, 32, 1)),
    "OIHW": (lambda w, x: convolved(x, w, "OIHW"), (8, 64, 3, 3), (1, 32, 1, 1)),
}


@pytest.mark.parametrize("use", USES)
def test_groups_run_along_the_axis_that_is_summed_over(use):
    f, shape, blocks = USES[use]
    result, report = chosen(lambda p, x: f(p["w"], x), {"w": normal(*shape)}, normal(4, 64))
    assert result["w"].blocks == blocks
    assert report["w"].bits == 8 * hijax.nbytes(result) / np.prod(shape) <= 5


def test_a_weight_is_followed_through_a_cast():
    f = lambda p, x: x @ p["w"].astype(jnp.bfloat16).T
    assert abstractly(f, {"w": (48, 64)}, normal(4, 64, dtype=jnp.bfloat16))["w"].axes == (1,)


def test_weights_that_are_joined_are_all_found():
    def f(p, x):
        return x @ jnp.concatenate([p["q"], p["k"]], axis=1), scanned(
            jnp.stack([p["a"], p["b"]]), x
        )

    report = abstractly(f, dict.fromkeys("qkab", (64, 64)), normal(4, 64))
    assert {(choice.format, choice.axes) for choice in report.values()} == {("int4", (0,))}


@pytest.mark.parametrize(
    ("format", "shape", "most"),
    [
        *((name, (96, 40), 5) for name in ("uint4", "nf4", "iq4_nl", "fp4", "mxfp4", "nvfp4")),
        *((name, (96, 40), 8.5) for name in ("int8", "fp8_e4m3", "mxfp8")),
        ("int3", (96, 40), 3.5),
        ("int4", (75, 40), 5),
        ("int4", (16, 400), 5),
    ],
)
def test_the_defaults_take_little_more_than_the_format_names(format, shape, most):
    choice = abstractly(lambda p, x: x @ p["w"], {"w": shape}, normal(1, shape[0]), format)["w"]
    assert (choice.format, choice.axes) == (format, (0,))
    assert choice.bits <= most


def test_short_input_axes_share_a_scale():
    f = lambda p, x: jnp.einsum("thk,hkd->td", x, p["w"])
    result, report = chosen(f, {"w": normal(8, 4, 48)}, normal(3, 8, 4))
    assert result["w"].blocks == (None, None, 1)
    assert report["w"].bits == 4.5


def language_model(p, tokens):
    positions = jnp.cumsum(tokens != 0, axis=1)
    x = p["embedding"][tokens] + p["positions"][positions] + p["offsets"][: tokens.shape[1]]
    x = x + jnp.take(p["types"], jnp.arange(tokens.shape[1])[None], axis=0)

    def layer(x, own):
        x = jnp.tanh((x * own["norm"]) @ own["kernel"] / 8 + own["bias"])
        return x + p["expert_biases"][jnp.argmax(x, axis=-1)], None

    return lax.scan(layer, x, p["layers"])[0] @ p["head"].T


def parameters():
    tree = {name: normal(64, 64) for name in ("positions", "offsets", "types", "expert_biases")}
    layers = {"norm": normal(16, 64), "bias": normal(16, 64), "kernel": normal(16, 64, 64)}
    return tree | {"embedding": normal(40, 64), "head": normal(40, 64, seed=1), "layers": layers}


def quantized_names(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {path[-1].key for path, leaf in leaves if isinstance(leaf, QArray)}


def test_what_is_only_added_or_multiplied_is_left():
    result, report = chosen(language_model, parameters(), TOKENS)
    assert quantized_names(result) == {"embedding", "head", "kernel"}
    assert result["embedding"].blocks == (1, 32)
    assert "not at indices from the batch" in report["positions"].note
    assert all(choice.note for choice in report.values() if choice.format is None)


def test_a_tie_is_kept_whichever_path_is_selected():
    tree = parameters()
    tree["head"] = tree["embedding"]
    result = quantize_model(language_model, tree, TOKENS, "int4", select="head")
    assert quantized_names(result) == {"embedding", "head"}
    assert result["head"] is result["embedding"]


def test_patterns_set_weights_apart_and_a_second_pass_leaves_them():
    formats = {"head": None, "embedding": "int8", "offsets": {"format": "nf4", "axis": 1}}
    first = quantize_model(language_model, parameters(), TOKENS, formats)
    assert quantized_names(first) == {"embedding", "offsets"}
    reports, formats = [], {"kernel": {"format": "int3", "group_size": 64}, "": "int4"}
    second = quantize_model(language_model, first, TOKENS, formats, report=reports.append)
    assert second["embedding"] is first["embedding"]
    assert (second["head"].bits, second["layers"]["kernel"].blocks) == (4, (1, 64, 1))
    rows = {line.split()[0]: line.split()[1:] for line in str(reports[0]).splitlines()}
    assert rows["layers/kernel"] == ["16x64x64", "1", "int3", "64", "3.25"]
    assert rows["embedding"][:5] == ["40x64", "1", "int8", "-", "8.50"]
    assert rows["embedding"][-1] == "already"


def test_a_weight_that_would_be_made_dense_is_left_unless_asked_for():
    def f(p, x):
        return x @ jnp.concatenate([p["a"], p["b"]], axis=1), x @ p["c"], jnp.sort(p["b"])

    shapes, x = dict.fromkeys("abc", (64, 64)), normal(4, 64)
    report = abstractly(f, shapes, x)
    assert [choice.format for choice in report.values()] == [None, None, "int4"]
    assert "`sort` at" in report["b"].note
    assert "would make it dense" in report["a"].note
    report = abstractly(f, shapes, x, strict=False)
    assert [choice.format for choice in report.values()] == ["int4"] * 3
    assert "will make it dense" in report["b"].note


def test_what_is_too_small_to_gain_is_left():
    f = lambda p, x: (x @ p["w"], x @ p["small"], x[:, :4] @ p["thin"])
    shapes = {"w": (64, 64), "small": (64, 8), "thin": (4, 512)}
    report = abstractly(f, shapes, normal(4, 64))
    assert "min_size" in report["small"].note
    assert "share a scale" in report["thin"].note
    assert abstractly(f, shapes, normal(4, 64), min_size=0)["small"].format == "int4"


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_groups_fit_the_shards_and_the_sharding_is_kept(kind, monkeypatch):
    monkeypatch.setattr(converting, "LARGEST_WHOLE", 0)
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    out = jax.P() if mesh.explicit_axes else None
    f = lambda p, x: jnp.dot(x, p["w"], out_sharding=out)
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(4, 96), jax.NamedSharding(mesh, jax.P(None, "x")))
        result, _ = chosen(f, {"w": jax.device_put(normal(96, 40), sharding)}, x)
        if mesh.explicit_axes:  # Only these show in a tracer's type.
            traced = jax.jit(lambda p: quantize_model(f, p, x, "int4"))
            assert traced({"w": jax.device_put(normal(96, 40), sharding)})["w"].blocks == (48, 1)
    assert result["w"].blocks == (48, 1)
    for part in result["w"].qvalue, result["w"].affine:
        assert part.sharding.is_equivalent_to(sharding, 2)


def test_it_can_be_differentiated_through():
    f, tree, x = lambda p, x: (x @ p["w"]).sum(), {"w": normal(64, 32)}, normal(4, 64)
    loss = lambda p: hijax.lift(f)(quantize_model(f, p, x, "int4"), x)
    close(jax.jit(jax.grad(loss))(tree)["w"], jax.grad(f)(tree, x)["w"])


def test_a_batch_may_hold_flags_and_types():
    f = lambda p, batch: batch["x"] @ (p["w"].T if batch["turned"] else p["w"])
    batch = {"x": jax.ShapeDtypeStruct((4, 64), jnp.float32), "turned": True}
    assert abstractly(f, {"w": (64, 64)}, batch)["w"].axes == (1,)


def test_the_default_is_more_accurate_than_plain_rounding_in_the_same_groups():
    w = normal(256, 64)
    q = quantize_model(lambda w, x: x @ w, w, normal(1, 256), "int4")
    plain = quantize(w, "int4", axis=0, group_size=32)
    assert jnp.linalg.norm(q.materialize() - w) < jnp.linalg.norm(plain.materialize() - w)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "int9"}, ValueError, "Unknown format"),
        ({"format": {"kernal": "int4"}}, ValueError, "'kernal' in `format` matches no array"),
        ({"select": "kernal"}, ValueError, "matches no array"),
        ({"axis": 0}, TypeError, "finds each weight's axis"),
        ({"groupsize": 32}, TypeError, "no option 'groupsize'"),
        ({"format": "int4", "group_size": 0}, ValueError, "positive integer"),
        ({"format": "int4", "group_size": 1}, ValueError, "(?s)no weight.*share a scale"),
        ({"format": "mxfp4", "group_size": 64}, ValueError, "groups of 32"),
        ({"f": lambda p, x: x}, ValueError, "(?s)found no weight.*feeds no product"),
        ({"f": {}}, TypeError, "first argument is a dict"),
        ({"batch": "int4"}, TypeError, "`batch` is missing"),
        ({"f": lambda x: x, "batch": "int4"}, TypeError, "`f` is missing"),
        ({"f": lambda p, a, b: a}, TypeError, "two arguments.*is a tuple"),
        ({"format": np.ones(2)}, TypeError, "`format` is an array.*is a tuple"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    usual = {"f": lambda p, x: x @ p["w"], "tree": {"w": normal(64, 64)}, "batch": normal(1, 64)}
    with pytest.raises(error, match=message):
        quantize_model(**usual | arguments)


def test_a_second_input_is_shown_its_place():
    with pytest.raises(TypeError, match=r"too many.*\(f, tree, batch, format\).*\(a, b\)"):
        quantize_model(lambda w, a, b: a @ w + b, normal(64, 64), normal(64), normal(64), "int4")


def test_quantize_tree_refuses_an_axis_that_multiplies_the_bits():
    tree = {"query": normal(64, 4, 16), "tiny": normal(4, 4)}
    with pytest.raises(ValueError, match=r"'query'.*12.0 bits.*such as axis=0"):
        quantize_tree(tree, "int4", select="query", axis=-2)
    with pytest.raises(ValueError, match="20.0 bits.*larger groups"):
        quantize_tree(tree, "int4", select="query", axis=0, group_size=2)
    assert quantize_tree(tree, "int4", select="tiny", axis=0)["tiny"].bits == 4


def test_a_weight_knows_every_input_axis_for_as_long_as_it_has_them(tmp_path):
    f = lambda w, x: jnp.einsum("thk,lhkd->ltd", x, w)
    q = quantize_model(f, normal(3, 2, 32, 48), normal(4, 2, 32), "int4")
    hijax.save(tmp_path / "q.safetensors", q)
    stepped = hijax.apply_tangent(q, normal(*q.shape), 0.1)
    assert (
        jax.typeof(hijax.load(tmp_path / "q.safetensors")) == jax.typeof(stepped) == jax.typeof(q)
    )
    moved = q, q[0], q.transpose(3, 1, 2, 0)[..., 0], q[None], q.reshape(3, 64, 48)
    assert [jax.typeof(x).input_axes for x in moved] == [(1, 2), (0, 1), (1, 2), (2, 3), (1,)]


@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4"])
def test_a_large_weight_goes_in_pieces_and_comes_out_the_same(format, monkeypatch):
    f, w, x = USES["output"][0], np.asarray(normal(2, 32, 19)), normal(4, 64)
    whole, sizes = quantize_model(f, w, x, format), []
    monkeypatch.setattr(converting, "LARGEST_WHOLE", 0)
    noting = lambda x, **options: sizes.append(x.size) or quantize(x, **options)
    monkeypatch.setattr(converting, "quantize", noting)
    pieces = quantize_model(f, w, x, format)
    assert jax.typeof(pieces) == jax.typeof(whole) and sizes[-1] <= w.size / 2
    np.testing.assert_array_equal(pieces.materialize(), whole.materialize())
