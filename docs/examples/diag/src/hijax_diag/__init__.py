"""Diagonal matrices for JAX."""

import jax
import jax.numpy as jnp

import hijax
from hijax.operations import MatMul, Scale


@hijax.hitype("... n n", name="diag", tangent="self")
class Diagonal:
    entries: jax.Array = hijax.component("... n")

    def materialize(self):
        return jnp.einsum("...i,ij->...ij", self.entries, jnp.eye(self.shape[-1], dtype=self.dtype))


@hijax.overload(Diagonal, MatMul)
def product(op, d, columns):
    return d.entries[:, None] * columns


@hijax.overload(Diagonal, Scale)
def scale(op, d, factor):
    return Diagonal(d.entries * factor)


@hijax.overload(Diagonal, jnp.linalg.solve)
def solve(d, b):
    is_plain = isinstance(b, jax.Array) and d.ndim == 2 and b.ndim <= 2
    return (b.T / d.entries).T if is_plain else NotImplemented
