"""Reading and writing part of a ref of a `@hitype` value, in place."""

from collections.abc import Sequence

from hijax._jax import lowering, refs, scope, tracing, values
from hijax._jax.refs import Indexer
from hijax.typing import Type, Value


def select(ty: Type, indexers: Sequence[Indexer]) -> tuple[Type, list[list[Indexer]]]:
    """The type of the part that these indexers pick in turn, and the indexers of each component."""
    paths: list[list[Indexer]] = [[] for _ in ty.lo_ty()]
    for indexer in indexers:
        ty, steps = _select(ty, indexer)
        paths = [[*path, step] for path, step in zip(paths, steps)]
    return ty, paths


def _select(ty: Type, indexer: Indexer) -> tuple[Type, list[Indexer]]:
    if not lowering.is_declared(ty):
        raise TypeError(f"Cannot index a ref of a {ty}, which is no @hitype. Use `ref[...]`.")
    avals, followed = ty.lo_ty(), ty.component_axes()
    batch = [a for a in range(ty.ndim) if ty.is_batch_axis(a) and all(a in own for own in followed)]
    if refused := [axis for axis in refs.cut_axes(indexer) if axis not in batch]:
        raise ValueError(
            f"Cannot index axis {refused[0]} of a ref of a {ty}. Only batch axes can be indexed in "
            f"place: those along which every component is a plain stack. This value's are {batch}. "
            "Read it along those, or whole, and index the result."
        )
    steps = [refs.for_component(indexer, *pair) for pair in zip(avals, followed)]
    sources = refs.sources(indexer)
    if sources[:1] == (None,) and any(refs.sources(step)[0] is not None for step in steps):
        # Indices that are apart put their axes first, but a component may lack what parts them.
        raise ValueError(
            f"Cannot index a ref of a {ty} with arrays on axes that are not next to each other. "
            "Use integers or slices on all but one."
        )
    if sources != tuple(range(ty.ndim)):
        ty = ty.restructured(sources, dict(enumerate(indexer.get_indexer_shape())))
    parts = [step.transform_type(aval) for step, aval in zip(steps, avals)]
    return lowering.retype(ty, parts), steps


def read(ty: Type, contents: Value, indexers: Sequence[Indexer]) -> Value:
    part, paths = select(ty, indexers)
    return lowering.raise_all([part], map(refs.read, ty.lower_val(contents), paths))[0]


def swap(ty: Type, contents: Value, indexers: Sequence[Indexer], update: Value) -> Value:
    part, paths = select(ty, indexers)
    old = list(map(refs.swap, ty.lower_val(contents), paths, _written(part, update)))
    return lowering.raise_all([part], old)[0]


def _written(part: Type, update: Value) -> list[Value]:
    """The components to store, for a write of `update` where a value of type `part` is."""
    with scope.expanding():
        given = values.typeof(update)
        if getattr(given, "shape", None) != part.shape:
            raise ValueError(
                f"Cannot write a {given.str_short()} where a ref holds a {part}: the shapes differ."
            )
        stored = part.written(update)
        if not lowering.same_type(part, found := values.typeof(stored)):
            raise TypeError(
                f"{type(part).__name__}.written must return a {lowering.spelled_out(part)}, but "
                f"returned a {lowering.spelled_out(found)}."
            )
        return part.lower_val(stored)


def check_write(part: Type, given: Type) -> None:
    """Raise, while the write is traced, what lowering it would."""
    if not lowering.same_type(part, given):
        write = lambda *arrays: _written(part, *lowering.raise_all([given], arrays))
        tracing.trace(write, lowering.lo_types(given), lower=True)
