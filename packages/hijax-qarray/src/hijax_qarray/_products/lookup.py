"""Looking up rows of a quantized array, which decodes only those."""

import functools

import jax

import hijax
from hijax import operations as ops
from hijax_qarray._array.qarray import QArray, opened
from hijax_qarray._codec import pieces
from hijax_qarray._codec.decoding import Coded


@hijax.primitive(like=lambda q, indices, *, take: take(q, indices), name="take_q")
def take(q: QArray, indices: jax.Array, *, take: ops.Take) -> jax.Array:
    """The chosen entries, decoded."""
    return _taken(opened(q), indices, take.axis)


@functools.partial(jax.jit, static_argnums=2)
def _taken(q: Coded, indices: jax.Array, axis: int) -> jax.Array:
    return pieces.take(q, indices, axis).dense()
