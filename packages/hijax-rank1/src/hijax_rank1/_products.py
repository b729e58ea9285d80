"""Products with factored matrices, none of which forms the m x n matrix."""

import dataclasses
import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import hijax
from hijax.operations import Dot
from hijax_rank1._anchors import anchored_product
from hijax_rank1._bases import uncancelled
from hijax_rank1._contract import Labels, Term, contract, labels_of
from hijax_rank1._parts import Anchored, Parts, Structured, is_structured
from hijax_rank1._ranges import balanced, fitted, is_per_device
from hijax_rank1._tangents import tangent_product
from hijax_rank1._types import Factored, LowRank, is_factored, require_factored

Operand = Structured | jax.Array
Summands = list[list[Term]]


@hijax.primitive(linear=(0, 1), name="matmul_r1")
def product_p(left: Operand, right: Operand, *, dot: Dot) -> jax.Array | LowRank:
    """`dot(left, right)`. The matrix product of two structured operands is a `LowRank`."""
    result = dot.result_type(jax.typeof(left), jax.typeof(right))
    left_labels, right_labels, out = labels_of(dot, left.ndim, right.ndim)
    left_rank, right_rank = -1, -2  # Labels that no axis has.
    stays_factored = is_matrix_product(dot, left, right)
    left_parts, right_parts = _prepared(left, right, stays_factored)

    def summands(x: Parts | jax.Array, labels: Labels, rank: int) -> Summands:
        return x.summands(labels, rank, out) if isinstance(x, Parts) else [[Term(x, labels)]]

    lefts = summands(left_parts, left_labels, left_rank)
    rights = summands(right_parts, right_labels, right_rank)
    if not stays_factored:
        estimate = _expanded(lefts, rights, out, dot, result)
        return _with_anchors(dot, left, right, estimate).astype(result.dtype)
    # A (L R) = (A L) R, or (L R) B = L (R B), whichever has the lower rank.
    # The outer factor is not part of any sum.
    *batch, rows, columns = out
    left_type, right_type = _without_sharding(result, -1), _without_sharding(result, -2)
    is_thinner = is_factored(left) and is_factored(right) and left.rank < right.rank
    if is_factored(right) and not (is_thinner and not is_per_device()):
        ((inner_factor, outer_factor),) = rights
        new_left = _expanded(lefts, [[inner_factor]], [*batch, rows, right_rank], dot, left_type)
        new_right = _arranged(outer_factor, [*batch, right_rank, columns], right_type)
    else:
        ((inner_factor, outer_factor),) = lefts
        new_left = _arranged(outer_factor, [*batch, rows, left_rank], left_type)
        new_right = _expanded(
            [[inner_factor]], rights, [*batch, left_rank, columns], dot, right_type
        )
    return LowRank(*fitted(new_left, new_right, result.dtype))


def _with_anchors(dot: Dot, left: Operand, right: Operand, estimate: jax.Array) -> jax.Array:
    """The product again, if it applies a matrix that has anchors to the columns of an array."""
    side = int(isinstance(right, Anchored))
    a, x = (right, left) if side else (left, right)
    if not isinstance(a, Anchored) or is_structured(x) or jnp.iscomplexobj(estimate):
        return estimate
    batch, (summed, *others) = a.ndim - 2, dot.contracting[side]
    if others or dot.batch[side] != tuple(range(batch)) or not estimate.size:
        return estimate
    anchors = Parts.of(a).anchors[summed == batch]  # type: ignore[index]
    free = dot.free(1 - side, x.ndim)
    columns = jnp.transpose(x, (*dot.batch[1 - side], *dot.contracting[1 - side], *free))
    rough = jnp.moveaxis(estimate, -1, batch) if side else estimate
    as_matrix = lambda y: y.reshape(*a.shape[:-1], -1)
    found = anchored_product(anchors, as_matrix(columns), as_matrix(rough)).reshape(rough.shape)
    return jnp.moveaxis(found, batch, -1) if side else found


def is_matrix_product(dot: Dot, left: Operand, right: Operand) -> bool:
    """Whether both operands are structured, and each has one matrix axis summed and one kept."""
    return all(
        is_structured(x)
        and sorted(dot.contracting[side] + dot.free(side, x.ndim)) == [x.ndim - 2, x.ndim - 1]
        and len(dot.contracting[side]) == 1
        for side, x in enumerate((left, right))
    )


def _prepared(left: Operand, right: Operand, stays_factored: bool) -> list[Parts | jax.Array]:
    """The operands, with factors in which the product stays in range and cancels only once."""
    ranks = [Parts.of(x).left.shape[-1] for x in (left, right) if is_structured(x)]
    # Of two structured operands either could be freed of cancellation, and the thinner is cheaper.
    has_two = len(ranks) == 2
    is_left_thinner = has_two and ranks[0] <= ranks[1]

    def prepared(x: Operand, uncancel: bool) -> Parts | jax.Array:
        if not is_structured(x):
            return x
        parts = Parts.of(x)
        factors = balanced(parts.left, parts.right)
        new_left, new_right = uncancelled(*factors) if uncancel else factors
        return dataclasses.replace(parts, left=new_left, right=new_right)

    first = prepared(left, uncancel=is_left_thinner)
    if stays_factored and is_structured(right) and is_per_device():
        return [first, Parts.of(right)]  # One of its factors goes into the result as it is.
    return [first, prepared(right, uncancel=has_two and not is_left_thinner)]


def _expanded(
    lefts: Summands, rights: Summands, out: Labels, dot: Dot, result: hijax.ShapedArray
) -> jax.Array:
    """The product of two sums. In each pair, the two terms that meet are multiplied first."""
    products = [
        contract([left[0], right[0], *left[1:], *right[1:]], out, dot.precision, result)
        for left, right in itertools.product(lefts, rights)
    ]
    return functools.reduce(operator.add, products)


def _without_sharding(aval: hijax.ShapedArray, axis: int) -> hijax.ShapedArray:
    spec = list(aval.sharding.spec.partitions)
    spec[axis] = None
    return aval.update(sharding=aval.sharding.update(spec=jax.P(*spec)))


def _arranged(term: Term, labels: Labels, like: hijax.ShapedArray) -> jax.Array:
    array = jnp.einsum(*term, labels)
    return jax.reshard(array, like.sharding) if like.sharding.mesh.explicit_axes else array


def _tangent_term(left: Operand, right: Operand, dot: Dot, tangent_side: int) -> jax.Array:
    """A product in which one operand is the dense tangent of a structured matrix."""
    if is_structured(left) or is_structured(right):
        # This term is dense, like the tangent. Its transpose is a product that can be fused.
        return dot(*hijax.materialize((left, right)))
    return tangent_product(left, right, dot=dot, tangent_side=tangent_side)


# d(left right) = d(left) right + left d(right).
def _by_left(
    left_dot: jax.Array, out: Operand, left: Operand, right: Operand, dot: Dot
) -> jax.Array:
    dot = dataclasses.replace(dot, dtype=out.dtype)
    if is_structured(left):
        return _tangent_term(left_dot, right, dot, tangent_side=0)
    return product_p(left_dot, right, dot=dot)


def _by_right(
    right_dot: jax.Array, out: Operand, left: Operand, right: Operand, dot: Dot
) -> jax.Array:
    dot = dataclasses.replace(dot, dtype=out.dtype)
    if is_structured(right):
        return _tangent_term(left, right_dot, dot, tangent_side=1)
    return product_p(left, right_dot, dot=dot)


product_p.defjvps(_by_left, _by_right)


def _with_one_factored(function: str, first: ArrayLike, second: ArrayLike) -> tuple[Any, Any]:
    first, second = hijax.unlift(first), hijax.unlift(second)
    return first, second if is_factored(first) else require_factored(function, second)


def matmul_r1(
    x: Factored | ArrayLike,
    a: Factored | ArrayLike,
    *,
    out_sharding: jax.P | jax.NamedSharding | None = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`x @ a` as `jnp.matmul` defines it, where either or both are factored.

    The product of two factored matrices is a `LowRank`.

    Args:
        x: The left operand.
        a: The right operand.
        out_sharding: How to shard the result. It is required if the contracted axis is sharded.
        precision: As for `jnp.matmul`.
    """
    x, a = _with_one_factored("matmul_r1", x, a)
    left, right = (y if is_factored(y) else jnp.asarray(y) for y in (x, a))
    types = jax.typeof(left), jax.typeof(right)
    dot = Dot.for_matmul(*types, precision=precision, out_sharding=out_sharding)
    if dot is None:
        broadcasting = functools.partial(jnp.matmul, precision=precision, out_sharding=out_sharding)
        return hijax.lift(broadcasting)(left, right)
    left, right = (y if is_factored(y) else y.astype(dot.dtype) for y in (left, right))
    return product_p(left, right, dot=dot)


def inner(a: Factored | jax.Array, b: Factored | jax.Array) -> jax.Array:
    """The sum of `a * b` over the last two axes. One of them may be an array."""
    a, b = _with_one_factored("inner", a, b)
    if a.shape != b.shape:
        raise TypeError(f"inner needs matrices of one shape, but got {a.shape} and {b.shape}.")
    return product_p(a, b, dot=entrywise(a, None))


def entrywise(a: Operand, precision: str | None = "highest") -> Dot:
    """The product that sums over the last two axes of two operands like `a`."""
    batch, matrix, ty = tuple(range(a.ndim - 2)), (a.ndim - 2, a.ndim - 1), jax.typeof(a)
    is_split = any(ty.sharding.spec.partitions)
    out = ty.sharding.update(spec=jax.P(*ty.sharding.spec[:-2])) if is_split else None
    return Dot((matrix, matrix), (batch, batch), precision=precision, out_sharding=out)
