"""Diagonal matrices for JAX."""

import jax
import jax.numpy as jnp

import hijax


@hijax.hitype("... n n", name="diag", tangent="self")
class Diagonal:
    entries: jax.Array = hijax.component("... n")

    def materialize(self):
        return jnp.einsum("...i,ij->...ij", self.entries, jnp.eye(self.shape[-1], dtype=self.dtype))


@hijax.primitive
def diagonal(entries):
    return Diagonal(entries)


@hijax.primitive
def matmul(x, d):
    """`x @ d`, for a matrix `x` and one diagonal matrix `d`."""
    return x * d.entries
