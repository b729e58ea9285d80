"""The product of a quantized array with another array, and its rules."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax.operations import Dot
from hijax.typing import AxisData, Spec, Tree, Type, Value
from hijax_qarray._array.qarray import QArray, QArrayTy, closed, coding_of, is_quantized, opened
from hijax_qarray._array.rescaling import with_plain_scales
from hijax_qarray._codec.axes import at_most
from hijax_qarray._codec.decoding import Coded, common_dtype
from hijax_qarray._products import activations, blocked, gradients, narrow
from hijax_qarray._products.activations import exact
from hijax_qarray._products.chips import ACCELERATORS, find_chip


@hijax.primitive(out_type=lambda *types, dot: dot.result_type(*types), name="matmul_q")
def dot_q(left: Value, right: Value, *, dot: Dot) -> jax.Array:
    """The primitive behind `matmul_q`: `dot(left, right)`, where either or both are quantized.

    A `hijax_kernel` recognises it with `isinstance(primitive, dot_q)`, and reads `primitive.dot`.
    The kernel must decline every format and kind of scale that it does not know.
    """
    operands = left, right
    result = dot.result_type(*map(jax.typeof, operands))
    if any(is_quantized(x) and gradients.is_narrow(coding_of(x)) for x in operands):
        return _narrow(operands, dot, result)
    if any(any(_spec(x)) for x in operands) or any(result.sharding.spec.partitions):
        left, right = (
            with_plain_scales(x) if is_quantized(x) and opened(x).is_flat else x for x in operands
        )
        return _per_shard(left, right, dot, result.sharding)
    dot = local(dot, result)
    chips = tuple(map(find_chip, ACCELERATORS))
    if all(map(is_quantized, operands)):
        operands = left, right = exact(left), exact(right)
        if blocked.fits_int32((coding_of(left), coding_of(right)), dot):
            return blocked.with_integers((opened(left), opened(right)), dot)
        side = int(at_most(left.size, right.size))
        smaller, larger = opened(operands[1 - side]), opened(operands[side])
        return blocked.with_decoded(smaller, larger, dot, side, chips, _with_piece)
    side = int(is_quantized(right))
    x = hijax.materialize(operands[1 - side])
    return blocked.with_floats(x, opened(operands[side]), dot, side, chips)


def _narrow(operands: Sequence[Value], dot: Dot, result: Type) -> jax.Array:
    pair = gradients.coded(operands, dot.contracting)
    if pair and narrow.are_direct(pair[0].coding, pair[1].coding, dot.contracting):
        return narrow.multiply(*pair, dot, result)
    left, right = gradients.as_multiplied(operands, dot.contracting)
    left, right = (exact(x) if is_quantized(x) else x for x in (left, right))
    return dot_q(left, right, dot=dataclasses.replace(dot, dtype=result.dtype))


def local(dot: Dot, result: Type) -> Dot:
    """The product as one device computes it."""
    return dataclasses.replace(dot, dtype=result.dtype, out_sharding=None)


def _with_piece(x: jax.Array, q: Coded, dot: Dot, side: int) -> jax.Array:
    return dot_q(x, closed(q), dot=dot) if side else dot_q(closed(q), x, dot=dot)


def _spec(x: Value) -> list[Any]:
    return list(jax.typeof(x).sharding.spec.partitions)


def names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def shard_specs(types: Sequence[Type], dot: Dot) -> tuple[list[Any], list[Any]]:
    """How both operands are sharded for the product. The weight stays, and the other suits it."""
    side = int(isinstance(types[1], QArrayTy))
    weight, other = (list(types[n].sharding.spec.partitions) for n in (side, 1 - side))
    used = {name for entry in weight for name in names(entry)}
    other = [None if used.intersection(names(entry)) else entry for entry in other]
    for axes in dot.contracting, dot.batch:
        for own, theirs in zip(axes[side], axes[1 - side]):
            other[theirs] = weight[own]
    return (other, weight) if side else (weight, other)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _per_shard(left: Value, right: Value, dot: Dot, result: Any) -> jax.Array:
    """Multiply on each device."""
    operands, side = [left, right], int(is_quantized(right))
    specs = shard_specs(list(map(jax.typeof, operands)), dot)
    weight = specs[side]
    summed = tuple(name for axis in dot.contracting[side] for name in names(weight[axis]))
    free = [specs[n][axis] for n in (0, 1) for axis in dot.free(n, len(specs[n]))]
    out_spec = jax.P(*(weight[axis] for axis in dot.batch[side]), *free)

    def on_shards(left: Value, right: Value) -> jax.Array:
        part = dot_q(left, right, dot=dataclasses.replace(dot, out_sharding=None))
        return lax.psum(part, summed) if summed else part

    mesh, in_specs = result.mesh, tuple(jax.P(*spec) for spec in specs)
    with jax.sharding.use_abstract_mesh(mesh):
        operands = hijax.reshard(operands, list(in_specs))
        manual = set(mesh.explicit_axes)
        sharded = hijax.shard_map(
            on_shards, in_specs=in_specs, out_specs=out_spec, axis_names=manual
        )
        return jax.reshard(sharded(*operands), result.spec)


def term(side: int, tangent: jax.Array, result: jax.Array, *operands: Value, dot: Dot) -> jax.Array:
    """What the tangent of one operand adds to the result's. A tangent is never rounded."""
    dot = dataclasses.replace(dot, dtype=result.dtype)
    if format := gradients.format_of(list(map(jax.typeof, operands)), dot.contracting):
        saved, seed = gradients.saved_for(side, operands, dot.contracting, format)
        tangent = gradients.varying_like(tangent, result)
        return gradients.term(tangent, saved, seed, dot=dot, side=side, format=format)
    own, other = operands[side], operands[1 - side]
    if not is_quantized(other):
        other = gradients.as_multiplied(operands, dot.contracting)[1 - side]
    if is_quantized(other):
        other = exact(other)
    elif coding_of(own).activations and not gradients.is_narrow(coding_of(own)):
        other = activations.straight_through(other, activations.axes_of(dot, side))
    left, right = (other, tangent) if side else (tangent, other)
    if is_quantized(other):
        return dot_q(left, right, dot=dot)
    dtype = common_dtype(left.dtype, right.dtype)
    return dot(left.astype(dtype), right.astype(dtype))


def transpose(cotangent: jax.Array, left: Any, right: Any, *, dot: Dot) -> None:
    own = int(isinstance(right, hijax.GradAccum))
    total, q = (right, left) if own else (left, right)
    backward, order = gradients.transposed(
        dot, own, jax.typeof(cotangent), total.aval, jax.typeof(q)
    )
    own_ct = dot_q(cotangent, exact(q), dot=backward)
    if not jnp.issubdtype(total.aval.dtype, jnp.complexfloating):
        own_ct = own_ct.real
    total.accum(lax.transpose(own_ct, order).astype(total.aval.dtype))


def _dot_batch(
    axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec], *, dot: Dot
) -> tuple[Tree, Spec]:
    dot, out_dim = dot.batched(axis_data, args, dims)
    return dot_q(*args, dot=dot), out_dim


dot_q.defjvps(functools.partial(term, 0), functools.partial(term, 1))
dot_q.deftranspose(transpose)
dot_q.defbatch(_dot_batch)


def matmul_q(x: Value, q: Any, *, out_sharding: Any = None, precision: Any = None) -> jax.Array:
    """`x @ q` as `jnp.matmul` defines it, without building the dense weight where it can.

    A CPU builds it only if it is small, or on some meshes with Auto axes. An accelerator may,
    chiefly for many rows, and `hijax.explain` says when.

    Either operand, or both, may be quantized. Two symmetric int8 operands whose scales are shared
    along the whole contracted axis are multiplied as integers, and accumulate in int32, if that
    axis has fewer than 131,072 entries.

    Args:
        x: The left operand.
        q: The right operand.
        out_sharding: How to shard the result. It is required if the contracted axis is sharded.
        precision: As for `jnp.matmul`.
    """
    x, q = hijax.unlift(x), hijax.unlift(q)
    # In a loop inside `lift` only their types tell, so one that must be quantized is looked for.
    q = q if is_quantized(x) else hijax.unlift(q, QArray)
    x = x if is_quantized(q) else hijax.unlift(x, QArray)
    if not is_quantized(x) and not is_quantized(q):
        raise TypeError("matmul_q needs a QArray operand. For two arrays, use `x @ w`.")
    x, q = (operand if is_quantized(operand) else jnp.asarray(operand) for operand in (x, q))
    dot = Dot.for_matmul(*map(jax.typeof, (x, q)), precision=precision, out_sharding=out_sharding)
    if dot is None:
        broadcasting = functools.partial(jnp.matmul, precision=precision, out_sharding=out_sharding)
        return hijax.lift(broadcasting)(x, q)
    x, q = (y if is_quantized(y) else y.astype(dot.dtype) for y in (x, q))
    return dot_q(x, q, dot=dot)
