"""GGUF files, against the `gguf` package's own writer and decoder."""

import os
import struct
import tracemalloc

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax._cli import main
from hijax_hub import Permuted, save_gguf
from hijax_qarray import Transformed, from_codes, quantize, to_codes
from hijax_rank1 import lora

TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
BOOKS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
LLAMA = {"general.architecture": "llama"}
HALF = {"axis": -1, "group_size": 32, "scale_dtype": "float16"}


def random_blocks(rng, name, shape):
    """Random bytes, drawn again for each block whose values are not finite and normal."""
    block, size = gguf.GGML_QUANT_SIZES[Type[name]]
    count = int(np.prod(shape)) // block
    data = rng.integers(0, 256, (2 * count + 16, size), np.uint8)
    with np.errstate(all="ignore"):
        values = np.abs(gguf.dequantize(data, Type[name]))
    usable = ((values < 1e30) & ((values > 1e-30) | (values == 0))).all(axis=1)
    return data[usable][:count].reshape(*shape[:-1], -1)


def write(path, tensors, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind and Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def decoded(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def small(rng, path):
    tensors = {"w": (random_blocks(rng, "Q4_0", (2, 32)), "Q4_0"), "b": (np.ones(8, "f4"), None)}
    return write(path, tensors, lambda w: (w.add_token_list(["a", "b"]), w.add_token_types([1, 3])))


@pytest.mark.parametrize("name", TYPES)
def test_each_type_equals_the_makers_decoder_and_is_written_back(rng, path, in_pieces, name):
    data = random_blocks(rng, name, (20, 512))
    tree = hijax.load(write(path, {"w": (data, name)}))
    assert_array_equal(hijax.materialize(tree["w"]), gguf.dequantize(data, Type[name]), strict=True)
    assert hijax.nbytes(tree) <= 1.05 * data.nbytes
    save_gguf(path, tree, metadata=LLAMA)
    [tensor] = gguf.GGUFReader(path).tensors
    assert tensor.tensor_type.name == name
    assert_array_equal(tensor.data, data)


def test_every_type_that_the_package_decodes_is_tested():
    tested = {*TYPES, *BOOKS, "TQ1_0", "TQ2_0", "NVFP4", "BF16"}
    assert {kind.name for kind in gguf.quants._type_traits} == tested


@pytest.mark.parametrize("name", [*BOOKS, "TQ1_0", "TQ2_0", "NVFP4"])
def test_the_small_types_stay_small_multiply_and_are_written_back(rng, path, in_pieces, name):
    data = random_blocks(rng, name, (20, 512))
    if name == "NVFP4":
        data.reshape(-1, 36)[:, :4] &= 0x7F  # Its scales have no sign.
    w, dense = hijax.load(write(path, {"w": (data, name)}))["w"], gguf.dequantize(data, Type[name])
    assert_array_equal(hijax.materialize(w), dense, strict=True)
    assert hijax.nbytes(w) <= 1.5 * data.nbytes

    model = lambda w, x: (hijax.materialize(w[np.array([19, 0])]), x @ w.T)
    rows, columns = hijax.jit(hijax.lift(model, strict=True))(w, np.eye(512, dtype="f4")[299:302])
    assert_array_equal(rows, dense[[19, 0]])
    assert_allclose(columns, dense.T[299:302], rtol=1e-6)

    save_gguf(path, {"w": w}, metadata=LLAMA)
    assert decoded(path)["w"][0] == name.replace("TQ1", "TQ2")
    assert_array_equal(decoded(path)["w"][1], dense)


def test_a_step_moves_a_codebook_to_words_that_gguf_can_hold(rng, path):
    data, other = (random_blocks(rng, "IQ2_XXS", (2, 256)) for _ in range(2))
    other[:, :2], other[:, 9::8] = data[:, :2], other[:, 9::8] & 15 | data[:, 9::8] & 240
    w = hijax.load(write(path, {"w": (data, "IQ2_XXS")}))["w"]
    old, target = (gguf.dequantize(x, Type.IQ2_XXS) for x in (data, other))
    step = hijax.jit(hijax.apply_tangent)
    jax.tree.map(assert_array_equal, *hijax.to_arrays((step(w, target, 0.0), w)))
    assert_array_equal(hijax.materialize(step(w, target - old, 1.0)), target)
    halfway = step(w, target - old, 0.6)
    distance = lambda x: np.linalg.norm(x - (0.4 * old + 0.6 * target))
    assert distance(hijax.materialize(halfway)) < min(distance(old), distance(target))
    save_gguf(path, {"w": halfway}, metadata=LLAMA)
    assert_array_equal(decoded(path)["w"][1], hijax.materialize(halfway))


def test_codes_that_have_left_their_book_are_refused(rng, path):
    w = hijax.load(write(path, {"w": (random_blocks(rng, "IQ3_S", (1, 256)), "IQ3_S")}))["w"]
    parts = to_codes(w)._asdict() | {"codes": np.full(w.shape, 7, "u1")}
    with pytest.raises(ValueError, match="no longer words of IQ3_S's code book"):
        save_gguf(path, {"w": from_codes(**parts)}, metadata=LLAMA)


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XXS", "IQ1_M"])
@pytest.mark.parametrize("shape", [(256,), (3, 2, 256)])
def test_vectors_and_stacks_of_experts(rng, path, in_pieces, shape, name):
    data = random_blocks(rng, name, shape)
    w = hijax.load(write(path, {"w": (data, name)}))["w"]
    assert_array_equal(hijax.materialize(w), gguf.dequantize(data, Type[name]), strict=True)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_a_tied_embedding_is_looked_up_and_multiplied_under_strict_lift(rng, path, name):
    data = random_blocks(rng, name, (4, 256))
    w, dense = hijax.load(write(path, {"w": (data, name)}))["w"], gguf.dequantize(data, Type[name])
    model = lambda w, x: (hijax.materialize(w[np.array([2, 0])]), x @ w.T)
    run = lambda: hijax.jit(hijax.lift(model, strict=True))(w, np.eye(256, dtype="f4")[:3])
    with hijax.use_kernels(False):
        rows, columns = run()
    assert_array_equal(rows, dense[[2, 0]])
    assert_array_equal(columns, dense.T[:3])
    # A kernel takes an offset off before it scales, which rounds differently.
    sizes = np.abs(dense[:, :32]).max(axis=1)
    assert (np.abs(run()[1] - columns) <= 2 * np.finfo("f4").eps * sizes[None]).all()


def test_a_block_with_no_scale_is_its_offset(path):
    block = np.frombuffer(struct.pack("<ee", 0, 3) + bytes(range(16)), np.uint8)
    assert_array_equal(
        hijax.materialize(hijax.load(write(path, {"w": (block[None], "Q4_1")}))["w"]), 3
    )


def test_plain_tensors_keep_their_dtypes(path):
    tree = {
        name: jnp.arange(6).reshape(2, 3).astype(name)
        for name in ("float32", "float16", "bfloat16", "int8", "int32")
    }
    save_gguf(path, tree, metadata=LLAMA)
    assert [t.tensor_type.name for t in gguf.GGUFReader(path).tensors] == [
        "F32",
        "F16",
        "BF16",
        "I8",
        "I32",
    ]
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), hijax.load(path), tree)


def test_metadata_is_read_and_written_again_with_its_types(path, tmp_path):
    def prepare(writer):
        writer.add_block_count(3)
        writer.add_rope_freq_base(0.5)
        writer.add_token_list(["é", b"\xff".decode("latin-1"), ""])
        writer.add_token_scores([0.5, -1.0])
        writer.add_bool("flag", True)
        writer.add_int32("signed", 7)
        writer.add_uint64("wide", 1)
        writer.add_float64("double", 0.1)
        writer.add_array("bytes", b"\1\2")

    found = hijax.read_contents(write(path, {}, prepare)).metadata
    assert found["llama.block_count"] == 3 and type(found["llama.block_count"]) is int
    assert found["tokenizer.ggml.tokens"] == ["é", "ÿ", ""]
    save_gguf(tmp_path / "copy.gguf", {}, metadata=found)
    before, after = (gguf.GGUFReader(p).fields for p in (path, tmp_path / "copy.gguf"))
    for key in found:
        assert (after[key].types, after[key].contents()) == (
            before[key].types,
            before[key].contents(),
        )


def test_parts_load_from_any_one_and_a_missing_one_is_named(rng, path):
    tensors = {name: (random_blocks(rng, name, (1, 256)), name) for name in TYPES[:3]}
    write(path, tensors, lambda writer: writer.add_block_count(3), split_max_tensors=1)
    first, second, third = sorted(path.parent.iterdir())
    for part in (first, third):
        for name, w in (tree := hijax.load(part)).items():
            assert_array_equal(hijax.materialize(w), gguf.dequantize(tensors[name][0], Type[name]))
        assert list(tree) == list(tensors)
        assert hijax.read_contents(part).metadata == {**LLAMA, "llama.block_count": 3}
    second.write_bytes(third.read_bytes())
    with pytest.raises(ValueError, match="00002-of-00003.gguf: it is not part 2 of 3"):
        hijax.load(first)
    second.unlink()
    with pytest.raises(ValueError, match="model-00002-of-00003.gguf is missing. Download"):
        hijax.load(first)
    with pytest.raises(ValueError, match="one of 3 parts"):
        hijax.load(first.rename(path))


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")])
def test_like_shards_the_weights(rng, path, spec):
    data = random_blocks(rng, "Q4_K", (4, 512))
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), spec)
    like = {"w": jax.ShapeDtypeStruct((4, 512), jnp.float32, sharding=sharding)}
    w = hijax.load(write(path, {"w": (data, "Q4_K")}), like=like)["w"]
    for part in jax.tree.leaves(hijax.to_arrays(w)):
        assert part.addressable_shards[0].data.nbytes == part.nbytes // 2
    assert_array_equal(hijax.materialize(hijax.device_get(w)), gguf.dequantize(data, Type.Q4_K))


def test_reading_takes_little_more_than_the_tensor_and_its_result(rng, path, monkeypatch):
    monkeypatch.setattr("hijax_hub._assembly.WEIGHTS_AT_ONCE", 2**16)
    data = np.tile(random_blocks(rng, "Q4_K", (8, 1024)), (512, 1))
    entry = hijax.read_contents(write(path, {"w": (data, "Q4_K")})).entries["w"]
    entry.read()
    tracemalloc.start()
    entry.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.3 * data.nbytes


def test_inspect_shows_types_and_metadata(small, capsys):
    assert main(["inspect", str(small)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"general.architecture 'llama'", "w Q4_0 [2, 32] 36", "b float32 [8] 32"} <= set(lines)


def test_every_truncation_is_reported(small):
    content = small.read_bytes()
    for size in range(len(content)):
        small.write_bytes(content[:size])
        with pytest.raises(ValueError, match="Cannot load .*model.gguf: .*truncated.*Download"):
            hijax.load(small)


def test_a_false_byte_anywhere_in_the_header_is_a_value_error_or_harmless(small):
    content, refused = small.read_bytes(), 0
    for at in range(gguf.GGUFReader(small).data_offset):
        small.write_bytes(content[:at] + b"\x7f" + content[at + 1 :])
        try:
            assert hijax.nbytes(hijax.load(small)) <= len(content)
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {small}: ")
            refused += 1
    assert refused > 100


def test_an_unsupported_type_names_the_tensor(path):
    write(path, {"blk.0.w": (np.zeros((1, 292), np.uint8), "Q8_K")})
    with pytest.raises(ValueError, match="model.gguf: .*'blk.0.w' has the type Q8_K.*Q4_K_M"):
        hijax.load(path)


def test_a_big_endian_file_is_refused(path):
    write(path, {"b": (np.ones(8, "f4"), None)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="big-endian"):
        hijax.load(path)


def test_a_file_that_is_replaced_is_not_mixed_with_its_successor(small):
    entry = hijax.read_contents(small).entries["b"]
    save_gguf(small, {"b": jnp.zeros(8)}, metadata=hijax.read_contents(small).metadata)
    with pytest.raises(ValueError, match="changed before 'b' was read"):
        entry.read()


@pytest.mark.parametrize(
    ("format", "options", "expected"),
    [
        ("int4", {**HALF, "calibration": "signed"}, "Q4_0"),
        ("int3", HALF, "Q4_0"),
        ("int5", {**HALF, "group_size": 64}, "Q5_0"),
        ("int4", {**HALF, "symmetric": False}, "Q5_0"),
        ("int8", {**HALF, "group_size": None}, "Q8_0"),
        ("int6", {**HALF, "axis": None, "group_size": None}, "Q8_0"),
        ("uint4", HALF, "Q4_1"),
        ("uint5", HALF, "Q5_1"),
        ("iq4_nl", HALF, "IQ4_NL"),
        ("mxfp4", {"axis": -1}, "MXFP4"),
    ],
)
def test_our_values_are_written_exactly(rng, path, format, options, expected):
    q = quantize(rng.normal(size=(3, 128)).astype("f4"), format, **options)
    save_gguf(path, {"w": q}, metadata=LLAMA)
    kind, values = decoded(path)["w"]
    assert kind == expected
    assert_array_equal(values, hijax.materialize(q))


def test_a_transposed_value_is_written_by_its_own_rows(rng, path):
    q = quantize(rng.normal(size=(64, 3)).astype("f4"), "int4", **HALF | {"axis": 0}).T
    save_gguf(path, {"w": q}, metadata=LLAMA)
    assert_array_equal(decoded(path)["w"][1], hijax.materialize(q))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: quantize(w, "int4", axis=-1, group_size=32), "would round.*scale_dtype"),
        (lambda w: quantize(w, "nf4", **HALF), "levels of nf4.*Quantize it"),
        (lambda w: quantize(w, "int4", **HALF | {"axis": 0}), "each 32 entries.*its last axis"),
        (lambda w: quantize(w, "int4", **HALF | {"group_size": 16}), "each 32 entries"),
        (lambda w: quantize(w, "uint6", **HALF), "codes from 0 to 63 with offsets"),
        (lambda w: quantize(w[:, :48], "int8"), "multiple of 32"),
        (lambda w: lora(w, w[:, :1], w[:1]), "merge_adapters"),
        (lambda w: Permuted(w, jnp.arange(64)), "no such type"),
        (
            lambda w: Transformed(quantize(w), jnp.int8(w[0]), jnp.array(True), "oi", -1, 32),
            'method="plain"',
        ),
        (lambda w: w > 0, "is bool"),
        (
            lambda w: from_codes(
                np.zeros(w.shape, "i1"),
                np.ones(32, "f2"),
                zero_point=np.full(32, 0.5, "f2"),
                format="int4",
                blocks=(1, None),
            ),
            "fractions",
        ),
    ],
)
def test_what_gguf_cannot_hold_is_refused_and_nothing_is_lost(rng, small, make, message):
    before = small.read_bytes()
    with pytest.raises(ValueError, match=f"Cannot save .*model.gguf: 'w' .*{message}"):
        save_gguf(small, {"w": make(jnp.asarray(rng.normal(size=(32, 64)), "f4"))}, metadata=LLAMA)
    assert small.read_bytes() == before


def test_a_failed_write_leaves_the_old_file_and_no_other(small, monkeypatch):
    def fail(self, tensor):
        raise OSError(28, "No space left on device")

    before = small.read_bytes()
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(OSError, match="nothing was saved or replaced"):
        save_gguf(small, {"b": jnp.zeros(8)}, metadata=hijax.read_contents(small).metadata)
    assert (small.read_bytes(), list(small.parent.iterdir())) == (before, [small])


def test_the_file_and_then_its_name_reach_the_disk(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    save_gguf(path, {"b": jnp.zeros(8)}, metadata=LLAMA)
    assert synced == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]


def test_no_writer_takes_a_files_tokenizer_or_another_kind_of_file(small, tmp_path):
    before, tree = small.read_bytes(), hijax.load(small)
    with pytest.raises(ValueError, match="GGUF file, whose tokenizer and config would be lost"):
        hijax.save(small, tree)
    with pytest.raises(ValueError, match="holds a model's tokenizer, which would be lost"):
        save_gguf(small, tree, metadata=LLAMA)
    (other := tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="file of another kind"):
        save_gguf(other, tree, metadata=LLAMA)
    assert (small.read_bytes(), other.read_text()) == (before, "{}")


@pytest.mark.parametrize(
    "wrong",
    [{"llama.block_count": 2}, {"llama.embedding_length": 3}, {"tokenizer.ggml.tokens": ["a"]}],
)
def test_metadata_must_agree_with_the_tensors(path, wrong):
    tree = {"token_embd.weight": jnp.ones((2, 4)), "blk.0.w": jnp.ones(4)}
    with pytest.raises(ValueError, match=f"for {next(iter(wrong))}, and the tensors"):
        save_gguf(path, tree, metadata=LLAMA | wrong)


def test_mistaken_arguments(path):
    with pytest.raises(TypeError, match="path comes first"):
        save_gguf({}, path)
    with pytest.raises(TypeError, match="flat dict.*'layer' is a dict"):
        save_gguf(path, {"layer": {"w": jnp.ones(2)}})
    with pytest.raises(ValueError, match="needs its architecture"):
        save_gguf(path, {})
    with pytest.raises(ValueError, match="metadata at 'nested'"):
        save_gguf(path, {}, metadata={**LLAMA, "nested": {"a": 1}})
    with pytest.raises(ValueError, match="up to 63 bytes"):
        save_gguf(path, {"w" * 64: jnp.ones(2)}, metadata=LLAMA)


def test_a_big_endian_array_keeps_its_values(path):
    save_gguf(path, {"w": np.array([1, 2], ">f4")}, metadata={"general.architecture": "llama"})
    assert_array_equal(gguf.GGUFReader(path).tensors[0].data, [1, 2])
