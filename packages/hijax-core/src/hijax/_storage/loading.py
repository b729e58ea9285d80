"""`load`: from a file's contents to values on devices."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from hijax._adapter import values
from hijax._storage import container, contents, dtypes, paths, template
from hijax._storage.contents import Omitted, StoredArray, StoredValue
from hijax._storage.named import NamedTypes
from hijax._storage.paths import Path


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read a tree that `save` wrote, or any other safetensors file as a dict of arrays.

    Hi types come from the installed plugins. Nothing that the file names is imported or run.

    Args:
        path: The file.
        like: A tree with the saved tree's paths and shapes, which gives the result its classes, its
            shardings and the leaves that are code. Values, dtypes and hi types always come from the
            file, so a float model can be the template of a quantized one. Its leaves may be arrays,
            hi values, types or `jax.ShapeDtypeStruct`. Without it, a pytree node other than a
            dict, list or tuple comes back as a dict of its children.

    Raises:
        ValueError: The file is damaged, needs a plugin or a newer hijax, or does not match `like`.
    """
    with container.reading(os.fsdecode(path)) as file:
        tree = contents.read(file)
        stored = dict(paths.leaves(tree))
        wanted = dict.fromkeys(stored) if like is None else template.pair(stored, like)
        # Every leaf is checked before any data is read, so that a mistake shows at once.
        types = NamedTypes()
        readers = {at: _plan(file, types, at, stored[at], leaf) for at, leaf in wanted.items()}
        fill = lambda at, leaf: readers[at]() if at in readers else leaf
        return paths.map_leaves(fill, tree if like is None else like)


def _plan(
    file: container.Reader, types: NamedTypes, path: Path, stored: Any, like: Any
) -> Callable[[], Any]:
    """Check one leaf, and return the function that reads it."""
    where = paths.shown(path)
    is_value = isinstance(stored, StoredValue)
    found = types.build(stored.type, stored.components, where) if is_value else stored
    if like is not None:
        template.check(path, found, like)
    if isinstance(stored, StoredArray):
        if stored.tensor.code not in dtypes.NATIVE:
            raise ValueError(
                f"{where} has the packed dtype {stored.dtype}, which hijax cannot read."
            )
        target = template.sharding(like)
        _check_fit(stored, target, where)
        return functools.partial(_read_array, file, stored, template.form(stored, like), target)
    if not is_value:
        return lambda: None if isinstance(stored, Omitted) else stored
    try:
        targets = template.component_shardings(found, like)
    except ValueError as error:
        raise ValueError(f"{where} cannot be sharded as `like` is. {error}") from None
    for part, target in zip(stored.components, targets):
        if part.dtype != "float0" and not dtypes.fits_jax(dtypes.from_name(part.dtype)):
            raise ValueError(f"{where} has {part.dtype} components. Turn on `jax_enable_x64`.")
        _check_fit(part, target, where)
    return functools.partial(_read_value, file, stored, found, targets)


def _check_fit(stored: StoredArray, target: Any, where: str) -> None:
    try:
        if target is not None:
            target.shard_shape(stored.shape)
    except ValueError as error:
        raise ValueError(f"{where} cannot be sharded as `like` is. {error}") from None


def _read_array(file: container.Reader, stored: StoredArray, form: str, target: Any) -> Any:
    dtype = dtypes.from_name(stored.dtype)
    array = dtypes.from_bytes(file.read(stored.tensor), dtype, stored.shape)
    if not dtypes.is_key(dtype):
        if form == "scalar":
            return array[()]
        if form == "numpy" or not dtypes.fits_jax(dtype):
            return array
    if form == "weak":
        array = _weak(array)
    # Waiting frees this tensor's host buffer before the next is read.
    return jax.device_put(array, target).block_until_ready()


def _weak(array: Any) -> Any:
    """The array as if it came from a Python number, so that it promotes as the saved one did."""
    for example in map(jnp.asarray, (0, 0.0, 0j)):
        if example.dtype == array.dtype:
            weaken = jax.vmap(functools.partial(jax.lax.full_like, example))
            return weaken(array.reshape(-1)).reshape(array.shape)
    return array


def _read_value(file: container.Reader, stored: StoredValue, ty: Any, targets: list[Any]) -> Any:
    arrays = [
        _read_array(file, part, "weak" if part.form == "weak" else "jax", target)
        for part, target in zip(stored.components, targets)
    ]
    value = ty.raise_val(*arrays)
    values.typeof(value)
    return value
