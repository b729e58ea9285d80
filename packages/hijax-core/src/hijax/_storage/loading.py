"""`load`: from a file's contents to values on devices."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hijax._jax import lowering, values
from hijax._storage import container, contents, dtypes, paths, readers, template, ties
from hijax._storage.contents import Omitted, StoredArray, StoredValue
from hijax._storage.named import NamedTypes
from hijax._storage.paths import Path
from hijax._storage.upgrading import upgraded
from hijax.typing import Tree, Type, Value


def load(path: str | os.PathLike[str] | readers.Contents, like: Tree = None) -> Tree:
    """Read a tree that `save` wrote, or any other safetensors file as a dict of arrays.

    Plugins add other formats, which load as flat dicts: hijax-hub reads GGUF files, and a model's
    folder or index. Hi types come from the installed plugins. Nothing that the file names is
    imported or run.

    Each leaf of `like` says where the loaded leaf goes. A JAX array, a hi value or a
    `jax.ShapeDtypeStruct` sends it to the same sharding. A type from `jax.typeof` sends it to its
    partition spec on the mesh of the enclosing `jax.set_mesh`. A NumPy array keeps a plain array on
    the host. Paths, shapes and shardings are checked before any data is read.

    A Flax NNX variable that several layers share loads shared if `like` shares it. If the file and
    `like` disagree about that, every saved value is loaded, untied, with a warning.

    Tensors are read one at a time, into buffers that JAX on a CPU adopts without a copy. There,
    loading a file from `save` raises the process's peak memory by at most 1.15 times the file's
    size.

    Args:
        path: The file or folder. What `read_contents` found in one loads as a flat dict, without
            reading its header again.
        like: A tree with the saved tree's paths and shapes, which gives the result its classes, its
            shardings and the leaves that are code. Values, dtypes and hi types always come from the
            file, so a float model can be the template of a quantized one. Its leaves may be arrays,
            hi values, types or `jax.ShapeDtypeStruct`. Without it, a pytree node other than a
            dict, list or tuple comes back as a dict of its children.

    Raises:
        ValueError: The file is damaged, needs a plugin or a newer hijax, or does not match `like`.
    """
    if isinstance(path, readers.Contents):
        return _load_entries(path, like)
    path = os.fsdecode(path)
    if (found := readers.ask(path)) is not None:
        with container.naming(path):
            return _load_entries(found, like)
    with container.reading(path) as file:
        tree = contents.read(file)
        stored = dict(paths.leaves(tree))
        if like is None:
            ties.warn_of_unboxed_variables(stored)
        wanted = dict.fromkeys(stored) if like is None else template.pair(stored, like)
        # Every leaf is checked before any data is read, so that a mistake shows at once.
        types = NamedTypes()
        plans = {at: _plan(file, types, at, stored[at], leaf) for at, leaf in wanted.items()}
        return ties.filled(tree if like is None else like, stored, plans)


def _plan(
    file: container.Reader, types: NamedTypes, path: Path, stored: Tree, like: Value
) -> Callable[[], Any]:
    """Check one leaf, and return the function that reads it."""
    where = paths.shown(path)
    is_value = isinstance(stored, StoredValue)
    found = types.build(stored.type, stored.components, where) if is_value else stored
    if like is not None:
        template.check(path, found, like)
    if isinstance(stored, StoredArray):
        stored.held_as(where)
        target = template.sharding(like)
        _check_fit(stored.shape, target, where)
        return functools.partial(_read_array, file, stored, template.form(stored, like), target)
    if not is_value:
        return lambda: None if isinstance(stored, Omitted) else stored
    return functools.partial(_read_value, file, stored, found, _targets(found, like, where))


def _load_entries(found: readers.Contents, like: Tree) -> Tree:
    """`load`, for a format that a plugin reads."""
    from tqdm import tqdm

    stored: dict[Path, Any] = {(name,): entry for name, entry in found.entries.items()}
    wanted = dict.fromkeys(stored) if like is None else template.pair(stored, like)
    placers = {at: _plan_entry(at, stored[at].type, leaf) for at, leaf in wanted.items()}
    total = sum(entry.nbytes for entry in stored.values())
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def fill(at: Path, leaf: object) -> object:
            if at not in placers:
                return leaf
            value = placers[at](stored[at].read())
            bar.update(stored[at].nbytes)
            return value

        return paths.map_leaves(fill, dict.fromkeys(found.entries) if like is None else like)


def _plan_entry(path: Path, ty: Type, like: Value) -> Callable[[Any], Any]:
    """Check one entry, and return the function that puts its value where `like` is."""
    where = paths.shown(path)
    if like is not None:
        template.check(path, ty, like)
    if not lowering.is_hi_type(ty):
        target = template.sharding(like)
        _check_fit(ty.shape, target, where)
        form = "numpy" if isinstance(like, np.ndarray) else "jax"
        return lambda array: _place(array, form, target)
    targets = _targets(ty, like, where)

    def place(value: Value) -> Value:
        parts = zip(ty.lower_val(value), targets, strict=True)
        return ty.raise_val(*(_place(part, "jax", target) for part, target in parts))

    return place


def _targets(ty: Type, like: Value, where: str) -> list[Any]:
    """Where each component of a value of type `ty` goes."""
    try:
        targets = template.component_shardings(ty, like)
    except ValueError as error:
        raise ValueError(f"{where} cannot be sharded as `like` is. {error}") from None
    for part, target in zip(ty.lo_ty(), targets):
        if part.dtype != jax.dtypes.float0 and not dtypes.fits_jax(part.dtype):
            raise ValueError(f"{where} has {part.dtype} components. Turn on `jax_enable_x64`.")
        _check_fit(part.shape, target, where)
    return targets


def _check_fit(shape: tuple[int, ...], target: jax.sharding.Sharding | None, where: str) -> None:
    try:
        if target is not None:
            target.shard_shape(shape)
    except ValueError as error:
        raise ValueError(f"{where} cannot be sharded as `like` is. {error}") from None


def _read_array(
    file: container.Reader, stored: StoredArray, form: str, target: jax.sharding.Sharding | None
) -> Value:
    dtype = dtypes.from_name(stored.dtype)
    return _place(dtypes.from_bytes(file.read(stored.tensor), dtype, stored.shape), form, target)


def _place(array: Value, form: str, target: jax.sharding.Sharding | None) -> Value:
    if not dtypes.is_key(array.dtype):
        if form == "scalar":
            return array[()]
        if form == "numpy" or not dtypes.fits_jax(array.dtype):
            return array
    if form == "weak":
        array = _weak(array)
    # Waiting frees this tensor's host buffer before the next is read.
    return jax.device_put(array, target).block_until_ready()


def _weak(array: Value) -> Value:
    """The array as if it came from a Python number, so that it promotes as the saved one did."""
    for example in map(jnp.asarray, (0, 0.0, 0j)):
        if example.dtype == array.dtype:
            weaken = jax.vmap(functools.partial(jax.lax.full_like, example))
            return weaken(array.reshape(-1)).reshape(array.shape)
    return array


def _read_value(file: container.Reader, stored: StoredValue, ty: Type, targets: list[Any]) -> Value:
    arrays = [
        _read_array(file, part, "weak" if part.form == "weak" else "jax", target)
        for part, target in zip(stored.components, targets)
    ]
    value = (upgraded(ty, arrays) if stored.is_old else ty).raise_val(*arrays)
    values.typeof(value)
    return value
