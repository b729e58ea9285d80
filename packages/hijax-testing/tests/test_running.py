"""The pytest plugin, the command, and the runs that must fail."""

import dataclasses
import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import hijax
from hijax_testing import Case, ConformanceError, _cli, check, parametrize_with_checks

pytestmark = pytest.mark.slow

double = hijax.primitive(name="double")(lambda x: 2 * x)
CASE = Case(
    "double", double, lambda key: (jax.random.normal(key, (2,)),), lambda x: x + x, primitive=double
)


def run_pytest(folder, text, *options, **env):
    (folder / "test_it.py").write_text(text)
    clean = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options]
    return subprocess.run(command, cwd=folder, env=clean | env, capture_output=True, text=True)


def test_an_unrelated_project_is_left_alone(tmp_path):
    text = """
import os, sys
def test_it():
    assert "hijax_testing._pytest_plugin" in sys.modules
    assert not {"jax", "hijax"} & set(sys.modules) and "XLA_FLAGS" not in os.environ
"""
    only_ours = "-p", "hijax_testing._pytest_plugin"
    done = run_pytest(tmp_path, text, *only_ours, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout
    assert "hijax conformance" not in done.stdout


DOWNSTREAM = """
import jax
from hijax_testing import Case, parametrize_with_checks

case = Case("sine", jax.numpy.sin, lambda key: (jax.random.normal(key, (2,)),), jax.lax.sin)

@parametrize_with_checks(case, checks=["eager", "kernels"])
def test_it(case, check, hijax_case):
    assert hijax_case is case
    check(case)

@parametrize_with_checks(case)
def test_all(case, check):
    pass

def test_fixtures(hijax_platform, hijax_mesh, hijax_auto_mesh, hijax_key):
    assert (hijax_platform, hijax_mesh.size, hijax_auto_mesh.auto_axes) == ("cpu", 8, ("i",))
    assert jax.random.uniform(hijax_key) < 1
"""


def test_ids_fixtures_and_the_summary(tmp_path):
    done = run_pytest(tmp_path, DOWNSTREAM, "-v", JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stdout
    assert "test_it[sine-eager] PASSED" in done.stdout
    assert "test_it[sine-kernels] SKIPPED" in done.stdout
    assert "test_all[sine-vmap] PASSED" in done.stdout
    assert not re.search(r"test_all\[sine-(type_|one_equation)", done.stdout)
    assert re.search(r"hijax conformance: \d+ passed, 0 failed, 1 skipped", done.stdout)


ONE_DEVICE = """
import jax, jax.numpy as jnp
import hijax
assert len(jax.devices()) == 1
from hijax_testing import Case, check_names, parametrize_with_checks

@hijax.hitype("... n", tangent="self")
class Pair:
    halves: jax.Array = hijax.component("... k n")
    materialize = lambda self: self.halves.sum(-2)

folded = lambda x: hijax.materialize(x).reshape(2, 2).T.reshape(4)
case = Case("folded", folded, lambda key: (Pair(jax.random.normal(key, (2, 4))),), folded)
on_a_mesh = [n for n in check_names() if any(w in n for w in ("shard", "collective", "auto_axes"))]

@parametrize_with_checks(case, checks=on_a_mesh)
def test_it(case, check):
    check(case)
"""


def test_one_device_with_no_settings(tmp_path):
    done = run_pytest(tmp_path, ONE_DEVICE, JAX_PLATFORMS="cpu")
    assert "hijax conformance: 6 passed, 0 failed, 2 skipped" in done.stdout, done.stdout


NOXFILE = """
from hijax_testing import nox_sessions

nox_sessions(install=["./absent"], pytest_args=["-q", "-p", "no:cacheprovider", "chosen.py"])
"""


def test_the_nox_sessions_take_their_arguments(tmp_path):
    (tmp_path / "noxfile.py").write_text(NOXFILE)
    (tmp_path / "chosen.py").write_text(
        "import os\ndef test_it(): assert os.environ['HIJAX_PLATFORM'] == 'cpu'"
    )
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

    def nox(*options):
        command, env = [sys.executable, "-m", "nox", *options], os.environ | {"PATH": path}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    done = nox("--no-venv", "-s", "cpu")
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stderr
    assert "install jax ./absent" in nox("-db", "venv", "-s", "cpu").stderr


def test_the_wrong_platform_never_passes(monkeypatch):
    monkeypatch.setenv("HIJAX_PLATFORM", "tpu" if jax.default_backend() != "tpu" else "cpu")
    with pytest.raises(RuntimeError, match="HIJAX_PLATFORM asks for .pu, but JAX is running on"):
        check(CASE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parametrize_with_checks(), "There are no cases"),
        (lambda: parametrize_with_checks("absent"), "No plugin is named 'absent'"),
        (lambda: parametrize_with_checks(CASE, CASE), "Several cases are named"),
        (lambda: check(CASE, []), "There are no checks"),
        (lambda: check(CASE, ["vmpa"]), r"no check named \['vmpa'\]. The checks are eager"),
        (
            lambda: check(dataclasses.replace(CASE, known_faults={"jitt": "a typo"})),
            "no check named",
        ),
        (lambda: dataclasses.replace(CASE, known_faults={"jit": ""}), "gives no reason"),
    ],
)
def test_a_run_that_would_test_nothing(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def failure_blocks(case, checks):
    with pytest.raises(ConformanceError) as raised:
        check(case, checks)
    return str(raised.value).split("\n\n")


def test_a_wrong_result_is_reported_once():
    case = dataclasses.replace(CASE, reference=lambda x: 2.01 * x)
    (block,) = failure_blocks(case, ["eager", "jit", "vmap"])
    assert block.count("look at") == 1 and block.endswith("in this way: jit, vmap.")
    assert "`rtol` or `atol`" in block and "`surrogate`" in block


def test_one_error_is_reported_once_and_apart_from_others():
    def broken(x):
        raise NotImplementedError("no rule")

    case = dataclasses.replace(CASE, operation=broken, unsupported={"vmap": "another error"})
    shared, marked = failure_blocks(case, ["eager", "vmap", "jit"])
    assert "no rule" in shared and shared.endswith("in this way: jit.")
    assert "must raise an error like" in marked


@pytest.mark.parametrize(
    ("cases", "status", "text"),
    [
        ([CASE], 0, "eager    .\nkernels  -\n"),
        ([dataclasses.replace(CASE, reference=jnp.sin)], 1, "In double, look at the body."),
        ([dataclasses.replace(CASE, primitive=None)], 1, "has no case for ['double']"),
        ([], 2, "has no cases"),
    ],
)
def test_the_command(cases, status, text, capsys):
    assert run_command(cases, "--check", "eager", "--check", "kernels") == status
    assert text in "".join(capsys.readouterr())


def run_command(cases, *options):
    hooks = {
        "hijax_cases": hijax.hookimpl(lambda: cases),
        "hijax_primitives": hijax.hookimpl(lambda: [double]),
    }
    hijax.register_plugin(types.SimpleNamespace(**hooks), "mine")
    try:
        return _cli.main(["mine", *options])
    finally:
        hijax.unregister_plugin("mine")


def test_the_command_fails_if_it_skips_everything(capsys):
    assert run_command([CASE], "--check", "kernels") == 2
    printed = capsys.readouterr()
    assert "0 passed, 0 failed, 1 skipped" in printed.out and "nothing was tested" in printed.err


def test_the_command_lists_checks_and_cases(capsys):
    assert _cli.main(["--list"]) == 0
    assert {"eager", "type_storage"} < set(capsys.readouterr().out.splitlines())
    for name in ("tuple", "hijax-tuple", "hijax_tuple"):
        assert _cli.main([name, "--list"]) == 0
        assert "make_tup" in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("name", ["eager", "jvp", "vjp", "linearize", "vmap", "scan"])
def test_a_derived_rule_is_never_blamed(name):
    (block,) = failure_blocks(dataclasses.replace(CASE, reference=jnp.sin), [name])
    assert "In double, look at the body" in block


def test_a_rule_is_blamed_for_those_derived_from_it():
    wrong = hijax.primitive(name="wrong")(lambda x: 2 * x)
    wrong.defjvps(lambda tangent, result, x: 3 * tangent)
    (block,) = failure_blocks(dataclasses.replace(CASE, operation=wrong, primitive=wrong), ["vjp"])
    assert "In wrong, look at the jvp rule, from which" in block


def test_an_error_may_be_jaxs_own():
    operation = lambda x: 2 * x if x.sum() > 0 else x + x
    (block,) = failure_blocks(dataclasses.replace(CASE, operation=operation), ["jit"])
    assert "on plain arrays too" in block and "list 'jit' in the case's `unsupported`" in block


def test_a_derived_method_of_a_type_is_never_blamed():
    @hijax.hitype("... n")
    class Centred:
        x: jax.Array = hijax.component("... n")

        def materialize(self):
            return self.x - self.x.mean()  # It mixes the elements of a batch.

    inputs = lambda key: (Centred(jax.random.normal(key, (3,))),)
    (block,) = failure_blocks(
        Case("centred", hijax.materialize, inputs, lambda x: x), ["type_vmap"]
    )
    assert "what the @hitype class declares" in block and "dec_rank" not in block
