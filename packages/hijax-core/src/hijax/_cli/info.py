"""`hijax info`: what is installed, and where each primitive's rules come from."""

import dataclasses
import platform
import warnings
from importlib import metadata
from typing import Any

import jax

from hijax._errors import PluginConflictError, PluginWarning
from hijax._plugins import manager
from hijax._primitives import rules
from hijax._primitives.base import HiPrim, application_of_any
from hijax._tables import format_table

_UNDECIDED = "depends on the arguments"


def gather() -> dict[str, Any]:
    """The report, as JSON data. It describes a plugin's faults instead of raising them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PluginWarning)
        plugins = manager.plugins()
    reasons = [plugin.error for plugin in plugins if plugin.error]
    messages = [str(w.message) for w in caught if w.category is PluginWarning]
    problems = [text for text in messages if not text.endswith(tuple(reasons))]
    versions = {name: metadata.version(name) for name in (manager.CORE, "jax", "jaxlib")}
    return {
        "versions": {**versions, "python": platform.python_version()},
        "backend": _backend(problems),
        "plugins": [dataclasses.asdict(plugin) for plugin in plugins],
        "types": _types(problems),
        "primitives": _primitives(problems),
        "kernels": [plugin.name for plugin in manager.implementers("hijax_kernel")],
        "problems": list(dict.fromkeys(problems)),
    }


def _backend(problems: list[str]) -> dict[str, Any] | None:
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        problems.append(f"JAX cannot start a backend. {error}")
        return None
    kind = devices[0].device_kind
    return {"platform": jax.default_backend(), "devices": len(devices), "device_kind": kind}


def _types(problems: list[str]) -> list[dict[str, str]]:
    try:
        manager.named_types()
    except PluginConflictError as error:
        problems.append(str(error))
    return [
        {"name": name, "class": f"{cls.__module__}.{cls.__qualname__}", "plugin": plugin.name}
        for plugin, types in manager.answers("hijax_types")
        for name, cls in types.items()
    ]


def _primitives(problems: list[str]) -> list[dict[str, Any]]:
    found = []
    for plugin, listed in manager.answers("hijax_primitives"):
        for primitive in listed:
            cls = getattr(primitive, "_class", primitive)
            if not isinstance(cls, type) or not issubclass(cls, HiPrim):
                problems.append(
                    f"Plugin {plugin} lists {primitive!r} in hijax_primitives, which is neither a "
                    "HiPrim subclass nor a @primitive function."
                )
                continue
            origins = {name: _origin(cls, name, problems) for name in rules.METHODS}
            found.append({"name": cls.__name__, "plugin": plugin.name, "rules": origins})
    return found


def _origin(cls: type, transformation: str, problems: list[str]) -> str:
    # Hooks take an application of a primitive, so one with no types or params stands in for all.
    try:
        rule = application_of_any(cls).find(transformation)
    except (AttributeError, KeyError):
        return _UNDECIDED
    except PluginConflictError as error:
        problems.append(str(error))
        return "conflict"
    except Exception as error:
        notes = " ".join(getattr(error, "__notes__", ()))
        problems.append(f"Finding a rule of {cls.__name__} raised {error!r}. {notes}".strip())
        return "error"
    if rule is not None:
        return rule.origin
    # Only a primitive that some rule applies to tangents is ever transposed.
    return "optional" if transformation == "transpose" else "missing"


def render(report: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in report["versions"].items())]
    if backend := report["backend"]:
        lines.append("Backend: {platform} ({devices} x {device_kind})".format(**backend))
    plugins = [
        [p["name"], p["distribution"] or "", p["version"] or "", _status(p["error"])]
        for p in report["plugins"]
    ]
    lines += _section("Plugins", ["name", "distribution", "version", "status"], plugins)
    types = [list(row.values()) for row in report["types"]]
    lines += _section("Types", ["name", "class", "plugin"], types)
    primitives = [[p["name"], p["plugin"], *p["rules"].values()] for p in report["primitives"]]
    lines += _section("Primitives", ["name", "plugin", *rules.METHODS], primitives)
    if report["kernels"]:
        lines += ["", f"Kernels: supplied by {', '.join(report['kernels'])}."]
    else:
        lines += ["", "Kernels: no plugin supplies any, so everything runs on XLA."]
    if report["problems"]:
        lines += ["", "Problems", *(f"  {problem}" for problem in report["problems"])]
    return "\n".join(lines)


def _status(error: str | None) -> str:
    return f"disabled: {error}" if error else "loaded"


def _section(title: str, heading: list[str], rows: list[list[str]]) -> list[str]:
    if not rows:
        return ["", f"{title}: none"]
    return ["", title, *(f"  {line}" for line in format_table([heading, *rows]))]
