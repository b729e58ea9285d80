"""Rewriting products, which absorb the transpositions, casts and scalings that wait."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hijax import operations as ops
from hijax._jax import lowering, policies, tracing, values
from hijax._lift import deferred, registry, report, stacks
from hijax._lift.lazy import Lazy
from hijax._lift.rules import entrywise, layout
from hijax._lift.site import Site, rewrite, skips_zeros
from hijax._types.stand_ins import Marker
from hijax.typing import Type, Value

# Where the axes of one operand of a product are in the other, and where in the result.
Places = tuple[dict[int, int], dict[int, int]]


class Product(Marker):
    """Marks the result of a rule as a product, for checkpoint policies."""


def _marked(op: ops.Operation, result: Any) -> Value:
    if result is None or isinstance(result, Lazy) or not tracing.is_staging():
        return result
    is_seen = report.settings().in_checkpoint or policies.is_in_checkpoint()
    return Product(values.typeof(result), record=op)(result) if is_seen else result


def _with_rows_computed(site: Site, operands: Sequence[Value]) -> list[Value]:
    """Rows that were looked up are a product's input, and not its weight, so they go in as arrays."""
    is_rows = lambda x: isinstance(x, Lazy) and x.origin.is_rows and x.type.is_implicit
    return [site.force(x) if is_rows(x) else deferred.whole(x) for x in operands]


@rewrite.register
def _other_product(op: ops.RaggedDot | ops.Convolution, site: Site, *given: Value) -> Value:
    operands = _with_rows_computed(site, given)
    stored = [x.but(wider=None) if isinstance(x, Lazy) else x for x in operands]
    product = lambda operands: site.attempt(op, *operands)
    if isinstance(stored[0], Lazy):
        return _marked(op, product(stored))
    (out,) = site.equation.out_types
    places = lambda side: _places(op, len(stored[side].shape), out.ndim)
    return _marked(op, _with_scalings(site, stored, places, product))


def _places(op: ops.Operation, ndim: int, out_ndim: int) -> Places:
    """Those of the second operand."""
    if isinstance(op, ops.Convolution):
        return {op.kernel_axes[1]: op.input_axes[1]}, {op.kernel_axes[0]: op.output_axes[1]}
    assert isinstance(op, ops.RaggedDot)
    free = [a for a in range(ndim) if a not in (op.group, *op.contracting[1], *op.batch[1])]
    return dict(zip(*op.contracting[::-1])), dict(zip(free, range(out_ndim - len(free), out_ndim)))


@rewrite.register
def _dot(op: ops.Dot, site: Site, *given: Value) -> Value:
    if (found := deferred.as_scaling(op, site.equation, given)) is not None:
        is_inexact = lowering.is_inexact(site.equation.out_types[0])
        if (
            is_inexact
            and (scaled := entrywise.scale(site, found.operand, found.factor)) is not None
        ):
            return layout.transpose(scaled, found.order)
    operands = _with_rows_computed(site, given)
    if not any(isinstance(x, Lazy) for x in operands):
        return site.equation.bind(operands)[0]
    result = _scaled_dot(site, op, operands)
    if result is not None or not all(isinstance(x, Lazy) for x in operands):
        return _marked(op, result)
    # No rule knows both types. Materialize one side, the smaller if the other can then be kept.
    dense_types = site.equation.in_types
    for side in sorted((0, 1), key=lambda n: dense_types[n].size):
        kept = operands[1 - side]
        folded, _ = _fold(op, [None if n == side else kept for n in (0, 1)], dense_types)
        types = [dense_types[n] if n == side else kept.type for n in (0, 1)]
        if _matrix_side(folded, types) is not None or registry.accepts(folded, types):
            operands[side] = site.force(operands[side])
            return _marked(op, _scaled_dot(site, op, operands))
    return None


def _scaled_dot(site: Site, op: ops.Dot, operands: Sequence[Any]) -> Value:
    ranks = [ty.ndim for ty in site.equation.in_types]
    places = lambda side: op.places(side, ranks[side], ranks[1 - side])
    return _with_scalings(site, operands, places, lambda xs: _through_transpositions(site, op, xs))


def _with_scalings(
    site: Site,
    operands: Sequence[Any],
    places: Callable[[int], Places],
    product: Callable[[Sequence[Any]], Value],
) -> Value:
    """`product`, with each waiting factor moved onto the other operand, or onto the result."""
    operands, late, (out,) = list(operands), [], site.equation.out_types
    for side, x in enumerate(operands[:2]):
        if not isinstance(x, Lazy) or not x.factors:
            continue
        in_other, in_result = places(side)
        for factor in x.factors:
            varying = {axis for axis, size in enumerate(factor.shape) if size != 1}
            other = operands[1 - side]
            takes_factors = (
                not isinstance(other, Lazy)
                and site.equation.in_types[1 - side].dtype == factor.dtype
            )
            if varying <= set(in_result) and lowering.is_inexact(out):
                if takes_factors:
                    factor, power = _in_two(factor)
                    operands[1 - side] = other * power
                late.append(_moved(factor, in_result, out.ndim).astype(out.dtype))
            elif varying <= set(in_other) and takes_factors and not skips_zeros(x):
                if lowering.is_inexact(out):
                    factor, power = _in_two(factor)
                    late.append(power.astype(out.dtype))
                shape = site.equation.in_types[1 - side].shape
                operands[1 - side] = lax.mul(other, _spread(factor, in_other, shape))
            else:
                return None
        operands[side] = x.but(factors=())
    result = product(operands)
    for factor in late if result is not None else ():
        scaled = entrywise.multiply(site, result, factor) if isinstance(result, Lazy) else None
        result = lax.mul(site.force(result), factor) if scaled is None else scaled
    return result


def _in_two(factor: Value) -> tuple[Value, Value]:
    """A factor as the product of a like one and a power of two, which is 1 unless it is extreme.

    A huge factor may be there to make up for a tiny weight. Moved whole to one side of the product,
    it would overflow where the scaled weight does not. So half of its exponent goes on each side.
    """
    largest = lax.stop_gradient(jnp.abs(factor)).max(initial=0).astype(jnp.result_type(float))
    exponent = jnp.frexp(largest)[1]
    half = jnp.where(jnp.abs(exponent) > 24, exponent // 2, 0)
    power = jnp.ldexp(jnp.ones_like(largest), half).astype(factor.dtype)
    return factor / power, power


def _spread(factor: Value, places: dict[int, int], shape: Sequence[int]) -> Value:
    """Each group of a convolution's features meets the same input axis of the kernel."""
    factor = _moved(factor, places, len(shape))
    times = [1 if own in (1, size) else size // own for own, size in zip(factor.shape, shape)]
    return jnp.tile(factor, times) if math.prod(times) > 1 else factor


def _moved(factor: Value, places: dict[int, int], ndim: int) -> Value:
    """A factor with each axis that it varies along at its new place."""
    varying = sorted(
        (a for a, size in enumerate(factor.shape) if size != 1), key=places.__getitem__
    )
    sizes = {places[axis]: factor.shape[axis] for axis in varying}
    ordered = jnp.moveaxis(factor, varying, range(len(varying)))
    return ordered.reshape([sizes.get(axis, 1) for axis in range(ndim)])


def _through_transpositions(site: Site, op: ops.Dot, operands: Sequence[Any]) -> Value:
    folded, order = _fold(op, operands, site.equation.in_types)
    if order != sorted(order) and op.out_sharding is not None:
        return site.attempt(op, *operands)
    bare = [Lazy(x.value, x.origin) if isinstance(x, Lazy) else x for x in operands]
    result = None
    if (offer := stacks.offer(folded, operands)) is not None:
        result = site.attempt(offer[0], *bare, *offer[1:])
    if result is None:
        result = site.attempt(folded, *bare)
    if result is None:
        result = _as_matmul(site, folded, bare)
    if result is not None:
        return layout.transpose(result, order)
    return None if folded == op else site.attempt(op, *operands)


def _matrix_side(op: ops.Dot, types: Sequence[Type]) -> int | None:
    """The side of a product that a `MatMul` rule might take as its matrix."""
    sides = [side for side, ty in enumerate(types) if ty.is_high]
    dense = list(map(lowering.dense_type, types))
    if len(sides) != 1 or len(op.contracting[0]) != 1 or op.batch[0] or op.out_sharding:
        return None
    matrix = dense[sides[0]]
    is_plain = not any(any(values.partitions(ty)) for ty in dense)
    has_rule = any(rule.takes(_matmul(op, sides[0])) for rule in registry.rules_for(types))
    with jax.numpy_dtype_promotion("standard"):
        common = jnp.promote_types(*(ty.dtype for ty in dense))
    fits = matrix.ndim == 2 and op.dtype == common == matrix.dtype
    return sides[0] if is_plain and has_rule and fits else None


def _matmul(op: ops.Dot, side: int) -> ops.Operation:
    return (ops.TransposedMatMul if op.contracting[side] == (0,) else ops.MatMul)(op.precision)


def _as_matmul(site: Site, op: ops.Dot, operands: Sequence[Any]) -> Value:
    types = [x.type if isinstance(x, Lazy) else values.typeof(x) for x in operands]
    if (side := _matrix_side(op, types)) is None:
        return None
    x = jnp.moveaxis(operands[1 - side], op.contracting[1 - side][0], 0).astype(op.dtype)
    columns = x.reshape(len(x), math.prod(x.shape[1:]))
    result = site.attempt(_matmul(op, side), operands[side], columns)
    if result is None:
        return None
    result = site.force(result)
    result = result.reshape(len(result), *x.shape[1:])
    return jnp.moveaxis(result, 0, -1) if side else result


def _fold(op: ops.Dot, operands: Sequence[Any], types: Sequence[Any]) -> tuple[ops.Dot, list[int]]:
    """The product on the operands as they are stored, and the permutation that its result needs."""
    orders = [x.order if isinstance(x, Lazy) else None for x in operands]
    if not any(orders):
        return op, []
    contracting, batch, order = [], [], list(range(len(op.batch[0])))
    for side, ty in enumerate(types):
        stored = orders[side] or range(ty.ndim)
        contracting.append(tuple(stored[axis] for axis in op.contracting[side]))
        batch.append(tuple(stored[axis] for axis in op.batch[side]))
        free = [stored[axis] for axis in op.free(side, ty.ndim)]
        order += [len(order) + sorted(free).index(axis) for axis in free]
    return dataclasses.replace(op, contracting=tuple(contracting), batch=tuple(batch)), order  # type: ignore[arg-type]
