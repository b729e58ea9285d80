"""`shard_map`. Each hi value crosses the boundary as its components."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Set
from typing import Any, ParamSpec, Required, TypedDict, TypeVar, Unpack, overload

import jax

from hijax._jax import equations, lowering, tracing, values
from hijax._jax.auxiliary import with_aux
from hijax._jax.lowering import is_hi
from hijax._jax.values import TreeDef
from hijax._transforms.placement import per_leaf, spread_spec
from hijax._transforms.through import Boundary, compiled_once
from hijax._types import partition
from hijax._types.base import HiType
from hijax._types.derived import DerivedType
from hijax._types.parts import Parts, close_tree, open_value
from hijax._types.specs import ComponentSpec
from hijax.typing import Mesh, Spec, Tree, Type, Value

_INFER: Any = inspect.signature(jax.shard_map).parameters["in_specs"].default

P = ParamSpec("P")
R = TypeVar("R")


class _Options(TypedDict, total=False):
    out_specs: Required[object]
    in_specs: object
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh | None
    axis_names: Set[Any]
    check_vma: bool


@overload
def shard_map(f: Callable[P, R], /, **options: Unpack[_Options]) -> Callable[P, R]: ...
@overload
def shard_map(
    f: None = None, /, **options: Unpack[_Options]
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    *,
    out_specs: Tree,
    in_specs: Tree = _INFER,
    mesh: Mesh | None = None,
    axis_names: Set[Any] = frozenset(),
    check_vma: bool = True,
) -> Callable[..., Any]:
    """`jax.shard_map`, where the spec of a hi value is an `HiPspec` or a `jax.P` over its axes.

    A result's spec may need a component to be the same on every shard, as a shared scale must be.
    If that cannot be shown, it is an error even with `check_vma=False`.
    """
    options: dict[str, Any] = {"out_specs": out_specs, "in_specs": in_specs, "mesh": mesh}
    if f is None:
        return functools.partial(shard_map, **options, axis_names=axis_names, check_vma=check_vma)

    @functools.wraps(f, updated=())
    def sharded(*args: Tree) -> Tree:
        leaves, tree = jax.tree.flatten(args)
        specs = per_leaf("shard_map's in_specs", in_specs, args)
        passed = [None if spec is None else leaf for leaf, spec in zip(leaves, specs)]

        def body(*flat: Any) -> Tree:
            return f(*tree.unflatten(old if x is None else x for x, old in zip(flat, leaves)))

        call = _Call(body, specs, out_specs, mesh, frozenset(axis_names))
        run = functools.partial(call.run, check_vma)
        if tracing.is_staging():
            return run(passed)
        # JAX's eager shard_map cannot evaluate hi primitives. What the body closes over is passed
        # too, so that the program is the same for other arrays.
        staged = tracing.stage(run, jax.tree.map(values.typeof, passed))
        jaxpr, consts = staged.program
        evaluate = jax.jit(lambda consts, args: tracing.Program(jaxpr, consts)(*args))
        return staged.structure.unflatten(compiled_once(evaluate, consts, jax.tree.leaves(passed)))

    return sharded


@dataclasses.dataclass
class _Call:
    body: Callable[..., Any]
    in_specs: list[Any]
    out_specs: Tree
    given_mesh: Mesh | None
    axis_names: frozenset[Any]

    @property
    def mesh(self) -> Mesh:
        return jax.sharding.get_abstract_mesh() if self.given_mesh is None else self.given_mesh

    def run(self, check_vma: bool, leaves: list[Any]) -> Tree:
        if check_vma and not self.mesh.empty and not self._all_record_varying_axes(leaves):
            # No derivative can pass through such a type while varying axes are tracked. So track
            # them once, for the checks, and then leave them out. That changes no result, unless
            # the body takes a gradient itself, which is summed over shards only if they are tracked.
            checked = tracing.trace(lambda: jax.tree.leaves(self._run(True, leaves)), ())
            check_vma = equations.has_backward_pass(checked)
        return self._run(check_vma, leaves)

    def _run(self, check_vma: bool, leaves: list[Any]) -> Tree:
        boundary = Boundary()
        pairs = [self._enter(x, s, boundary, check_vma) for x, s in zip(leaves, self.in_specs)]
        late_specs: list[Any] = []  # JAX reads out_specs only after the body has run.
        plain = [spec for spec in jax.tree.leaves(self.out_specs) if isinstance(spec, jax.P)]

        def inner(*parts: Tree) -> tuple[Tree, tuple[TreeDef, list[Type], list[Spec]]]:
            result = close_tree(boundary.run(self.body, *parts, saves_arrays=True))
            outputs, tree = jax.tree.flatten(result)
            specs = per_leaf("shard_map's out_specs", self.out_specs, result)
            types = [values.typeof(out) if is_hi(out) else None for out in outputs]
            for index, (ty, spec) in enumerate(zip(types, specs)):
                if ty is None:
                    late_specs.append(spec)
                    continue
                if check_vma and isinstance(ty, DerivedType):
                    partition.check_replication(ty, ty.partition_spec(spec), True)  # type: ignore[arg-type]
                outputs[index] = open_value(outputs[index], boundary.carry)
                late_specs.append(_specs_like(outputs[index], ty, spec))
            return (outputs, [() for _ in plain]), (tree, types, specs)

        def on_shards(f: Callable[..., Tree]) -> Tree:
            infer = all(spec is _INFER for spec in self.in_specs) and bool(leaves)
            return jax.shard_map(
                f,
                mesh=self.given_mesh,
                in_specs=_INFER if infer else tuple(spec for _, spec in pairs),
                out_specs=(late_specs, plain),
                axis_names=self.axis_names,
                check_vma=check_vma,
            )(*(value for value, _ in pairs))

        (outputs, _), (tree, types, specs) = with_aux(on_shards, inner)
        for index, (ty, spec) in enumerate(zip(types, specs)):
            if ty is not None:
                whole = self._whole_type(ty, spec, check_vma, leaves)
                outputs[index] = dataclasses.replace(outputs[index], type=whole).close()
        return tree.unflatten(outputs)

    def _all_record_varying_axes(self, leaves: list[Any]) -> bool:
        types = map(values.typeof, filter(is_hi, leaves))
        return all(lowering.records_varying_axes(ty, self.mesh) for ty in types)

    def _enter(
        self, value: Value, spec: Spec, boundary: Boundary, check_vma: bool
    ) -> tuple[Any, Any]:
        if not is_hi(value):
            return value, spec
        ty, opened = values.typeof(value), open_value(value, boundary.carry)
        if spec is _INFER:
            return opened, spec
        if self.mesh.empty:
            raise ValueError("shard_map needs a mesh. Pass `mesh=`, or call it under jax.set_mesh.")
        manual = self.axis_names or frozenset(self.mesh.axis_names)
        owner, full = _method_owner(ty, "shard", spec)
        local = owner.shard(ty, self.mesh, manual, check_vma, full)
        opened = dataclasses.replace(opened, type=local)
        return opened, _specs_like(opened, ty, spec)

    def _whole_type(self, local: Type, spec: Spec, check_vma: bool, leaves: list[Any]) -> Type:
        owner, full = _method_owner(local, "unshard", spec)
        try:
            return owner.unshard(local, self.mesh, check_vma, full)
        except partition.ShardsMayDisagreeError as error:
            if check_vma or not self._passes_checks(leaves):
                raise error from None
            return local

    def _passes_checks(self, leaves: list[Any]) -> bool:
        """Whether tracing again with `check_vma` proves that the shards of the results agree."""
        if not self._all_record_varying_axes(leaves):
            return False
        try:
            tracing.trace(lambda: jax.tree.leaves(self._run(True, leaves)), ())
        except (TypeError, ValueError):
            return False
        return True


def _method_owner(ty: Type, method: str, spec: Spec) -> tuple[Any, Any]:
    """The class whose `shard` or `unshard` applies, and the spec to give it.

    A hand-written method expects its author's own kind of spec, so any other goes to `HiType`.
    """
    full = ty.partition_spec(spec)
    if isinstance(ty, DerivedType) or not isinstance(full, ComponentSpec):
        return type(ty), full
    is_own = isinstance(spec, values.HiPspec) and not isinstance(spec, ComponentSpec)
    if is_own and getattr(type(ty), method) is not getattr(HiType, method):
        return type(ty), spec
    return HiType, full


def _specs_like(opened: Parts, ty: Type, spec: Spec) -> Parts:
    return opened.holding(spread_spec(ty, spec, bool(opened.carriers)))
