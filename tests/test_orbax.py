"""`hijax.orbax`, against Orbax itself."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import hijax
from helpers import import_nnx
from hijax.orbax import Checkpointer, Restore, Save
from hijax_qarray import quantize, quantize_tree
from hijax_rank1 import lora
from hijax_tuple import make_tup

W = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)


def weight(format="nf4", matrix=W, **options):
    return quantize(matrix, format, **{"axis": 0, "group_size": 4} | options)


def tree(matrix=W):
    return {
        "layers": [{"w": weight(matrix=matrix)}, {"w": weight("fp8_e4m3", matrix)}],
        "adapted": lora(weight("int8", matrix), matrix[:, :2], matrix[:2], 0.5),
        "pair": make_tup(matrix[0], matrix[1:3].astype(jnp.bfloat16)),
        "bias": jnp.asarray(matrix[0]),
    }


def same(found, expected):
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    leaves = (jax.tree.leaves(hijax.to_arrays(x)) for x in (found, expected))
    for x, y in zip(*leaves, strict=True):
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


@pytest.fixture
def checkpointer():
    with Checkpointer() as opened:
        yield opened


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax") / "step"
    with Checkpointer() as checkpointer:
        checkpointer.save(folder, tree(), custom_metadata={"run": 7})
    return folder


@pytest.mark.parametrize(
    "like", [lambda: tree(2 * W + 1), lambda: jax.eval_shape(tree), lambda: None]
)
def test_restoring_with_values_types_or_no_template(checkpointer, saved, like):
    same(checkpointer.restore(saved, like()), tree())


def test_a_manager_keeps_the_types_of_each_step_and_item(tmp_path):
    both = lambda model, notes: ocp.args.Composite(model=model, notes=notes)
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as m:
        for step, state in enumerate([{"w": weight()}, {"w": weight("int4")}, tree()]):
            m.save(step, args=both(Save(state), ocp.args.JsonSave({"step": step})))
    with ocp.CheckpointManager(tmp_path) as m:
        assert list(m.all_steps()) == [1, 2]
        same(m.restore(1).model, {"w": weight("int4")})
        found = m.restore(2, args=both(Restore(jax.eval_shape(tree)), ocp.args.JsonRestore()))
        same(found.model, tree())
        assert found.notes == {"step": 2}
        with pytest.raises(ValueError, match="at 'w' it has qint4"):
            m.restore(1, args=ocp.args.Composite(model=Restore({"w": weight()})))


def test_a_manager_that_is_given_the_checkpointer(tmp_path):
    with ocp.CheckpointManager(tmp_path, checkpointers=Checkpointer()) as manager:
        manager.save(0, {"w": weight()})
        manager.wait_until_finished()
        same(manager.restore(0), {"w": weight()})
        same(manager.restore(0, {"w": jax.typeof(weight())}), {"w": weight()})


def test_the_options_are_those_of_orbaxs_own(tmp_path):
    options = {"async_options": ocp.AsyncOptions(timeout_secs=60), "use_ocdbt": False}
    with Checkpointer(**options) as checkpointer:
        checkpointer.save(tmp_path / "a", {"w": weight()})
        same(checkpointer.restore(tmp_path / "a"), {"w": weight()})
    assert not (tmp_path / "a" / "manifest.ocdbt").exists()


@pytest.mark.parametrize(
    "other", [lambda: weight("int4"), lambda: weight(group_size=8), lambda: jnp.asarray(W)]
)
def test_a_template_of_another_type_is_refused(checkpointer, saved, other):
    like = tree()
    like["layers"][0]["w"] = wrong = other()
    with pytest.raises(ValueError, match="'layers/0/w'") as error:
        checkpointer.restore(saved, like, strict=False)
    assert str(jax.typeof(weight())) in str(error.value)
    assert ("plain array" if isinstance(wrong, jax.Array) else str(jax.typeof(wrong))) in str(
        error.value
    )


def test_a_nested_type_or_a_static_field_that_differs_is_refused(checkpointer, saved):
    for adapted in (
        lora(weight("int4"), W[:, :2], W[:2], 0.5),
        lora(weight("int8"), W[:, :2], W[:2]),
    ):
        with pytest.raises(ValueError, match="'adapted'"):
            checkpointer.restore(saved, tree() | {"adapted": adapted})
    with pytest.raises(ValueError, match="'bias' it has no hi value"):
        checkpointer.restore(saved, tree() | {"bias": weight()})


def test_orbax_itself_reads_the_arrays_and_the_metadata(checkpointer, saved):
    with ocp.StandardCheckpointer() as plain:
        same(hijax.from_arrays(plain.restore(saved, hijax.to_arrays(tree(-W)))), tree())
        assert plain.metadata(saved).custom_metadata["run"] == 7
    same(hijax.from_arrays(checkpointer.restore(saved, hijax.to_arrays(tree(-W)))), tree())


def test_a_checkpoint_of_to_arrays_opens_with_a_warning(checkpointer, tmp_path):
    with ocp.StandardCheckpointer() as plain:
        plain.save(tmp_path / "old", hijax.to_arrays({"w": weight()}))
    with pytest.warns(UserWarning, match="records no types"):
        same(checkpointer.restore(tmp_path / "old", {"w": weight(matrix=-W)}), {"w": weight()})


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_values_go_where_the_template_is(checkpointer, tmp_path, kind):
    mesh = jax.make_mesh((4,), ("i",), (kind,))
    rows, columns = (jax.NamedSharding(mesh, spec) for spec in (jax.P("i"), jax.P(None, "i")))
    checkpointer.save(tmp_path / "a", {"w": hijax.device_put(weight(), rows)})
    moved = hijax.device_put(weight(matrix=-W), columns)
    templates = [moved, jax.typeof(moved)] if kind is jax.sharding.AxisType.Explicit else [moved]
    for like in templates:
        with jax.set_mesh(mesh):
            found = checkpointer.restore(tmp_path / "a", {"w": like})["w"]
        assert found.qvalue.sharding.is_equivalent_to(columns, 2)
        assert found.scale.sharding.is_equivalent_to(columns, 2)
        same(hijax.device_get(found), hijax.device_get(weight()))


def test_nothing_is_written_for_a_type_that_no_plugin_names(checkpointer, tmp_path):
    @hijax.hitype("n")
    class Unnamed:
        data: jax.Array = hijax.component("n")

    with pytest.raises(TypeError, match="no plugin names"):
        checkpointer.save(tmp_path / "a", {"x": Unnamed(jnp.ones(2))})
    with pytest.raises(ValueError, match="holds the types"):
        checkpointer.save(tmp_path / "a", tree(), custom_metadata={"hijax": 1})
    assert not list(tmp_path.iterdir())


def test_a_tied_nnx_model(checkpointer, tmp_path):
    nnx = import_nnx()

    def build(seed):
        rngs = nnx.Rngs(seed)
        layers = [nnx.Linear(8, 8, rngs=rngs) for _ in range(2)]
        layers[1].kernel = layers[0].kernel
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        return quantize_tree(model, "int4", select="kernel", axis=0)

    checkpointer.save(tmp_path / "a", model := build(0))
    found = checkpointer.restore(tmp_path / "a", nnx.eval_shape(lambda: build(1)))
    assert found.layers[0].kernel is found.layers[1].kernel
    state = checkpointer.restore(tmp_path / "a", nnx.state(build(1)))
    same(state.layers[0], nnx.state(model).layers[0])
    np.testing.assert_array_equal(hijax.lift(found)(W), hijax.lift(model)(W))
    with pytest.raises(ValueError, match="'layers/1/kernel/value'"):
        checkpointer.restore(tmp_path / "a", jax.tree.map(lambda x: x, model))


@pytest.mark.filterwarnings("error:.*records no types")
def test_a_missing_checkpoint_is_not_taken_for_an_untyped_one(tmp_path):
    with Checkpointer() as checkpointer, pytest.raises(FileNotFoundError):
        checkpointer.restore(tmp_path / "absent", {"w": weight()})
