"""Plugins use only public names, and those and their signatures stay as they were released."""

import ast
import importlib
import inspect
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]
PINNED = pathlib.Path(__file__).with_name("public_api")
PLUGINS = sorted(path.parent.name for path in ROOT.glob("packages/*/src/hijax_*/__init__.py"))
MODULES = [
    "hijax",
    "hijax.debug",
    "hijax.equinox",
    "hijax.export",
    "hijax.operations",
    "hijax.orbax",
    "hijax.typing",
    "hijax_qarray.kernels",
]
PUBLIC = [*MODULES, *(name for name in PLUGINS if name != "hijax_qarray_cpu")]
# The packages that build on another's types, and whose public names they may use.
EXTENDS = {
    "hijax_qarray_gpu": ["hijax_qarray"],
    "hijax_qarray_cpu": ["hijax_qarray"],
    "hijax_hub": ["hijax_qarray", "hijax_rank1"],
}

CORE = ROOT / "packages/hijax-core/src/hijax"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_core_imports_none_of_its_modules_inside_a_function():
    hidden = [
        f"{path}:{node.lineno}"
        for path in CORE.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Import | ast.ImportFrom) and "hijax" in ast.unparse(node)
    ]
    assert not hidden


@pytest.mark.parametrize("package", PLUGINS)
def test_plugins_use_only_public_names(package):
    allowed = {"hijax_testing", *EXTENDS.get(package, ())}
    for path in ROOT.glob(f"packages/*/src/{package}/**/*.py"):
        assert not re.search(r"\bhijax\._", path.read_text()), path
        for name in filter(lambda name: name.startswith("hijax_"), imports(path)):
            owner, _, rest = name.partition(".")
            assert owner == package or (owner in allowed and rest[:1] != "_"), (path, name)


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""

    def bare(p):
        is_simple = p.default is p.empty or isinstance(p.default, int | float | str | tuple | None)
        return p.replace(annotation=p.empty, default=p.default if is_simple else ...)

    return str(inspect.Signature(list(map(bare, parameters)), __validate_parameters__=False))


def members(title, cls):
    makers = [vars(cls)[m] for m in ("__init__", "__new__") if m in vars(cls)]
    yield title + (signature(getattr(makers[0], "__func__", makers[0])) if makers else "")
    names = {*vars(cls), *vars(cls).get("__annotations__", ())}
    for name in sorted(name for name in names if not name.startswith("_")):
        attribute = vars(cls).get(name)
        is_method = inspect.isfunction(attribute) or isinstance(attribute, classmethod)
        yield f"{title}.{name}" + (signature(getattr(cls, name)) if is_method else "")


def public_api(module):
    if module == "hijax":
        hooks = vars(importlib.import_module("hijax._plugins.hooks"))
        yield from (f"hook {n}{signature(f)}" for n, f in hooks.items() if n.startswith("hijax_"))
    namespace = importlib.import_module(module)
    for name in [*namespace.__all__, *["map"] * (module == "hijax")]:
        value, title = getattr(namespace, name), f"{module}.{name}"
        if not getattr(value, "__module__", "").startswith("hijax"):
            yield title
        elif inspect.isclass(value):
            yield from members(title, value)
        else:
            yield title + (signature(value) if not isinstance(value, tuple) else "")


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names_and_signatures(module):
    assert list(public_api(module)) == (PINNED / f"{module}.txt").read_text().splitlines()


if __name__ == "__main__":
    for module in PUBLIC:
        (PINNED / f"{module}.txt").write_text("\n".join(public_api(module)) + "\n")
