"""`QArray`, its type, and its specs."""

import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import hijax
from hijax.typing import Spec, Type, Value
from hijax_qarray._array.pair import Pair, PairTy
from hijax_qarray._codec import encoding, formats, packing, rerounding, saturation
from hijax_qarray._codec.decoding import Coded, Coding, Part
from hijax_qarray._codec.recipes import Recipe, Storage, check_piece, is_allowed

# The static fields that version 0.1.0 lacks. A file names them only if it needs them.
_OPTIONAL = {
    "inputs": None,
    "additive": False,
    "table": None,
    "round_writes": False,
    "activations": None,
    "saturates": False,
    "gradients": None,
}

# The formats to which a weight's products can round their input and their cotangent.
_ROUNDINGS = {
    "activations": ("int8", "fp8_e4m3", "mxfp8"),
    "gradients": ("int8", "fp8_e5m2", "fp8_e4m3", "mxfp8"),
}


def static_fields(coding: Coding) -> dict[str, Any]:
    """A `QArray`'s static fields. Axes count from the end, so stacking values changes none."""
    packed, count = coding.packed_axis, packing.codes_per_pack(coding.grid.bits)
    unused = 0 if packed is None else -coding.shape[packed] % count
    return {
        "format_name": coding.format,
        "dtype": coding.dtype,
        "symmetric": coding.symmetric,
        "trailing_blocks": tuple(itertools.dropwhile(lambda block: block == 1, coding.blocks)),
        "packed_axis": None if packed is None else packed - len(coding.shape),
        "padded": bool(unused) if unused < 2 else unused,
        "inputs": coding.inputs,
        "additive": coding.additive,
        "table": coding.table,
        "round_writes": coding.round_writes,
        "activations": coding.activations,
        "saturates": coding.saturates,
        "gradients": coding.gradients,
    }


class QuantizedTy(hijax.DerivedType):
    """What the types of this package's matrices have in common."""

    @property
    def input_axes(self) -> tuple[int, ...] | None:
        """The axes that a product is meant to sum over, or None if the scales do not tell."""
        raise NotImplementedError


class QArrayTy(QuantizedTy):
    """The type of a `QArray`, such as `q8[2,3]`. Its tangents are dense.

    `QArrayTy(shape, sharding)` is the type that `quantize` gives a float32 array by default.
    """

    def __new__(cls, shape: Sequence[int], sharding: Any = None) -> "QArrayTy":
        codes = hijax.ShapedArray(tuple(shape), jnp.dtype(jnp.int8), sharding=sharding)
        rows = codes.sharding.update(spec=jax.P(*codes.sharding.spec[:-1]))
        scale = hijax.ShapedArray(codes.shape[:-1], jnp.dtype(jnp.float32), sharding=rows)
        coding = Coding("int8", codes.shape, (1,) * scale.ndim + (None,), None, True, scale.dtype)
        return cls.of(codes, scale, **static_fields(coding))

    @classmethod
    def of(cls, *components: Type, **static: Any) -> Self:
        return super().of(*components, **_OPTIONAL | static)

    def to_json(self) -> Any:
        data = super().to_json()
        for name, default in _OPTIONAL.items():
            if self.static[name] == default:
                del data["static"][name]
        return data

    def upgraded(self, *components: jax.Array) -> "QArrayTy":
        """The type that these components need, if a release before 0.2 stored them."""
        q = opened(self.raise_val(*components))
        coding, is_plain = q.coding, not isinstance(q.affine, Coded | tuple)
        if coding.format not in saturation.FORMATS or coding.additive or not is_plain:
            return self
        if not _may_overflow(q) or not _would_saturate(q):
            return self
        return self.of(*self.components, **self.static | {"saturates": True})

    @property
    def bits(self) -> int:
        """The width of a code."""
        return formats.lookup(self.format_name, self.table).grid.bits

    @property
    def blocks(self) -> tuple[int | None, ...]:
        """For each axis, how many consecutive entries share a scale, or None if all do."""
        return self._coding.blocks

    @property
    def input_axes(self) -> tuple[int, ...] | None:
        if self.inputs:
            return tuple(self.ndim + axis for axis in self.inputs)
        shared = tuple(axis for axis, block in enumerate(self.blocks) if block != 1)
        # Blocks that span the last two axes, as one scale for a matrix does, suit either side.
        return None if len(shared) > 1 and shared[-1] == self.ndim - 1 else shared or None

    @functools.cached_property
    def _coding(self) -> Coding:
        shape, packed = list(self.components[0].shape), self.packed_axis
        blocks = (1,) * (len(shape) - len(self.trailing_blocks)) + self.trailing_blocks
        if packed is not None:
            shape[packed] = shape[packed] * 8 // self.bits - self.padded
            packed += len(shape)
        fields = self.symmetric, self.static["dtype"], self.additive, self.table, self.round_writes
        coding = Coding(self.format_name, tuple(shape), blocks, packed, *fields, self.activations)
        return coding._replace(
            inputs=self.inputs, saturates=self.saturates, gradients=self.gradients
        )

    @functools.cached_property
    def _recipe(self) -> Recipe:
        def storage(aval: Type) -> Storage:
            return aval._recipe if isinstance(aval, QArrayTy) else aval.dtype

        affine = self.components[1]
        scale, shift = affine.components if isinstance(affine, PairTy) else (affine, affine)
        return Recipe(self._coding, storage(scale), None if self.symmetric else storage(shift))

    @property
    def _is_flat(self) -> bool:
        affine = self.components[1]
        return isinstance(affine, QArrayTy) and affine.shape != self._coding.scale_shape

    def describe(self) -> hijax.Layout:
        self._check_static()
        self._check_components()
        coding, ndim = self._coding, self.components[0].ndim
        if self._is_flat:
            movable = self.components[1].ndim - 1
            followed = (*range(movable), None)
        else:
            movable, followed = ndim, coding.scale_axes + (None,) * (not self.symmetric)
        stacked = frozenset(filter(self.is_batch_axis, range(ndim)))
        axes = tuple(range(ndim)), followed
        return hijax.Layout(coding.shape, coding.dtype, axes, movable, stacked)

    def is_batch_axis(self, axis: int) -> bool:
        coding, affine = self._coding, self.components[1]
        if coding.blocks[axis] != 1 or axis == coding.packed_axis:
            return False
        own = coding.scale_axes.index(axis)
        if self._is_flat and own >= affine.ndim - 1:
            return False
        return not isinstance(affine, hijax.DerivedType) or affine.is_batch_axis(own)

    def _check_static(self) -> None:
        codes, blocks, packed = self.components[0], self.trailing_blocks, self.packed_axis
        bits, padded = self.bits, self.padded
        if not jnp.issubdtype(self.static["dtype"], jnp.floating):
            raise TypeError(f"A QArray stands for floats, not for {self.static['dtype']}.")
        if len(blocks) > codes.ndim or not all(
            b is None or (type(b) is int and b > 0) for b in blocks
        ):
            raise ValueError(f"The blocks {blocks} do not fit codes of shape {codes.shape}.")
        if bits == 8:
            fits = packed is None and not padded
        else:
            fits = (
                type(packed) is int
                and -codes.ndim <= packed < 0
                and codes.shape[packed] % packing.bytes_per_pack(bits) == 0
                and padded in range(packing.codes_per_pack(bits) if codes.shape[packed] else 1)
            )
        if not fits:
            raise ValueError(
                f"{self.format_name} codes of shape {codes.shape} cannot have packed_axis={packed} and "
                f"padded={padded}. `from_codes` packs codes for you."
            )
        check_roundings(activations=self.activations, gradients=self.gradients)
        if not all(type(axis) is int and -codes.ndim <= axis < 0 for axis in self.inputs or ()):
            raise ValueError(f"The inputs {self.inputs} do not fit codes of shape {codes.shape}.")
        if self.additive and self.symmetric:
            raise ValueError("A symmetric QArray has no offsets.")
        definition = self._coding.definition
        if (size := definition.group_size) and not (
            self.symmetric and [b for b in blocks if b != 1] == [size]
        ):
            raise ValueError(
                f"{self.format_name} has groups of {size} along one axis, and no zero points or "
                f"offsets. For other choices use {definition.plain}."
            )

    def _check_components(self) -> None:
        (codes, affine), coding = self.components, self._coding
        owner = f"a {self.format_name} QArray of shape {coding.shape} with blocks {coding.blocks}"
        if codes.dtype != coding.grid.storage:
            raise TypeError(
                f"The codes of {owner} must be {coding.grid.storage}{list(codes.shape)}, but are "
                f"{codes.str_short()}."
            )
        shape = coding.scale_shape + (() if self.symmetric else (2,))
        stack = affine.ndim - 1
        flat = (*shape[:stack], math.prod(shape[stack:]))
        may_be_flat = isinstance(affine, QArrayTy) and set(coding.blocks[:stack]) <= {1}
        kinds = hijax.ShapedArray, QArrayTy if self.symmetric else PairTy
        fits = isinstance(affine, kinds) and affine.shape in (shape, may_be_flat and flat)
        if not fits or not is_allowed(self._recipe):
            usual = {None: coding.wide.name, "e8m0": "uint8"}.get(coding.definition.scales)
            wanted = usual or f"q{coding.definition.scales}"
            found = affine.components if isinstance(affine, PairTy) else [affine]
            others = "" if coding.definition.scales else " (or 16-bit floats, or a QArray)"
            raise TypeError(
                f"The scales of {owner} must be {wanted}{list(shape)}{others}, but are "
                f"{' and '.join(aval.str_short() for aval in found)}."
            )

    def rearranged(self, sources: tuple[int | None, ...]) -> dict[str, Any]:
        old = self._coding
        new = old._replace(
            shape=tuple(1 if axis is None else old.shape[axis] for axis in sources),
            blocks=tuple(1 if axis is None else old.blocks[axis] for axis in sources),
            packed_axis=None if old.packed_axis is None else sources.index(old.packed_axis),
        )
        inputs = [len(old.shape) + axis for axis in old.inputs or ()]
        kept = tuple(n - len(sources) for n, axis in enumerate(sources) if axis in inputs)
        return static_fields(new._replace(inputs=kept or None))

    def check_piece(self, axis: int, size: int) -> None:
        check_piece(self._recipe, axis, size)

    def _holds(self, block: "QArrayTy") -> bool:
        """Whether an array of type `block` can stand where one of this type is, bit for bit."""
        coding, *storage = block._recipe
        own = {"round_writes": self.round_writes, "inputs": self.inputs}
        return (coding._replace(**own), *storage) == self._recipe

    def written(self, update: Value) -> "QArray":
        if self.round_writes and not (is_quantized(update) and self._holds(jax.typeof(update))):
            dense = jnp.asarray(hijax.materialize(update), self.dtype)
            return closed(encoding.encode(dense, None, self._recipe, "absmax"))
        if is_quantized(update):
            if not self._holds(jax.typeof(update)):
                return super().written(update)
            return closed(dataclasses.replace(opened(update), coding=self._coding))
        raise TypeError(
            f"Cannot write a {jax.typeof(update).str_short()} in place of a {self}, which would "
            "round it. Quantize it first, or make the array with quantize(..., round_writes=True)."
        )

    def type_name(self) -> str:
        if self.table is not None:
            return f"qtable{self.bits}"
        return "q8" if self.format_name == "int8" else f"q{self.format_name}"

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        coding, scale, shift = self._recipe
        notes = [] if self.dtype == jnp.float32 else [self.dtype.name]
        if any(block not in (1, None) for block in self.blocks):
            notes.append("groups=" + "x".join(str(block or "all") for block in self.blocks))
        elif self.ndim and self.trailing_blocks != (None,):
            axes = [n for n, block in enumerate(self.blocks) if block is None]
            notes.append(f"axis={axes[0] if len(axes) == 1 else axes}".replace(" ", ""))
        shared = [n for n, block in enumerate(self.blocks) if block != 1]
        if coding.packed_axis not in (None, max(shared, default=self.ndim - 1)):
            notes.append(f"packed_axis={coding.packed_axis}")
        if self.inputs:
            notes.append(f"inputs={list(self.input_axes or ())}".replace(" ", ""))
        if self.table is not None:
            notes.append(f"table={zlib.crc32(repr(self.table).encode()):08x}")
        affine = self.components[1]
        scales, shifts = affine.components if isinstance(affine, PairTy) else (affine, affine)
        is_usual = isinstance(scale, Recipe) and set(scale.coding.blocks) == {None}
        if scale != coding.wide and not (
            coding.definition.scales and (is_usual or scale == jnp.uint8)
        ):
            notes.append(f"scales={_name(scales)}")
        if shift is not None:
            own = "" if shift == scale else f"={_name(shifts)}"
            notes.append(("offsets" if self.additive else "asymmetric") + own)
        if self.round_writes:
            notes.append("round_writes")
        if self.saturates:
            notes.append("saturates")
        notes += [f"{name}={self.static[name]}" for name in _ROUNDINGS if self.static[name]]
        suffix = "{" + ",".join(notes) + "}" if notes else ""
        return super().str_short(short_dtypes, mesh_axis_types) + suffix


def check_roundings(**given: str | None) -> None:
    """Raise unless products can round their `activations` or `gradients` to these formats."""
    for name, format in given.items():
        if format is not None and not (isinstance(format, str) and format in _ROUNDINGS[name]):
            choices = ", ".join(f'"{choice}"' for choice in _ROUNDINGS[name])
            raise ValueError(f"{name} must be {choices} or None, not {format!r}.")


def _name(stored: QArrayTy | hijax.ShapedArray) -> str:
    return stored.str_short() if isinstance(stored, QArrayTy) else stored.dtype.name


@hijax.hitype(type=QArrayTy)
class QArray(hijax.HiArray):
    """An array of low-precision codes, in which each block shares a scale. `quantize` makes one.

    An entry is `(code - zero_point) * scale`, or `code * scale + offset`. `QArray(qvalue, scale)`
    wraps int8 codes that have one scale per row, and the other arguments describe packed codes that
    were quantized in other ways. `from_codes` takes unpacked codes, and every kind of scale.

    The finer points of its rules under `hijax.lift`:

    - `astype` and multiplying by a scalar keep the codes. An entry that overflows is infinite, as
      in the dense array. If that result is scaled or widened again, the entry's whole group stops
      being finite. Scaling makes 16-bit and quantized scales float32, and so turns mxfp4 and nvfp4
      into fp4.
    - `w * vector` in float16, or across devices, has a rule only along an axis where each entry has
      its own scale.
    - `ragged_dot` decodes only the experts that get rows. A convolution decodes its kernel in up to
      16 pieces along its input or output axis, so one of those must be divisible between groups. A
      product decodes a weight of up to 4,096 entries in one piece.
    - Where a split or a join falls inside a group, the groups are divided and their scales
      repeated, provided that at least 8 entries still share each. Scales that were quantized or
      powers of two then become float32.
    - With an explicit sharding, only dots, scalings, reshapes and operations on unsharded batch
      axes have rules.
    - A write never quantizes its neighbours again. So if groups run along the axis that is written,
      it must cover whole groups from a constant position. A write that cannot keep the type, as
      along a sharded axis, raises `hijax.MaterializationError`. A block that is quantized like the
      array needs no `round_writes`.

    `format_name` is not called `format` because JAX reserves that for an array's layout.

    Attributes:
        qvalue: The codes. Those under 8 bits are a stream of bits in uint8, the first code in the
            low bits, and those of floats are their bit patterns.
        affine: The scales, as they are stored. If there are zero points or offsets, a last axis
            holds each scale and then its zero point or offset.
        format_name: The name of the number format.
        dtype: The dtype of the array that this stands for.
        symmetric: Whether there are neither zero points nor offsets.
        trailing_blocks: `blocks`, without its leading ones.
        packed_axis: Under 8 bits, the axis along which codes are packed, counted from the end.
        padded: How many unused codes end that axis, so that it has whole bytes.
        inputs: The axes that products sum over, counted from the end, if the blocks do not tell.
        additive: Whether there are offsets.
        table: The levels of the format "table".
        round_writes: Whether dense values that are written into it are quantized.
        activations: The format to which a product with it rounds a dense operand, if any.
        saturates: Whether it comes from an old file, and has codes that are clipped to the dtype.
        gradients: The format to which the backward products round the cotangent, if any.
    """

    qvalue: jax.Array = hijax.component()
    affine: jax.Array = hijax.component()
    format_name: str
    dtype: Any
    symmetric: bool
    trailing_blocks: tuple[int | None, ...]
    packed_axis: int | None
    padded: int
    inputs: tuple[int, ...] | None = None
    additive: bool = False
    table: tuple[float, ...] | None = None
    round_writes: bool = False
    activations: str | None = None
    saturates: bool = False
    gradients: str | None = None

    def __init__(
        self,
        qvalue: Any,
        scale: Any,
        zero_point: Any = None,
        *,
        format: str = "int8",
        blocks: Sequence[int | None] = (None,),
        dtype: DTypeLike = jnp.float32,
        packed_axis: int | None = None,
        padded: int = False,
    ) -> None:
        if zero_point is not None:
            scale = jnp.stack([scale, jnp.asarray(zero_point, jnp.result_type(scale))], axis=-1)
        if packed_axis is not None and packed_axis >= 0:
            packed_axis -= jnp.ndim(qvalue)
        self.__dict__.update(
            _OPTIONAL,
            qvalue=qvalue,
            affine=scale,
            format_name=format,
            dtype=jnp.dtype(dtype),
            symmetric=zero_point is None,
            trailing_blocks=tuple(itertools.dropwhile(lambda block: block == 1, blocks)),
            packed_axis=packed_axis,
            padded=bool(padded) if padded in (0, 1) else padded,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_OPTIONAL | state)
        if "saturates" not in state and isinstance(self.qvalue, jax.Array | np.ndarray):
            old = object.__new__(QArray)
            old.__dict__.update(self.__dict__)
            ty = jax.typeof(old)
            self.__dict__["saturates"] = ty.upgraded(*ty.lower_val(old)).saturates

    @property
    def bits(self) -> int:
        """The width of a code."""
        return jax.typeof(self).bits

    @property
    def blocks(self) -> tuple[int | None, ...]:
        """For each axis, how many consecutive entries share a scale, or None if all do."""
        return jax.typeof(self).blocks

    @property
    def scale(self) -> jax.Array:
        """One scale per block. An axis along which all entries share a scale is dropped."""
        return _as_floats(opened(self), 0)

    @property
    def zero_point(self) -> jax.Array | None:
        """The code that stands for zero in each block, or None if there are no zero points."""
        return None if self.symmetric or self.additive else _as_floats(opened(self), 1)

    @property
    def offset(self) -> jax.Array | None:
        """What is added to each block, or None if there are no offsets."""
        return _as_floats(opened(self), 1) if self.additive else None

    @property
    def levels(self) -> tuple[float, ...] | None:
        """For a format whose codes index a table, as nf4's do, that table."""
        return getattr(coding_of(self).grid, "levels", None)

    def materialize(self) -> jax.Array:
        return _dense(opened(self))

    def apply_tangent(
        self,
        tangent: jax.Array,
        step: ArrayLike,
        *,
        key: jax.Array | None = None,
        calibration: str = "absmax",
    ) -> "QArray":
        """`self + step * tangent`, summed in at least float32 and rounded as by `quantize_like`.

        A move of less than half a quantization step is lost, unless `key` rounds it at random.
        `QuantizedOptimizer` keeps such moves.
        """
        coding = coding_of(self)
        encoding.check_calibration(calibration, coding, is_random=key is not None)
        change = jnp.asarray(step, coding.wide) * jnp.asarray(tangent, coding.wide)
        return moved(self, change, encoding.noise_for(key, change, coding), calibration=calibration)

    def reconciled(self, master: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An optimizer's master copy, and how far it lies from this array's unrounded values.

        Each group that is no rounding of `master`, because it was edited, replaces its part of it.
        """
        return rerounding.reconciled(master, opened(self), recipe_of(self))

    def __repr__(self) -> str:
        return f"QArray({jax.typeof(self)}, blocks={self.blocks})"


@hijax.primitive(
    like=lambda q, change, noise, *, calibration: q + change.astype(q.dtype), name="step_q"
)
def moved(q: QArray, change: jax.Array, noise: jax.Array | None, *, calibration: str) -> QArray:
    return closed(rerounding.moved(opened(q), change, noise, recipe_of(q), calibration))


@jax.jit
def _may_overflow(q: Coded) -> jax.Array:
    return saturation.may_overflow(*q.numbers(), q.coding.grid, q.coding.dtype)


@jax.jit
def _would_saturate(q: Coded) -> jax.Array:
    return q.would_saturate().any()


_dense, _numbers = jax.jit(Coded.dense), jax.jit(Coded.numbers)


def _as_floats(q: Coded, index: int) -> jax.Array:
    part = q.parts[index]
    if part is None or isinstance(part, Coded) or np.dtype(part.dtype).kind in "iu":
        return _numbers(q)[index]
    return part


def coding_of(q: Any) -> Coding:
    return jax.typeof(q)._coding


def recipe_of(q: Any) -> Recipe:
    return jax.typeof(q)._recipe


def opened(q: QArray) -> Coded:
    """The arrays of a value, as a primitive's body sees it."""
    part = lambda x: opened(x) if isinstance(x, QArray) else x
    affine: Any = q.affine
    parts = (part(affine.scale), part(affine.shift)) if isinstance(affine, Pair) else part(affine)
    return Coded(q.qvalue, parts, coding_of(q))


def closed(q: Coded) -> QArray:
    """The inverse of `opened`."""

    def part(x: Part) -> Any:
        return closed(x) if isinstance(x, Coded) else x

    affine = q.affine
    whole = hijax.pack(Pair, *map(part, affine)) if isinstance(affine, tuple) else part(affine)
    return hijax.pack(QArray, q.stored, whole, **static_fields(q.coding))


def is_quantized(x: object) -> TypeGuard["QArray"]:
    """Whether `x` is a `QArray`, or a tracer of one."""
    return isinstance(x, QArray) or isinstance(getattr(x, "aval", None), QArrayTy)


def checked(function: str, q: Any) -> Any:
    """The `QArray` that `q` is, or that it stands in for inside `hijax.lift`."""
    if not is_quantized(q := hijax.unlift(q, QArray)):
        raise TypeError(f"{function} takes a QArray, but got a {type(q).__name__}. Use `quantize`.")
    return q


class QArraySpec(int, hijax.MappingSpec):
    """Maps a `QArray` along its leading axis. It is the integer 0, so it survives control flow."""

    def __new__(cls) -> "QArraySpec":
        return super().__new__(cls, 0)

    def __getnewargs__(self) -> Any:
        return ()

    def __repr__(self) -> str:
        return "QArraySpec()"


@dataclasses.dataclass(frozen=True)
class QArrayP(hijax.HiPspec):
    """For `jax.shard_map`: shards leading axes of a `QArray`, which its scales must have too.

    `hijax.shard_map` takes this or a plain `jax.P`, and can shard any axis.
    """

    spec: jax.P

    def to_lo(self) -> tuple[jax.P, jax.P]:
        entries = list(self.spec)
        while entries and entries[-1] is None:
            entries.pop()
        return jax.P(*entries), jax.P(*entries)

    def to_tangent_spec(self) -> Spec:
        return self.spec
