"""The conformance cases. `numpy.ma` says what is right, and every masked entry is a NaN."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax import operations as ops
from hijax.typing import Tree, Value
from hijax_masked._array import MaskedArray, masked
from hijax_testing import Case

ma: Any = np.ma
_FUNCTIONS = "mean", "var", "average", "median", "cov", "sort", "argsort"
_NAMES = {
    **{"neg": "negative", "sub": "subtract", "mul": "multiply", "div": "divide", "rem": "fmod"},
    **{"max": "maximum", "min": "minimum", "pow": "power", "round_even": "around"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal", "atan2": "arctan2"},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}


def _product(op: ops.Dot, x: Value, y: Value) -> Value:
    (left, right), ndims = op.contracting, (x.ndim, y.ndim)
    free = [op.free(side, ndims[side]) for side in (0, 1)]
    shape = [z.shape[axis] for z, axes in zip((x, y), free) for axis in axes]
    size = int(np.prod([x.shape[axis] for axis in left]))
    rows, columns = x.transpose(*free[0], *left), y.transpose(*right, *free[1])
    return ma.dot(rows.reshape(-1, size), columns.reshape(size, -1)).reshape(shape)


def _in_numpy(f: Callable[..., Tree], *xs: Value) -> Value:
    match f:
        case ops.Where():
            return ma.where(*xs)
        case ops.Elementwise("integer_pow", exponent):
            return ma.power(xs[0], exponent)
        case ops.Elementwise(name) if hasattr(ma, name := _NAMES.get(name, name)):
            return getattr(ma, name)(*xs)
        case ops.Cast(dtype):
            return xs[0].astype(dtype)
        case ops.Reduce(name, axes):
            return getattr(ma, name)(xs[0], axis=axes[0] if len(axes) == 1 else axes)
        case ops.Accumulate("sum" | "prod" as name, axis, reverse):
            order = (slice(None),) * axis + (slice(None, None, -1 if reverse else 1),)
            return getattr(ma, f"cum{name}")(xs[0][order], axis)[order]
        case ops.Dot(batch=((), ())):
            return _product(f, *xs)
        case ops.Concatenate(axis):
            return ma.concatenate(xs, axis)
        case ops.Function(function, options) if len(xs) == 1 and function.__name__ in _FUNCTIONS:
            last = {"axis": -1} if "sort" in function.__name__ else {}
            return getattr(ma, function.__name__)(*xs, **last | dict(options))
        case ops.Function(jax.nn.softmax, options) if len(xs) == 1:
            return ma.exp(xs[0]) / ma.exp(xs[0]).sum(dict(options).get("axis", -1), keepdims=True)
        case ops.Function(jax.nn.logsumexp, options) if len(xs) == 1:
            return ma.log(ma.exp(xs[0]).sum(**dict(options)))
        case ops.Function(jnp.remainder):
            return ma.remainder(*xs)
        case ops.Pad(low, high, interior) if min(*low, *high) >= 0 and not any(interior):
            widths = list(zip(low, high))
            data = np.pad(xs[0].data, widths, constant_values=xs[1])
            return ma.array(data, mask=np.pad(ma.getmaskarray(xs[0]), widths))
        case ops.Scatter((0,), "add"):
            x, updates, places = xs[0].copy(), xs[1], xs[2].data
            x[places[places < len(x)]] += updates[places < len(x)]
            return x
        case ops.Operation():
            return NotImplemented
    return f(*xs)


def _oracle(f: Callable[..., Tree], *args: Value) -> Value:
    host = [x.to_numpy() if isinstance(x, MaskedArray) else ma.asarray(np.asarray(x)) for x in args]
    with np.errstate(all="ignore"):
        if (result := _in_numpy(f, *host)) is NotImplemented:
            return NotImplemented
    dtype = (
        jax.eval_shape(hijax.lift(f), *args).dtype if isinstance(f, ops.Operation) else "float32"
    )
    if not isinstance(result, ma.MaskedArray) and np.issubdtype(
        np.asarray(result).dtype, np.integer
    ):
        return jnp.asarray(result)  # Positions, as from argmax, are never missing.
    return masked(ma.asarray(result).astype(dtype))


def _gappy(key: jax.Array, *shape: int) -> MaskedArray:
    """The first column is missing altogether, and a quarter of the other entries are."""
    numbers, gaps = jax.random.split(key)
    mask = jax.random.bernoulli(gaps, 0.25, shape).at[..., 0].set(True)
    return masked(jnp.where(mask, jnp.nan, jax.random.normal(numbers, shape)), mask)


def _case(
    name: str,
    ours: Callable[..., Tree],
    numpys: Callable[..., Tree],
    *shapes: tuple[int, ...],
    **options: Any,
) -> Case:
    def inputs(key: jax.Array) -> tuple[MaskedArray, ...]:
        return tuple(_gappy(jax.random.fold_in(key, n), *shape) for n, shape in enumerate(shapes))

    return Case(name, hijax.lift(ours), inputs, numpys, oracle=_oracle, view=_view, **options)


def _view(x: MaskedArray) -> tuple[jax.Array, jax.Array]:
    return x.filled(0), x.mask


_SHAPE = 4, 6
CASES = [
    _case(
        "arithmetic",
        lambda x, y: (
            jnp.where(x > 0, jnp.tanh(y) * x, x - y) - x.mean(0)[None] + (x @ y.T).max(1)[:, None]
        ),
        lambda x, y: (
            ma.where(x > 0, ma.tanh(y) * x, x - y)
            - x.mean(0)[None]
            + ma.dot(x, y.T).max(1)[:, None]
        ),
        _SHAPE,
        _SHAPE,
    ),
    # These rules decline the suite's own examples.
    _case(
        "quartiles",
        lambda x: jnp.convolve(
            jnp.partition(x, 1).ravel(), jnp.stack([jnp.quantile(x, 0.25), jnp.percentile(x, 75)])
        ),
        lambda x: ma.convolve(ma.sort(x).ravel(), np.quantile(x.compressed(), [0.25, 0.75])),
        _SHAPE,
        # JAX cannot map these along a sharded axis for plain arrays either.
        unsupported={"sharded_vmap": "sort|conv_general_dilated|reshape"},
    ),
]
