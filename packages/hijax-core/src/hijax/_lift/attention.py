"""Recognising attention, however it was written, so that one kernel can do all of it.

Every equation runs as usual, and leaves a note of how it made its results. At a product we follow
the notes back, looking for a softmax and then for another product. If everything between is known,
an `Attention` gives the result instead, and the compiler drops what nothing else uses. So where we
are unsure there is nothing to undo.

Heads are moved and merged in many ways between the two products. To follow them, each row of the
weights gets a number, and the array of those numbers goes back through each step as the rows do.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from hijax import operations as ops
from hijax._jax import records
from hijax._lift import deferred
from hijax._lift.lazy import Lazy
from hijax._lift.rules import layout
from hijax._lift.rules.layout import shape_of
from hijax.typing import Value


class Made(NamedTuple):
    """How a value was made: what the adapter's table says of the equation, and its operands."""

    reading: object = None
    operands: Sequence[Any] = ()


Maker = Callable[[Value], Made]
_MOVES = ops.Transpose, ops.Reshape, ops.Cast, records.Spread


class Found(NamedTuple):
    """Attention and its operands. Its result becomes the product's by `order` and a reshape."""

    operation: ops.Attention
    operands: list[Value]
    order: list[int]


class _Unsure(Exception):
    """The operations are not attention, or not in a form that is known."""


def _require(condition: object) -> None:
    if not condition:
        raise _Unsure


@dataclasses.dataclass(frozen=True)
class _Rows:
    """An array whose rows run along `axis`, with a number for each. There `numbers` has size 1."""

    value: Value
    axis: int
    numbers: np.ndarray

    def is_same(self, other: "_Rows") -> bool:
        is_alike = self.value is other.value and self.axis == other.axis
        return is_alike and np.array_equal(self.numbers, other.numbers)


def _keeps_order(made: Made, x: Value) -> bool:
    """Whether `x` is its operand in another shape."""
    is_layout = isinstance(made.reading, ops.Reshape | records.Spread)
    return is_layout and math.prod(shape_of(x)) == math.prod(shape_of(made.operands[0]))


def _run_of(axis: int, shape: Sequence[int], other: Sequence[int]) -> list[int]:
    """The axes of `other` that a reshape merges into this axis of `shape`."""
    low, high = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
    run = [
        n for n, size in enumerate(other) if size > 1 and low < math.prod(other[: n + 1]) <= high
    ]
    _require(math.prod(other[n] for n in run) == shape[axis])
    _require(not run or math.prod(other[: run[0]]) == low)
    return run


def _unmoved(maker: Maker, rows: _Rows, along: list[Value] | None = None) -> tuple[_Rows, Made]:
    """Go back past transpositions, reshapes and casts. The arrays in `along` are moved to match."""
    along = [] if along is None else along
    while True:
        made = maker(rows.value)
        if isinstance(made.reading, ops.Transpose):
            back = np.argsort(made.reading.permutation).tolist()
            rows = _Rows(made.operands[0], back.index(rows.axis), rows.numbers.transpose(back))
            along[:] = [x if x is None else layout.transpose(x, back) for x in along]
        elif _keeps_order(made, rows.value):
            new, old = shape_of(rows.value), shape_of(made.operands[0])
            _require(len(run := _run_of(rows.axis, new, old)) == 1)
            sizes = [1 if n in run else size for n, size in enumerate(old)]
            rows = _Rows(made.operands[0], run[0], rows.numbers.reshape(sizes))
            along[:] = [x if x is None else _reshaped(x, new, old) for x in along]
        elif isinstance(made.reading, ops.Cast):
            rows = dataclasses.replace(rows, value=made.operands[0])
        else:
            _require(not isinstance(rows.value, Lazy))
            return rows, made


def _reshaped(x: Value, old: Sequence[int], new: Sequence[int]) -> Value:
    small = layout.selected(ops.Reshape(tuple(new)), x, old, ())
    return jnp.broadcast_to(x, old).reshape(new) if small is None else small


def _reduced(maker: Maker, x: Value, name: str, rows: _Rows) -> _Rows:
    """What `x` is the "sum" or the "max" of, if it has one entry for each of these rows."""
    numbers = rows.numbers
    _require(len(shape_of(x)) == numbers.ndim and _is_spread(shape_of(x), numbers.shape, rows.axis))
    while not isinstance((made := maker(x)).reading, ops.Reduce):
        _require(made.operands and not any(isinstance(y, Lazy) for y in made.operands))
        source = made.operands[0]
        if isinstance(made.reading, ops.Transpose):
            numbers = numbers.transpose(np.argsort(made.reading.permutation).tolist())
        elif isinstance(made.reading, ops.Reshape | records.Spread):
            # A broadcast may only repeat each row's entry along the row.
            _require(math.prod(shape_of(source)) == numbers.size)
            _require(_keeps_order(made, x) or _spreads_to(made, numbers.shape))
            numbers = numbers.reshape(shape_of(source))
        elif name == "max" and made.reading == ops.Elementwise("max"):
            _require(len(others := [y for y in made.operands if _scalar(y) != -math.inf]) == 1)
            _require(shape_of(source := others[0]) == shape_of(x))
        else:
            # Any shift leaves a softmax and its derivative as they are.
            is_stopped = name == "max" and made.reading == records.Move("stop_gradient")
            _require(is_stopped or isinstance(made.reading, ops.Cast))
        x = source
    _require(made.reading.name == name and len(axes := made.reading.axes) == 1)
    _require(numbers.shape == shape_of(x))
    return _unmoved(maker, _Rows(made.operands[0], axes[0], np.expand_dims(numbers, axes)))[0]


def _is_spread(shape: Sequence[int], sizes: Sequence[int], axis: int) -> bool:
    return all(a == b or n == axis for n, (a, b) in enumerate(zip(shape, sizes)))


def _spreads_to(made: Made, shape: tuple[int, ...]) -> bool:
    """Whether a broadcast puts its operand's axes where `shape` has them."""
    assert isinstance(made.reading, records.Spread)
    sizes = dict(zip(made.reading.axes, shape_of(made.operands[0])))
    return shape == tuple(sizes.get(axis, 1) for axis in range(len(shape)))


def _scalar(x: Value) -> float | None:
    """The one number that the program spells out for all entries of `x`, if there is one."""
    known = None if isinstance(x, Lazy) else deferred.constant(deferred.compact(x))
    return None if known is None or known.size != 1 else float(known.item())


def _logits(maker: Maker, weights: _Rows) -> _Rows:
    """What these are the softmax of."""
    rows, made = _unmoved(maker, weights)
    _require(made.reading == ops.Elementwise("div"))
    _require(shape_of(made.operands[0]) == shape_of(rows.value))
    summed = _reduced(maker, made.operands[1], "sum", rows)
    rows, made = _unmoved(maker, dataclasses.replace(rows, value=made.operands[0]))
    _require(made.reading == ops.Elementwise("exp") and rows.is_same(summed))
    rows, made = _unmoved(maker, dataclasses.replace(rows, value=made.operands[0]))
    _require(made.reading == ops.Elementwise("sub"))
    _require(shape_of(made.operands[0]) == shape_of(rows.value))
    logits = dataclasses.replace(rows, value=made.operands[0])
    _require(_unmoved(maker, logits)[0].is_same(_reduced(maker, made.operands[1], "max", rows)))
    return logits


class _Scores(NamedTuple):
    """The logits are `where(mask, factor * rows + bias, fill)`. None stands for no such step."""

    rows: _Rows
    factor: Value = None
    bias: Value = None
    mask: Value = None
    fill: float = -math.inf


def _scores(maker: Maker, s: _Scores, steps: int = 8) -> tuple[_Scores, Made]:
    """Go back from the logits to the product that they were made from, in at most so many steps."""
    rows, made = _unmoved(maker, s.rows, along := [s.bias, s.mask])
    s, shape = s._replace(rows=rows, bias=along[0], mask=along[1]), shape_of(rows.value)
    if isinstance(made.reading, ops.Dot):
        return s, made
    _require(steps and not any(isinstance(x, Lazy) for x in made.operands))

    def small(x: Value) -> Value:
        x = jnp.asarray(deferred.compact(x))
        return x if x.ndim else x.reshape((1,) * len(shape))

    def through(side: int) -> _Scores:
        """The same logits, from this operand."""
        own = s._replace(rows=dataclasses.replace(rows, value=made.operands[side]))
        _require(shape_of(made.operands[side]) == shape)
        if isinstance(made.reading, records.Select):
            # A later factor or bias would have changed the fill, unless that is -inf.
            if not side or (fill := _scalar(made.operands[3 - side])) is None:
                raise _Unsure
            _require(s.factor is None and (s.bias is None or fill == -math.inf))
            _require(s.mask is None or fill == s.fill)
            mask = small(made.operands[0]) if side == 2 else ~small(made.operands[0])
            return own._replace(mask=mask if s.mask is None else mask & s.mask, fill=fill)
        other = small(made.operands[1 - side]).astype(jnp.float32)
        if made.reading == ops.Elementwise("add"):
            bias = other if s.factor is None else other * s.factor
            return own._replace(bias=bias if s.bias is None else bias + s.bias)
        _require(other.size == 1 and (made.reading == ops.Elementwise("mul") or side == 0))
        factor = (other if made.reading == ops.Elementwise("mul") else 1 / other).reshape(())
        return own._replace(factor=factor if s.factor is None else factor * s.factor)

    if made.reading in (records.Select(), *map(ops.Elementwise, ("add", "mul", "div"))):
        for side in range(len(made.operands)):
            try:
                return _scores(maker, through(side), steps - 1)
            except _Unsure:
                continue
    raise _Unsure


def _heads(maker: Maker, x: Value, axes: Sequence[int | None]) -> tuple[Value, tuple[Any, ...]]:
    """Keys or values as they are stored, and where these axes are there. The last is the features'.

    A kernel reads a cache in place, but XLA would first copy one that is transposed or repeated.
    """
    # For each of the axes, those of `x` that make it up.
    runs = [[] if axis is None or shape_of(x)[axis] == 1 else [axis] for axis in axes]
    found = x, runs
    while True:
        made, shape = maker(x), shape_of(x)
        try:
            if isinstance(x, Lazy) and (x.order or x.wider is not None):
                runs = [[x.order[n] for n in run] for run in runs] if x.order else runs
                made = Made(operands=[x.but(order=None, wider=None)])
                _require(not x.factors)
            elif isinstance(made.reading, ops.Transpose):
                runs = [[made.reading.permutation[n] for n in run] for run in runs]
            elif _keeps_order(made, x):
                old = shape_of(made.operands[0])
                runs = [[m for n in run for m in _run_of(n, shape, old)] for run in runs]
            elif isinstance(made.reading, records.Spread):
                old = shape_of(made.operands[0])
                sources = {n: m for m, n in enumerate(made.reading.axes) if old[m] > 1}
                kept = [[n for n in run if n in sources] for run in runs]
                _require(
                    kept[-2:] == runs[-2:] and all(a == b[: len(a)] for a, b in zip(kept, runs))
                )
                runs = [[sources[n] for n in run] for run in kept]
            else:
                _require(made.reading == ops.Cast(np.dtype("float32")))
        except _Unsure:
            break
        x = made.operands[0]
        found = (x, runs) if all(len(run) < 2 for run in runs) else found
    x, runs = found
    _require(runs[-2] and runs[-1] == [len(shape_of(x)) - 1])
    _require(not isinstance(x, Lazy) or not (x.factors or x.order))
    stored = x.value if isinstance(x, Lazy) else deferred.whole(x)
    return stored, tuple(run[0] if run else None for run in runs[:-1])


def _numbered(dot: ops.Dot, side: int, x: Value) -> _Rows:
    """An operand's rows, numbered in the order in which the product has its batch and free axes."""
    shape, (axis,) = shape_of(x), dot.contracting[side]
    order = [*dot.batch[side], *dot.free(side, len(shape)), axis]
    numbers = np.arange(math.prod(shape) // shape[axis]).reshape(*(shape[n] for n in order[:-1]), 1)
    return _Rows(x, axis, numbers.transpose(np.argsort(order).tolist()))


def _found(maker: Maker, mix: ops.Dot, side: int, operands: Sequence[Value]) -> Found:
    weights, values = _numbered(mix, side, operands[side]), operands[1 - side]
    s, (score, pair) = _scores(maker, _Scores(_logits(maker, weights)))
    assert isinstance(score, ops.Dot)
    ranks, batch = [len(shape_of(x)) for x in pair], len(score.batch[0])
    _require(len(score.contracting[0]) == 1 and s.rows.axis >= batch)
    own = int(s.rows.axis < batch + len(score.free(0, ranks[0])))  # The side of the queries.
    _require(not isinstance(pair[own], Lazy))

    # The queries' axes are the scores', without the positions and those of size 1.
    numbers = s.rows.numbers
    rows = [n for n, size in enumerate(numbers.shape) if size > 1]
    in_keys, in_queries = (
        {place: axis for axis, place in score.places(n, ranks[n], ranks[1 - n])[1].items()}
        for n in (1 - own, own)
    )
    _require(all(n in in_queries for n in rows))
    key_axes = [*map(in_keys.get, rows), in_keys[s.rows.axis], *score.contracting[1 - own]]

    # Each must have become one axis of the weights, and its step in the numbers tells which.
    step = lambda array, axis: int(array.take(1, axis).flat[0])
    long = [n for n, size in enumerate(weights.numbers.shape) if size > 1]
    by_step = {step(weights.numbers, n): n for n in long}
    later: list[Any] = [by_step.get(step(numbers, n)) for n in rows]
    _require(set(later) == set(long))
    moved = weights.numbers.squeeze().transpose([long.index(n) for n in later])
    _require(np.array_equal(moved, numbers.squeeze()))
    in_values = dict(zip(mix.batch[side], mix.batch[1 - side]))
    features = [n for n in mix.free(1 - side, len(shape_of(values))) if shape_of(values)[n] > 1]
    _require(len(features) == 1)
    value_axes = [*map(in_values.get, later), *mix.contracting[1 - side], *features]

    keys, key_places = _heads(maker, pair[1 - own], key_axes)
    values, value_places = _heads(maker, values, value_axes)
    last = [*(in_queries[n] for n in rows), *score.contracting[own]]
    queries = _only(deferred.whole(pair[own]), last).astype(jnp.float32)
    queries = queries if s.factor is None else queries * s.factor
    masks = [x if x is None else _only(x, [*rows, s.rows.axis]) for x in (s.bias, s.mask)]
    order = sorted(range(len(rows)), key=lambda n: -step(numbers, rows[n]))
    order.insert(len(rows) if side == 0 else sum(n in in_values for n in later), len(rows))
    operation = ops.Attention(key_places, value_places, s.fill)
    return Found(operation, [queries, keys, values, *masks], order)


def _only(x: Value, axes: Sequence[int]) -> Value:
    """`x` with just these axes, in this order. The others have size 1."""
    others = [n for n in range(x.ndim) if n not in axes]
    order = None if list(axes) == sorted(axes) else [*others, *axes]
    return lax.reshape(x, [x.shape[n] for n in axes], order)


def find(maker: Maker, dot: ops.Dot, operands: Sequence[Value]) -> Found | None:
    """The attention that this product completes, if it does."""
    for side in (0, 1) if len(dot.contracting[0]) == 1 else ():
        try:
            if is_softmax(maker, operands[side]):
                return _found(maker, dot, side, operands)
        except _Unsure:
            continue
    return None


def is_softmax(maker: Maker, x: Value) -> bool:
    """A quick test, which every softmax passes: whether `x` is an exponential over something."""
    for name in "div", "exp":
        while isinstance((made := maker(x)).reading, _MOVES):
            x = made.operands[0]
        if made.reading != ops.Elementwise(name):
            return False
        x = made.operands[0]
    return True
