"""A stand-in for a weight, which notes what a lifted function does with it.

Its type says which axes of which weights each of its own axes is made of. Whatever moves entries
keeps that up to date, so a product can name the axes that it sums over in the weight as stored.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from types import NotImplementedType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

import hijax
from hijax import operations as ops
from hijax_qarray._models import tokens

Axes: TypeAlias = tuple[int, ...]


class Run(NamedTuple):
    """`size` places along the weight's axis `axis`."""

    axis: int
    size: int


class View(NamedTuple):
    """For each axis of a value, the runs of one weight's axes that it merges, outermost first."""

    weight: int
    axes: tuple[tuple[Run, ...], ...]

    def sources(self, axes: Iterable[int]) -> Axes:
        return tuple(sorted({run.axis for n in axes for run in self.axes[n] if run.size > 1}))


@dataclasses.dataclass
class Uses:
    """What happened to one weight.

    Attributes:
        products: For each set of its axes that a product summed over, the axes in it that a
            convolution's window slides along.
        cuts: For each axis, a number that divides every place where it was cut, or 0.
        others: The names of the operations that needed it as an array.
    """

    products: dict[Axes, Axes] = dataclasses.field(default_factory=dict)
    cuts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    others: dict[str, None] = dataclasses.field(default_factory=dict)

    def cut(self, axis: int, *places: int) -> None:
        self.cuts[axis] = math.gcd(self.cuts[axis], *places)


@dataclasses.dataclass(eq=False)
class Log:
    """The uses of each weight, by its number."""

    of: dict[int, Uses] = dataclasses.field(default_factory=lambda: collections.defaultdict(Uses))


class ProbeTy(hijax.DerivedType):
    """It has no batch axes, along which core would move it unseen, yet it can be scanned."""

    def describe(self) -> hijax.Layout:
        (array,) = self.components
        axes = tuple(range(array.ndim))
        return hijax.Layout(array.shape, array.dtype, (axes,), array.ndim, frozenset())

    def can_restructure(self, sources: tuple[int | None, ...]) -> bool:
        return True

    def rearranged(self, sources: tuple[int | None, ...]) -> dict[str, object]:
        return self.static | {"views": _picked(self.views, sources)}


@hijax.hitype(type=ProbeTy, tangent="self")
class Probe:
    """The entries of one or more weights, in some arrangement."""

    values: jax.Array = hijax.component()
    views: tuple[View, ...]
    log: Log

    def materialize(self) -> jax.Array:
        return self.values


Operand: TypeAlias = Probe | jax.Array
Answer: TypeAlias = Probe | NotImplementedType


def probe(weight: jax.Array, number: int, log: Log) -> Probe:
    axes = tuple((Run(axis, size),) for axis, size in enumerate(weight.shape))
    return hijax.pack(Probe, weight, views=(View(number, axes),), log=log)


def _picked(views: Iterable[View], sources: Sequence[int | None]) -> tuple[View, ...]:
    pick = lambda view: tuple(() if n is None else view.axes[n] for n in sources)
    return tuple(view._replace(axes=pick(view)) for view in views)


def _arrays(operands: Iterable[Operand]) -> list[jax.Array]:
    return [hijax.materialize(x) if not isinstance(x, Probe) else x.values for x in operands]


def _rule(*targets: type) -> Callable[[Callable[..., object]], Callable[..., object]]:
    return hijax.overload(Probe, targets)


@_rule(ops.Operation)
def _other(op: ops.Operation, *operands: Operand) -> NotImplementedType:
    name = getattr(op, "name", type(op).__name__.lower())
    for w in (x for x in operands if isinstance(x, Probe)):
        for view in w.views:
            w.log.of[view.weight].others[name] = None
    return NotImplemented


# Moving entries


@_rule(ops.Cast, ops.Scale, ops.ScaleAxis, ops.Reverse, ops.Broadcast)
def _in_place(op: ops.Operation, w: Operand, *factor: Operand) -> Answer:
    if not isinstance(w, Probe):
        return NotImplemented
    values = op(*_arrays([w, *factor]))
    is_float = jnp.issubdtype(values.dtype, jnp.floating)
    return Probe(values, w.views, w.log) if is_float else NotImplemented


def _reshaped(view: View, shape: Axes, old: Axes, uses: Uses) -> View | None:
    """None if an axis of `shape` would end in the middle of a row of some run."""
    runs: collections.deque[Run] = collections.deque()
    for own, size in zip(view.axes, old):
        # What the runs do not account for was stacked, repeated or joined. It is of no axis.
        if size % (known := math.prod(run.size for run in own)):
            return None
        runs.extend(run for run in (Run(-1, size // known), *own) if run.size > 1)
    axes = []
    for size in shape:
        taken = []
        while size > 1:
            run = runs.popleft()
            if run.size % size and size % run.size:
                return None
            if run.size > size:
                runs.appendleft(Run(run.axis, run.size // size))
                uses.cut(run.axis, run.size // size)
            taken.append(Run(run.axis, min(run.size, size)))
            size //= taken[-1].size
        axes.append(tuple(run for run in taken if run.axis >= 0))
    return view._replace(axes=tuple(axes))


@_rule(ops.Reshape)
def _reshape(op: ops.Reshape, w: Probe) -> Answer:
    if not w.values.size:
        return NotImplemented
    found = (_reshaped(view, op.shape, w.values.shape, w.log.of[view.weight]) for view in w.views)
    views = tuple(filter(None, found))
    return Probe(op(w.values), views, w.log) if views else NotImplemented


def _part(w: Probe, values: jax.Array, starts: dict[int, int]) -> Probe:
    """`values` are cut from `w` along the axes of `starts`, at those places."""

    def cut(runs: tuple[Run, ...], axis: int, uses: Uses) -> tuple[Run, ...]:
        start, size, kept = starts[axis], values.shape[axis], list(runs)
        inner = math.prod(run.size for run in runs[1:])
        while len(kept) > 1 and size < inner:
            del kept[0]
            inner //= kept[0].size
        if not kept:
            return ()
        uses.cut(kept[0].axis, start // inner, size // inner)
        return Run(kept[0].axis, max(size // inner, 1)), *kept[1:]

    def view(old: View) -> View:
        uses = w.log.of[old.weight]
        axes = (cut(runs, n, uses) if n in starts else runs for n, runs in enumerate(old.axes))
        return old._replace(axes=tuple(axes))

    return Probe(values, tuple(map(view, w.views)), w.log)


@_rule(ops.Slice)
def _slice(op: ops.Slice, w: Probe) -> Probe:
    values = op(w.values)
    changed = (axis for axis, size in enumerate(values.shape) if size != w.values.shape[axis])
    return _part(w, values, {axis: op.start[axis] for axis in changed})


@_rule(ops.Split)
def _split(op: ops.Split, w: Probe) -> list[Probe]:
    starts = itertools.accumulate(op.sizes, initial=0)
    return [_part(w, values, {op.axis: start}) for values, start in zip(op(w.values), starts)]


@_rule(ops.Concatenate, ops.Stack)
def _join(op: ops.Concatenate | ops.Stack, *pieces: Operand) -> Answer:
    found = [x for x in pieces if isinstance(x, Probe)]
    if len(found) < len(pieces):
        return NotImplemented
    views, ndim = tuple(dict.fromkeys(v for w in found for v in w.views)), found[0].values.ndim
    if isinstance(op, ops.Stack):
        views = _picked(views, (*range(op.axis), None, *range(op.axis, ndim)))
    return Probe(op(*_arrays(found)), views, found[0].log)


@_rule(ops.Take, ops.Gather)
def _look_up(op: ops.Take | ops.Gather, w: Operand, *indices: jax.Array) -> Answer:
    if not isinstance(w, Probe):
        return NotImplemented
    axes, ndim = (op.axis,) if isinstance(op, ops.Take) else op.axes, w.values.ndim
    rest = [axis for axis in range(ndim) if axis not in axes]
    for view in w.views:
        tokens.mark(indices[0], tokens.Lookup(view.weight, view.sources(rest)))
    if isinstance(op, ops.Take):
        return _part(w, op(w.values, *indices), {op.axis: 0})
    return Probe(op(w.values, *indices), _picked(w.views, (None, *rest)), w.log)


# Products


def _note(w: Operand, summed: Axes, shared: Axes = (), window: Axes = ()) -> None:
    """A product counts if it has inputs and outputs. One with a vector has too little to gain."""
    if not isinstance(w, Probe):
        return
    outputs = [axis for axis in range(w.values.ndim) if axis not in (*summed, *shared)]
    for view in w.views:
        if view.sources(summed) and view.sources(outputs):
            w.log.of[view.weight].products[view.sources(summed)] = view.sources(window)


def _result(op: ops.Operation, *operands: Operand) -> jax.Array:
    """Only the type matters, since nothing is run. A neighbour of another type is left alone."""
    ty = op.result_type(*(jax.typeof(x.values if isinstance(x, Probe) else x) for x in operands))
    return tokens.computed(ty)


@_rule(ops.Dot)
def _dot(op: ops.Dot, *operands: Operand) -> jax.Array:
    for w, summed, shared in zip(operands, op.contracting, op.batch):
        _note(w, summed, shared)
    return _result(op, *operands)


@_rule(ops.RaggedDot)
def _ragged_dot(op: ops.RaggedDot, x: Operand, w: Operand, sizes: Operand) -> jax.Array:
    _note(w, op.contracting[1], op.batch[1])
    return _result(op, x, w, sizes)


@_rule(ops.Convolution)
def _convolution(op: ops.Convolution, x: Operand, w: Operand) -> jax.Array:
    _note(w, op.kernel_axes[1:], window=op.kernel_axes[2:])
    return _result(op, x, w)
