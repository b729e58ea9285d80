"""Plugins as users meet them: installed distributions, found by a fresh interpreter."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

import hijax

pytestmark = pytest.mark.slow

KERNEL = """
import hijax

@hijax.hookimpl{options}
def hijax_kernel():
    return __name__
"""
GOOD = KERNEL.format(options="")
METRES = """
import hijax

@hijax.hitype("n")
class Metres:
    data: object = hijax.component("n")

@hijax.hookimpl
def hijax_types():
    return {"acme-units/Metres": Metres}
"""
PRELUDE = """
import json, sys, warnings
caught = []
warnings.simplefilter("always")
warnings.showwarning = lambda w, kind, *_: caught.append([kind.__name__, str(w)])

def answers():
    import hijax
    return [x for _, x in hijax.call_hook("hijax_kernel", primitive=None, platform="cpu")]

def errors():
    import hijax
    return {p.distribution: p.error for p in hijax.plugins()}

def message(f):
    try:
        f()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
"""


class Site:
    """A folder of installed distributions."""

    def __init__(self, root):
        self.root, self.names = root, []

    def install(self, name, source, *, distribution=None, requires="hijax-core>=0.1", folder="a"):
        distribution = distribution or f"acme-{name}"
        module = distribution.replace("-", "_")
        info = self.root / folder / f"{module}-1.2.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\nRequires-Dist: {requires}"
        )
        (info / "entry_points.txt").write_text(f"[hijax]\n{name} = {module}\n")
        (info.parent / f"{module}.py").write_text(textwrap.dedent(source))
        self.names.append(distribution)

    def python(self, *arguments, allow=...):
        """By default, only the plugins of this site are allowed. None allows every plugin."""
        env = {key: value for key, value in os.environ.items() if key != "HIJAX_PLUGINS"}
        folders = [str(self.root / "a"), str(self.root / "b"), env.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        if allow is not None:
            env["HIJAX_PLUGINS"] = ",".join(self.names) if allow is ... else allow
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=env, cwd=self.root, text=True, timeout=60)

    def run(self, code, **options):
        """The `result` that `code` sets, and the text of each plugin warning."""
        program = f"{PRELUDE}\n{textwrap.dedent(code)}\nprint(json.dumps([result, caught]))"
        result, caught = json.loads(self.python("-c", program, **options))
        return result, [text for kind, text in caught if kind == "PluginWarning"]


@pytest.fixture
def site(tmp_path, tmp_path_factory, monkeypatch):
    if sys.dont_write_bytecode:
        # Otherwise every interpreter may compile JAX again, which takes most of its time.
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
    return Site(tmp_path)


@pytest.mark.parametrize("imports", ["import hijax, acme_one", "import acme_one, hijax", ""])
def test_any_import_order(site, imports):
    site.install("one", GOOD)
    assert site.run(f"{imports}\nresult = answers()") == (["acme_one"], [])


@pytest.mark.parametrize("imports", ["import acme_eager", ""])
def test_a_plugin_that_calls_a_hook_while_it_is_imported(site, imports):
    site.install("eager", f"import hijax\nhijax.plugins()\n{GOOD}")
    site.install("one", GOOD)
    assert site.run(f"{imports}\nresult = answers()") == (["acme_eager", "acme_one"], [])


def test_plugins_load_at_the_first_hook_call_and_start_no_backend(site):
    site.install("units", METRES)
    code = """
        import hijax, jax
        early = [name for name in ("acme_units", "safetensors") if name in sys.modules]
        records = [vars(p) for p in hijax.plugins()]
        import hijax_qarray, hijax_rank1, hijax_tuple
        # JAX refuses this setting once a backend has started, as any array would make it.
        jax.config.update("jax_num_cpu_devices", 3)
        result = early, records, jax.device_count("cpu")
    """
    (early, records, devices), warned = site.run(code, allow=None)
    assert (early, warned, devices) == ([], [], 3)
    own = {"name": "units", "distribution": "acme-units", "version": "1.2", "error": None}
    assert own in records
    assert {"qarray", "rank1", "tuple"} <= {record["name"] for record in records}


FAULTS = {
    "raises": ("raise RuntimeError('no licence')", "RuntimeError: no licence"),
    "exits": ("raise SystemExit(3)", "SystemExit: 3"),
    "syntax": ("def f(:", "SyntaxError"),
    "needs": ("import acme_absent", "No module named 'acme_absent'"),
    "misspelt": (GOOD + "@hijax.hookimpl\ndef hijax_type(): ...", "unknown hook 'hijax_type'"),
    "bare": (GOOD + "def hijax_types(): ...", "hijax_types lacks the @hijax.hookimpl decorator"),
    "both": (GOOD + "def hijax_type(): ...", "hijax_type is not a hook. The hooks are"),
    "argument": (GOOD + "@hijax.hookimpl\ndef hijax_rule(prim): ...", "{'prim'}"),
    "listed": (GOOD + "@hijax.hookimpl\ndef hijax_types(): return [int]", "must return a dict"),
    "untyped": (GOOD + "@hijax.hookimpl\ndef hijax_types(): return {'a': int}", "maps 'a' to"),
}


def test_each_broken_plugin_warns_once_and_the_others_work(site):
    for name, (source, _) in FAULTS.items():
        site.install(name, source)
    site.install("future", "raise AssertionError", requires="hijax-core>=99")
    site.install("good", GOOD, requires='hijax-core>=99; extra == "next"')
    site.install("zebra", GOOD)
    (found, errors), warned = site.run("answers(); errors(); result = answers(), errors()")
    assert found == ["acme_good", "acme_zebra"]
    reasons = {name: reason for name, (_, reason) in FAULTS.items()}
    reasons["future"] = "it needs hijax-core>=99, but hijax-core 0."
    assert len(warned) == len(reasons)
    for name, reason in reasons.items():
        assert reason in errors[f"acme-{name}"]
        assert sum(f"(acme-{name} 1.2)" in text and reason in text for text in warned) == 1


def test_a_warning_turned_into_an_error_does_not_lose_the_other_plugins(site):
    site.install("one", GOOD)
    code = "import hijax; warnings.simplefilter('error'); result = message(answers), answers()"
    (error, found), _ = site.run(code, allow="one,absent")
    assert error.startswith("PluginWarning: HIJAX_PLUGINS names ['absent'], but the installed")
    assert found == ["acme_one"]


def test_order_is_by_name_whatever_the_order_on_the_path(site):
    site.install("a", KERNEL.format(options="(trylast=True)"))
    site.install("d", GOOD)
    site.install("c", GOOD, folder="b")
    site.install("b", GOOD)
    site.install("z", KERNEL.format(options="(tryfirst=True)"), folder="b")
    assert site.run("result = answers()")[0] == [f"acme_{name}" for name in "zbcda"]


@pytest.mark.parametrize(
    ("allow", "expected"), [("", []), (" one , Acme_Two,", ["acme_one", "acme_two"])]
)
def test_the_allowlist_takes_plugin_or_distribution_names(site, allow, expected):
    for name in ("one", "two", "three"):
        site.install(name, GOOD)
    code = "result = answers(), sorted(m for m in sys.modules if m.startswith('acme'))"
    assert site.run(code, allow=allow) == ([expected, expected], [])


def test_conflicts_name_both_parties(site):
    rule = "@hijax.hookimpl\ndef hijax_rule(): return len\n"
    site.install("units", METRES + rule)
    site.install("rival", METRES + rule)
    site.install("units", GOOD, distribution="acme-words")
    site.install(
        "thief", "import hijax, acme_units; hijax.register_hitype(acme_units.Metres, lambda m: 0)"
    )
    code = """
        import acme_units, hijax, jax
        value, double = acme_units.Metres([1.0]), hijax.primitive(lambda x: 2 * x)
        save, grad = lambda: hijax.save("file", value), lambda: jax.grad(double)(1.0)
        result = errors(), message(save), message(grad)
    """
    (errors, name, rule), _ = site.run(code)
    assert (
        "'units' (acme-units 1.2) and 'units' (acme-words 1.2) have the same"
        in errors["acme-words"]
    )
    assert "Both acme_units and acme_thief register Metres" in errors["acme-thief"]
    both = "PluginConflictError: Plugins 'rival' (acme-rival 1.2) and 'units' (acme-units 1.2) both"
    assert name.startswith(f"{both} claim the type name 'acme-units/Metres'")
    assert rule.startswith(f"{both} supply the")


def test_threads_all_see_every_plugin(site):
    site.install("broken", "raise RuntimeError")
    site.install("one", GOOD)
    site.install("slow", f"import time\ntime.sleep(0.2)\n{GOOD}")
    code = """
        import concurrent.futures, hijax
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            result = list(pool.map(lambda _: answers(), range(8)))
    """
    found, warned = site.run(code)
    assert found == [["acme_one", "acme_slow"]] * 8
    assert len(warned) == 1


def test_importing_a_plugin_while_another_thread_loads_it(site):
    source = "import __main__, hijax, time\n__main__.begun.set()\ntime.sleep(0.3)\nhijax.plugins()"
    site.install("eager", source + GOOD)
    code = """
        import hijax, threading
        begun = threading.Event()
        threading.Thread(target=__import__, args=["acme_eager"]).start()
        begun.wait()
        result = answers()
    """
    assert site.run(code) == (["acme_eager"], [])


def test_load_finds_a_type_with_no_import_and_says_why_when_it_cannot(site):
    site.install("units", METRES)
    site.python("-c", "import hijax, acme_units; hijax.save('file', acme_units.Metres([2.0]))")
    assert site.run("import hijax; result = hijax.load('file').data.tolist()") == ([2.0], [])
    failing = "import hijax; result = message(lambda: hijax.load('file'))"
    error, _ = site.run(failing, allow="")
    assert "needs the package 'acme-units'" in error and "add it to HIJAX_PLUGINS" in error
    (site.root / "a" / "acme_units.py").write_text("raise RuntimeError('no licence')")
    error, _ = site.run(failing)
    assert "'units' (acme-units 1.2) is disabled: RuntimeError: no licence" in error


def test_info_lists_a_broken_plugin_and_a_conflict(site):
    site.install("broken", "raise RuntimeError('no licence')")
    site.install("units", METRES)
    site.install("rival", METRES)
    lines = [" ".join(line.split()) for line in site.python("-m", "hijax", "info").splitlines()]
    assert "broken acme-broken 1.2 disabled: RuntimeError: no licence" in lines
    assert "Kernels: no plugin supplies any, so everything runs on XLA." in lines
    assert lines[-2] == "Problems" and "both claim the type name" in lines[-1]


def test_registering_again_replaces_a_plugin():
    def plugin(answer):
        return type("Plugin", (), {"hijax_kernel": hijax.hookimpl(lambda self: answer)})()

    def answers():
        found = hijax.call_hook("hijax_kernel", primitive=None, platform="none")
        return [answer for record, answer in found if record.name == "cell"]

    try:
        hijax.register_plugin(plugin(1), "cell")
        hijax.register_plugin(plugin(2), "cell")
        assert answers() == [2]
    finally:
        hijax.unregister_plugin("cell")
    assert answers() == []
    with pytest.raises(ValueError, match="has added no plugin named 'cell'"):
        hijax.unregister_plugin("cell")
