"""`HiTup`, its type, and the primitives that make and read one. Each is defined by the others."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.typing import AxisData, Mesh, Spec, Tree, Type, Value
from hijax_tuple._shapes import LeadingAxes, LeadingRank
from hijax_tuple._specs import TupP, TupSpec


class TupTy(hijax.HiType):
    """The type of a `HiTup`, such as `Tup{float32[3],q8[2,3]}`.

    Attributes:
        tys: The types of the elements.
    """

    tys: tuple[Any, ...]
    _hash: int

    def __new__(cls, tys: Iterable[Any]) -> "TupTy":
        return _instance(tuple(ty.strip_weak_type() for ty in tys))

    # Reading an element must cost the same however long the tuple is, so types are shared, and
    # their hashes and derived types are computed once.
    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, TupTy) and self.tys == other.tys)

    def __reduce__(self) -> tuple[Any, ...]:
        # An array type does not equal its own pickled copy on every JAX.
        return _unpickle, ([t if _is_hi(t) else (t.shape, t.dtype, t.sharding) for t in self.tys],)

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        return (
            "Tup{" + ",".join(ty.str_short(short_dtypes, mesh_axis_types) for ty in self.tys) + "}"
        )

    def __repr__(self) -> str:
        return self.str_short()

    @functools.cached_property
    def _normal(self) -> "TupTy":
        return TupTy(map(_comparable, self.tys))

    @functools.cached_property
    def _tangent(self) -> "TupTy":
        return TupTy(ty.to_tangent_aval() for ty in self.tys)

    @functools.cached_property
    def _cotangent(self) -> "TupTy":
        return TupTy(ty.to_ct_aval() for ty in self.tys)

    @functools.cached_property
    def _components(self) -> tuple[Any, ...]:
        return tuple(aval for ty in self.tys for aval in ty.lo_ty())

    def normalize(self) -> "TupTy":
        return self._normal

    def to_tangent_aval(self) -> "TupTy":
        return self._tangent

    def to_ct_aval(self) -> "TupTy":
        return self._cotangent

    def lo_ty(self) -> list[Any]:
        return list(self._components)

    def lower_val(self, value: Value, /) -> list[Any]:
        return [part for ty, element in zip(self.tys, value.elts) for part in ty.lower_val(element)]

    def raise_val(self, *components: Value) -> Value:
        rest = iter(components)
        elements = [ty.raise_val(*itertools.islice(rest, len(ty.lo_ty()))) for ty in self.tys]
        return assemble(elements)

    def vspace_zero(self) -> Value:
        return make_p(*(hijax.instantiate_zeros(hijax.Zero(ty)) for ty in self.tys))

    def vspace_add(self, x: Value, y: Value) -> Value:
        return make_p(*map(_add, jax.typeof(x).tys, x, y))

    def align_tangent(self, value: "HiTup", tangent: "HiTup") -> "HiTup":
        parts = zip(self.tys, value.elts, tangent.elts)
        return assemble(ty.align_tangent(x, t) if _is_hi(ty) else t for ty, x, t in parts)

    def apply_tangent(
        self, value: "HiTup", tangent: "HiTup", step: jax.typing.ArrayLike, **rounding: Any
    ) -> "HiTup":
        return make_tup(*hijax.apply_tangent(list(value), list(tangent), step, **rounding))

    nbytes = hijax.aval_property(hijax.nbytes)

    def _len(self, tracer: Value) -> int:
        return len(self.tys)

    def _getitem(self, tracer: Value, index: Any) -> Any:
        return HiTup.__getitem__(tracer, index)

    def _iter(self, tracer: Value) -> Any:
        return HiTup.__iter__(tracer)

    transpose = hijax.aval_method(lambda tracer, *axes: HiTup.transpose(tracer, *axes))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The leading axes that all elements share, along which `jax.vmap` can map an integer."""
        shapes = [getattr(ty, "shape", ()) for ty in self.tys if ty.lo_ty()]
        shared = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes))
        if not (shape := tuple(sizes[0] for sizes in shared)):
            raise AttributeError(f"The elements of {self} share no leading axis.")
        return shape if all(own == shape for own in shapes) else LeadingAxes(shape)

    @property
    def ndim(self) -> int:
        """How many leading axes all elements share."""
        shape = getattr(self, "shape", ())
        return LeadingRank(len(shape)) if isinstance(shape, LeadingAxes) else len(shape)

    def _each(self, spec: Spec, kind: type, method: Callable[[Any, Any], Any]) -> list[Any]:
        """Call `method(element type, element spec)`. A spec not of `kind` applies to them all."""
        specs: Sequence[Any] = spec.val if isinstance(spec, kind) else [spec] * len(self.tys)  # type: ignore[attr-defined]
        if len(specs) != len(self.tys):
            raise ValueError(
                f"{spec} has {len(specs)} entries, but {self} has {len(self.tys)} elements."
            )
        return list(map(method, self.tys, specs))

    def leading_axis_spec(self) -> Spec:
        specs = [ty.leading_axis_spec() for ty in self.tys]
        return 0 if all(type(spec) is int for spec in specs) else TupSpec(specs)

    def axis_spec(self, axis: int) -> Spec:
        return self.spec_of([axis] * len(self.tys))

    def spec_of(self, dims: Sequence[Any]) -> Spec:
        """The spec that maps each element along its dim.

        It is one integer if that can say the same, since only an integer survives JAX's control flow.
        """
        specs = list(map(element_spec, self.tys, dims))
        first, *rest = [spec for spec, ty in zip(specs, self.tys) if ty.lo_ty()] or [None]
        agree = type(first) is int and all(type(spec) is int and spec == first for spec in rest)
        return first if agree and 0 <= first < self.ndim else TupSpec(specs)

    def dec_rank(self, size: Any, spec: Spec) -> "TupTy":
        def one(ty: Type, axis: Spec) -> Type:
            if axis is None:
                return ty
            if isinstance(ty, hijax.ShapedArray):
                if not -ty.ndim <= axis < ty.ndim or size not in (None, ty.shape[axis]):
                    raise ValueError(
                        f"Cannot map axis {axis} of the element {ty} of {self} with size {size}. "
                        "Give that element None in a TupSpec to leave it unmapped."
                    )
                return ty.dec_rank(ty.shape[axis], axis % ty.ndim)
            return ty.dec_rank(size, element_spec(ty, axis))

        return TupTy(self._each(spec, TupSpec, one))

    def inc_rank(self, size: Any, spec: Spec) -> "TupTy":
        def one(ty: Type, axis: Spec) -> Type:
            if axis is None:
                return ty
            if isinstance(ty, hijax.ShapedArray):
                if not -ty.ndim - 1 <= axis <= ty.ndim:
                    raise ValueError(
                        f"Cannot put a batch axis at {axis} in the element {ty} of {self}."
                    )
                return ty.inc_rank(size, axis % (ty.ndim + 1))
            return ty.inc_rank(
                size, ty.leading_axis_spec() if type(axis) is int and not axis else axis
            )

        return TupTy(self._each(spec, TupSpec, one))

    def component_axes(self) -> tuple[tuple[int | None, ...], ...]:
        own = lambda ty: ty.component_axes() if _is_hi(ty) else [tuple(range(ty.ndim))]
        return tuple(axes for ty in self.tys for axes in own(ty))

    def partition_spec(self, spec: Spec) -> TupP:
        def one(ty: Type, part: Any) -> Spec:
            if _is_hi(ty):
                return ty.partition_spec(part)
            if not isinstance(part, jax.P) or len(part.partitions) > ty.ndim:
                raise ValueError(
                    f"Cannot shard the element {ty} of {self} as {part}. Give each element a spec "
                    "that fits it, in a TupP."
                )
            return part

        return TupP(self._each(spec, TupP, one))

    def shard(self, mesh: Mesh, manual_axes: Set[Hashable], check_vma: bool, spec: Spec) -> "TupTy":
        one = lambda ty, part: ty.shard(mesh, manual_axes, check_vma, part)
        return TupTy(self._each(spec, TupP, one))

    def unshard(self, mesh: Mesh, check_vma: bool, spec: Spec) -> "TupTy":
        return TupTy(self._each(spec, TupP, lambda ty, part: ty.unshard(mesh, check_vma, part)))

    def nospec(self, mesh: Mesh, check_vma: bool, all_names: Any) -> TupP:
        return TupP(ty.nospec(mesh, check_vma, all_names) for ty in self.tys)

    def to_json(self) -> Any:
        return {"elements": list(self.tys)}

    @classmethod
    def from_json(cls, data: Any) -> "TupTy":
        return cls(data["elements"])


@functools.lru_cache(maxsize=1024)
def _instance(tys: tuple[Any, ...]) -> TupTy:
    ty = object.__new__(TupTy)
    ty.tys, ty._hash = tys, hash(tys)
    return ty


def _unpickle(parts: list[Any]) -> TupTy:
    return TupTy(hijax.ShapedArray(*p[:2], sharding=p[2]) if type(p) is tuple else p for p in parts)


def _is_hi(ty: Type) -> bool:
    return isinstance(ty, hijax.HiType)


def _comparable(ty: Type) -> Type:
    is_plain = not _is_hi(ty) and not any(ty.sharding.spec.partitions) and ty.mat.empty
    return hijax.ShapedArray(ty.shape, ty.dtype) if is_plain else ty.normalize()


def element_spec(ty: Type, axis: Spec) -> Spec:
    """An integer axis of an element, as that element's type understands it."""
    if type(axis) is not int:
        return axis
    if _is_hi(ty):
        return ty.axis_spec(axis)
    return axis + ty.ndim if -ty.ndim <= axis < 0 else axis


@dataclasses.dataclass(frozen=True, eq=False)
class HiTup:
    """A tuple of JAX values that is itself one JAX value. In traced code, use `make_tup`.

    It has `len`, indexing, slicing and unpacking, and so do its tracers.

    `hijax.vmap` counts a negative axis from the end of each element. `jax.vmap` refuses one, unless
    the elements have one shape. `hijax.materialize` and `hijax.lift` leave a tuple as it is, with
    its elements.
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

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"A {jax.typeof(self)} is not an array. Index or unpack it first.")

    @property
    def __jax_array__(self) -> Callable[[], NoReturn]:
        return self.__array__  # Without it, Equinox would leave a tuple out of a checkpoint.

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
        value.__dict__["_ty"] = TupTy(getattr(ty, "inner_aval", ty) for ty in types)
    return value._ty


hijax.register_hitype(HiTup, _typeof)


def _dims(tup: Value, spec: Spec) -> Sequence[Any]:
    return spec.val if isinstance(spec, TupSpec) else [spec] * len(tup)


@hijax.primitive(out_type=lambda *tys: TupTy(tys), name="make_tup", aliases=True)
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
    if not isinstance(ty, TupTy):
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
    return element, element_spec(jax.typeof(element), _dims(*args, *dims)[index])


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
