"""Transposing code that its author says is linear, and refusing if it is not."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hijax._jax import lowering, offsets, tracing, values
from hijax._jax.values import fill
from hijax._primitives import accumulators, kernels
from hijax._primitives.autodiff import is_zero, nonzero
from hijax._primitives.dispatch import Application
from hijax._types import facts, split_join
from hijax.typing import Tree, Value

Values = Sequence[Any]
# The ValueError is JAX's for a `while_loop`.
_REFUSALS = AssertionError, NotImplementedError, ValueError, jax.errors.ConcretizationTypeError


class NotLinearError(NotImplementedError):
    pass


class _OffsetError(NotLinearError):
    pass


def transpose(function: Callable[..., Values], avals: Values, cotangents: Values) -> list[Any]:
    """Transpose a flat function. Raises `NotLinearError`, whose text is the reason, if it cannot."""
    try:
        program = tracing.trace(function, avals).pruned()
        has_offset = offsets.has_offset(program, [True] * len(avals))
        function = program.__call__
    except jax.errors.ConcretizationTypeError:
        # The function branches in Python on the values that it closes over, so it can be run.
        zeros = [values.instantiate_zeros(values.Zero(aval)) for aval in avals]
        arrays = [lo for out in function(*zeros) for lo in lowering.components_of(out)]
        has_offset = any(lowering.is_inexact(values.typeof(x)) and np.any(x) for x in arrays)
    if has_offset:
        raise _OffsetError("it adds a term that does not depend on its linear input")
    try:
        return tracing.transpose(function, avals, cotangents)
    except _REFUSALS as error:
        raise NotLinearError(str(error) or "it multiplies or compares linear values") from error


def transpose_expansion(applied: Application, cotangent: Tree, args: Values) -> None:
    """A transpose rule that runs `expand` backwards. `args` are flat, and linear ones accumulate."""
    mask = [isinstance(arg, values.GradAccum) for arg in args]
    try:
        _transpose_components(applied, cotangent, args, mask)
    except NotLinearError as error:
        moving = [*itertools.compress(applied.in_types, mask), *applied.out_types]
        # An inner primitive's rule would hide the term that it adds.
        if isinstance(error, _OffsetError) or any(map(lowering.is_hi_type, moving)):
            raise
        _transpose_calls(applied, cotangent, args, mask)


def _transpose_calls(
    applied: Application, cotangent: Tree, args: Values, mask: Sequence[bool]
) -> None:
    """Use the rules of the primitives that `expand` calls, whose loops may not run backwards."""
    sums = list(itertools.compress(args, mask))
    cotangents = applied.out_tree.flatten_up_to(cotangent)

    def run(*moving: Value) -> list[Any]:
        with kernels.use_kernels(False):
            outputs = applied.expand(fill(mask, moving, args))
        return [out for out, ct in zip(outputs, cotangents) if not is_zero(ct)]

    avals = list(itertools.compress(applied.in_types, mask))
    for total, found in zip(sums, transpose(run, avals, nonzero(cotangents))):
        if accumulators.is_live(total):
            total.accum(found)


def _transpose_components(
    applied: Application, cotangent: Tree, args: Values, mask: Sequence[bool]
) -> None:
    """Lower `expand` to arrays first, so that the primitives which it calls need no rules."""
    types = applied.in_types
    linear = [ty for ty, marked in zip(types, mask) if marked]
    cotangents = applied.out_tree.flatten_up_to(cotangent)
    for ty in (*linear, *applied.out_types):
        if not facts.of(ty).is_transparent:
            raise NotLinearError(f"{ty} is not its own tangent type")
    known = [None if marked else lowering.components_of(arg) for arg, marked in zip(args, mask)]
    lo_mask = [marked for ty, marked in zip(types, mask) for _ in lowering.lo_types(ty)]
    lo_known = [
        x for ty, xs in zip(types, known) for x in xs or [None] * len(lowering.lo_types(ty))
    ]
    lo_cotangents = [
        values.Zero(aval) if is_zero(ct) or lowering.is_integer(aval) else lo
        for ty, ct in zip(applied.out_types, cotangents)
        for aval, lo in zip(
            lowering.lo_types(ty),
            itertools.repeat(None) if is_zero(ct) else lowering.components_of(ct),
        )
    ]

    def run(*moving: Any) -> list[Any]:
        def expand(*arrays: Value) -> list[Any]:
            with kernels.use_kernels(False):
                outputs = applied.expand(lowering.raise_all(types, arrays))
            return lowering.lower_all(applied.out_types, outputs)

        arrays = fill(lo_mask, moving, lo_known)
        outputs = tracing.trace(expand, list(map(values.typeof, arrays)), lower=True)(*arrays)
        return [out for out, ct in zip(outputs, lo_cotangents) if not is_zero(ct)]

    avals = [lo for ty in linear for lo in lowering.lo_types(ty)]
    try:
        found = iter(transpose(run, avals, nonzero(lo_cotangents)))
    except NotLinearError as error:
        if not any(map(lowering.is_integer, avals)):
            raise
        raise NotLinearError(
            f"{error}, or it uses the integer components of a tangent, which are unknown in reverse "
            "mode: pass the primal's to it, as arrays"
        ) from error
    for ty, total in zip(linear, (arg for arg, marked in zip(args, mask) if marked)):
        parts = [
            values.instantiate_zeros(values.Zero(aval) if lowering.is_integer(aval) else part)
            for aval, part in zip(lowering.lo_types(ty.to_ct_aval()), found)
        ]
        if accumulators.is_live(total):
            total.accum(split_join.from_components(ty, parts))
