"""Train a graph convolution, written for a dense adjacency matrix, on a graph too large for one.

Each node belongs to a community, and most of its edges stay inside it. A node's own features say
little about which, so the network has to ask the neighbours.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_sparse import from_coo

COMMUNITIES, FEATURES, HIDDEN = 4, 8, 16


# The model knows nothing of hijax.
def normalized(adjacency):
    looped = adjacency + adjacency.T + jnp.eye(len(adjacency))
    scale = looped.sum(axis=1) ** -0.5
    return scale[:, None] * looped * scale[None, :]


def predict(weights, adjacency, features):
    hidden = jax.nn.relu(adjacency @ features @ weights[0])
    return adjacency @ (hidden @ weights[1])


def loss(weights, adjacency, features, labels):
    """The cross-entropy on the first nodes, which are the ones with labels."""
    scores = jax.nn.log_softmax(predict(weights, adjacency, features)[: len(labels)])
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


def random_graph(nodes, random):
    labels = random.integers(COMMUNITIES, size=nodes)
    starts, ends = random.integers(nodes, size=(2, 16 * nodes))
    kept = (labels[starts] == labels[ends]) | (random.random(len(starts)) < 0.05)
    adjacency = from_coo(starts[kept], ends[kept], np.ones(kept.sum()), (nodes, nodes))
    features = np.eye(COMMUNITIES, FEATURES)[labels] + random.normal(size=(nodes, FEATURES))
    return adjacency, jnp.asarray(features), jnp.asarray(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200_000)
    parser.add_argument("--steps", type=int, default=20)
    options, random = parser.parse_args(), np.random.default_rng(0)
    adjacency, features, labels = random_graph(options.nodes, random)
    known = options.nodes // 10

    # With strict=True, building the dense matrix anywhere would be an error.
    adjacency = hijax.jit(hijax.lift(normalized, strict=True))(adjacency)
    print(
        f"{jax.typeof(adjacency)} takes {hijax.nbytes(adjacency) / 1e6:.0f} MB, and would take "
        f"{adjacency.size * adjacency.dtype.itemsize / 1e9:.0f} GB if dense."
    )

    @hijax.jit
    def step(weights, *data):
        value, gradient = jax.value_and_grad(hijax.lift(loss, strict=True))(weights, *data)
        return hijax.apply_tangent(weights, gradient, -3.0), value

    shapes = (FEATURES, HIDDEN), (HIDDEN, COMMUNITIES)
    weights = [jnp.asarray(random.normal(size=shape) / shape[0] ** 0.5) for shape in shapes]
    for n in range(options.steps):
        weights, value = step(weights, adjacency, features, labels[:known])
        if n % 5 == 0:
            print(f"Step {n}: loss {value:.3f}")

    scores = hijax.lift(predict, strict=True)(weights, adjacency, features)
    accuracy = lambda scores: (scores.argmax(axis=1) == labels)[known:].mean()
    with_graph, alone = accuracy(scores), accuracy(features[:, :COMMUNITIES])
    print(f"Unlabelled nodes: {with_graph:.1%} right, against {alone:.1%} from their own features.")
    if with_graph <= alone:
        raise SystemExit("The network learned nothing from the graph.")


if __name__ == "__main__":
    main()
