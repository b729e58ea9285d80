"""The type of a tuple, every method of which delegates to the elements' types."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import Any

import jax

import hijax
from hijax.typing import Mesh, Spec, Type, Value
from hijax_tuple import _value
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
        return _value.assemble(elements)

    def vspace_zero(self) -> Value:
        return _value.zeros(self)

    def vspace_add(self, x: Value, y: Value) -> Value:
        return _value.add(x, y)

    def align_tangent(self, value: "_value.HiTup", tangent: "_value.HiTup") -> "_value.HiTup":
        parts = zip(self.tys, value.elts, tangent.elts)
        return _value.assemble(ty.align_tangent(x, t) if _is_hi(ty) else t for ty, x, t in parts)

    def apply_tangent(
        self, value: "_value.HiTup", tangent: "_value.HiTup", step: jax.typing.ArrayLike
    ) -> "_value.HiTup":
        return _value.make_tup(*hijax.apply_tangent(list(value), list(tangent), step))

    nbytes = hijax.aval_property(hijax.nbytes)

    def _len(self, tracer: Value) -> int:
        return len(self.tys)

    def _getitem(self, tracer: Value, index: Any) -> Any:
        return _value.HiTup.__getitem__(tracer, index)

    def _iter(self, tracer: Value) -> Any:
        return _value.HiTup.__iter__(tracer)

    transpose = hijax.aval_method(lambda tracer, *axes: _value.HiTup.transpose(tracer, *axes))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The leading axes that all elements share, along which `jax.vmap` can map an integer."""
        shapes = [getattr(ty, "shape", ()) for ty in self.tys if ty.lo_ty()]
        shared = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes))
        if not (shape := tuple(sizes[0] for sizes in shared)):
            raise AttributeError(f"The elements of {self} share no leading axis.")
        return shape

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
