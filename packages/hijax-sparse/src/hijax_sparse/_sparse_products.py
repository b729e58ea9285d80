"""The product of two sparse matrices: its capacity, its derivatives and its rule."""

import functools
from collections.abc import Sequence
from types import NotImplementedType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import hijax
from hijax import operations as ops
from hijax.typing import Value
from hijax_sparse import _host, _pairing
from hijax_sparse._entries import LARGEST, Entries, accumulator
from hijax_sparse._pairing import Sizes
from hijax_sparse._type import SparseMatrix, entries_of, is_sparse

# A product always has room for every entry that it could have, if that takes no more slots than this.
SMALL = 1 << 16

Places = tuple[Array, ...]


def default_capacity(sizes: Sizes, left: int, right: int) -> int:
    """The room for a product of matrices with these capacities, whose patterns are not known.

    Only room for nearly every place would be enough for all patterns. So a large product gets twice
    what it would need if the entries were spread evenly, and it is an error if that is too little.
    """
    m, k, n = sizes
    certain = min(m * n, left * min(right, n), right * min(left, m)) if k else 0
    even = max(left * -(-right // max(k, 1)), right * -(-left // max(k, 1)))
    return min(certain, max(2 * even, SMALL), LARGEST)


@hijax.primitive(name="sparse_matmul")
def matmul_p(a: Array, b: Array, places: Places, *, sizes: Sizes, capacity: int) -> Places:
    """The values, rows and columns of a product. `places` are the rows and columns of `a` and `b`."""
    like = [jax.ShapeDtypeStruct((*a.shape[:-1], capacity), x.dtype) for x in (a, *places[:2])]
    multiply = functools.partial(_pairing.multiply, sizes, capacity, capacity)
    return tuple(_host.call(multiply, like, a, *places[:2], b, *places[2:]))


@hijax.primitive(name="sparse_matmul_derivative")
def derivative_p(
    first: Array, second: Array, places: Places, *, sizes: Sizes, wanted: int
) -> Array:
    """`_pairing.derivative`. Its transposes are the same with another `wanted`."""
    like = jax.ShapeDtypeStruct(places[2 * wanted].shape, first.dtype)
    run = lambda *fields: [_pairing.derivative(sizes, wanted, *fields)]
    return _host.call(run, [like], first, second, *places)[0]


def _product_tangent(a: Array, b: Array, places: Places, sizes: Sizes) -> tuple[Array, None, None]:
    return derivative_p(a, b, places, sizes=sizes, wanted=2), None, None


matmul_p.defjvps(
    lambda dot, c, a, b, places, sizes, capacity: _product_tangent(dot, b, places + c[1:], sizes),
    lambda dot, c, a, b, places, sizes, capacity: _product_tangent(a, dot, places + c[1:], sizes),
    None,
)
derivative_p.defjvps(
    lambda dot, _, first, second, places, **params: derivative_p(dot, second, places, **params),
    lambda dot, _, first, second, places, **params: derivative_p(first, dot, places, **params),
    None,
)
matmul_p.defbatch(_host.stacking(matmul_p))
derivative_p.defbatch(_host.stacking(derivative_p))


@derivative_p.deftranspose
def _(
    cotangent: Array,
    first: Array | hijax.GradAccum,
    second: Array | hijax.GradAccum,
    places: Places,
    *,
    sizes: Sizes,
    wanted: int,
) -> None:
    three: list[Value] = [first, second]
    three.insert(wanted, hijax.instantiate_zeros(cotangent))
    for number, unknown in enumerate(three):
        if isinstance(unknown, hijax.GradAccum):
            x, y = three[:number] + three[number + 1 :]
            unknown.accum(derivative_p(x, y, places, sizes=sizes, wanted=number))


def multiplied(
    a: Entries, b: Entries, sizes: Sizes, dtype: np.dtype, capacity: int, *, may_grow: bool
) -> Entries:
    """`a @ b` in `capacity` slots. With `may_grow`, known patterns get more if they need them."""
    places, wide = (*a[1:], *b[1:]), accumulator(dtype)
    x, y = a.values.astype(wide), b.values.astype(wide)
    if may_grow and _host.are_known(*places):
        multiply = functools.partial(_pairing.multiply, sizes, capacity, LARGEST)
        if _host.are_known(x, y):
            values, rows, cols = _host.call(multiply, (), x, *a[1:], y, *b[1:])
            return Entries(values.astype(dtype), rows, cols)
        ones = [(np.ones(e.rows.shape, bool), *map(np.asarray, e[1:])) for e in (a, b)]
        capacity = multiply(*ones[0], *ones[1])[0].shape[-1]
    values, rows, cols = matmul_p(x, y, places, sizes=sizes, capacity=capacity)
    return Entries(values.astype(dtype), rows, cols)


def product_of(a: SparseMatrix, b: SparseMatrix, capacity: int, *, may_grow: bool) -> SparseMatrix:
    """`jnp.matmul(a, b)`, whose batch axes broadcast."""
    out = jax.eval_shape(jnp.matmul, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (a, b)))
    grown = lambda x: jnp.broadcast_to(x, (*out.shape[:-2], x.shape[-1]))
    left, right = (Entries(*map(grown, entries_of(x))) for x in (a, b))
    entries = multiplied(left, right, (a.m, a.n, b.n), out.dtype, capacity, may_grow=may_grow)
    return hijax.pack(SparseMatrix, *entries, m=a.m, n=b.n)


@jax.jit
def matmul_within(a: Array, b: Array, room: Array) -> Array:
    """`a @ b`. The length of the empty array `room` carries a capacity through `lift` to the rule."""
    return jnp.where(room.any(), jnp.zeros((), jnp.result_type(a, b)), a @ b)


@hijax.overload(SparseMatrix, matmul_within)
def within_room(a: Array, b: Array, room: Array) -> SparseMatrix | NotImplementedType:
    return (
        product_of(a, b, len(room), may_grow=False)
        if is_sparse(a) and is_sparse(b)
        else NotImplemented
    )


@hijax.overload(SparseMatrix, ops.Dot)
def sparse_dot(op: ops.Dot, left: Array, right: Array) -> SparseMatrix | Array | NotImplementedType:
    if not (is_sparse(left) and is_sparse(right)):
        return NotImplemented
    out = op.result_type(jax.typeof(left), jax.typeof(right))
    own, other = op.free(0, left.ndim), op.free(1, right.ndim)
    is_split = any(any(jax.typeof(x).sharding.spec.partitions) for x in (left, right))
    if is_split or op.out_sharding is not None:
        return NotImplemented
    if not own and not other:
        return _inner(op, left, right, out.dtype)
    summed = [axis - x.ndim for x, axes in zip((left, right), op.contracting) for axis in axes]
    # The result's last two axes must be the matrix axes that are not summed.
    if len(summed) != 2 or min(summed) < -2 or len(other) != 1 or other[0] < right.ndim - 2:
        return NotImplemented
    if not own or own[-1] < left.ndim - 2:
        return NotImplemented

    def arranged(x: SparseMatrix, order: Sequence[int], flip: bool) -> Entries:
        fields = (jnp.transpose(field, (*order, x.ndim - 2)) for field in entries_of(x))
        fields = (jnp.expand_dims(field, range(len(order), out.ndim - 2)) for field in fields)
        entries = Entries(*(jnp.broadcast_to(f, (*out.shape[:-2], x.capacity)) for f in fields))
        return entries.transposed if flip else entries

    a = arranged(left, (*op.batch[0], *own[:-1]), flip=summed[0] == -2)
    b = arranged(right, op.batch[1], flip=summed[1] == -1)
    sizes = out.shape[-2], left.shape[summed[0]], out.shape[-1]
    capacity = default_capacity(sizes, left.capacity, right.capacity)
    return SparseMatrix(
        *multiplied(a, b, sizes, out.dtype, capacity, may_grow=True), *out.shape[-2:]
    )


def _inner(
    op: ops.Dot, left: SparseMatrix, right: SparseMatrix, dtype: np.dtype
) -> Array | NotImplementedType:
    """A product in which every axis has a partner, such as `einsum("ij,ji", a, b)`."""
    pairs = dict(zip(op.batch[0] + op.contracting[0], op.batch[1] + op.contracting[1]))
    order, wide = [pairs[axis] for axis in range(left.ndim)], accumulator(dtype)
    if min(order[-2:]) < left.ndim - 2 or op.batch[0] != tuple(range(len(op.batch[0]))):
        return NotImplemented
    if len(op.batch[0]) == left.ndim:
        return NotImplemented

    def total(a: Array, b: Array) -> Array:
        products = a.astype(wide) * b.astype(wide).transpose(order)
        return products.sum(op.contracting[0]).astype(dtype)

    return hijax.lift(total)(left, right)
