"""The type that `@hitype` derives from a declaration."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from hijax._jax import lowering, scope, tracing, values
from hijax._primitives.static import kinds_of
from hijax._types import facts, layout, pack_unpack, partition, printing, retraction
from hijax._types.base import HiType, unreadable_component
from hijax._types.layout import Layout, Pattern
from hijax._types.specs import ComponentSpec, HiPspec, mesh_axes, padded, trimmed
from hijax.typing import Mesh, Spec, Type, Value


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What an author told `@hitype`."""

    value_class: type
    name: str
    axes: Pattern | None
    components: Mapping[str, Pattern | None]
    static: tuple[str, ...]
    dense_tangent: bool
    dtype: Any

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        fields = dataclasses.fields(self.value_class)
        return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}


class Structure:
    """What values share if they differ only in their arrays. Equal structures are one object."""

    def __init__(self, cls: type, names: Any, static: Any, nested: tuple[Any, ...]) -> None:
        self._cls, self._names, self._static, self._nested = cls, names, dict(static), nested
        self._is_flat = not any(nested)

    def build(self, arrays: Sequence[Any]) -> Value:
        value: Any = object.__new__(self._cls)
        fields = arrays if self._is_flat else self._fields(iter(arrays))
        value.__dict__.update(self._static, _parts=(self, tuple(arrays)))
        value.__dict__.update(zip(self._names, fields))
        return value

    def _fields(self, arrays: Iterator[Any]) -> Iterator[Any]:
        for nested in self._nested:
            if nested is None:
                yield next(arrays)
            else:
                builder, count = nested
                parts = [next(arrays) for _ in range(count)]
                is_derived = isinstance(builder, Structure)
                yield (
                    builder.build(parts) if is_derived else lowering.raise_all([builder], parts)[0]
                )


@functools.cache
def _structure(cls: type, names: Any, static: Any, nested: Any, kinds: Any) -> Structure:
    return Structure(cls, names, static, nested)


class DerivedType(HiType):
    """The type of a `@hitype` class. Subclass it, and pass `type=`, to override any part.

    Besides `describe`, these are the usual methods to override. If static fields name axes,
    `rearranged` updates them when axes move. `check_piece` refuses a sharding that would cut
    through something. `written` converts what is written into a ref. JAX consults it only under an
    index, so write `ref[:] = update` and not `ref[...] = update`.

    A type that leaves zeros unstored can add the method `from_diagonal(self, entries, shape)`. It
    returns the matrix whose diagonal starts with `entries` and which is zero elsewhere. Rules for
    joins, writes and whole functions are then offered `jnp.eye`, `jnp.diag` and `jnp.zeros` in that
    form before the dense one. `lift` also stops relying on the type to spread a NaN over a whole
    matrix, as `jnp.take` must for an index out of range.

    Attributes:
        components: The types of the component fields, in order.
        static: The values of the other fields, by name. They are attributes of the type too.
        dense: The array type with the value's shape, dtype, sharding and varying axes.
    """

    _declaration: ClassVar[Declaration]
    components: tuple[Any, ...]
    static: dict[str, Any]
    dense: Any
    _layout: Layout
    # Whether this is the type of a gradient that stands for no array, although its class does.
    _is_gradient: bool
    _key: tuple[Any, ...]
    _hash: int

    @classmethod
    def of(cls, *components: Type, **static: Any) -> Self:
        """The type with these component types and static fields."""
        names = cls._declaration.static
        if set(static) != set(names) or len(components) != len(cls._declaration.components):
            raise TypeError(
                f"{cls.__name__} has the components {list(cls._declaration.components)} and the "
                f"static fields {list(names)}, but got {len(components)} and {list(static)}."
            )
        stripped = tuple(aval.strip_weak_type() for aval in components)
        fields = tuple(static[name] for name in names)
        return _instance(cast(Any, cls), stripped, fields, kinds_of(fields), False)

    def describe(self) -> Layout:
        """Check `components` and `static`, and relate the components' axes to the value's."""
        declared = self._declaration
        owner = declared.value_class.__name__
        if declared.axes is None:
            raise NotImplementedError(
                f"{owner} declares no axes, so its type must define `describe`."
            )
        arrays = [lowering.dense_type(aval) for aval in self.components]
        dtype = self.static.get("dtype", declared.dtype)
        if dtype is None:
            floats = [aval.dtype for aval in arrays if lowering.is_inexact(aval)]
            with jax.numpy_dtype_promotion("standard"):
                dtype = functools.reduce(jnp.promote_types, floats) if floats else jnp.float32
        patterns: Any = declared.components
        shapes = [aval.shape for aval in arrays]
        return layout.match(owner, declared.axes, patterns, shapes, self.static, dtype)

    def rearranged(self, sources: tuple[int | None, ...]) -> dict[str, Any]:
        """The static fields once axis `i` is the old axis `sources[i]`, or new where that is None."""
        return self.static

    def check_piece(self, axis: int, size: int) -> None:
        """Raise `ValueError` if the value cannot be cut along `axis` into shards of `size`."""

    def _check_pieces(self, mesh: Mesh, entries: Sequence[Any]) -> None:
        for axis, entry in enumerate(entries):
            if (shards := math.prod(mesh.shape[name] for name in mesh_axes(entry))) > 1:
                self.check_piece(axis, self.shape[axis] // shards)

    def type_name(self) -> str:
        """What is printed before the shape. An override is taken to tell the static fields."""
        return self._declaration.name

    shape = property(lambda self: self._layout.shape)
    ndim = property(lambda self: len(self._layout.shape))
    size = property(lambda self: math.prod(self._layout.shape))
    dtype = property(lambda self: self.dense.dtype)
    sharding = property(lambda self: self.dense.sharding)
    mat = property(lambda self: self.dense.mat)
    weak_type = False

    def __getattr__(self, name: str) -> Any:
        if name in self._declaration.static:
            return self.static[name]
        if name in self._declaration.components:
            if not scope.is_in_rule():
                return unreadable_component(name)
            position = list(self._declaration.components).index(name)
            return values.aval_property(lambda tracer: pack_unpack.unpack(tracer)[position])
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(self) is type(other) and self._key == other._key)

    def __reduce__(self) -> tuple[Any, ...]:
        # An array type does not equal its own pickled copy on every JAX.
        parts = [
            c if lowering.is_hi_type(c) else (c.shape, c.dtype, c.sharding) for c in self.components
        ]
        return _unpickle, (self._declaration.value_class, parts, self.static, self._is_gradient)

    def normalize(self) -> Self:
        """The type as JAX compares it: an unsharded array is the same on any mesh, or none.

        A gradient counts as a value of its class, so that either can be a tangent or a cotangent.
        """
        return self._with(map(_without_idle_mesh, self.components))._marked(False)

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        dense = self.dense.str_short(short_dtypes, mesh_axis_types)
        text, cls = self.type_name() + dense[dense.index("[") :], type(self)
        if cls.str_short is not DerivedType.str_short:
            return text  # An override adds what it sees fit.
        found = printing.notes(self, spells_static=cls.type_name is not DerivedType.type_name)
        return text + ("{" + ",".join(found) + "}" if found else "")

    def __repr__(self) -> str:
        return self.str_short()

    def _with(self, components: Iterable[Type]) -> Self:
        return _instance(cast(Any, type(self)), tuple(components), *self._key[1:])

    def _marked(self, is_gradient: bool) -> Self:
        if is_gradient == self._is_gradient:
            return self
        return _instance(cast(Any, type(self)), *self._key[:3], is_gradient)

    @functools.cached_property
    def _state(self) -> dict[str, object]:
        """What a value of this type holds besides its components."""
        return self.static | {"_is_gradient": True} if self._is_gradient else self.static

    @functools.cached_property
    def _structure(self) -> Structure:
        nested = tuple(
            (getattr(aval, "_structure", aval), len(aval.lo_ty()))
            if lowering.is_hi_type(aval)
            else None
            for aval in self.components
        )
        declared = self._declaration
        static = tuple(self._state.items())
        return _structure(
            declared.value_class, tuple(declared.components), static, nested, self._key[2]
        )

    def lo_ty(self) -> list[Any]:
        return [lo for aval in self.components for lo in lowering.lo_types(aval)]

    def lower_val(self, value: Value, /) -> list[Any]:
        fields = [getattr(value, name) for name in self._declaration.components]
        return lowering.lower_all(self.components, fields)

    def raise_val(self, *components: Value) -> Value:
        return self._structure.build(components)

    def _as_one_value(self, value: Value) -> Value:
        if (whole := value.__dict__.get("_whole")) is not None:
            return whole
        parts = [lowering.as_one_value(getattr(value, n)) for n in self._declaration.components]
        is_traced = any(map(tracing.is_hi_level_tracer, parts))
        return pack_unpack.repack(self, parts) if is_traced else value

    def _batch_spec(self, dim: object) -> int:
        return self._axis(dim, self.ndim + 1)

    def to_tangent_aval(self) -> Type:
        if self._declaration.dense_tangent:
            return self.dense.to_tangent_aval()
        return self._with(
            a if lowering.is_integer(a) else a.to_tangent_aval() for a in self.components
        )

    def to_ct_aval(self) -> Type:
        tangent = self.to_tangent_aval()
        if type(tangent) is not type(self):
            return tangent.to_ct_aval()
        fields = tangent.components if self._overrides_tangent else self.components
        cotangent = tangent._with(a if lowering.is_integer(a) else a.to_ct_aval() for a in fields)
        if not lowering.stands_for_array(self):
            return cotangent
        return cotangent._marked(not facts.of(self).is_linear)

    @property
    def _overrides_tangent(self) -> bool:
        return type(self).to_tangent_aval is not DerivedType.to_tangent_aval

    @functools.cached_property
    def _tangent_kind(self) -> str:
        tangent, declared = lowering.tangent_or_none(self), self._declaration
        can_step = retraction.step_method(self, declared.value_class) is not None
        if isinstance(tangent, values.ShapedArray):
            is_dense = lowering.stands_for_array(self) or not can_step
            return "dense" if is_dense and tangent.shape == self.shape else "other"
        if not isinstance(tangent, DerivedType):
            return "other"
        own, found = ([aval.shape for aval in ty.components] for ty in (self, tangent))
        is_twin = type(tangent) is type(self) or not (declared.dense_tangent or can_step)
        return "fields" if is_twin and own == found else "other"

    def align_tangent(self, value: Value, tangent: Value) -> Value:
        if self._overrides_tangent or self._declaration.dense_tangent:
            return tangent

        def one(aval: Type, name: str) -> Value:
            own, moved = getattr(value, name), getattr(tangent, name)
            if lowering.is_integer(aval):
                return own
            return aval.align_tangent(own, moved) if facts.of(aval).shares_integers else moved

        fields = map(one, self.components, self._declaration.components)
        return pack_unpack.container(values.typeof(tangent), list(fields))

    def check_is_array(self) -> None:
        if self._is_gradient:
            name = self._declaration.value_class.__name__
            raise TypeError(
                f"The gradient of a {self} holds a derivative for each field, and means nothing as "
                f"an array, since a {name} is not linear in its fields. Take a step with "
                "hijax.apply_tangent(value, gradient, -learning_rate), with hijax.Optimizer, or "
                "with hijax.nnx.Optimizer in place of nnx.Optimizer. Or read its fields."
            )

    def leading_axis_spec(self) -> Spec:
        return 0

    def dec_rank(self, size: Any, spec: Spec) -> Self:
        if spec is None:
            return self
        axis = self._axis(spec, self.ndim)
        if size is not None and self.shape[axis] != size:
            raise ValueError(f"Cannot map axis {axis} of {self} with size {size}.")
        return self.restructured(tuple(a for a in range(self.ndim) if a != axis))

    def inc_rank(self, size: Any, spec: Spec) -> Self:
        if spec is None:
            return self
        axis = self._axis(spec, self.ndim + 1)
        return self.restructured((*range(axis), None, *range(axis, self.ndim)), {axis: size})

    def _axis(self, spec: Spec, rank: int) -> int:
        if not hasattr(spec, "__index__") or not -rank <= operator.index(spec) < rank:
            raise ValueError(f"Cannot map {self} with {spec!r}. Give an axis below {rank}.")
        return operator.index(spec) % rank

    def is_batch_axis(self, axis: int) -> bool:
        """Whether the value is a stack of smaller values along `axis`."""
        nested = (aval for aval in self.components if isinstance(aval, DerivedType))
        return axis in self._layout.batch_axes and all(ty.is_batch_axis(axis) for ty in nested)

    def can_restructure(self, sources: tuple[int | None, ...]) -> bool:
        """Whether `restructured` accepts `sources`."""
        movable, declared = self._layout.movable, self._declaration.axes
        fixed = tuple(range(movable, self.ndim))
        return (
            sources[len(sources) - len(fixed) :] == fixed
            and all(self.is_batch_axis(axis) for axis in range(self.ndim) if axis not in sources)
            and (None not in sources or declared is None or declared.batched)
        )

    def restructured(
        self, sources: tuple[int | None, ...], sizes: Mapping[int, int] | None = None
    ) -> Self:
        """The type whose axis `i` is axis `sources[i]` of this one, or a new axis of `sizes[i]`."""
        if not self.can_restructure(sources):
            batch = [axis for axis in range(self.ndim) if self.is_batch_axis(axis)]
            dropped = [axis for axis in range(self.ndim) if axis not in sources]
            action = f"map axis {dropped[0]} of" if dropped else "put a batch axis there in"
            raise ValueError(
                f"Cannot {action} {self}. Only batch axes can be mapped, added or moved: those "
                'along which every component is a plain stack, declared with "...". This value\'s '
                f"are {batch}. Use one of those, or call hijax.materialize first."
            )
        movable = self._layout.movable
        head = sources[: len(sources) - (self.ndim - movable)]
        components = []
        for aval, axes in zip(self.components, self._layout.axes):
            kept = [(i, a) for i, a in enumerate(head) if a is None or a in axes]
            rest = [n for n, a in enumerate(axes) if a is None or a >= movable]
            own = (*(None if a is None else axes.index(a) for _, a in kept), *rest)
            new = {n: (sizes or {})[i] for n, (i, a) in enumerate(kept) if a is None}
            components.append(_restructure(aval, own, new))
        return self.of(*components, **self.rearranged(sources))._marked(self._is_gradient)

    def component_axes(self) -> tuple[tuple[int | None, ...], ...]:
        found: list[tuple[int | None, ...]] = []
        for aval, axes in zip(self.components, self._layout.axes):
            inner = aval.component_axes() if lowering.is_hi_type(aval) else [range(len(axes))]
            found += [tuple(None if n is None else axes[n] for n in own) for own in inner]
        return tuple(found)

    def partition_spec(self, spec: Spec) -> HiPspec:
        whole = _value_spec(spec)
        return partition.component_spec(self, spec if whole is None else whole)

    def check_shard(self, spec: ComponentSpec) -> None:
        """Raise unless values of this type, side by side as `spec` says, make one valid value."""
        parts = iter(spec.to_lo())
        for aval, axes in zip(self.components, self._layout.axes):
            own = tuple(next(parts) for _ in lowering.lo_types(aval))
            if isinstance(aval, DerivedType):
                aval.check_shard(ComponentSpec(own))
            elif not lowering.is_hi_type(aval):
                for axis, entry in zip(axes, own[0].partitions):
                    if axis is not None and mesh_axes(entry):
                        self._check_sharded_axis(axis, self.shape[axis])

    def _check_sharded_axis(self, axis: int, size: int) -> None:
        self.check_piece(axis, size)
        declared, named = self._declaration, axis - self._layout.movable
        names = declared.axes.names if declared.axes and self._tangent_kind == "dense" else ()
        if 0 <= named < len(names) and names.count(names[named]) > 1:
            raise ValueError(
                f"Cannot cut axis {axis} of {self}: its name {names[named]!r} occurs "
                "twice, so a shard of the value does not match a shard of its dense tangent. Shard "
                'a batch axis, or declare the type with tangent="self".'
            )

    def _spelled_out(self, spec: Spec) -> ComponentSpec:
        if isinstance(spec, jax.P):
            raise TypeError(
                f"jax.shard_map cannot apply a plain {spec} to {self}. Use hijax.shard_map, or "
                "pass jax.typeof(value).partition_spec(spec)."
            )
        full: Any = self.partition_spec(spec)
        if [trimmed(p.partitions) for p in spec.to_lo()] != [
            trimmed(p.partitions) for p in full.to_lo()
        ]:
            raise ValueError(
                f"{spec} does not fit {self}, whose components need {full.to_lo()}. Use "
                "hijax.shard_map, which works that out from the type."
            )
        return full

    def shard(self, mesh: Mesh, manual_axes: Set[Hashable], check_vma: bool, spec: Spec) -> Type:
        spec = self._spelled_out(spec)
        local = super().shard(mesh, manual_axes, check_vma, spec)
        local.check_shard(spec)
        return local

    def unshard(self, mesh: Mesh, check_vma: bool, spec: Spec) -> Type:
        spec = self._spelled_out(spec)
        if not spec.for_residual:
            self.check_shard(spec)
        return super().unshard(mesh, check_vma, spec)

    def to_json(self) -> Any:
        static = {name: _static_to_json(self, value) for name, value in self.static.items()}
        components = dict(zip(self._declaration.components, self.components))
        mark = {"gradient": True} if self._is_gradient else {}
        return {"components": components, "static": static, **mark}

    @classmethod
    def from_json(cls, data: Any) -> Self:
        components = [data["components"][name] for name in cls._declaration.components]
        # A field that was added with a default after the file was written takes that default.
        stored = {name: _static_from_json(value) for name, value in data["static"].items()}
        static = cls._declaration.defaults | stored
        return cls.of(*components, **static)._marked(data.get("gradient") is True)


@functools.lru_cache(maxsize=4096)
def _instance(
    cls: Any, components: tuple[Any, ...], static: tuple[Any, ...], kinds: Any, is_gradient: bool
) -> Any:
    ty = object.__new__(cls)
    ty.components, ty.static = components, dict(zip(cls._declaration.static, static))
    ty._key, ty._is_gradient = (components, static, kinds, is_gradient), is_gradient
    ty._hash = hash((cls, ty._key))
    ty._layout = ty.describe()
    arrays = [lowering.dense_type(aval) for aval in components]
    ty.dense = layout.dense_type(cls._declaration.value_class.__name__, ty._layout, arrays)
    if (dtype := _materialized_dtype(ty)) is not None:
        ty._layout, ty.dense = (
            dataclasses.replace(ty._layout, dtype=dtype),
            ty.dense.update(dtype=dtype),
        )
    ty._check_pieces(ty.sharding.mesh, values.partitions(ty.dense))
    return ty


def _materialized_dtype(ty: DerivedType) -> np.dtype | None:
    """Components of integers may be codes for floats, or stand for themselves. Only `materialize` knows."""
    declared = ty._declaration
    is_told = (
        declared.dtype is not None
        or "dtype" in ty.static
        or type(ty).describe is not DerivedType.describe
    )
    has_floats = any(lowering.is_inexact(lowering.dense_type(aval)) for aval in ty.components)
    if is_told or has_floats or not lowering.stands_for_array(ty):
        return None

    def array(*components: Value) -> list[Value]:
        value = pack_unpack.container(ty, lowering.raise_all(ty.components, components))
        value.__dict__["_type"] = (
            ty  # The method may ask for the shape, and this type is not cached yet.
        )
        with scope.expanding():
            return [ty.materialize(value)]

    plain = [values.ShapedArray(aval.shape, aval.dtype) for aval in ty.lo_ty()]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return tracing.trace(array, plain, lower=True).out_avals[0].dtype


def _unpickle(
    value_class: Any, parts: list[Any], static: dict[str, Any], is_gradient: bool = False
) -> DerivedType:
    avals = [values.ShapedArray(*p[:2], sharding=p[2]) if type(p) is tuple else p for p in parts]
    return value_class.Type.of(*avals, **static)._marked(is_gradient)


def _without_idle_mesh(aval: Type) -> Type:
    if lowering.is_hi_type(aval):
        return aval.normalize()
    if any(values.partitions(aval)) or not aval.mat.empty:
        return aval
    return values.ShapedArray(aval.shape, aval.dtype)


def _restructure(aval: Type, sources: tuple[int | None, ...], sizes: Mapping[int, int]) -> Type:
    if isinstance(aval, DerivedType):
        return aval.restructured(sources, sizes)
    if not lowering.is_hi_type(aval):
        old = padded(aval.sharding.spec, aval.ndim)
        shape = tuple(sizes[i] if a is None else aval.shape[a] for i, a in enumerate(sources))
        spec = jax.P(*(None if a is None else old[a] for a in sources))
        return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))
    axes = tuple(range(aval.ndim))
    if sources == axes:
        return aval
    if sources == axes[1:]:
        return aval.dec_rank(aval.shape[0], aval.leading_axis_spec())
    if sources == (None, *axes):
        return aval.inc_rank(sizes[0], aval.leading_axis_spec())
    raise ValueError(f"Only the leading axis of the component {aval} can be mapped.")


def _value_spec(spec: Spec) -> jax.P | None:
    """The spec over the value's axes, which for dense tangents is the tangent's spec."""
    if isinstance(spec, HiPspec) and not isinstance(spec, ComponentSpec):
        overridden = type(spec).to_tangent_spec is not HiPspec.to_tangent_spec
        spec = spec.to_tangent_spec() if overridden else None
    return spec if isinstance(spec, jax.P) else None


def _static_to_json(ty: DerivedType, value: object) -> Any:
    if isinstance(value, tuple):
        return [_static_to_json(ty, item) for item in value]
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(
        f"Cannot save {ty}: its static field {value!r} is not a number, string, dtype, None or a "
        "tuple of those. Define `to_json` and `from_json` on its type."
    )


def _static_from_json(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_static_from_json, data))
    return jnp.dtype(str(data["dtype"])) if isinstance(data, dict) else data
