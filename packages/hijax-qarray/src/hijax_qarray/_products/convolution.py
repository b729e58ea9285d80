"""Convolutions with a quantized kernel, which is decoded a piece at a time."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax.operations import Convolution
from hijax_qarray._array.qarray import QArray, opened
from hijax_qarray._codec import pieces
from hijax_qarray._codec.axes import in_groups, replaced, ungrouped
from hijax_qarray._codec.decoding import Coded, common_dtype
from hijax_qarray._codec.rearranging import Unfit
from hijax_qarray._products.forms import SMALLEST

_PIECES = 16


@hijax.primitive(name="convolve_q")
def convolve(x: jax.Array, q: QArray, *, conv: Convolution, to: Any = None) -> jax.Array:
    """`conv(x, q)`. Given the type of an input, it is the transpose, from a cotangent `to` that."""
    return _convolved(x, opened(q), conv, to)


def _dense(x: jax.Array, kernel: jax.Array, conv: Convolution, to: Any) -> jax.Array:
    if to is None:
        return conv(x, kernel)
    return jax.linear_transpose(lambda y: conv(y, kernel), to)(x)[0]


def _plan(q: Coded, conv: Convolution) -> tuple[int, int]:
    """The kernel's output or input axis, and the size of a piece along it."""
    shape, (outputs, inputs) = q.coding.shape, conv.kernel_axes[:2]
    units = {axis: pieces.unit(q, axis) for axis in (outputs, inputs)}
    if (groups := conv.feature_groups * conv.batch_groups) > 1:
        units[outputs] = math.lcm(units[outputs], shape[outputs] // groups)
    wanted = min(_PIECES, -(-math.prod(shape) // SMALLEST))
    counts = {axis: -(-shape[axis] // unit) for axis, unit in units.items()}
    axis = max(counts, key=lambda axis: min(counts[axis], wanted))
    if counts[axis] == 1 < wanted:
        raise Unfit
    return axis, -(-counts[axis] // wanted) * units[axis]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _convolved(x: jax.Array, q: Coded, conv: Convolution, to: Any) -> jax.Array:
    whole = lambda x, q: _dense(x, q.dense(), conv, to)
    return pieces.by_platform(lambda x, q: _in_pieces(x, q, conv, to), whole, x, q)


def _in_pieces(x: jax.Array, q: Coded, conv: Convolution, to: Any) -> jax.Array:
    q = q.with_plain_scales() if q.is_flat else q
    (axis, step), shape = _plan(q, conv), q.coding.shape
    whole = _dense(x, q.dense(), conv, to)
    if step >= shape[axis]:
        return whole
    wide = common_dtype(
        *(jnp.float64 if y.dtype == jnp.float64 else q.coding.wide for y in (x, whole))
    )
    given, result = x.astype(wide), jnp.zeros_like(whole, wide)

    # A piece of the kernel meets a window of the input, and adds to a window of the output. Each
    # window is some entries of one axis: from the piece's start, times a ratio, in each of `runs`.
    is_output, groups = axis == conv.kernel_axes[0], conv.feature_groups * conv.batch_groups
    in_axis = conv.input_axes[0 if is_output and conv.batch_groups > 1 else 1]
    in_size = (x.shape if to is None else to.shape)[in_axis]
    if not is_output:
        windows = [_Window(in_axis, shape[axis], shape[axis], conv.feature_groups), None]
    else:
        inside = _Window(in_axis, in_size, shape[axis]) if groups > 1 else None
        windows = [inside, _Window(conv.output_axes[1], shape[axis], shape[axis])]
    read, written = windows if to is None else windows[::-1]

    def add_piece(start: int | jax.Array, size: int, total: jax.Array) -> jax.Array:
        kernel = pieces.cut(q, axis, start, size).dense().astype(wide)
        own = dataclasses.replace(conv, dtype=wide)
        if is_output and groups > 1:
            share = lambda count: max(count * size // shape[axis], 1)
            features, batches = share(conv.feature_groups), share(conv.batch_groups)
            own = dataclasses.replace(own, feature_groups=features, batch_groups=batches)
        old = written.read(total, start, size) if written else total
        part = read.read(given, start, size) if read else given
        new = old + _dense(part, kernel, own, to and jax.typeof(old))
        return written.write(total, new, start) if written else new

    return pieces.fold(add_piece, shape[axis], step, result).astype(whole.dtype)


@dataclasses.dataclass(frozen=True)
class _Window:
    """`axis` is `runs` runs of `length` entries, and each follows a kernel's axis of `whole`."""

    axis: int
    length: int
    whole: int
    runs: int = 1

    def _scaled(self, count: Any) -> Any:
        common = math.gcd(self.length, self.whole)
        return count // (self.whole // common) * (self.length // common)

    def read(self, x: jax.Array, start: int | jax.Array, size: int) -> jax.Array:
        start, size = self._scaled(start), self._scaled(size)
        if self.runs == 1:
            return lax.dynamic_slice_in_dim(x, start, size, self.axis)
        runs = in_groups(x, self.axis, self.length)
        part = lax.dynamic_slice_in_dim(runs, start, size, self.axis + 1)
        return ungrouped(part, self.axis, self.runs * size)

    def write(self, x: jax.Array, part: jax.Array, start: int | jax.Array) -> jax.Array:
        if self.runs == 1:
            return lax.dynamic_update_slice_in_dim(x, part, self._scaled(start), self.axis)
        runs = in_groups(x, self.axis, self.length)
        part = part.reshape(replaced(part.shape, self.axis, self.runs, -1))
        runs = lax.dynamic_update_slice_in_dim(runs, part, self._scaled(start), self.axis + 1)
        return ungrouped(runs, self.axis, x.shape[self.axis])


convolve.defjvps(
    lambda x_dot, _, x, q, *, conv, to: convolve(x_dot, q, conv=conv, to=to),
    lambda q_dot, _, x, q, *, conv, to: _dense(x, q_dot, conv, to),
)


@convolve.deftranspose
def _transpose(cotangent: jax.Array, x: Any, q: QArray, *, conv: Convolution, to: Any) -> None:
    x.accum(convolve(cotangent, q, conv=conv, to=x.aval if to is None else None))
