"""Imports run one way, and the public names and signatures stay as they were released."""

import ast
import importlib
import inspect
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]
PINNED = pathlib.Path(__file__).with_name("public_api.txt")
PUBLIC = [
    "hijax",
    "hijax.operations",
    "hijax_qarray",
    "hijax_rank1",
    "hijax_tuple",
    "hijax_testing",
]

# Each part of core may import only those before it.
LAYERS = [
    "_errors",
    "_adapter",
    "_types",
    "operations",
    "_plugins",
    "_primitives",
    "_trees",
    "_selection",
    "_transforms",
    "_short",
    "_storage",
    "_cli",
]
# JAX's own requests need these, so they are imported late or hold only plain records.
UPWARD = {("_types", "_primitives"), ("_adapter", "operations")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_core_imports_run_toward_the_adapter():
    core, found = ROOT / "packages/hijax-core/src/hijax", set()
    for path in core.rglob("*.py"):
        own = path.relative_to(core).parts[0].removesuffix(".py")
        for name in imports(path):
            assert not name.startswith("hijax_"), f"{path} knows the plugin {name}"
            part = name.split(".")[1] if name.startswith("hijax.") else None
            if own in LAYERS and part in LAYERS and LAYERS.index(part) > LAYERS.index(own):
                found.add((own, part))
    assert found == UPWARD


@pytest.mark.parametrize("package", ["qarray", "qarray_cpu", "rank1", "tuple", "testing"])
def test_plugins_use_only_public_names(package):
    paths = list(ROOT.glob(f"packages/*/src/hijax_{package}/**/*.py"))
    allowed = {f"hijax_{package}", "hijax_testing", *["hijax_qarray"] * (package == "qarray_cpu")}
    assert paths
    for path in paths:
        assert not re.search(r"\bhijax\._", path.read_text()), path
        for name in filter(lambda name: name.startswith("hijax_"), imports(path)):
            owner, _, rest = name.partition(".")
            assert owner == f"hijax_{package}" or (owner in allowed and rest[:1] != "_"), (
                path,
                name,
            )


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""

    def bare(p):
        is_simple = p.default is p.empty or isinstance(p.default, int | float | str | tuple | None)
        return p.replace(annotation=p.empty, default=p.default if is_simple else ...)

    return str(inspect.Signature(list(map(bare, parameters)), __validate_parameters__=False))


def public_api():
    from hijax._plugins import hooks

    yield from (f"hook {n}{signature(f)}" for n, f in vars(hooks).items() if n.startswith("hijax_"))
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            if not getattr(value, "__module__", "").startswith("hijax"):
                yield title
            elif not inspect.isclass(value):
                yield title + (signature(value) if not isinstance(value, tuple) else "")
            else:
                makers = [vars(value)[m] for m in ("__init__", "__new__") if m in vars(value)]
                yield title + (
                    signature(getattr(makers[0], "__func__", makers[0])) if makers else ""
                )
                members = {*vars(value), *vars(value).get("__annotations__", ())}
                for member in sorted(m for m in members if not m.startswith("_")):
                    attribute = vars(value).get(member)
                    is_method = inspect.isfunction(attribute) or isinstance(attribute, classmethod)
                    yield f"{title}.{member}" + (
                        signature(getattr(value, member)) if is_method else ""
                    )


def test_public_names_and_signatures():
    assert list(public_api()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
