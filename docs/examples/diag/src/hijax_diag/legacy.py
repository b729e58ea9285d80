"""A primitive with no batch rule. It stands in for one from a package that you cannot edit."""

import jax
import jax.numpy as jnp

import hijax


class Softplus(hijax.HiPrim):
    def __init__(self, x_aval):
        self.in_avals, self.out_aval, self.params = (x_aval,), x_aval, {}
        super().__init__()

    def expand(self, x):
        return jnp.logaddexp(x, 0)

    def jvp(self, primals, tangents):
        return self(*primals), jax.nn.sigmoid(*primals) * tangents[0]

    lin, linearized = hijax.linearize_from_jvp
    vjp_fwd, vjp_bwd_retval = hijax.vjp_from_lin


def softplus(x):
    return Softplus(jax.typeof(x))(x)
