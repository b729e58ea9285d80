"""`Transformed`: a matrix that is quantized in another basis of its inputs.

With F a diagonal matrix of input scales and R a symmetric orthogonal one, it stands for
`W = F R B`, where B is a `QArray`. So `x @ W = (x F R) @ B`, and `B = R F^-1 W`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import hijax
from hijax import operations as ops
from hijax_qarray._array.qarray import QArray, QArrayTy, QuantizedTy, opened, recipe_of
from hijax_qarray._array.rescaling import cast
from hijax_qarray._codec import rerounding
from hijax_qarray._codec.axes import in_groups, replaced, ungrouped
from hijax_qarray._codec.decoding import wide_dtype

# An input's scale is `2 ** (exponent / STEPS)`.
STEPS = 16
STACK, SCALED, OTHER = "s", "i", "o"

# For each axis of the matrix that matters, where it is in some array.
Places: TypeAlias = Mapping[int, int]


@functools.cache
def hadamard(size: int) -> np.ndarray:
    """The symmetric orthogonal matrix of this size, a power of two, whose entries differ in sign."""
    if size == 1:
        return np.ones((1, 1))
    return np.kron(np.array([[1, 1], [1, -1]]) / math.sqrt(2), hadamard(size // 2))


class Frame(NamedTuple):
    """The role of each axis of a `Transformed`, the one that is rotated, and in what blocks."""

    roles: str
    axis: int
    block: int

    @property
    def stack_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, role in enumerate(self.roles) if role == STACK)

    @property
    def exponent_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, role in enumerate(self.roles) if role != OTHER)

    def static_fields(self) -> dict[str, Any]:
        """They count from the end, so stacking values changes none."""
        axis = self.axis - len(self.roles)
        return {"roles": self.roles.lstrip(STACK), "axis": axis, "block": self.block}


class Basis(NamedTuple):
    """F and R. Each method takes an array that has the matrix's axes at `places`, or in order."""

    exponents: jax.Array
    rotated: jax.Array
    frame: Frame

    def of_inputs(self, x: jax.Array, places: Places) -> jax.Array:
        """`x F R`, in at least float32."""
        return self._rotate(self._scale(x, 1, places), places)

    def into(self, w: jax.Array) -> jax.Array:
        """B from W, in at least float32."""
        places = dict(enumerate(range(w.ndim)))
        return self._rotate(self._scale(w, -1, places), places)

    def out_of(self, b: jax.Array, places: Places | None = None) -> jax.Array:
        """W from B, in at least float32."""
        places = places or dict(enumerate(range(b.ndim)))
        return self._scale(self._rotate(_widened(b), places), 1, places)

    def _scale(self, x: jax.Array, power: int, places: Places) -> jax.Array:
        x = _widened(x)
        if SCALED not in self.frame.roles:
            return x
        exponents = _aligned(self.exponents, self.frame.exponent_axes, x, places)
        return x * jnp.exp2(exponents.astype(x.dtype) * (power / STEPS))

    def _rotate(self, x: jax.Array, places: Places) -> jax.Array:
        if (block := self.frame.block) == 1:
            return x
        axis, sharding = places[self.frame.axis], jax.typeof(x).sharding
        spec = tuple(sharding.spec.partitions)
        cuts_blocks = spec[axis] is not None and sharding.shard_shape(x.shape)[axis] % block
        whole = (
            jax.reshard(x, sharding.update(spec=jax.P(*replaced(spec, axis, None))))
            if cuts_blocks
            else x
        )
        turn = ops.Dot(((axis + 1,), (0,)), precision=lax.Precision.HIGHEST)
        turned = turn(in_groups(whole, axis, block), jnp.asarray(hadamard(block), x.dtype))
        turned = ungrouped(jnp.moveaxis(turned, -1, axis + 1), axis, x.shape[axis])
        turned = jax.reshard(turned, sharding) if cuts_blocks else turned
        return jnp.where(_aligned(self.rotated, self.frame.stack_axes, x, places), turned, x)


def _widened(x: jax.Array) -> jax.Array:
    return x if x.dtype.itemsize >= 4 else x.astype(wide_dtype(x.dtype))


def _aligned(part: jax.Array, axes: Sequence[int], x: jax.Array, places: Places) -> jax.Array:
    """A component that has these axes of the matrix, shaped and sharded to broadcast against `x`."""
    own = jax.typeof(part).sharding
    if any(own.spec.partitions):
        part = jax.reshard(part, own.update(spec=jax.P()))
    long = sorted((places[axis], n) for n, axis in enumerate(axes) if part.shape[n] != 1)
    sizes = {place: part.shape[n] for place, n in long}
    part = jnp.moveaxis(part, [n for _, n in long], range(len(long)))
    return part.reshape([sizes.get(axis, 1) for axis in range(x.ndim)])


class TransformedTy(QuantizedTy):
    """The type of a `Transformed`. Its tangents are dense."""

    @functools.cached_property
    def _frame(self) -> Frame:
        ndim = self.components[0].ndim
        return Frame(self.roles.rjust(ndim, STACK), self.axis + ndim, self.block)

    @property
    def input_axes(self) -> tuple[int, ...] | None:
        frame = self._frame
        scaled = (axis for axis, role in enumerate(frame.roles) if role == SCALED)
        return tuple(sorted({frame.axis, *scaled, *(self.components[0].input_axes or ())}))

    def describe(self) -> hijax.Layout:
        base, exponents, rotated = self.components
        if not isinstance(base, QArrayTy) or base._is_flat:
            raise TypeError(
                f"The base of a Transformed must be a QArray with scales of its own rank, not {base}."
            )
        roles, axis, block = self.roles, self.axis, self.block
        if (
            set(roles) - {STACK, SCALED, OTHER}
            or not -base.ndim <= -len(roles) <= axis < 0
            or roles[axis] == STACK
        ):
            raise ValueError(
                f"roles={roles!r} and axis={axis} do not fit {base}. Give one of 's', 'i' and 'o' "
                "for each of its last axes, and a negative axis whose role is not 's'."
            )
        if block < 1 or block & (block - 1) or base.shape[axis] % block:
            raise ValueError(
                f"block={block} must be a power of two that divides axis {axis} of {base}."
            )
        frame = self._frame
        for name, part, dtype, axes in (
            ("exponents", exponents, "int8", frame.exponent_axes),
            ("rotated", rotated, "bool", frame.stack_axes),
        ):
            shape = [base.shape[axis] for axis in axes]
            if (part.dtype, list(part.shape)) != (dtype, shape):
                raise TypeError(
                    f"With roles={roles!r}, `{name}` of a transformed {base} must be {dtype}{shape}, "
                    f"but is {part.str_short()}."
                )
        followed = tuple(range(base.ndim)), frame.exponent_axes, frame.stack_axes
        return hijax.Layout(
            base.shape, base.dtype, followed, base.ndim, frozenset(frame.stack_axes)
        )

    def rearranged(self, sources: tuple[int | None, ...]) -> dict[str, Any]:
        old = self._frame
        roles = "".join(STACK if axis is None else old.roles[axis] for axis in sources)
        return Frame(roles, sources.index(old.axis), old.block).static_fields()

    def check_piece(self, axis: int, size: int) -> None:
        self.components[0].check_piece(axis, size)
        if axis == self._frame.axis and size % self.block:
            raise ValueError(
                f"Sharding axis {axis} of a transformed array into pieces of {size} would cut "
                f"through a rotation. Make each piece a multiple of {self.block}, or shard another "
                "axis."
            )

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        notes = ",scaled" * (SCALED in self.roles) + f",rotation={self.block}" * (self.block > 1)
        return f"transformed({self.components[0].str_short(short_dtypes, mesh_axis_types)}{notes})"


@hijax.hitype(type=TransformedTy)
class Transformed(hijax.HiArray):
    """A `QArray` whose inputs are scaled and rotated before they meet it. `calibrate` makes one.

    It stands for the original matrix. Under `hijax.lift`, a product transforms its other operand
    and then multiplies by `base`.

    Attributes:
        base: The matrix in the new basis.
        exponents: int8. An input is multiplied by `2 ** (exponent / 16)`.
        rotated: For each matrix of a stack, whether the inputs are then rotated.
        roles: A letter for each of the last axes: "s" for a stack of matrices, "i" for inputs that
            each have an exponent, and "o" for the others. Any earlier axes are stacks.
        axis: The axis that is rotated, counted from the end.
        block: The size of the Hadamard matrix that rotates each run of entries along it.
    """

    base: QArray = hijax.component()
    exponents: jax.Array = hijax.component()
    rotated: jax.Array = hijax.component()
    roles: str
    axis: int
    block: int

    def materialize(self) -> jax.Array:
        basis = Basis(self.exponents, self.rotated, jax.typeof(self)._frame)
        return _dense(opened(self.base), *basis)

    def apply_tangent(
        self,
        tangent: jax.Array,
        step: ArrayLike,
        *,
        key: jax.Array | None = None,
        calibration: str = "absmax",
    ) -> "Transformed":
        """`self + step * tangent`, rounded in the same basis as `QArray.apply_tangent` rounds."""
        base, basis = taken_apart(self)
        moved = base.apply_tangent(basis.into(tangent), step, key=key, calibration=calibration)
        return put_together(moved, basis)

    def reconciled(self, master: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`QArray.reconciled`, in the basis in which this matrix is rounded."""
        base, basis = taken_apart(self)
        inside, axis = basis.into(master), basis.frame.axis
        # A rotation spreads the last bits of the largest entries over all the others.
        precision = 2 * float(jnp.finfo(self.dtype).eps) + 32 * float(jnp.finfo(inside.dtype).eps)
        slack = precision * jnp.abs(opened(base).wide()).max(axis, keepdims=True, initial=0)
        found, dropped = rerounding.reconciled(inside, opened(base), recipe_of(base), slack)
        is_kept = (found == inside).all(axis, keepdims=True)
        return jnp.where(is_kept, master, basis.out_of(found)), basis.out_of(dropped)

    def __repr__(self) -> str:
        return f"Transformed({jax.typeof(self)})"


@functools.partial(jax.jit, static_argnums=3)
def _dense(base: Any, exponents: jax.Array, rotated: jax.Array, frame: Frame) -> jax.Array:
    return Basis(exponents, rotated, frame).out_of(base.wide()).astype(base.coding.dtype)


def is_transformed(x: object) -> TypeGuard[Transformed]:
    """Whether `x` is a `Transformed`, or a tracer of one."""
    return isinstance(x, Transformed) or isinstance(getattr(x, "aval", None), TransformedTy)


def _basis_of(w: Transformed) -> Basis:
    _, exponents, rotated = hijax.unpack(hijax.stop_gradient(w))
    return Basis(exponents, rotated, jax.typeof(w)._frame)


@hijax.primitive(aliases=True, name="transformed_base")
def base_of(w: Transformed) -> QArray:
    return w.base


base_of.defjvps(lambda w_dot, _, w: _basis_of(w).into(w_dot).astype(w.dtype))


@hijax.primitive(aliases=True, name="transformed")
def wrap(base: QArray, exponents: jax.Array, rotated: jax.Array, *, frame: Frame) -> Transformed:
    return Transformed(base, exponents, rotated, **frame.static_fields())


wrap.defjvps(
    lambda base_dot, w, *_, frame: _basis_of(w).out_of(base_dot).astype(w.dtype), None, None
)


def taken_apart(w: Transformed) -> tuple[QArray, Basis]:
    """B and its basis. Derivatives pass through this, and through `put_together`."""
    return base_of(w), _basis_of(w)


def put_together(base: QArray, basis: Basis) -> Transformed:
    return wrap(base, basis.exponents, basis.rotated, frame=basis.frame)


def in_basis_of(x: jax.Array, like: Transformed) -> jax.Array:
    """B from W. Where `x` is what `like` stands for, this is exactly what its base stands for.

    So `quantize_like` keeps the calibrated codes of whatever has not changed.
    """
    base, basis = taken_apart(hijax.stop_gradient(like))
    old = hijax.materialize(cast(base, dtype=wide_dtype(base.dtype)))
    exact = basis.out_of(old)
    # XLA may drop a conversion that another one undoes.
    rounded = lax.optimization_barrier(exact.astype(like.dtype)).astype(exact.dtype)
    is_same = _widened(x) == rounded
    new = basis.into(_widened(x) + lax.stop_gradient(jnp.where(is_same, exact - rounded, 0)))
    largest = jnp.abs(old).max(basis.frame.axis, keepdims=True, initial=0)
    is_noise = jnp.abs(new - old.astype(new.dtype)) <= 16 * jnp.finfo(old.dtype).eps * largest
    return jnp.where(is_noise, old.astype(new.dtype) + (new - lax.stop_gradient(new)), new)
