"""A product on a mesh whose shardings the compiler chooses.

The compiler cannot split a kernel or a loop over pieces. Left to itself it splits one dot, and each
device builds its part of the dense weight. So it is told how the product's axes belong together,
and once it has chosen their shardings, each device runs the ordinary product on its own shards.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)

import hijax
from hijax.operations import Dot
from hijax.typing import Type
from hijax_qarray._array.qarray import QArrayTy, closed, opened
from hijax_qarray._codec import pieces
from hijax_qarray._codec.decoding import Coded, Part
from hijax_qarray._products import activations, blocked, gradients
from hijax_qarray._products.accelerated import Axes
from hijax_qarray._products.dot import dot_q, local, names
from hijax_qarray._products.forms import Product

# For each axis of an array, the label of the product's axis that it follows, if any.
Followed = tuple[int | None, ...]


def find(types: Sequence[Type], dot: Dot, result: Type, platform: str) -> Callable[..., Any] | None:
    """This way to compute the product, if it is on such a mesh and no shard would be dense."""
    meshes = [jax.sharding.get_abstract_mesh(), *(ty.sharding.mesh for ty in types)]
    meshes = [mesh for mesh in meshes if not mesh.empty]
    is_automatic = meshes and all(mesh.are_all_axes_auto and mesh.size > 1 for mesh in meshes)
    quantized = [isinstance(ty, QArrayTy) for ty in types]
    if not is_automatic or all(quantized) or not result.size or not all(ty.size for ty in types):
        return None
    if gradients.is_narrow(types[quantized.index(True)]._coding):
        return None
    if not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        return None
    dot = local(dot, result)
    if platform != "cpu" and not (platform == "cuda" and _is_fused_on_gpu(tuple(types), dot)):
        return None
    side = quantized.index(True)
    return lambda *operands: _multiply(operands[1 - side], opened(operands[side]), dot, side)


def _without_mesh() -> Any:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def _is_fused_on_gpu(types: tuple[Type, ...], dot: Dot) -> bool:
    """Whether this process has a GPU on which the same product builds no dense weight."""
    if jax.default_backend() != "gpu":
        return False
    fused: list[bool] = []

    def run(*arrays: list[jax.Array]) -> None:
        operands = [ty.raise_val(*own) for ty, own in zip(types, arrays)]
        fused.extend(step.fused for step in hijax.explanation(dot, *operands))

    with _without_mesh():
        parts = [[jax.ShapeDtypeStruct(a.shape, a.dtype) for a in ty.lo_ty()] for ty in types]
        jax.eval_shape(run, *parts)
    return all(fused)


def _followed(q: Coded, labels: Sequence[int]) -> list[Followed]:
    """That for each array of `q`, whose own axes have these labels."""
    own = [labels[axis] for axis in q.coding.scale_axes]
    found: list[Followed] = [tuple(labels)]
    for part in q.affine_parts:
        if isinstance(part, Coded):
            found += _followed(part, own)
        else:
            found.append((*own, *[None] * (part.ndim - len(own))))
    return found


def _as_shard(q: Coded, parts: Sequence[int]) -> Coded:
    """`q`, whose arrays are one of this many parts along each axis, with a coding that says so."""
    own = [parts[axis] for axis in q.coding.scale_axes]
    shard: Callable[[Part], Part] = lambda x: _as_shard(x, own) if isinstance(x, Coded) else x
    shape = tuple(size // count for size, count in zip(q.coding.shape, parts))
    return Coded(q.stored, q.map_parts(shard), q.coding._replace(shape=shape))


def _rule(
    arrays: Sequence[Any],
    followed: Sequence[Followed],
    units: Mapping[int, int],
    summed: Sequence[int],
) -> SdyShardingRule:
    """The last array is the result. An axis is a count of `units`, and the rest of it stays whole."""
    whole: list[str] = []
    sizes = {f"u{label}": count for label, count in units.items()}

    def factor(label: int | None, size: int) -> str | CompoundFactor:
        count = 1 if label is None else units[label]
        if count == size and label is not None:
            sizes.pop(f"u{label}", None)  # Shardy infers it, and refuses to be told.
            return f"u{label}"
        whole.append(name := f"w{len(whole)}")
        if count == 1:
            return name
        sizes[name] = size // count
        return CompoundFactor(f"u{label}", name)

    *operands, result = (
        ArrayMapping(*map(factor, own, x.shape)) for x, own in zip(arrays, followed)
    )
    return SdyShardingRule(
        tuple(operands),
        (result,),
        reduction_factors=tuple(f"u{label}" for label in summed if units[label] > 1),
        need_replication_factors=tuple(whole),
        **{name: size for name, size in sizes.items() if size > 1},  # type: ignore[arg-type]
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _multiply(x: jax.Array, q: Coded, dot: Dot, side: int) -> jax.Array:
    q = q.with_plain_scales() if q.is_flat else q
    product = Product(jax.ShapeDtypeStruct(x.shape, x.dtype), q.coding, dot, side)
    axes, summed, (leaves, tree) = Axes.of(product), product.contracted, jax.tree.flatten(q)
    followed = [axes.x, *_followed(q, axes.weight), axes.out]
    units = dict(zip(axes.x, x.shape))
    for axis, size in enumerate(q.coding.shape):
        # A shard must end where a group, a byte and a block of rounded activations do.
        block = activations.BLOCK if q.coding.activations and axis in summed else 1
        unit = math.lcm(pieces.unit(q, axis), block)
        units[axis] = 1 if size % unit else size // unit

    def on_one_device(x: jax.Array, q: Coded) -> jax.Array:
        return dot_q(x, closed(q), dot=dot) if side else dot_q(closed(q), x, dot=dot)

    @custom_partitioning
    def multiply(x: jax.Array, *leaves: jax.Array) -> jax.Array:
        return blocked.with_floats(x, tree.unflatten(leaves), dot, side, ())

    def partition(mesh: jax.sharding.Mesh, operands: Sequence[Any], result: Any) -> Any:
        # The result's axes are sharded as the compiler wants. A sum is too, if that moves no codes.
        wanted = [
            *zip(axes.out, result.sharding.spec),
            *zip(axes.weight, operands[1].sharding.spec),
        ]
        chosen: dict[int | None, tuple[str, ...]] = {}
        for n, (label, entry) in enumerate(wanted):
            is_free = not set(names(entry)) & {name for own in chosen.values() for name in own}
            fits = units[label] % math.prod(mesh.shape[name] for name in names(entry)) == 0
            if is_free and fits and (n < len(axes.out) or label in summed):
                chosen[label] = names(entry)
        parts = [math.prod(mesh.shape[n] for n in chosen.get(axis, ())) for axis in axes.weight]
        across = tuple(name for label in summed for name in chosen.get(label, ()))

        def on_shards(x: jax.Array, *leaves: jax.Array) -> jax.Array:
            with _without_mesh():
                # This expands the primitive, which JAX 0.10 would not do here.
                part = hijax.decode_late(on_one_device, x, _as_shard(tree.unflatten(leaves), parts))
            return lax.psum(part, across) if across else part

        specs = [jax.P(*(chosen.get(label) or None for label in own)) for own in followed]
        *shardings, out = (jax.NamedSharding(mesh, spec) for spec in specs)
        return mesh, on_shards, out, tuple(shardings)

    sizes = dict(zip(axes.x, x.shape)) | dict(enumerate(q.coding.shape))
    out = jax.ShapeDtypeStruct([sizes[label] for label in axes.out], dot.dtype)
    multiply.def_partition(
        partition, sharding_rule=_rule([x, *leaves, out], followed, units, summed)
    )
    return multiply(x, *leaves)
