"""How far the model's outputs move when its weights do."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray._calibration.batches import Batches, spread
from hijax_qarray._calibration.model import Model
from hijax_qarray._calibration.progress import Progress
from hijax_qarray._calibration.weights import Use, Weight
from hijax_qarray._codec.decoding import wide_dtype
from hijax_qarray._models.batch import Form

Arrays = Sequence[jax.Array]
KINDS = None, "kl", "squared"

# How many backward passes measure the effects. An effect that is off by a third costs only 1%.
_PASSES = 8


class NoDerivative(ValueError):
    pass


class Divergence:
    """The mean KL divergence of logits, or the squared error of other outputs over their square.

    Attributes:
        kind: "kl" or "squared". If it is None, it is set when the model is first traced: to "kl"
            if an output has a last axis as long as the vocabulary.
    """

    def __init__(
        self,
        model: Model,
        batches: Batches,
        kind: str | None,
        vocabulary: int | None,
        progress: Progress,
    ) -> None:
        self.model, self.batches, self.kind, self.progress = model, batches, kind, progress
        self._vocabulary, self._floats = vocabulary, [weight.values for weight in model.weights]

    def _outputs(
        self, weights: Arrays, others: Sequence[object], arrays: Arrays, form: Form
    ) -> Arrays:
        """Those that count. Beside logits, a model may return a cache, which does not."""
        found = self.model.outputs(weights, others, arrays, form)
        floats = [x for x in found if jnp.issubdtype(x.dtype, jnp.floating) and x.size]
        logits = [x for x in floats if x.shape[-1:] == (self._vocabulary,)]
        self.kind = self.kind or ("kl" if logits else "squared")
        if self.kind == "kl":
            floats = logits or [x for x in floats if x.ndim and x.shape[-1] > 1]
        if not floats:
            wanted = "logits along a last axis" if self.kind == "kl" else "an array of floats"
            raise NoDerivative(f"To measure a divergence, f(tree, batch) must return {wanted}.")
        return [x.astype(wide_dtype(x.dtype)) for x in floats]

    def _between(self, reference: jax.Array, x: jax.Array) -> jax.Array:
        if self.kind == "squared":
            is_finite = jnp.isfinite(reference)
            return jnp.square(jnp.where(is_finite, x - reference, 0)).sum() / _energy(reference)
        p, q = jax.nn.log_softmax(reference), jax.nn.log_softmax(x)
        # A logit of minus infinity rules a class out.
        return (jnp.exp(p) * jnp.where(jnp.isfinite(p), p - q, 0)).sum(axis=-1).mean()

    def _cotangent(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """A random vector whose covariance is the second derivative of the divergence."""
        signs = jnp.zeros_like(x) + jax.random.rademacher(key, x.shape, x.dtype)
        if self.kind == "squared":
            return signs * jnp.sqrt(2 / _energy(x))
        p = jax.nn.softmax(x)
        noise = jnp.sqrt(p) * signs
        return (noise - p * noise.sum(axis=-1, keepdims=True)) / math.sqrt(x.size / x.shape[-1])

    def effects(
        self, errors: Mapping[Weight, np.ndarray | jax.Array], uses: Mapping[Weight, Use]
    ) -> dict[Weight, np.ndarray]:
        """The divergence that each matrix's error causes, in an array with the axes of its stack."""
        weights = self.model.weights

        def effect(gradient: jax.Array, error: jax.Array, use: Use) -> jax.Array:
            # The errors of different outputs are independent, so each is a sample of its own.
            wide = wide_dtype(gradient.dtype)
            moves = (gradient.astype(wide) * error.astype(wide)).sum(use.inputs, keepdims=True)
            return jnp.square(moves).sum([n for n in range(moves.ndim) if n not in use.stack]) / 2

        @functools.partial(hijax.jit, static_argnums=5)
        def sample(
            floats: Arrays,
            errors: Arrays,
            number: int,
            others: Sequence[object],
            arrays: Arrays,
            form: Form,
        ) -> Arrays:
            outputs, back = jax.vjp(lambda w: self._outputs(w, others, arrays, form), floats)
            keys = jax.random.split(jax.random.key(number), len(outputs))
            share = 1 / math.sqrt(len(outputs))
            (gradients,) = back([share * self._cotangent(*pair) for pair in zip(outputs, keys)])
            return list(map(effect, gradients, errors, map(uses.__getitem__, weights)))

        placed = [jax.device_put(errors[w], _placement(w.values)) for w in weights]
        totals = [np.zeros([w.shape[axis] for axis in uses[w].stack]) for w in weights]
        numbers = spread(range(len(self.batches)), _PASSES)
        for count, number in enumerate(self.progress(numbers, "measuring effects", "batch")):
            form, arrays = self.batches[number]
            with _differentiating():
                found = sample(self._floats, placed, count, self.model.others, arrays, form)
            for weight, total, own in zip(weights, totals, jax.device_get(found)):
                if not np.isfinite(own).all():
                    raise NoDerivative(
                        f"In batch {number}, the derivative of f(tree, batch) with respect to "
                        f"{weight.path!r} is not finite, so its effect cannot be measured."
                    )
                total += own / _PASSES
        return dict(zip(weights, totals))

    def with_gradient(
        self, weights: Arrays, logarithms: Sequence[np.ndarray], number: int
    ) -> tuple[float, list[np.ndarray]]:
        """On one batch, for `weights * exp(logarithms)`, with respect to the logarithms."""
        form, arrays = self.batches[number]
        with _differentiating():
            found = self._step(logarithms, weights, self._floats, self.model.others, arrays, form)
        return float(found[0]), jax.device_get(found[1])

    @functools.cached_property
    def _step(self) -> Callable[..., tuple[jax.Array, Arrays]]:
        def divergence(
            logarithms: Arrays,
            weights: Arrays,
            floats: Arrays,
            others: Sequence[object],
            arrays: Arrays,
            form: Form,
        ) -> jax.Array:
            pairs = zip(weights, logarithms, floats)
            scaled = [(w * jnp.exp(x).astype(w.dtype)).astype(like.dtype) for w, x, like in pairs]
            reference, outputs = (self._outputs(w, others, arrays, form) for w in (floats, scaled))
            return jnp.mean(jnp.stack(list(map(self._between, reference, outputs))))

        return hijax.jit(jax.value_and_grad(divergence), static_argnums=5)


def _placement(x: jax.Array) -> jax.sharding.Sharding | None:
    return x.sharding if x.committed else None


def _energy(x: jax.Array) -> jax.Array:
    total = jnp.square(jnp.where(jnp.isfinite(x), x, 0)).sum()
    return jnp.where(total > 0, total, 1)


@contextlib.contextmanager
def _differentiating() -> Iterator[None]:
    try:
        yield
    except NoDerivative:
        raise
    except (ValueError, NotImplementedError) as error:
        raise NoDerivative(
            "A budget and tuning need the gradient of f(tree, batch), which JAX cannot take. Give "
            f"a function without a while_loop or a callback, or one format. JAX says: {error}"
        ) from error
