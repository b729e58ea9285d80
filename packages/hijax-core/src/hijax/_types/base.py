"""`HiType`, and the registry that links value classes to their types."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, ClassVar, NoReturn, TypeVar

import jax
import numpy as np

from hijax._errors import PluginConflictError, UnreadableComponentError, refuse_jacobian
from hijax._jax import lowering, refs, scope, tracing, values
from hijax._jax.lowering import records_varying_axes, retype, value_classes, varying_axes
from hijax._types import batch_dims, blocks, facts, guards, indexed, partition, split_join, tangents
from hijax._types import parts as opened
from hijax._types.specs import ComponentSpec, HiPspec, missing
from hijax.typing import Mesh, Spec, Tree, Type, Value

BlockSpec = TypeVar("BlockSpec")


class HiType(lowering.OwnType):
    """Base class of the types that hijax adds to JAX.

    A subclass must be hashable and comparable, as a frozen dataclass is, and define `lo_ty`,
    `lower_val` and `raise_val`. Each other method is needed only by the feature that it names.

    Only integer axes survive JAX's own control flow under `vmap`. If batch rules return a
    `MappingSpec` of your own, use hijax's control flow.

    Build a type from its components' own array types. It then keeps their sharding, and their
    varying axes: inside a `shard_map`, the mesh axes along which a value may differ from device to
    device. A type that holds only a shape and a sharding loses the varying axes. With
    `check_vma=True`, an array computed from its value then counts as varying along every axis. A
    derivative through the value would be wrong and is refused, unless the value is an argument of
    `hijax.shard_map` and the derivative is taken outside.

    Attributes:
        is_implicit: Whether `lift` may use the materialized array where the type has no rule.
    """

    is_implicit: ClassVar[bool] = True
    _overloads: ClassVar[tuple[object, ...]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refs.make_indexable(cls)
        for name, wrap in ("lower_val", guards.checking_jax), ("raise_val", _packing_when_traced):
            # The method may come from a mixin. One that a `HiType` defines has been wrapped already.
            owner = next(base for base in cls.__mro__ if name in vars(base))
            if owner is cls or not issubclass(owner, HiType):
                setattr(cls, name, wrap(getattr(cls, name)))

    def __hash__(self) -> int:
        raise missing(self, "__hash__", "Comparing types (a frozen dataclass can)")

    def __eq__(self, other: object) -> bool:
        raise missing(self, "__eq__", "Comparing types (a frozen dataclass can)")

    def lo_ty(self) -> list[Any]:
        """The array types of the components."""
        raise missing(self, "lo_ty", "Lowering")

    def lower_val(self, value: Value, /) -> list[Any]:
        """The components of `value`, in the order of `lo_ty`."""
        raise missing(self, "lower_val", "Lowering")

    def raise_val(self, *components: Value) -> Value:
        """The value that has these components."""
        raise missing(self, "raise_val", "Lowering")

    def to_tangent_aval(self) -> Type:
        """The type of tangents, which may be an array type."""
        raise missing(self, "to_tangent_aval", "Differentiation")

    def to_ct_aval(self) -> Type:
        """The type of cotangents. By default it is the type of tangents."""
        return self.to_tangent_aval()

    def align_tangent(self, value: Value, tangent: Value) -> Value:
        """For tangents that hold the value's integer components: `tangent` with those of `value`.

        It works on components, as `expand` does. Such a tangent type has 0 there in its zero, and
        their bitwise or in a sum.
        """
        return tangent

    align_tangent.is_placeholder = True  # type: ignore[attr-defined]

    def check_is_array(self) -> None:
        """Raise `TypeError` if values of this type, despite `materialize`, must not act as arrays."""

    def vspace_zero(self) -> Value:
        """The zero of a type that is used as a tangent. Like a rule, it is traced code."""
        raise missing(self, "vspace_zero", "Use as a tangent type")

    def vspace_add(self, x: Value, y: Value) -> Value:
        """The sum, for a type that is used as a tangent. Like a rule, it is traced code."""
        raise missing(self, "vspace_add", "Use as a tangent type")

    def dec_rank(self, size: Any, spec: Spec) -> Type:
        """The type of one element, when this type is mapped as `spec` says."""
        raise missing(self, "dec_rank", "Mapping with vmap or scan")

    def inc_rank(self, size: Any, spec: Spec) -> Type:
        """The type of `size` values of this type, stacked as `spec` says."""
        raise missing(self, "inc_rank", "Mapping with vmap or scan")

    def leading_axis_spec(self) -> Spec:
        """The mapping spec of the first axis. Return 0 if every integer axis is a valid spec."""
        raise missing(self, "leading_axis_spec", "Scanning, or mapping along an integer axis,")

    def axis_spec(self, axis: int) -> Spec:
        """The mapping spec that `hijax.vmap` uses for an integer in `in_axes`.

        A type that overrides this must also accept integers, negative too, in `inc_rank`.
        """
        leading = self.leading_axis_spec()
        if axis in (0, -self.ndim):
            return leading
        if type(leading) is int and -self.ndim <= axis < self.ndim:
            return axis % self.ndim
        raise batch_dims.unmappable(self, axis)

    def shard(self, mesh: Mesh, manual_axes: Set[Hashable], check_vma: bool, spec: Spec) -> Type:
        """The type of one shard, as the body of a `shard_map` sees it."""
        if not isinstance(spec, ComponentSpec):
            raise missing(self, "shard", "jax.shard_map (but not hijax.shard_map)")
        return partition.shard(self, mesh, manual_axes, check_vma, spec)

    def unshard(self, mesh: Mesh, check_vma: bool, spec: Spec) -> Type:
        """The type of the whole value that shards of this type make up."""
        if not isinstance(spec, ComponentSpec):
            raise missing(self, "unshard", "jax.shard_map (but not hijax.shard_map)")
        if not spec.for_residual:
            is_known = check_vma and records_varying_axes(self, mesh)
            partition.check_replication(self, spec, is_known)
        pairs = zip(self.lo_ty(), spec.to_lo(), strict=True)
        whole = tuple(aval.unshard(mesh, check_vma, part) for aval, part in pairs)
        return _ShardsType(self, whole) if spec.for_residual else retype(self, whole)

    def nospec(self, mesh: Mesh, check_vma: bool, all_names: Any) -> Spec:
        """The spec with which a derivative carries each shard's value across a `shard_map`."""
        return partition.residual_spec(self, mesh, check_vma, all_names)

    def component_axes(self) -> tuple[tuple[int | None, ...], ...]:
        """For each axis of each component, the axis of the value that it follows, or None.

        The default learns this from a dataclass field that holds a `NamedSharding`, and failing
        that knows only the leading axis.
        """
        return partition.inferred_axes(self)

    def partition_spec(self, spec: Spec) -> HiPspec:
        """Turn a `jax.P` over the value's axes into a spec that `jax.shard_map` accepts."""
        return partition.component_spec(self, spec)

    def materialize(self, value: Value) -> Value:
        """The array that `value` stands for, computed from components as in `expand`."""
        raise missing(self, "materialize", "Standing for an array")

    materialize.is_placeholder = True  # type: ignore[attr-defined]

    def written(self, update: Value) -> Value:
        """The value of this type to store, when `update` is written over one under an index.

        It may call primitives. The default accepts only a value that has this type already.
        """
        if not lowering.same_type(self, given := values.typeof(update)):
            raise TypeError(
                f"Cannot write a {lowering.spelled_out(given)} in place of a "
                f"{lowering.spelled_out(self)}. Convert it to that type first."
            )
        return update

    def to_json(self) -> Any:
        """The type's parameters for `hijax.save`: JSON data, in which types may also appear."""
        raise missing(self, "to_json", "Saving")

    @classmethod
    def from_json(cls, data: Any) -> Type:
        """Rebuild a type from `to_json`'s result. It comes from a file, so check it."""
        raise NotImplementedError(f"Loading needs `{cls.__name__}.from_json`. Define it.")

    # What JAX asks of a type in `pallas_call`, and from 0.12 on in `reshard` and `auto_axes`.

    def update(self, *, shape: Sequence[int] | None = None, **others: object) -> "HiType":
        """The type of a block of this `shape`."""
        if shape is None or others:
            raise NotImplementedError(
                f"A function of JAX's that knows only arrays tried to set the {' and '.join(others)} "
                f"of a {self}. Use hijax's function of the same name, or `hijax.to_arrays`."
            )
        return blocks.resized(self, shape)

    def lower_block_spec(self, block_spec: BlockSpec) -> list[BlockSpec]:
        """For the type of a block: one Pallas `BlockSpec` for each component."""
        return blocks.component_specs(self, block_spec)

    def reshard(self, sharding: jax.NamedSharding | values.HiPspec) -> "HiType":
        """The type of the value when it is moved to `sharding`, which is over the value's axes."""
        return partition.resharded(self, sharding)

    # What JAX asks of a type when a ref of it is indexed.

    def transform_ndindexer(self, indexer: refs.Indexer) -> "HiType":
        """The type of the view `ref.at[...]`."""
        return indexed.select(self, [indexer])[0]

    def ref_get_abstract_eval(self, ref: Type, *indices: Type, tree: object) -> tuple[Type, object]:
        """The type and effects of an indexed read."""
        return refs.reading(indexed.select(self, refs.of_equation(indices, tree))[0])

    def ref_swap_abstract_eval(
        self, ref: Type, update: Type, *indices: Type, tree: object
    ) -> tuple[Type, object]:
        """The type and effects of an indexed write."""
        part, _ = indexed.select(self, refs.of_equation(indices, tree))
        indexed.check_write(part, update)
        return refs.writing(part)

    def ref_get_to_lojax(self, view: object, indexer: refs.Indexer) -> Value:
        """An indexed read, as reads of the components."""
        return indexed.read(self, *refs.of_view(view, indexer))

    def ref_swap_to_lojax(self, view: object, update: Value, indexer: refs.Indexer) -> Value:
        """An indexed write, as writes of the components. It returns what was there."""
        return indexed.swap(self, *refs.of_view(view, indexer), update)

    _split = values.aval_method(refuse_jacobian)

    # What primitives ask of a type. `OwnType` says what each is for.

    _shares_integers = property(lambda self: facts.of(self).shares_integers)  # type: ignore[assignment]

    def _components_of(self, tracer: Value) -> list[Value]:
        return split_join.split(tracer)[0]

    def _as_one_value(self, value: Value) -> Value:
        parts = lowering.components_if_known(self, value)
        is_traced = any(map(tracing.is_hi_level_tracer, parts))
        return split_join.join(self, parts) if is_traced else value

    def _as_residual(self, value: Value) -> Value:
        # `shard_map` cannot lay scalar components side by side.
        return opened.open_tree(value, True, lambda ty: any(not a.shape for a in ty.lo_ty()))

    def _aligned(self, value: Value, tangent: Value) -> Value:
        return tangents.align(value, tangent)

    def _relabel(self, derivative: Value) -> Value:
        return tangents.relabel(derivative, self)

    def _batch_spec(self, dim: object) -> object:
        return dim

    def __getattr__(self, name: str) -> Any:
        # JAX reads these of every type. They are not properties, so that a field can replace one.
        if name == "ndim":
            return len(getattr(self, "shape", ()))
        if name == "dtype":
            return np.dtype(object)
        if name == "dense" and lowering.stands_for_array(self):
            return lowering.dense_type(self)
        if name == "mat":
            return values.manual_axis_type(varying_axes(self))
        if hasattr(type(self), name):  # A property has failed, and its own error says why.
            return object.__getattribute__(self, name)
        if name in _field_names:
            return unreadable_component(name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


def unreadable_component(name: str) -> Any:
    """What a type offers its tracers in place of a component: an explanation."""

    def explain(tracer: Value) -> NoReturn:
        raise UnreadableComponentError(
            f"Cannot read `.{name}` of a traced {tracer.aval}. Under a transformation a hi value "
            "is a tracer, which has no components. Apply a primitive to it, and read components "
            "only in that primitive's `expand`, which for a @hijax.primitive is its body. For a "
            "@hitype, hijax.unpack(value) gives the components anywhere."
        )

    return values.aval_property(explain)


def _packing_when_traced(raise_val: Callable[..., Any]) -> Callable[..., Any]:
    # JAX calls `raise_val` on tracers when it invents a residual for the other branch of a cond.
    @functools.wraps(raise_val)
    def wrapped(self: Any, *components: Value) -> Tree:
        if scope.forbids_tracers() and any(map(tracing.is_traced_here, components)):
            return split_join.join(self, components)
        return raise_val(self, *components)

    return wrapped


_field_names: set[str] = set()


def register_hitype(value_class: type, typeof: Callable[[Any], HiType]) -> None:
    """Make instances of `value_class` JAX values, whose type `typeof` computes."""
    checked: Callable[[], Any] = lambda: None

    def guarded_typeof(value: Value) -> HiType:
        nonlocal checked
        ty = typeof(value)
        if not isinstance(ty, HiType):
            raise TypeError(
                f"The function registered for {value_class.__name__} returned {ty!r}. It must "
                "return an instance of a hijax.HiType subclass."
            )
        if scope.forbids_tracers() and checked() is not value:
            scope.check_no_tracers(value_class, _contents(ty, value))
            if hasattr(value, "__weakref__"):
                checked = weakref.ref(value)
        return ty

    claim(
        value_class, getattr(typeof, "__module__", None) or value_class.__module__, guarded_typeof
    )
    fields = dataclasses.fields(value_class) if dataclasses.is_dataclass(value_class) else ()
    # JAX probes types for the attributes of an array type, and must not find these in their place.
    names = {field.name for field in fields if not field.name.startswith("_")}
    _field_names.update(name for name in names if not hasattr(values.ShapedArray, name))


def _contents(ty: HiType, value: Value) -> Sequence[Any]:
    try:
        return lowering.components_if_known(ty, value)
    except AttributeError:
        # A component is itself a traced hi value, which has no components to read.
        tracers = [x for x in jax.tree.leaves(vars(value)) if isinstance(x, values.Tracer)]
        if not tracers:
            raise
        return tracers


def claim(value_class: type, module: str, typeof: Callable[[Any], HiType]) -> None:
    """Register a value class with JAX, unless another package already has."""
    owner = value_classes.get(value_class, module)
    if owner.partition(".")[0] != module.partition(".")[0]:
        raise PluginConflictError(
            f"Both {owner} and {module} register {value_class.__qualname__} as a hi value. A class "
            "can have one type: wrap it in a class of your own, and register that."
        )
    value_classes[value_class] = module
    values.register_hitype(value_class, typeof)


@dataclasses.dataclass(frozen=True)
class _ShardsType(HiType):
    """Every shard's own value side by side, which need not make up one valid value."""

    local: Any
    components: tuple[Any, ...]

    def lo_ty(self) -> list[Any]:
        return list(self.components)

    def lower_val(self, value: Value, /) -> list[Any]:
        return list(value.components)

    def raise_val(self, *components: Value) -> Value:
        return _Shards(self.local, components)

    def shard(self, mesh: Mesh, manual_axes: Set[Hashable], check_vma: bool, spec: Spec) -> Type:
        return self.local

    def to_tangent_aval(self) -> Type:
        raise NotImplementedError(
            f"A {self.local} inside this shard_map is a residual of its derivative, and cannot be "
            "differentiated again from outside. Take the inner derivative inside the shard_map."
        )

    def __repr__(self) -> str:
        return f"shards of {self.local}"


@dataclasses.dataclass(frozen=True)
class _Shards:
    local: Any
    components: tuple[Any, ...]


values.register_hitype(
    _Shards, lambda s: _ShardsType(s.local, tuple(map(jax.typeof, s.components)))
)
