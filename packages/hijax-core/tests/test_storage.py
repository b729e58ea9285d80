"""What `hijax.save` writes, `hijax.load` gives back bit for bit."""

import collections
import dataclasses
import enum
import pathlib
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hijax
from hijax_qarray import QArray, quantize
from hijax_rank1 import LowRank, Rank1, low_rank, outer
from hijax_tuple import HiTup, make_tup

FORMATS = ["int8", "int4", "nf4", "fp8_e4m3", "fp8_e5m2"]
DTYPES = sorted({np.dtype(x).name for x in vars(jnp).values() if type(x) is type(jnp.float32)})
ON_DEVICE = ["bool", "int8", "uint32", "float16", "bfloat16", "float32", "complex64", "int4"]
ON_DEVICE += ["uint2", "float4_e2m1fn", *(name for name in DTYPES if name.startswith("float8_e4"))]
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def again(path, tree):
    hijax.save(path, tree)
    return hijax.load(path)


def bits(x):
    """A form of a tree that is equal only if every class, order and bit is."""
    if isinstance(x, dict):
        return type(x), [(bits(key), bits(child)) for key, child in x.items()]
    if isinstance(x, list | tuple):
        return type(x), [bits(child) for child in x]
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return type(x), x.dtype, x.shape, np.asarray(x).tobytes()
    if isinstance(x, float | complex):
        return type(x), struct.pack("dd", x.real, x.imag)
    if isinstance(x, QArray | Rank1 | LowRank | HiTup):
        return jax.typeof(x), bits(jax.tree.leaves(hijax.to_arrays(x)))
    return type(x), x


def noise(dtype, shape, seed=0):
    """Random bit patterns, NaN payloads included."""
    dtype = np.dtype(dtype)
    narrow = {"bool": 1, "int4": 4, "uint2": 2, "float4_e2m1fn": 4}.get(dtype.name, 8)
    size = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(0, 2**narrow, size, np.uint8)
    return data.view(dtype).reshape(shape)


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_arrays_of_every_dtype_and_layout(path, dtype):
    x = noise(dtype, (4, 6))
    tree = [x, x.T, x[::2, ::-3], x[:0], x[0, 0, ...], np.broadcast_to(x[0], (3, 6))]
    assert bits(again(path, tree)) == bits(tree)


@pytest.mark.parametrize("dtype", ON_DEVICE)
def test_jax_arrays(path, dtype):
    tree = [jax.device_put(noise(dtype, shape)) for shape in [(3, 5), (), (2, 0)]]
    assert bits(again(path, tree)) == bits(tree)


def test_numpy_scalars_big_endian_arrays_and_float0(path):
    zero = np.zeros((2, 3), jax.dtypes.float0)
    scalar, big, loaded = again(path, [np.float64(0.1), np.array([1, 2], ">i4"), zero])
    assert bits(scalar) == bits(np.float64(0.1))
    assert big.tolist() == [1, 2]
    assert (loaded.dtype, loaded.shape) == (zero.dtype, zero.shape)


def test_a_64_bit_jax_array_is_not_rounded_without_x64(path):
    with jax.enable_x64():
        assert isinstance(again(path, jnp.array([0.1])), jax.Array)
    assert bits(hijax.load(path)) == bits(np.array([0.1]))


def test_64_bit_components_ask_for_x64(path):
    with jax.enable_x64():
        hijax.save(path, outer(jnp.ones(2), jnp.ones(3)))
    with pytest.raises(ValueError, match="float64 components.*jax_enable_x64"):
        hijax.load(path)


def test_weak_types_survive(path):
    tree = [jnp.asarray(3), jnp.full((2,), 0.5), jnp.float32(1)]
    loaded = again(path, tree)
    assert [x.weak_type for x in loaded] == [True, True, False]
    assert bits(loaded) == bits(tree)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_typed_keys(path, impl):
    keys = jax.random.split(jax.random.key(7, impl=impl), (2, 3))
    loaded, one, held = again(path, [keys, keys[1, 2], make_tup(keys)])
    assert loaded.dtype == keys.dtype and loaded.shape == (2, 3)
    assert (loaded == keys).all() and (held[0] == keys).all()
    assert jax.random.bits(one) == jax.random.bits(keys[1, 2])


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(max_size=5),
    st.binary(max_size=3),
)
awkward = st.sampled_from(["a", "b", "a/b", "a.b", "", "0", 0, "__metadata__", "a~2", "\ud800"])
keys = awkward | scalars | st.tuples(awkward, scalars)
shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)
arrays = st.builds(noise, st.sampled_from(DTYPES), shapes, st.integers(0, 99))
trees = st.recursive(
    arrays | scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@settings(seeded, max_examples=120)
@given(tree=trees)
def test_any_tree(path, tree):
    assert bits(again(path, tree)) == bits(tree)


@settings(seeded, max_examples=12)
@given(
    format=st.sampled_from(FORMATS),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    axis=st.sampled_from([0, -1, (0, 1)]),
    group_size=st.sampled_from([None, 2, 4]),
    symmetric=st.booleans(),
    dtype=st.sampled_from(["float32", "bfloat16"]),
)
def test_any_quantized_array(path, format, shape, dtype, **options):
    q = quantize(np.random.default_rng(0).normal(size=shape).astype(dtype), format, **options)
    assert bits(again(path, {"w": q})) == bits({"w": q})


@pytest.mark.parametrize("format", FORMATS)
def test_zero_points_that_are_all_zero_stay(path, format):
    q = quantize(jnp.arange(8.0).reshape(2, 4), format)
    fields = {"format": format, "packed_axis": q.packed_axis}
    asymmetric = QArray(q.qvalue, q.scale, jnp.zeros_like(q.scale), **fields)
    loaded = again(path, asymmetric)
    assert not loaded.symmetric
    assert bits(loaded) == bits(asymmetric)


def test_nested_hi_values(path):
    q = quantize(jnp.arange(6.0).reshape(3, 2))
    tree = make_tup(q, make_tup(), make_tup(jnp.int4(3), outer(jnp.ones(2), jnp.ones(3))))
    assert bits(again(path, tree)) == bits(tree)


def test_tensors_have_readable_names_and_any_reader_can_open_them(path):
    w, name = jnp.arange(6.0).reshape(2, 3), "größe"
    tree = {"a": {"b": w}, "a/b": w + 1, "layers": [{"w": quantize(w)}], name: w}
    hijax.save(path, tree)
    tensors = safetensors.numpy.load_file(path)
    assert set(tensors) == {"a/b", "a/b~2", "layers/0/w/qvalue", "layers/0/w/affine", name}
    np.testing.assert_array_equal(tensors["a/b~2"], w + 1)


def test_the_same_tree_makes_the_same_bytes(path):
    tree = {name: jnp.ones(3) for name in "qwerty"}
    hijax.save(path, tree)
    first = path.read_bytes()
    hijax.save(path, hijax.load(path))
    assert path.read_bytes() == first


def test_a_file_from_elsewhere_is_a_dict_of_arrays(path):
    tensors = {"a.b/c": noise("float8_e4m3fn", (2, 2)), "ids": np.array([2**40])}
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    expected = {"a.b/c": jnp.asarray(tensors["a.b/c"]), "ids": tensors["ids"]}
    assert bits(hijax.load(path)) == bits(expected)


def test_other_nodes_come_back_as_plain_containers(path):
    point = collections.namedtuple("Point", "y x")(1, collections.OrderedDict(b=2, a=jax.nn.relu))
    assert bits(again(path, point)) == bits({"y": 1, "x": {"b": 2, "a": None}})


def test_keys_that_equal_plain_ones_come_back_plain(path):
    tree = {np.int64(3): 1, enum.StrEnum("Part", ["head"]).head: 2}
    assert bits(again(path, tree)) == bits({3: 1, "head": 2})


@dataclasses.dataclass
class Layer:
    weight: jax.Array

    def __call__(self, x):
        return x @ self.weight


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: len, "'a/0': it is a builtin_function_or_method.*Leave it out"),
        (lambda: {1, 2}, "'a/0': it is a set"),
        (lambda: jax.ShapeDtypeStruct((), "float32"), "it is a ShapeDtypeStruct"),
        (lambda: np.array(["text"]), "its dtype, <U4, is not one of JAX's"),
        (lambda: np.array([None]), "its dtype, object,"),
        (lambda: np.ma.array([1], mask=[True]), "masked array"),
        (lambda: {frozenset(): 1}, r"its key frozenset\(\) is a frozenset.*Use a string"),
        (lambda: collections.OrderedDict(f=Layer(jnp.ones(2))), "'a/0/f': it is a Layer.*pytree"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_writing(path, make, message):
    with pytest.raises(TypeError, match=message):
        hijax.save(path, {"a": [make()]})
    assert not list(path.parent.iterdir())


def test_tracers_are_refused(path):
    with pytest.raises(TypeError, match="the root: it is a tracer. Call save outside jit"):
        jax.jit(lambda q: hijax.save(path, q))(quantize(jnp.ones((2, 2))))


def test_save_and_load_have_the_same_depth_limit(path):
    tree = quantize(jnp.ones((2, 2)))
    for _ in range(64):
        tree = {"k": tree}
    assert bits(again(path, tree)) == bits(tree)
    with pytest.raises(ValueError, match="more than 64 levels deep"):
        hijax.save(path, [tree])
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="does not contain itself"):
        hijax.save(path, loop)


@dataclasses.dataclass(frozen=True)
class Tagged:
    data: jax.Array
    tag: str


@dataclasses.dataclass(frozen=True)
class TaggedTy(hijax.HiType):
    size: int
    tag: str

    def lo_ty(self):
        return [hijax.ShapedArray((self.size,), jnp.dtype("float32"))]

    def lower_val(self, value):
        return [value.data]

    def raise_val(self, data):
        return Tagged(data, self.tag)

    def to_json(self):
        return {"size": self.size, "tag": self.tag}

    @classmethod
    def from_json(cls, data):
        return cls(**data)


hijax.register_hitype(Tagged, lambda value: TaggedTy(value.data.size, value.tag))


@pytest.fixture
def tagged():
    class Plugin:
        @hijax.hookimpl
        def hijax_types(self):
            return {"tags/Tagged": TaggedTy}

    hijax.register_plugin(Plugin(), "tags")
    yield Tagged(jnp.arange(3.0), "metres")
    hijax.unregister_plugin("tags")


def test_a_hand_written_type(path, tagged):
    loaded = again(path, tagged)
    assert (loaded.tag, loaded.data.tolist()) == ("metres", [0, 1, 2])


@pytest.mark.parametrize("wrap", [lambda x: x, make_tup])
def test_a_type_that_no_plugin_names_is_refused(path, wrap):
    with pytest.raises(TypeError, match="'w': no plugin names the type TaggedTy.*`hijax_types`"):
        hijax.save(path, {"w": wrap(Tagged(jnp.ones(2), "m"))})
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("to_json", hijax.HiType.to_json, "Saving.*to_json"),
        ("to_json", lambda self: {"tag": {1}}, r"returned \{1\}, which is not JSON data"),
        ("to_json", lambda self: {"size": 9, "tag": ""}, "would not load again.*do not fit"),
        ("from_json", hijax.HiType.from_json, "would not load again.*from_json"),
    ],
)
def test_a_type_that_would_not_load_is_refused(
    path, tagged, monkeypatch, method, replacement, message
):
    monkeypatch.setattr(TaggedTy, method, replacement)
    with pytest.raises(TypeError, match=message):
        hijax.save(path, tagged)


def test_low_rank(path):
    value = low_rank(jnp.ones((4, 2)), jnp.ones((2, 3), jnp.float32))
    assert bits(again(path, value)) == bits(value)


def test_the_version_1_file_still_loads():
    """Files that users have must load for good, so this file is never written again."""
    tree = hijax.load(pathlib.Path(__file__).parent / "data" / "version1.safetensors")
    key = tree.pop("key")
    assert (str(key.dtype), jax.random.key_data(key).tolist()) == ("key<fry>", [0, 42])
    step, mask = tree.pop("step"), tree.pop("model")
    assert (step.item(), step.weak_type) == (1000, True)
    assert mask == {"width": 4, "activation": None}
    assert bits(tree.pop("plain")) == bits(
        {
            "float32": jnp.array([[1.5, -2.0]]),
            "bfloat16": jnp.array([0.5, 3.0], jnp.bfloat16),
            "int4": jnp.array([-8, 7, 1], jnp.int4),
            "float64": np.array([0.1]),
            "complex128": np.complex128(1 + 2j),
            ("a/b", 7): [None, True, 2**70, -0.0, float("inf"), 1j, "é", b"\x00\xff", ()],
        }
    )
    nested = tree.pop("tuple")
    assert str(jax.typeof(nested)) == "Tup{int32[2],q8[1,2]}"
    assert (nested[0].tolist(), hijax.materialize(nested[1]).tolist()) == ([5, 6], [[127, -3]])
    assert (type(tree["rank1"]), type(tree["low_rank"])) == (Rank1, LowRank)
    expected = {
        "int8": [[63.5, -0.5, 1], [254, 0, -256]],
        "int4": [[-8, 7, 2, -2, 1.5]],
        "nf4": [[-2, 0], [2, 4]],
        "fp8_e4m3": [[224, -0.75]],
        "fp8_e5m2": [[1, 5], [3, -3]],
        "rank1": [[3, 4, 5], [6, 8, 10]],
        "low_rank": [[1, 2, 3], [3, 4, 7]],
    }
    assert {name: x.tolist() for name, x in hijax.materialize(tree).items()} == expected
    assert [tree[name].format_name for name in FORMATS] == FORMATS
    assert tree["nf4"].dtype == jnp.bfloat16
