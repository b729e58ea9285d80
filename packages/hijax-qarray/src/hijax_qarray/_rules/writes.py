"""Making what is written into a quantized array fit its type."""

import jax
import jax.numpy as jnp

import hijax
from hijax.operations import Concatenate
from hijax_qarray._array.qarray import QArray, is_quantized, recipe_of
from hijax_qarray._array.quantize import quantize_p
from hijax_qarray._codec.recipes import Recipe
from hijax_qarray._rules.moves import move


def fitted(update: QArray | jax.Array, recipe: Recipe) -> QArray | None:
    """`update` as an array that follows `recipe`, or None if that would round it unasked."""
    rounds = recipe.coding.round_writes
    if is_quantized(update):
        own = recipe_of(update)
        if own == recipe:
            return update
        if own._replace(coding=own.coding._replace(round_writes=rounds)) == recipe:
            return move(update, op=Concatenate(0), round_writes=rounds)  # type: ignore[return-value]
    return rounded(update, recipe) if rounds else None


def rounded(update: QArray | jax.Array, recipe: Recipe) -> QArray:
    dense = jnp.asarray(hijax.materialize(update), recipe.coding.dtype)
    return quantize_p(dense, None, None, recipe=recipe, calibration="absmax")
