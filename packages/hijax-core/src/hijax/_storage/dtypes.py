"""The names of dtypes in files, and how each dtype is held in a tensor."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from hijax._jax.auxiliary import with_aux
from hijax.typing import Value

# The dtypes that safetensors has, by its codes for them.
NATIVE = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


@functools.cache
def _known() -> dict[str, np.dtype]:
    found = [np.dtype(x) for x in vars(jnp).values() if isinstance(x, type(jnp.float32))]
    return {dtype.name: dtype for dtype in found} | {"float0": jax.dtypes.float0}


def is_key(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


@functools.cache
def _key_layout(dtype: np.dtype) -> tuple[Any, tuple[int, ...]]:
    """The implementation of a key dtype, and the shape of one key's data."""
    probe = lambda key: (jax.random.key_data(key), jax.random.key_impl(key))
    data, implementation = with_aux(jax.eval_shape, probe, jax.ShapeDtypeStruct((), dtype))
    return implementation, data.shape


def name_of(dtype: np.dtype) -> str | None:
    """What files call a dtype, or None if they cannot hold it."""
    if is_key(dtype):
        implementation, _ = _key_layout(dtype)
        return f"key<{implementation}>" if isinstance(implementation, str) else None
    if dtype == jax.dtypes.float0:
        return "float0"
    return dtype.name if dtype.name in _known() else None


def from_name(name: str) -> np.dtype:
    if name in _known():
        return _known()[name]
    if name.startswith("key<") and name.endswith(">"):
        try:
            return cast(np.dtype, jax.random.key_dtype(name[4:-1]))
        except ValueError:
            pass
    raise ValueError(f"this version of JAX has no dtype {name[:80]!r}.")


def holder(name: str) -> tuple[str, tuple[int, ...]]:
    """The dtype of the tensor that holds an array of this dtype, and the axes that it adds."""
    if name in NATIVE.values():
        return name, ()
    dtype = from_name(name)
    if is_key(dtype):
        return "uint32", _key_layout(dtype)[1]
    return "uint8", () if dtype.itemsize == 1 else (dtype.itemsize,)


def to_tensor(array: Value, name: str) -> np.ndarray:
    """The contiguous tensor that holds an array. It shares the array's memory where it can."""
    held_as, added = holder(name)
    shape = (*array.shape, *added)
    if name == "float0":
        return np.empty(shape, held_as)
    host = np.asarray(jax.random.key_data(array) if is_key(array.dtype) else array)
    if not host.dtype.isnative:
        host = host.astype(host.dtype.newbyteorder("="))
    return np.ascontiguousarray(host).reshape(-1).view(from_name(held_as)).reshape(shape)


def from_bytes(data: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray | jax.Array:
    """Undo `to_tensor`, from the tensor's bytes. Only keys come back as JAX arrays."""
    if is_key(dtype):
        implementation, added = _key_layout(dtype)
        words: Any = data.view(np.uint32).reshape(*shape, *added)
        return jax.random.wrap_key_data(words, impl=implementation)
    if dtype == jax.dtypes.float0:
        return np.empty(shape, dtype)
    if dtype == np.bool_ and data.max(initial=0) > 1:
        raise ValueError("a boolean tensor holds a byte other than 0 and 1, so it is damaged.")
    return data.view(dtype).reshape(shape)


def fits_jax(dtype: np.dtype) -> bool:
    """Whether a JAX array can have this dtype, which for 64 bits depends on `jax_enable_x64`."""
    if is_key(dtype):
        return True
    return dtype != jax.dtypes.float0 and jax.dtypes.canonicalize_dtype(dtype) == dtype
