"""Drawn programs on masked arrays, against the same programs in `numpy.ma`.

Each is written once, for a module `xp` that is `jax.numpy` or `numpy.ma`. Every entry under a mask is
a NaN. `HIJAX_PROGRAMS` is the range of seeds, as `start:stop`.
"""

import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_masked import masked

pytestmark = pytest.mark.promotes
N = 5
PLAIN = np.cos(np.arange(N * N, dtype=np.float32) * 1.3).reshape(N, N)
ORDER = np.array([3, 0, 0, 4, 1])


def written(xp, x, index, update, how="set"):
    if xp is jnp:
        return getattr(x.at[index], how)(update)
    x = x.copy()
    x[index] = update if how == "set" else x[index] + update
    return x


def along(xp, x, order):
    return (jnp if xp is jnp else np).take_along_axis(x, order, 1)


# Each takes two N x N masked arrays, and gives another.
STEPS = {
    "arithmetic": lambda xp, x, y: x * y - x / 3 + 1,
    "with a plain array": lambda xp, x, y: PLAIN * x + PLAIN[0],
    "broadcast": lambda xp, x, y: x - y[:, :1] * y[1],
    "tanh": lambda xp, x, y: xp.tanh(-x) + xp.exp(xp.sin(y)),
    "log": lambda xp, x, y: xp.log(x + 0.937),
    "sqrt": lambda xp, x, y: xp.sqrt(x + 0.937),
    "arcsin": lambda xp, x, y: xp.arcsin(x * 0.713),
    "divide": lambda xp, x, y: x / xp.where(y > 0.013, y + 1, 0),
    "power": lambda xp, x, y: xp.power(x + 0.937, 1.5) - y**2,
    "extremes": lambda xp, x, y: xp.maximum(x, y) - xp.abs(xp.minimum(x, 0.213)),
    "clip": lambda xp, x, y: x.clip(-0.413, 0.613),
    "where": lambda xp, x, y: xp.where((x > -0.513) & ~(x > 1.013), y, PLAIN),
    "where, plainly": lambda xp, x, y: xp.where(PLAIN > 0, x, y),
    "cast": lambda xp, x, y: (y > 0.013).astype("float32") * x,
    "centre": lambda xp, x, y: x - x.mean(axis=0, keepdims=True),
    "spread": lambda xp, x, y: x * y.var(axis=1, ddof=1, keepdims=True) + y.std(),
    "median": lambda xp, x, y: x - xp.median(y, axis=1),
    "sum": lambda xp, x, y: x + y.sum(0) / 3 + y.prod(axis=1, keepdims=True),
    "max": lambda xp, x, y: x * y.max(1) + y.min(),
    "any": lambda xp, x, y: xp.where((y > 0.513).any(0) | (y < 0.513).all(1), x, -x),
    "argmax": lambda xp, x, y: x[y.argmax(1)] + x[:, y.argmin(0)],
    "cumsum": lambda xp, x, y: x.cumsum(1) / 2 + y.cumprod(0),
    "sort": lambda xp, x, y: xp.sort(x, axis=0),
    "argsort": lambda xp, x, y: along(
        xp, x, xp.argsort(y, axis=1, **({} if xp is jnp else {"kind": "stable"}))
    ),
    "dot": lambda xp, x, y: xp.dot(x, y) / 2 + xp.dot(PLAIN, x[0]),
    "outer": lambda xp, x, y: xp.outer(x[0], y[:, 1]),
    "layout": lambda xp, x, y: x.T[::-1].reshape(-1, 1).repeat(2, 1)[:, 1].reshape(N, N),
    "index": lambda xp, x, y: x[ORDER] + y[ORDER, ORDER[::-1]] + y.diagonal(),
    "join": lambda xp, x, y: xp.concatenate([x[:2], PLAIN[:1], y[3:]]),
    "stack": lambda xp, x, y: xp.stack([x, PLAIN, y], axis=1).sum(1),
    "write": lambda xp, x, y: written(xp, written(xp, x, np.s_[1:3], y[:2]), (ORDER[2:], 1), 0.5),
    "add at": lambda xp, x, y: written(xp, x, ORDER[2:], y[:3], "add"),
}


def row_of_two(transform):
    def run(f, x, y):
        stack = hijax.lift(lambda x, y: jnp.stack([y, x]))
        return transform(f, stack(x, y), stack(y, x))[1]

    return run


MODES = {
    "eager": lambda f, x, y: hijax.lift(f)(x, y),
    "jit outside": lambda f, x, y: jax.jit(hijax.lift(f))(x, y),
    "jit inside": lambda f, x, y: hijax.jit(hijax.lift(jax.jit(f)))(x, y),
    "checkpoint": lambda f, x, y: hijax.jit(hijax.lift(jax.checkpoint(f)))(x, y),
    "vmap": row_of_two(lambda f, xs, ys: hijax.jit(hijax.vmap(hijax.lift(f)))(xs, ys)),
    "scan inside": row_of_two(lambda f, *xs: hijax.lift(jax.lax.map)(lambda xy: f(*xy), xs)),
}


def gappy(rng):
    mask = rng.random((N, N)) < rng.choice([0.1, 0.3, 0.6])
    mask[rng.integers(N)] |= rng.random() < 0.5
    return np.ma.array(np.where(mask, np.nan, rng.standard_normal((N, N))), mask=mask)


def compare(names, mode, rng):
    """With no mode, the value is the one that comes with the gradient."""

    def program(xp, x, y):
        for name in names:
            x, y = STEPS[name](xp, x, y), x
        return x

    def in_numpy(x, y):
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return program(np.ma, x, y)

    x, y = (gappy(rng).astype("float32").astype(float) for _ in range(2))
    f, expected = lambda x, y: program(jnp, x, y), in_numpy(x, y)

    def loss(x, y):
        result = hijax.lift(f)(x, y)
        return (result.filled(0) * PLAIN).sum(), result

    gradients, found = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(masked(x), masked(y))
    found = (MODES[mode](f, masked(x), masked(y)) if mode else found).to_numpy()
    np.testing.assert_array_equal(found.mask, np.ma.getmaskarray(expected))
    np.testing.assert_allclose(found.filled(0), expected.filled(0), rtol=1e-3, atol=1e-4)

    for gradient, array in zip(gradients, (x, y)):
        assert np.isfinite(gradient.data).all() and not np.asarray(gradient.data)[array.mask].any()
    dots, step = rng.standard_normal((2, N, N)), 1e-7
    ahead, behind = (in_numpy(x + h * dots[0], y + h * dots[1]).filled(0) for h in (step, -step))
    terms = np.stack([gradient.data for gradient in gradients]) * dots
    slope = ((ahead - behind) * PLAIN).sum() / (2 * step)
    np.testing.assert_allclose(terms.sum(), slope, atol=1e-3 * np.abs(terms).sum() + 1e-5)


@pytest.mark.parametrize("name", STEPS)
def test_each_step(name):
    compare([name], None, np.random.default_rng(list(name.encode())))


@pytest.mark.parametrize(
    "seed", range(*map(int, os.environ.get("HIJAX_PROGRAMS", "0:12").split(":")))
)
def test_a_drawn_program(seed):
    rng = np.random.default_rng(seed)
    names, mode = rng.choice(list(STEPS), 3).tolist(), list(MODES)[seed % len(MODES)]
    print(names, mode)
    compare(names, mode, rng)
