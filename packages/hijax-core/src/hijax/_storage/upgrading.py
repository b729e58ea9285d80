"""Letting a type amend itself, for components that a release before 0.2 stored."""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from hijax._jax import lowering, values
from hijax._storage import paths
from hijax.typing import Type


def upgraded(ty: Type, arrays: Sequence[jax.Array | np.ndarray]) -> Type:
    """`ty`, after the method `upgraded` of each type in it that has one has seen its components."""
    if hasattr(ty, "upgraded"):
        return ty.upgraded(*arrays)
    if not lowering.is_hi_type(ty):
        return ty
    params, is_type = ty.to_json(), lambda x: isinstance(x, values.AbstractValue)
    inner = [x for _, x in paths.leaves(params) if is_type(x)]
    outline = lambda avals: [(aval.shape, aval.dtype) for aval in avals]
    # The components can be handed out only if the parameters name their types in the same order.
    is_ordered = outline(part for x in inner for part in lowering.lo_types(x)) == outline(arrays)
    if not is_ordered or not any(map(lowering.is_hi_type, inner)):
        return ty
    rest = iter(arrays)

    def visit(_: paths.Path, x: Type) -> object:
        if not is_type(x):
            return x
        return upgraded(x, list(itertools.islice(rest, len(lowering.lo_types(x)))))

    return type(ty).from_json(paths.map_leaves(visit, params))
