"""`jax.export`, for functions whose arguments and results are hi values."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Sequence

import jax

from hijax._jax import lowering, values
from hijax._jit.arguments import Arguments
from hijax._jit.jitted import choices_of, jit
from hijax._storage import contents, encoding
from hijax._storage.named import NamedTypes
from hijax._trees.arrays import from_arrays, to_arrays
from hijax._types.parts import Kind, Parts
from hijax.typing import Tree, Type

__all__ = ["Exported", "deserialize", "export"]


@dataclasses.dataclass(frozen=True)
class Exported:
    """An exported function of hi values.

    Attributes:
        of_arrays: JAX's own `Exported`, which takes and gives `hijax.to_arrays` of each tree.
    """

    of_arrays: jax.export.Exported

    def call(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        """Run the function. A hi value of another kind than it was exported for is an error."""
        tree = self.of_arrays.in_tree
        declared, given = tree.unflatten(self.of_arrays.in_avals), to_arrays((args, kwargs))
        nodes, structure = jax.tree.flatten(given, _is_node)
        if structure == jax.tree.structure(declared, _is_node):
            given = structure.unflatten(
                map(_relabelled, nodes, jax.tree.leaves(declared, _is_node))
            )
        args, kwargs = given
        return from_arrays(self.of_arrays.call(*args, **kwargs))

    def serialize(self) -> bytearray:
        """The bytes for `deserialize`. A plugin must name each hi type, as for `hijax.save`."""
        return self.of_arrays.serialize()


def export(
    fun_jit: Callable[..., Tree],
    *,
    platforms: Sequence[str] | None = None,
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck] = (),
) -> Callable[..., Exported]:
    """`jax.export.export`. The function need not be jitted, and a hi argument may be its type.

    As there, the exported function does not take the static arguments again.
    """
    choices = choices_of(fun_jit)

    def for_arguments(*args: Tree, **kwargs: Tree) -> Exported:
        static, args, kwargs = choices.take_static(args, kwargs)
        call = Arguments(jax.tree.structure((args, kwargs)), static)

        @jit
        def on_leaves(*leaves: Tree) -> Tree:
            args, kwargs = call.filled(leaves)
            return fun_jit(*args, **kwargs)

        def of_arrays(*args: Tree, **kwargs: Tree) -> Tree:
            return to_arrays(on_leaves(*jax.tree.leaves(from_arrays((args, kwargs)))))

        of_arrays.__name__ = getattr(fun_jit, "__name__", "function")
        exporter = jax.export.export(
            jax.jit(of_arrays), platforms=platforms, disabled_checks=disabled_checks
        )
        args, kwargs = to_arrays((call.without_static(args), kwargs))
        return Exported(exporter(*args, **kwargs))

    return for_arguments


def deserialize(ser: bytearray) -> Exported:
    """`jax.export.deserialize`. The plugins of the function's hi types must be installed."""
    return Exported(jax.export.deserialize(ser))


def _is_node(x: object) -> bool:
    return isinstance(x, Parts)


def _relabelled(given: Tree, declared: Tree) -> Tree:
    """`given` under the declared type, if that differs only in its sizes, which JAX checks."""
    if not _is_node(given) or not _is_node(declared):
        return given
    if type(given.type) is type(declared.type) and len(given.components) == len(
        declared.components
    ):
        with contextlib.suppress(TypeError, ValueError):
            if lowering.same_type(given.type, lowering.retype(declared.type, given.type.lo_ty())):
                return Parts(given.components, declared.type)
    raise TypeError(
        f"This function was exported for a {lowering.spelled_out(declared.type)}, but got a "
        f"{lowering.spelled_out(given.type)}. Export it again for that type."
    )


def _without_symbols(ty: Type) -> Type:
    """A stored kind needs a whole type, although its sizes mean nothing."""
    fixed = lambda aval: tuple(1 if jax.export.is_symbolic_dim(n) else n for n in aval.shape)
    return lowering.retype(ty, [values.ShapedArray(fixed(a), a.dtype) for a in ty.lo_ty()])


def _write_kind(kind: Kind) -> bytes:
    ty = _without_symbols(kind.ty)
    return json.dumps(encoding.hi_type(ty, ty.lo_ty(), NamedTypes(), ())).encode()


def _read_kind(data: bytes) -> Kind:
    return Kind(NamedTypes().rebuild(contents.read_type(json.loads(data)), "an exported value"))


jax.export.register_pytree_node_serialization(
    Parts,
    serialized_name="hijax.Arrays",
    serialize_auxdata=_write_kind,
    deserialize_auxdata=_read_kind,
)
