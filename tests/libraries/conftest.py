"""Models that other people wrote. `nox -s libraries` installs their code and runs these."""

import os

import jax
import optax
import pytest

import hijax
from hijax_rank1 import attach_adapters, init_adapters

os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture
def adapt():
    """Trains an adapter on each quantized matrix, and returns the tree with them attached."""

    def train(loss, tree, select):
        adapters = init_adapters(jax.random.key(1), tree, select=select, rank=2)
        optimizer = optax.adam(1e-2)

        @hijax.jit
        def step(adapters, state):
            adapted = lambda own: hijax.lift(loss, strict=True)(attach_adapters(tree, own))
            value, grads = jax.value_and_grad(adapted)(adapters)
            updates, state = optimizer.update(grads, state)
            return optax.apply_updates(adapters, updates), state, value

        state, losses = optimizer.init(adapters), []
        for _ in range(40):
            adapters, state, value = step(adapters, state)
            losses.append(value)
        assert losses[-1] < losses[0] / 2
        return adapters, attach_adapters(tree, adapters)

    return train
