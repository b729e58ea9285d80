"""Scales and shifts that are stored in different ways, as one component."""

import jax
import jax.numpy as jnp

import hijax


class PairTy(hijax.DerivedType):
    def describe(self) -> hijax.Layout:
        scale, shift = self.components
        if scale.shape != shift.shape:
            raise TypeError(
                f"A QArray needs one zero point or offset for each scale, but got {shift.str_short()} "
                f"for {scale.str_short()}."
            )
        axes = tuple(range(scale.ndim))
        return hijax.Layout(
            (*scale.shape, 2), jnp.float32, (axes, axes), len(axes), frozenset(axes)
        )


@hijax.hitype(type=PairTy)
class Pair:
    """Stands for `jnp.stack([scale, shift], axis=-1)`. Each may be an array or a `QArray`."""

    scale: jax.Array = hijax.component()
    shift: jax.Array = hijax.component()

    def materialize(self) -> jax.Array:
        parts = hijax.materialize([self.scale, self.shift])
        return jnp.stack([part.astype(jnp.float32) for part in parts], axis=-1)
