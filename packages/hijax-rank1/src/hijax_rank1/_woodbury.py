"""Factoring `M = D + L R`, for a diagonal D, so that solving takes time linear in its size.

The Woodbury identity divides by every entry of D, so one small entry ruins it even if M is well
conditioned. But at most r entries can lie below M's least singular value, since L R has rank r. So
the r smallest, the pivots P, stay among the unknowns. With `y = R x`, and W holding `1 / d` on the
other rows and 0 on P, `M x = b` becomes `x = W (b - L y)` on those rows, and

    [  D_P   L_P       ] [ x_P ]   [ b_P   ]
    [ -R_P   I + R W L ] [ y   ] = [ R W b ].

This core has at most 2r rows, and det M is its determinant times the entries of D outside P.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from hijax_rank1._bases import uncancelled
from hijax_rank1._contract import exact_matmul
from hijax_rank1._parts import diagonal_matrix, least
from hijax_rank1._ranges import balanced, exponent, power_of_two


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Woodbury:
    """The factorization. Every array has M's batch axes first.

    Attributes:
        diagonal, left, right: D, L and R.
        is_pivot: Whether each row is in P.
        chosen: A boolean matrix, `[k, n]`, whose rows pick the pivots.
        row_scales, column_scales: The powers of two that bring each pivot's entries near 1.
        lu, swaps, order: The LU decomposition of the core, with those scales applied.
    """

    diagonal: jax.Array
    left: jax.Array
    right: jax.Array
    is_pivot: jax.Array
    chosen: jax.Array
    row_scales: jax.Array
    column_scales: jax.Array
    lu: jax.Array
    swaps: jax.Array
    order: jax.Array

    @staticmethod
    @jax.jit
    def of(diagonal: jax.Array, left: jax.Array, right: jax.Array) -> "Woodbury":
        left, right = uncancelled(*balanced(left, right))
        diagonal = diagonal.astype(left.dtype)
        chosen = least(jnp.abs(diagonal), left.shape[-1])
        is_pivot = chosen.any(-2)
        d_p, left_p, right_p = (_rows(x, chosen) for x in (diagonal[..., None], left, right.mT))

        def scales(rows: jax.Array) -> jax.Array:
            size = jnp.concatenate([jnp.sqrt(jnp.abs(d_p)), jnp.abs(rows)], -1).max(-1)
            return power_of_two(-exponent(size), left.dtype)[..., None]

        row_scales, column_scales = scales(left_p), scales(right_p)
        # Past r zeros M is singular. Leaving those rows out lets the determinant come out as 0.
        weighted = _over(left, diagonal, is_pivot | (diagonal == 0))
        capacitance = exact_matmul(right, weighted)
        capacitance += diagonal_matrix(jnp.ones_like(capacitance.sum(-1)))
        top = diagonal_matrix((row_scales * d_p * column_scales)[..., 0]), row_scales * left_p
        bottom = -(column_scales * right_p).mT, capacitance
        core = jnp.concatenate([jnp.concatenate(top, -1), jnp.concatenate(bottom, -1)], -2)
        return Woodbury(
            diagonal, left, right, is_pivot, chosen, row_scales, column_scales, *lax.linalg.lu(core)
        )

    @jax.jit
    def solve(self, b: jax.Array) -> jax.Array:
        """`M^-1 b`. One step of refinement recovers what a wide spread of D still costs."""
        x = self._solve_once(b)
        product = self.diagonal[..., None] * x + exact_matmul(
            self.left, exact_matmul(self.right, x)
        )
        step = self._solve_once(b - product)
        return x + jnp.where(jnp.isfinite(step), step, 0)

    def _solve_once(self, b: jax.Array) -> jax.Array:
        b_p = self.row_scales * _rows(b, self.chosen)
        x_p, y = self._solve_core(b_p, exact_matmul(self.right, self._weigh(b)))
        return self._weigh(b - exact_matmul(self.left, y)) + _spread(x_p, self.chosen)

    @jax.jit
    def inverse(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The diagonal W, and two factors of `M^-1 - W`."""
        placed = _spread(diagonal_matrix(self.column_scales[..., 0]), self.chosen)
        picked = jnp.where(self.chosen, self.row_scales, 0)
        return (
            self._weigh(jnp.ones_like(self.diagonal)[..., None])[..., 0],
            jnp.concatenate([placed, -self._weigh(self.left)], -1),
            self._lu_solve(jnp.concatenate([picked, self._weigh(self.right.mT).mT], -2)),
        )

    @jax.jit
    def solve_for_left(self) -> jax.Array:
        """`M^-1 L`. With `z = y - I` it solves the core for `[0, -I]`, so no large terms cancel."""
        pivots, rank = self.chosen.shape[-2], self.left.shape[-1]
        # The right side is written with its rows already in the order of the factorization.
        b = -jax.nn.one_hot(self.order - pivots, rank, dtype=self.lu.dtype)
        x_p, z = jnp.split(self._substitute(b), [pivots], -2)
        x_p *= self.column_scales
        return _spread(x_p, self.chosen) - self._weigh(exact_matmul(self.left, z))

    @jax.jit
    def slogdet(self) -> tuple[jax.Array, jax.Array]:
        eye = diagonal_matrix(jnp.ones_like(self.lu.sum(-1)))
        terms = jnp.where(eye > 0, self.lu, 0).sum(-1), jnp.where(self.is_pivot, 1, self.diagonal)
        entries = jnp.concatenate(terms, -1)
        rows = lax.broadcasted_iota(self.swaps.dtype, self.swaps.shape, self.swaps.ndim - 1)
        sign = jnp.sign(entries).prod(-1) * jnp.where(self.swaps == rows, 1, -1.0).prod(-1)
        scaling = (jnp.log(self.row_scales) + jnp.log(self.column_scales)).sum((-2, -1))
        is_singular = (entries == 0).any(-1)
        size = jnp.log(jnp.abs(entries)).sum(-1) - scaling
        return jnp.where(is_singular, 0, sign), jnp.where(is_singular, -jnp.inf, size)

    def _weigh(self, x: jax.Array) -> jax.Array:
        """`W x`."""
        return _over(x, self.diagonal, self.is_pivot)

    def _solve_core(self, top: jax.Array, bottom: jax.Array) -> tuple[jax.Array, jax.Array]:
        x_p, y = jnp.split(self._lu_solve(jnp.concatenate([top, bottom], -2)), [top.shape[-2]], -2)
        return self.column_scales * x_p, y

    def _lu_solve(self, b: jax.Array) -> jax.Array:
        # jnp.linalg.solve drops a batch axis of size 1, and with it that axis's sharding.
        return self._substitute(jnp.take_along_axis(b, self.order[..., None], -2))

    def _substitute(self, b: jax.Array) -> jax.Array:
        b = lax.linalg.triangular_solve(self.lu, b, left_side=True, lower=True, unit_diagonal=True)
        return lax.linalg.triangular_solve(self.lu, b, left_side=True)


def _over(x: jax.Array, diagonal: jax.Array, skipped: jax.Array) -> jax.Array:
    return jnp.where(skipped[..., None], 0, x / diagonal[..., None])


def _rows(x: jax.Array, chosen: jax.Array) -> jax.Array:
    return exact_matmul(chosen.astype(x.dtype), x)


def _spread(rows: jax.Array, chosen: jax.Array) -> jax.Array:
    return exact_matmul(chosen.mT.astype(rows.dtype), rows)
