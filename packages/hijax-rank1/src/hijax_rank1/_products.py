"""Products with factored matrices, none of which forms the m x n matrix."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax.operations import Dot
from hijax_rank1._contract import Term, contract, factor_terms, labels_of
from hijax_rank1._types import LowRank, as_matrices, is_factored, low_rank, require_factored


@hijax.primitive(linear=(0, 1), name="matmul_r1")
def product_p(left: Any, right: Any, *, dot: Dot) -> Any:
    """`dot(left, right)`. The product of two factored matrices is factored too."""
    operands = left, right
    result = dot.result_type(*map(jax.typeof, operands))
    dot = dataclasses.replace(dot, dtype=result.dtype)
    *labels, out = labels_of(dot, (left.ndim, right.ndim))
    terms = [
        factor_terms(*as_matrices(x), labels[n], left.ndim + right.ndim + n, labels[1 - n])
        if is_factored(x)
        else [Term(x, labels[n])]
        for n, x in enumerate(operands)
    ]
    if not all(map(is_factored, operands)):
        array, factors = sorted(terms, key=len)
        return contract([*array, *factors], out, dot, result)
    (near, far), (other_near, other_far) = terms
    free = [dot.free(n, x.ndim) for n, x in enumerate(operands)]
    if len(dot.contracting[0]) == 1 and all(
        len(axes) == 1 and min(axes[0], dot.contracting[n][0]) >= operands[n].ndim - 2
        for n, axes in enumerate(free)
    ):
        *batch, rows, columns = out
        rank = left.ndim + right.ndim + 1
        spec = result.sharding.spec.partitions
        placed = result.update(sharding=result.sharding.update(spec=jax.P(*spec[:-1], None)))
        new_left = contract([near, other_near, far], [*batch, rows, rank], dot, placed)
        new_right = jnp.einsum(*other_far, [*batch, rank, columns]).astype(result.dtype)
        if result.sharding.mesh.explicit_axes:
            target = result.sharding.update(spec=jax.P(*spec[:-2], None, spec[-1]))
            new_right = jax.reshard(new_right, target)
        return LowRank(new_left, new_right)
    return contract([near, other_near, far, other_far], out, dot, result)


def _product_jvp(primals: Any, tangents: Any, *, dot: Dot) -> Any:
    result, terms = product_p(*primals, dot=dot), []
    dot = dataclasses.replace(dot, dtype=result.dtype)
    for side, tangent in enumerate(tangents):
        if isinstance(tangent, hijax.Zero):
            continue
        other = primals[1 - side]
        if not is_factored(primals[side]):
            terms.append(product_p(*_ordered(side, tangent, other), dot=dot))
        elif is_factored(other):
            # This term is dense, like the tangent. Its transpose is a product that can be fused.
            terms.append(dot(*_ordered(side, tangent, hijax.materialize(other))))
        else:
            terms.append(tangent_product(tangent, other, dot=dot, side=side))
    return result, sum(terms[1:], terms[0])


product_p.defjvp(_product_jvp, symbolic_zeros=True)


def _ordered(side: int, own: Any, other: Any) -> tuple[Any, Any]:
    return (other, own) if side else (own, other)


@hijax.primitive
def tangent_product(tangent: jax.Array, x: jax.Array, *, dot: Dot, side: int) -> jax.Array:
    """An ordinary product with a matrix's dense tangent, whose cotangent is a low-rank matrix.

    The cotangent is returned materialized, as its type requires. Under `hijax.jit` it stays lazy,
    so a gradient that ends on the factors never forms it.
    """
    return dot(*_ordered(side, tangent, x))


def _tangent_product_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    live = [pair for pair in pairs if not any(isinstance(x, hijax.Zero) for x in pair)]
    terms = [tangent_product(*pair, **params) for pair in live]
    return tangent_product(*primals, **params), sum(terms[1:], terms[0])


tangent_product.defjvp(_tangent_product_jvp, symbolic_zeros=True)


@tangent_product.deftranspose
def _tangent_product_transpose(
    cotangent: Any, tangent: Any, x: Any, *, dot: Dot, side: int
) -> None:
    linear = int(isinstance(x, hijax.GradAccum))
    total, known = (x, tangent) if linear else (tangent, x)
    ndims = _ordered(side ^ linear, total.aval.ndim, known.ndim)
    *labels, out = labels_of(dot, ndims)
    own, theirs = labels[side ^ linear], labels[1 - (side ^ linear)]
    terms, aval = [Term(known, theirs), Term(cotangent, out)], total.aval
    # Converting each factor is not converting their product: it may underflow, or be complex.
    mixed = known.dtype != aval.dtype or cotangent.dtype != aval.dtype
    factors = None if linear or mixed else _as_factors(terms, own, aval)
    if factors is not None:
        total.accum(hijax.materialize(low_rank(*factors)))
        return
    dtype = jnp.result_type(known.dtype, cotangent.dtype, aval.dtype)
    product = contract(terms, own, dataclasses.replace(dot, dtype=dtype), aval)
    if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        product = product.real
    total.accum(product.astype(aval.dtype))


def _as_factors(terms: list[Term], labels: list[int], aval: Any) -> list[jax.Array] | None:
    """The two terms as factors, if one has the matrix's rows, the other its columns, and both its
    batch axes. All their other axes become the rank."""
    *batch, rows, columns = labels
    first, second = terms if rows in terms[0].labels else terms[::-1]
    summed = [label for label in first.labels if label not in labels]
    wanted = [*batch, rows, *summed], [*batch, *summed, columns]
    avals = aval, *(jax.typeof(term.array) for term in terms)
    if any(any(a.sharding.spec.partitions) for a in avals) or any(
        sorted(term.labels) != sorted(order) for term, order in zip((first, second), wanted)
    ):
        return None
    left, right = (jnp.einsum(*term, order) for term, order in zip((first, second), wanted))
    rank = math.prod(left.shape[len(batch) + 1 :])
    *sizes, m, n = aval.shape
    return [left.reshape(*sizes, m, rank), right.reshape(*sizes, rank, n)]


@tangent_product.defbatch
def _tangent_product_batch(axis_data: Any, args: Any, dims: Any, *, dot: Dot, side: int) -> Any:
    args = [x if d is None else hijax.move_batch_axis(axis_data, x, d) for x, d in zip(args, dims)]
    dims = _ordered(side, *(None if dim is None else 0 for dim in dims))
    batched, out_dim = dot.batched(axis_data, _ordered(side, *args), dims)
    return tangent_product(*args, dot=batched, side=side), out_dim


def matmul_r1(x: Any, a: Any, *, out_sharding: Any = None, precision: Any = None) -> Any:
    """`x @ a` as `jnp.matmul` defines it, where either or both are factored.

    The product of two factored matrices is a `LowRank`.

    Args:
        x: The left operand.
        a: The right operand.
        out_sharding: How to shard the result. It is required if the contracted axis is sharded.
        precision: As for `jnp.matmul`.
    """
    if not is_factored(x):
        require_factored("matmul_r1", a)
    x, a = (operand if is_factored(operand) else jnp.asarray(operand) for operand in (x, a))
    dot = Dot.for_matmul(*map(jax.typeof, (x, a)), precision=precision, out_sharding=out_sharding)
    if dot is None:
        broadcasting = functools.partial(jnp.matmul, precision=precision, out_sharding=out_sharding)
        return hijax.lift(broadcasting)(x, a)
    x, a = (y if is_factored(y) else y.astype(dot.dtype) for y in (x, a))
    return product_p(x, a, dot=dot)


def inner(a: Any, b: Any) -> jax.Array:
    """The sum of `a * b` over the last two axes. One of them may be an array."""
    if not is_factored(a):
        require_factored("inner", b)
    if a.shape != b.shape:
        raise TypeError(f"inner needs matrices of one shape, but got {a.shape} and {b.shape}.")
    return product_p(a, b, dot=entrywise(a))


def entrywise(a: Any) -> Dot:
    """The product that sums over the last two axes of two operands like `a`."""
    batch, matrix = tuple(range(a.ndim - 2)), (a.ndim - 2, a.ndim - 1)
    sharding = jax.typeof(a).sharding
    out = (
        sharding.update(spec=jax.P(*sharding.spec[:-2])) if any(sharding.spec.partitions) else None
    )
    return Dot((matrix, matrix), (batch, batch), out_sharding=out)


def times_tangent(tangent: jax.Array, x: jax.Array, transposed: bool = False) -> jax.Array:
    """`tangent @ x`, or `tangent.mT @ x`, for matrices with the same batch axes."""
    batch = tuple(range(x.ndim - 2))
    dot = Dot(((x.ndim - 1 - transposed,), (x.ndim - 2,)), (batch, batch))
    return tangent_product(tangent, x, dot=dot, side=0)
