"""Finding, loading and calling plugins."""

import dataclasses
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import pluggy

from hijax._errors import PluginConflictError, PluginWarning
from hijax._jax import values
from hijax._plugins import hooks

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint

CORE = "hijax-core"


@dataclasses.dataclass(frozen=True)
class Plugin:
    """What `hijax.plugins()` knows of one plugin. `error` is None if it loaded."""

    name: str
    distribution: str | None
    version: str | None
    error: str | None = None

    def __str__(self) -> str:
        source = f" ({self.distribution} {self.version})" if self.distribution else ""
        return f"{self.name!r}{source}"


class _Registry:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("hijax")
        self.manager.add_hookspecs(hooks)
        self.lock = threading.RLock()
        self.loaded = False
        self.pending: list[Any] | None = None
        self.complaints: list[str] = []
        self.records: list[Plugin] = []
        self.implementations: dict[str, list[tuple[Plugin, Any]]] = {}
        self.generation = 0

    def load(self) -> None:
        # Loading waits for the first hook call. During `import hijax`, a plugin that the user
        # imported first would be only half executed, and would register with no hooks.
        with self.lock:
            if self.pending is None:
                self.pending = _entry_points(self.complaints)
            pending, waiting = self.pending, list(self.pending)
        for entry_point in waiting:
            self._load(entry_point, pending)
        with self.lock:
            self.loaded = not pending
            complaints, self.complaints = self.complaints, []
        for message in complaints:
            warnings.warn(message, PluginWarning, stacklevel=2)

    def _load(self, entry_point: "EntryPoint", pending: list[Any]) -> None:
        is_pending = lambda: any(other is entry_point for other in pending)
        if not is_pending():
            return
        distribution = cast("Distribution", entry_point.dist)
        record = Plugin(entry_point.name, distribution.name, distribution.version)
        failure: BaseException | None = None
        # The import is outside the lock: another thread may be importing this very plugin, and
        # waiting for the lock in a hook call.
        try:
            _check_core_version(distribution)
            plugin = entry_point.load()
        except (Exception, SystemExit) as error:
            failure = error
        if _is_being_imported(entry_point):
            return
        with self.lock:
            if not is_pending():
                return
            pending[:] = [other for other in pending if other is not entry_point]
            if failure is None:
                try:
                    return self.add(record, plugin)
                except Exception as error:
                    failure = error
            reason = f"{type(failure).__name__}: {failure}"
            self.records.append(dataclasses.replace(record, error=reason))
            self.complaints.append(f"The hijax plugin {record} is disabled: {reason}")

    def add(self, record: Plugin, plugin: object) -> None:
        """Register a plugin whole, or not at all."""
        for other in self.records:
            if other.name == record.name and not other.error:
                raise PluginConflictError(f"plugins {other} and {record} have the same name")
        try:
            self.manager.register(plugin, record.name)
            self._validate(plugin)
        except BaseException:
            if self.manager.has_plugin(record.name):
                self.manager.unregister(name=record.name)
            raise
        self.records.append(record)
        self.reindex()

    def _validate(self, plugin: object) -> None:
        self.manager.check_pending()
        for name in dir(plugin):
            is_like_hook = name.startswith("hijax_") and inspect.isroutine(getattr(plugin, name))
            if (
                is_like_hook
                and name not in _HOOKS
                and not self.manager.parse_hookimpl_opts(plugin, name)
            ):
                raise TypeError(f"{name} is not a hook. The hooks are {_HOOKS}")
        for name in _HOOKS:
            marked = [
                i for i in getattr(self.manager.hook, name).get_hookimpls() if i.plugin is plugin
            ]
            if hasattr(plugin, name) and not marked:
                raise TypeError(f"{name} lacks the @hijax.hookimpl decorator")
            for implementation in marked:
                if implementation.wrapper or implementation.hookwrapper:
                    raise TypeError(f"{name} is a hook wrapper, which hijax does not call")
                if name == "hijax_types":
                    _check_types(implementation.function() or {})
                elif name == "hijax_primitives":
                    list(implementation.function() or ())

    def reindex(self) -> None:
        records = {record.name: record for record in self.records if not record.error}
        self.generation += 1
        self.implementations = {
            name: [
                (records[i.plugin_name], i)
                for i in sorted(
                    getattr(self.manager.hook, name).get_hookimpls(),
                    key=_rank,
                )
            ]
            for name in _HOOKS
        }


def _is_being_imported(entry_point: "EntryPoint") -> bool:
    """Whether a plugin has called a hook during its own import, which the next call can finish."""
    parts = entry_point.value.partition(":")[0].strip().split(".")
    modules = [sys.modules.get(".".join(parts[: n + 1])) for n in range(len(parts))]
    return any(getattr(getattr(m, "__spec__", None), "_initializing", False) for m in modules)


def _check_types(types: object) -> None:
    if not isinstance(types, Mapping):
        raise TypeError(f"hijax_types must return a dict from names to types, not {types!r}")
    for name, cls in types.items():
        ty = getattr(cls, "Type", cls)
        if not (isinstance(name, str) and isinstance(ty, type) and issubclass(ty, values.HiType)):
            raise TypeError(
                f"hijax_types must map names to HiType subclasses or @hitype classes, but maps "
                f"{name!r} to {cls!r}"
            )


def _entry_points(complaints: list[str]) -> list[Any]:
    from importlib import metadata

    from packaging.utils import canonicalize_name

    found: list[Any] = list(metadata.entry_points(group="hijax"))
    found.sort(key=lambda entry_point: (entry_point.name, entry_point.dist.name))
    setting = os.environ.get("HIJAX_PLUGINS")
    if setting is None:
        return found
    allowed = {canonicalize_name(name): name for name in map(str.strip, setting.split(",")) if name}
    names = [{canonicalize_name(e.name), canonicalize_name(e.dist.name)} for e in found]
    if unknown := set(allowed).difference(*names):
        complaints.append(
            f"HIJAX_PLUGINS names {sorted(allowed[name] for name in unknown)}, but the installed "
            f"plugins are {[entry_point.name for entry_point in found]}."
        )
    return [entry_point for entry_point, own in zip(found, names) if not own.isdisjoint(allowed)]


def core_version() -> str:
    from importlib import metadata

    return metadata.version(CORE)


def _check_core_version(distribution: "Distribution") -> None:
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    for requirement in map(Requirement, distribution.requires or ()):
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if canonicalize_name(requirement.name) != CORE or not applies:
            continue
        if not requirement.specifier.contains(installed := core_version(), prereleases=True):
            raise ImportError(f"it needs {requirement}, but {CORE} {installed} is installed")


_HOOKS = [name for name in vars(hooks) if name.startswith("hijax_")]
_registry = _Registry()


def plugins() -> list[Plugin]:
    """Load the installed plugins if need be, and list them by name, failed ones included."""
    _registry.load()
    return sorted(_registry.records, key=lambda record: record.name)


def register_plugin(plugin: object, name: str) -> None:
    """Add a module or object with hooks that has no entry point, as in a notebook or a test.

    It replaces an earlier plugin that was registered in this way under the same name. Functions
    that JAX has already compiled do not change.
    """
    _registry.load()
    with _registry.lock:
        record = Plugin(name, None, None)
        if record in _registry.records:
            unregister_plugin(name)
        _registry.add(record, plugin)


def unregister_plugin(name: str) -> None:
    """Remove a plugin that `register_plugin` added."""
    with _registry.lock:
        record = Plugin(name, None, None)
        if record not in _registry.records:
            raise ValueError(f"register_plugin has added no plugin named {name!r}")
        _registry.manager.unregister(name=name)
        _registry.records.remove(record)
        _registry.reindex()


def generation() -> int:
    """A number that changes whenever the set of plugins does."""
    return _registry.generation


def is_implemented(hook: str) -> bool:
    if not _registry.loaded:
        _registry.load()
    return bool(_registry.implementations.get(hook))


def implementers(hook: str) -> list[Plugin]:
    """The plugins that implement a hook, in the order in which they are asked."""
    found = _registry.implementations[hook] if is_implemented(hook) else []
    return list(dict.fromkeys(record for record, _ in found))


def answers(hook: str, **arguments: object) -> Iterator[tuple[Plugin, Any]]:
    """Call a hook of each plugin in turn, and yield `(plugin, answer)` unless the answer is None.

    The order is by name, with `tryfirst` hooks before the others and `trylast` hooks after them.
    """
    if hook not in _HOOKS:
        raise ValueError(f"{hook!r} is not a hook. The hooks are {_HOOKS}.")
    for record, own in _registry.implementations[hook] if is_implemented(hook) else ():
        try:
            answer = own.function(*(arguments[name] for name in own.argnames))
        except Exception as error:
            error.add_note(f"This was raised by {hook} of the hijax plugin {record}.")
            raise
        if answer is not None:
            yield record, answer


def _rank(implementation: pluggy.HookImpl) -> tuple[int, str]:
    return implementation.trylast - implementation.tryfirst, implementation.plugin_name


def named_types() -> dict[str, tuple[Plugin, Any]]:
    """Every plugin's `HiType` subclasses, by stable name."""
    named: dict[str, tuple[Plugin, Any]] = {}
    owners: dict[type, tuple[Plugin, str]] = {}
    for record, types in answers("hijax_types"):
        for name, cls in types.items():
            cls = getattr(cls, "Type", cls)
            if name in named:
                raise PluginConflictError(
                    f"Plugins {named[name][0]} and {record} both claim the type name {name!r}. "
                    "Uninstall one, or leave it out of HIJAX_PLUGINS."
                )
            if cls in owners:
                raise PluginConflictError(
                    f"{cls.__name__} is claimed by plugin {owners[cls][0]} as {owners[cls][1]!r} "
                    f"and by {record} as {name!r}. Uninstall one, or leave it out of HIJAX_PLUGINS."
                )
            named[name], owners[cls] = (record, cls), (record, name)
    return named
