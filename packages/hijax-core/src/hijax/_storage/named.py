"""From the types in a file to the types of the installed plugins."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from packaging.utils import canonicalize_name

from hijax._jax import values
from hijax._plugins import manager
from hijax._storage import dtypes, paths
from hijax._storage.contents import StoredArrayType, StoredType
from hijax.typing import Type


class NamedTypes:
    """The plugins' types. A tree of plain arrays never asks for them, and so loads no plugin."""

    @functools.cached_property
    def classes(self) -> dict[str, Any]:
        return {name: cls for name, (_, cls) in manager.named_types().items()}

    @functools.cached_property
    def names(self) -> dict[type, str]:
        return {cls: name for name, cls in self.classes.items()}

    def build(self, stored: StoredType, components: Sequence[Any], where: str) -> Type:
        """Rebuild a type, and check that it lowers to the dtypes and shapes of `components`."""
        ty = self.rebuild(stored, where)
        expected = [(dtypes.name_of(aval.dtype), tuple(aval.shape)) for aval in ty.lo_ty()]
        found = [(part.dtype, part.shape) for part in components]
        if expected != found:
            raise ValueError(
                f"the components at {where} do not fit their type. A {ty} is made of "
                f"{_listed(expected)}, but they are {_listed(found)}."
            )
        return ty

    def rebuild(self, stored: StoredType, where: str) -> Type:
        """The type from its name and parameters."""
        if stored.name not in self.classes:
            raise ValueError(f"{where} has the type {stored.name[:200]!r}, {_lack(stored.name)}")

        def visit(_: paths.Path, leaf: object) -> object:
            if isinstance(leaf, StoredArrayType):
                return values.ShapedArray(leaf.shape, _held_by_jax(leaf.dtype, where))
            return self.rebuild(leaf, where) if isinstance(leaf, StoredType) else leaf

        cls, params = self.classes[stored.name], paths.map_leaves(visit, stored.params)
        try:
            ty = cls.from_json(params)
            if not isinstance(ty, cls):
                raise TypeError(f"{cls.__name__}.from_json returned {ty!r}")
            hash((ty, *ty.lo_ty()))
        except Exception as error:
            raise ValueError(
                f"the parameters at {where} do not make a {stored.name} "
                f"({type(error).__name__}: {str(error)[:500]})."
            ) from error
        return ty


def _held_by_jax(name: str, where: str) -> Type:
    dtype = dtypes.from_name(name)
    if name != "float0" and not dtypes.fits_jax(dtype):
        raise ValueError(
            f"the value at {where} has {name} components, which JAX would round. Turn on "
            "`jax_enable_x64`."
        )
    return dtype


def _listed(arrays: Sequence[tuple[Any, tuple[int, ...]]]) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for dtype, shape in arrays[:20]) or "nothing"


def _lack(name: str) -> str:
    """Why no plugin has this type, and what to do."""
    package, slash, _ = name[:200].partition("/")
    if not slash:
        return "which no loaded plugin has. Install or register the plugin that defines it."
    return lack(package)


def lack(package: str) -> str:
    """A clause that says why a package did not supply what a file needs, and what to do."""
    for plugin in manager.plugins():
        if canonicalize_name(plugin.distribution or plugin.name) == canonicalize_name(package):
            if plugin.error:
                return f"whose plugin {plugin} is disabled: {plugin.error}"
            return f"which the installed plugin {plugin} does not have. Upgrade that package."
    advice = f"which needs the package {package!r}. Install it from where its authors publish it"
    if "HIJAX_PLUGINS" in os.environ:
        return f"{advice} or, if it is installed, add it to HIJAX_PLUGINS."
    return f"{advice}."
