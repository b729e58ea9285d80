"""Solve -div(k grad u) = 1 on the unit square, and differentiate the solution by the conductivity k.

There is one unknown and one conductivity for each cell of a grid, and u is zero on the boundary.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np

import hijax
import hijax.lineax
from hijax_sparse import diags

jax.config.update("jax_enable_x64", True)


def stiffness(k):
    """The five-point matrix. Each face conducts as the mean of the two cells beside it does."""
    side = len(k)
    beyond = jnp.pad(k, 1, mode="edge")
    down = (beyond[:-1, 1:-1] + beyond[1:, 1:-1]) / 2
    across = (beyond[1:-1, :-1] + beyond[1:-1, 1:]) / 2
    own = (down[:-1] + down[1:] + across[:, :-1] + across[:, 1:]).ravel()
    below = -down[1:-1].ravel()
    # The last cell of a row has no neighbour on its right.
    beside = -across[:, 1:].at[:, -1].set(0).ravel()[:-1]
    return diags([own, beside, beside, below, below], [0, 1, -1, side, -side])


def mean_temperature(k):
    operator = hijax.lineax.operator(stiffness(k), lx.positive_semidefinite_tag)
    heat = jnp.ones(k.size)
    u = lx.linear_solve(operator, heat, lx.CG(rtol=1e-6, atol=0)).value
    return u.mean() / (len(k) + 1) ** 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=500, help="cells along each side")
    side = parser.parse_args().side
    x, y = np.meshgrid(*[np.linspace(0, 1, side)] * 2)
    k = jnp.asarray(1 + 4 * np.exp(-30 * ((x - 0.3) ** 2 + (y - 0.6) ** 2)))

    step = hijax.jit(jax.value_and_grad(mean_temperature)).lower(k).compile()
    memory = step.memory_analysis().temp_size_in_bytes
    print(f"{k.size:,} unknowns, in {memory / 1e6:.0f} MB: {memory / k.size:.0f} bytes each")
    began = time.perf_counter()
    value, gradient = jax.block_until_ready(step(k))
    print(
        f"mean temperature {value:.6f}, with its gradient, in {time.perf_counter() - began:.0f} s"
    )

    # Doubling k halves u, so the gradient along k itself must be minus the value.
    along = jnp.vdot(gradient, k)
    print(f"gradient along k {along:.6f}")
    np.testing.assert_allclose(along, -value, rtol=1e-5)


if __name__ == "__main__":
    main()
