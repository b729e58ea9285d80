"""Second derivatives, and derivatives that are found without any derivative rule."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.typing import Tree, Value
from hijax_testing import _trees
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject, require

Loss = Callable[..., jax.Array]


def curved(function: Callable[..., Tree], level: Callable[..., Tree]) -> Loss:
    """A loss with the values of `level` and the derivatives of `function`.

    So a derivative that is a convention is compared with its surrogate at the same point.
    """

    def loss(*args: Tree) -> jax.Array:
        outputs = _trees.floats(function(*args))
        if level is not function:
            values = _trees.floats(level(*args))
            outputs = [y + jax.lax.stop_gradient(v - y) for y, v in zip(outputs, values)]
        return _trees.weighted_sum([y + y * y / 8 for y in outputs])

    return loss


def _paired(gradient: Tree, dots: Tree) -> jax.Array:
    pairs = zip(*(_trees.floats(hijax.to_arrays(tree)) for tree in (gradient, dots)), strict=True)
    return sum(((g * t).real.sum().astype(float) for g, t in pairs), jnp.zeros((), float))


def _joined(tree: Tree) -> np.ndarray:
    """One vector, so that a scalar whose terms cancel is judged beside the other entries."""
    arrays = _trees.floats(hijax.to_arrays(tree))
    return np.concatenate([np.zeros(0), *(widened(x).ravel() for x in arrays)])


def compare_second_derivatives(
    s: Subject, what: str, loss: Loss, twin: Loss | None, args: Sequence[Tree], dots: Sequence[Tree]
) -> None:
    """The Hessian of `loss` times `dots`, in all four orders, against that of `twin`.

    With no twin, differences of the gradient stand in for it. If the type allows none, the four
    must still agree with each other.
    """

    @jax.jit
    def run(args: tuple[Tree, ...], dots: tuple[Tree, ...]) -> Tree:
        gradient = _trees.grad(loss)
        slope = lambda *xs: jax.jvp(loss, xs, dots)[1]
        products = (
            jax.jvp(gradient, args, dots)[1],
            _trees.grad(slope)(*args),
            _trees.grad(lambda *xs: _paired(gradient(*xs), dots))(*args),
        )
        expected = None if twin is None else jax.jvp(_trees.grad(twin), args, dots)[1]
        return products, jax.jvp(slope, args, dots)[1], expected

    products, along, expected = run(tuple(args), tuple(dots))
    floats = lambda tree: _trees.floats(hijax.to_arrays(tree))
    if twin is None:
        expected = floats(products[0])
        with contextlib.suppress(NotApplicable):
            # The loss comes too, since its dtype tells whether the function rounds to fewer bits.
            both = lambda *xs: [loss(*xs), *floats(_trees.grad(loss)(*xs))]
            _, *found = differences(both, args, dots)
            expected = [x.astype(y.dtype) for x, y in zip(found, expected)]
    for order, product in zip(
        ["forward over reverse", "reverse over forward", "reverse over reverse"], products
    ):
        s.close(f"{what}, taken {order},", _joined(product), _joined(expected))
    terms = _trees.dot(expected, dots)
    allowed = s.rtol * np.nansum(np.abs(terms)) + s.case.atol
    require(
        np.isclose(along, terms.sum(), rtol=0, atol=allowed, equal_nan=True),
        f"{what}, taken forward over forward, is wrong.\n  expected: {terms.sum()}\n  actual:   {along}",
    )


def widened(x: Value) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def differences(
    function: Callable[..., list[jax.Array]], args: Sequence[Tree], dots: Sequence[Tree]
) -> list[np.ndarray]:
    """Central differences along `dots`, with every component in float64."""
    if not _trees.can_step(args):
        raise NotApplicable("with no dense twin, differences need the type's `apply_tangent`")

    def wide(tree: Tree) -> Tree:
        one = lambda x: jnp.asarray(widened(x)) if _trees.is_float(jax.typeof(x)) else x
        return hijax.from_arrays(jax.tree.map(one, jax.device_get(hijax.to_arrays(tree))))

    step = 1e-6
    on_cpu = jax.default_device(jax.devices("cpu")[0])
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), on_cpu:
        at = jax.jit(lambda args, dots, step: function(*hijax.apply_tangent(args, dots, step)))
        start = wide(tuple(args)), wide(tuple(dots))
        try:
            ahead, behind = jax.device_get([at(*start, step), at(*start, -step)])
        except (
            TypeError
        ) as error:  # It has run in its own dtypes, so it has a constant of one of them.
            raise NotApplicable(f"with no dense twin, differences need float64: {error}") from None
    if any(jnp.finfo(x.dtype).bits < 64 for x in ahead):
        raise NotApplicable("with no dense twin, differences need results that can be float64")
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind)]
