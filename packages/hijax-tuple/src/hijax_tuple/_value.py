"""`HiTup`, and the primitives that make and read one."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

import hijax
import hijax_tuple._type as _type
from hijax.typing import AxisData, Spec, Tree, Type, Value
from hijax_tuple._specs import TupSpec


@dataclasses.dataclass(frozen=True, eq=False)
class HiTup:
    """A tuple of JAX values that is itself one JAX value. In traced code, use `make_tup`.

    It has `len`, indexing, slicing and unpacking, and so do its tracers.
    """

    elts: tuple[Any, ...]
    _ty: Any = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "elts", tuple(map(_as_element, self.elts)))
        jax.typeof(self)

    def __len__(self) -> int:
        return len(jax.typeof(self).tys)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return make_tup(*(get_tuple_element(self, n) for n in range(len(self))[index]))
        return get_tuple_element(self, index)

    def __iter__(self) -> Iterator[Any]:
        return (get_tuple_element(self, index) for index in range(len(self)))

    def __repr__(self) -> str:
        return f"HiTup({jax.typeof(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (self.elts,)

    def __array__(self, *args: Tree, **kwargs: Any) -> Any:
        raise TypeError(f"A {jax.typeof(self)} is not an array. Index or unpack it first.")

    def _split(self, *where: object) -> NoReturn:
        raise AttributeError(
            "JAX's own Jacobians cannot take a tuple. Use hijax.jacrev or hijax.jacfwd."
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes that all elements share. With none, this is an `AttributeError`."""
        return jax.typeof(self).shape

    @property
    def ndim(self) -> int:
        """How many leading axes all elements share."""
        return jax.typeof(self).ndim

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take up."""
        return hijax.nbytes(self)

    def transpose(self, axes: Sequence[int]) -> "HiTup":
        """Reorder the leading axes of every element, as `jax.vmap` does to move a batch axis."""
        return make_tup(*(x.transpose((*axes, *range(len(axes), x.ndim))) for x in self))

    def block_until_ready(self) -> "HiTup":
        """Wait for every element to be computed."""
        jax.block_until_ready(self.elts)
        return self


def _as_element(x: Value) -> Value:
    if isinstance(x, bool | int | float | complex | np.generic | np.ndarray):
        x = x if getattr(x, "dtype", None) == jax.dtypes.float0 else jnp.asarray(x)
    return x.astype(x.dtype) if getattr(x, "weak_type", False) else x


def assemble(elements: Iterable[Any], ty: Type = None) -> HiTup:
    """A tuple of these elements, unchecked. Giving its type spares computing that."""
    value = object.__new__(HiTup)
    value.__dict__.update(elts=tuple(elements), _ty=ty)
    return value


def _typeof(value: HiTup) -> Type:
    if value._ty is None:
        types = map(jax.typeof, value.elts)
        value.__dict__["_ty"] = _type.TupTy(getattr(ty, "inner_aval", ty) for ty in types)
    return value._ty


hijax.register_hitype(HiTup, _typeof)


def _dims(tup: Value, spec: Spec) -> Sequence[Any]:
    return spec.val if isinstance(spec, TupSpec) else [spec] * len(tup)


@hijax.primitive(out_type=lambda *tys: _type.TupTy(tys), name="make_tup", aliases=True)
def make_p(*elements: Value) -> HiTup:
    return assemble(map(_as_element, elements))


def make_tup(*elts: Value) -> HiTup:
    """A tuple of arrays, scalars and hi values, in traced code or outside it."""
    for index, element in enumerate(elts):
        if not jax.tree_util.all_leaves([element]):
            raise TypeError(
                f"Element {index} of make_tup is a {type(element).__name__}, which is not one JAX "
                "value. Spread it, as in make_tup(*items), or nest another make_tup."
            )
    return make_p(*elts)


@make_p.defjvp
def _make_jvp(primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
    return make_p(*primals), make_p(*tangents)


@make_p.deftranspose
def _make_transpose(cotangent: Tree, *elements: Any) -> None:
    for index, element in enumerate(elements):
        if isinstance(element, hijax.GradAccum):
            element.accum(get_p(cotangent, index=index))


@make_p.defbatch
def _make_batch(
    axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
) -> tuple[Tree, Spec]:
    result = make_p(*args)
    return result, jax.typeof(result).spec_of(dims)


@hijax.primitive(
    out_type=lambda ty, *, index: ty.tys[index], name="get_tuple_element", aliases=True
)
def get_p(tup: HiTup, *, index: int) -> Value:
    return tup.elts[index]


def get_tuple_element(tup: HiTup, idx: int) -> Value:
    """The element at `idx`, a Python integer, which may be negative."""
    ty = jax.typeof(tup)
    if not isinstance(ty, _type.TupTy):
        raise TypeError(f"get_tuple_element takes a HiTup, but got {ty}.")
    if isinstance(idx, jax.core.Tracer):
        raise TypeError(
            f"Cannot index {ty} with a traced value, since its elements may differ in type. Use a "
            "Python integer, or hijax.switch."
        )
    index, count = operator.index(idx), len(ty.tys)
    if not -count <= index < count:
        raise IndexError(f"Index {index} is out of range for a tuple of {count} elements.")
    return get_p(tup, index=index % count)


@get_p.defjvp
def _get_jvp(primals: Sequence[Tree], tangents: Sequence[Tree], *, index: int) -> tuple[Tree, Tree]:
    return get_p(*primals, index=index), get_p(*tangents, index=index)


@get_p.deftranspose
def _get_transpose(cotangent: Tree, total: Any, *, index: int) -> None:
    # Adding a whole tuple for each element that was read would take quadratic time.
    total.update(lambda tup: add_at_p(tup, cotangent, index=index))


@get_p.defbatch
def _get_batch(
    axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec], *, index: int
) -> tuple[Tree, Spec]:
    element = get_p(*args, index=index)
    return element, _type.element_spec(jax.typeof(element), _dims(*args, *dims)[index])


@hijax.primitive(out_type=lambda ty, _, *, index: ty, name="add_to_tuple_element", aliases=True)
def add_at_p(tup: HiTup, term: Value, *, index: int) -> HiTup:
    ty, elements = jax.typeof(tup), list(tup.elts)
    elements[index] = _add(ty.tys[index], elements[index], term)
    return assemble(elements, ty)


@add_at_p.defjvp
def _add_at_jvp(
    primals: Sequence[Tree], tangents: Sequence[Tree], *, index: int
) -> tuple[Tree, Tree]:
    return add_at_p(*primals, index=index), add_at_p(*tangents, index=index)


@add_at_p.deftranspose
def _add_at_transpose(cotangent: Tree, tup: Any, term: Any, *, index: int) -> None:
    if isinstance(tup, hijax.GradAccum):
        tup.accum(cotangent)
    if isinstance(term, hijax.GradAccum):
        term.accum(get_p(cotangent, index=index))


@add_at_p.defbatch
def _add_at_batch(
    axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec], *, index: int
) -> tuple[Tree, Spec]:
    stacked = (hijax.move_batch_axis(axis_data, *pair) for pair in zip(args, dims))
    total = add_at_p(*stacked, index=index)
    return total, jax.typeof(total).leading_axis_spec()


def _add(ty: Type, x: Value, y: Value) -> Value:
    return x if getattr(ty, "dtype", None) == jax.dtypes.float0 else ty.vspace_add(x, y)


def add(x: Value, y: Value) -> HiTup:
    return make_p(*map(_add, jax.typeof(x).tys, x, y))


def zeros(ty: Type) -> HiTup:
    return make_p(*(hijax.instantiate_zeros(hijax.Zero(element)) for element in ty.tys))
