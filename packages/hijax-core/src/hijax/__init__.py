"""New types and primitives for JAX."""

import importlib as _importlib
import os as _os
import typing as _typing

from hijax import debug, operations
from hijax._define.bases import HiArray, HiValue
from hijax._define.hitype import component, hitype
from hijax._define.overload import overload, overloads_of
from hijax._define.primitive import primitive
from hijax._errors import DenseWarning, MaterializationError, PluginConflictError, PluginWarning
from hijax._jax import tracing as _tracing
from hijax._jax import values as _values
from hijax._jax.values import (
    AbstractRef,
    AbstractValue,
    GradAccum,
    NullAccum,
    RefAccum,
    ShapedArray,
    TransformedRef,
    ValAccum,
    Zero,
    aval_method,
    aval_property,
    control_flow_allowed_effects,
    instantiate_zeros,
    is_undefined_primal,
)
from hijax._jit.jitted import jit
from hijax._jit.lifting import lifting
from hijax._lift.explain import explain, explanation
from hijax._lift.lift import lift
from hijax._plugins import manager as _manager
from hijax._plugins.hooks import hookimpl
from hijax._plugins.manager import answers as call_hook
from hijax._plugins.manager import plugins, register_plugin, unregister_plugin
from hijax._primitives.base import HiPrim
from hijax._primitives.inspection import primitives_of, rule_origins
from hijax._primitives.kernels import use_kernels
from hijax._primitives.rule_helpers import (
    jvp_from_lin,
    linearize_from_jvp,
    vjp_from_jvp,
    vjp_from_lin,
)
from hijax._tables import format_table
from hijax._training.optimize import Optimizer
from hijax._training.step import apply_tangent
from hijax._transforms.axis_types import auto_axes, explicit_axes
from hijax._transforms.callbacks import io_callback, pure_callback
from hijax._transforms.collectives import (
    all_gather,
    all_to_all,
    pbroadcast,
    ppermute,
    pshuffle,
    pswapaxes,
)
from hijax._transforms.control import (
    checkpoint,
    cond,
    fori_loop,
    stop_gradient,
    switch,
    while_loop,
)
from hijax._transforms.decoding import decode_late
from hijax._transforms.jacobians import hessian, jacfwd, jacrev
from hijax._transforms.placement import device_get, device_put, reshard, with_sharding_constraint
from hijax._transforms.rule_mapping import bdims_at_front, unmap_avals, vmap_rule
from hijax._transforms.scan import map as map
from hijax._transforms.scan import scan
from hijax._transforms.shard_map import shard_map
from hijax._transforms.through import through
from hijax._transforms.vmap import vmap
from hijax._trees.arrays import from_arrays, materialize, nbytes, to_arrays
from hijax._trees.select import map_selected
from hijax._types.base import HiType, register_hitype
from hijax._types.derived import DerivedType
from hijax._types.layout import Layout
from hijax._types.pack_unpack import pack, unpack
from hijax._types.parts import move_batch_axis
from hijax._types.specs import HiPspec, MappingSpec
from hijax._types.stand_ins import unlift

if _typing.TYPE_CHECKING:
    from hijax import equinox as equinox
    from hijax import export as export
    from hijax import keras as keras
    from hijax import lineax as lineax
    from hijax import nnx as nnx
    from hijax import orbax as orbax
    from hijax._storage.browsing import read_contents
    from hijax._storage.loading import load
    from hijax._storage.readers import Contents, Entry
    from hijax._storage.saving import save

    __version__: str

_tracing.hide_frames(_os.path.dirname(__file__) + _os.sep)

# Its name in JAX 0.10.
VJPHiPrimitive = HiPrim

# `map` is left out, so that `from hijax import *` does not hide Python's.
__all__ = [
    "AbstractRef",
    "AbstractValue",
    "Contents",
    "DenseWarning",
    "DerivedType",
    "Entry",
    "GradAccum",
    "HiArray",
    "HiPrim",
    "HiPspec",
    "HiType",
    "HiValue",
    "Layout",
    "MappingSpec",
    "MaterializationError",
    "NullAccum",
    "Optimizer",
    "PluginConflictError",
    "PluginWarning",
    "RefAccum",
    "ShapedArray",
    "TransformedRef",
    "VJPHiPrimitive",
    "ValAccum",
    "Zero",
    "all_gather",
    "all_to_all",
    "apply_tangent",
    "auto_axes",
    "aval_method",
    "aval_property",
    "bdims_at_front",
    "call_hook",
    "checkpoint",
    "component",
    "cond",
    "control_flow_allowed_effects",
    "debug",
    "decode_late",
    "device_get",
    "device_put",
    "explain",
    "explanation",
    "explicit_axes",
    "fori_loop",
    "format_table",
    "from_arrays",
    "hessian",
    "hitype",
    "hookimpl",
    "instantiate_zeros",
    "io_callback",
    "is_undefined_primal",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp_from_lin",
    "lift",
    "lifting",
    "linearize_from_jvp",
    "load",
    "map_selected",
    "materialize",
    "move_batch_axis",
    "nbytes",
    "operations",
    "overload",
    "overloads_of",
    "pack",
    "pbroadcast",
    "plugins",
    "ppermute",
    "primitive",
    "primitives_of",
    "pshuffle",
    "pswapaxes",
    "pure_callback",
    "read_contents",
    "register_hitype",
    "register_plugin",
    "reshard",
    "rule_origins",
    "save",
    "scan",
    "shard_map",
    "stop_gradient",
    "switch",
    "through",
    "to_arrays",
    "unlift",
    "unmap_avals",
    "unpack",
    "unregister_plugin",
    "use_kernels",
    "vjp_from_jvp",
    "vjp_from_lin",
    "vmap",
    "vmap_rule",
    "while_loop",
    "with_sharding_constraint",
]

# Most programs never store anything, so these are imported on first use.
_LAZY = {
    "Contents": "hijax._storage.readers",
    "Entry": "hijax._storage.readers",
    "load": "hijax._storage.loading",
    "read_contents": "hijax._storage.browsing",
    "save": "hijax._storage.saving",
}
# Each of these imports another library, or the storage.
_LIBRARIES = ("equinox", "export", "keras", "lineax", "nnx", "orbax")


def _on_first_use(name: str) -> object:
    if name == "__version__":
        return _manager.core_version()
    if name in _LIBRARIES:
        return _importlib.import_module(f"hijax.{name}")
    if name in _values.RETIRED:
        return _values.retired(name)
    if name not in _LAZY:
        raise AttributeError(f"module 'hijax' has no attribute {name!r}")
    return getattr(_importlib.import_module(_LAZY[name]), name)


if not _typing.TYPE_CHECKING:  # A type checker would let any misspelt name through it.
    __getattr__ = _on_first_use


def __dir__() -> list[str]:
    return [*__all__, "map"]
