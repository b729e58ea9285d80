"""`QArray`, its type, and its specs."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

import hijax
from hijax_qarray import _codec, _formats
from hijax_qarray._codec import Coding


def static_fields(coding: Coding, dtype: Any) -> dict[str, Any]:
    """A `QArray`'s static fields. Axes count from the end, so stacking values changes none."""
    packed = coding.packed_axis
    return {
        "format_name": coding.format,
        "dtype": jnp.dtype(dtype),
        "symmetric": coding.symmetric,
        "trailing_blocks": tuple(itertools.dropwhile(lambda block: block == 1, coding.blocks)),
        "packed_axis": None if packed is None else packed - len(coding.shape),
        "padded": packed is not None and coding.shape[packed] % 2 == 1,
    }


class QArrayTy(hijax.DerivedType):
    """The type of a `QArray`, such as `q8[2,3]`. Its tangents are dense.

    `QArrayTy(shape, sharding)` is the type that `quantize` gives a float32 array by default.
    """

    def __new__(cls, shape: Sequence[int], sharding: Any = None) -> "QArrayTy":
        codes = hijax.ShapedArray(tuple(shape), jnp.dtype(jnp.int8), sharding=sharding)
        rows = codes.sharding.update(spec=jax.P(*codes.sharding.spec[:-1]))
        scale = hijax.ShapedArray(codes.shape[:-1], jnp.dtype(jnp.float32), sharding=rows)
        coding = Coding("int8", codes.shape, (1,) * scale.ndim + (None,), None, True)
        return cls.of(codes, scale, **static_fields(coding, jnp.float32))

    @functools.cached_property
    def _coding(self) -> Coding:
        shape, packed = list(self.components[0].shape), self.packed_axis
        blocks = (1,) * (len(shape) - len(self.trailing_blocks)) + self.trailing_blocks
        if packed is not None:
            shape[packed] = 2 * shape[packed] - self.padded
            packed += len(shape)
        return Coding(self.format_name, tuple(shape), blocks, packed, self.symmetric)

    @property
    def blocks(self) -> tuple[int | None, ...]:
        """For each axis, how many consecutive entries share a scale, or None if all do."""
        return self._coding.blocks

    def describe(self) -> hijax.Layout:
        self._check_static()
        (codes, affine), coding = self.components, self._coding
        pair = () if self.symmetric else (2,)
        expected = [
            (codes.shape, jnp.dtype(coding.grid.storage)),
            (coding.scale_shape + pair, _codec.scale_dtype(self.static["dtype"])),
        ]
        for name, aval, (shape, dtype) in zip(("codes", "scales"), (codes, affine), expected):
            if (aval.shape, aval.dtype) != (shape, dtype):
                raise TypeError(
                    f"The {name} of a {self.format_name} QArray of shape {coding.shape} with blocks "
                    f"{coding.blocks} must be {dtype}{list(shape)}, but are {aval.str_short()}."
                )
        axes = tuple(range(codes.ndim)), coding.scale_axes + (None,) * len(pair)
        stacked = {a for a, b in enumerate(coding.blocks) if b == 1} - {coding.packed_axis}
        return hijax.Layout(
            coding.shape, self.static["dtype"], axes, codes.ndim, frozenset(stacked)
        )

    def _check_static(self) -> None:
        codes, blocks, packed = self.components[0], self.trailing_blocks, self.packed_axis
        is_4_bit = _formats.lookup(self.format_name).bits == 4
        if not jnp.issubdtype(self.static["dtype"], jnp.floating):
            raise TypeError(f"A QArray stands for floats, not for {self.static['dtype']}.")
        if len(blocks) > codes.ndim or not all(
            b is None or (type(b) is int and b > 0) for b in blocks
        ):
            raise ValueError(f"The blocks {blocks} do not fit codes of shape {codes.shape}.")
        fits = type(packed) is int and -codes.ndim <= packed < 0 if is_4_bit else packed is None
        if not fits or self.padded not in (False, is_4_bit and codes.shape[packed] > 0):
            raise ValueError(
                f"{self.format_name} codes of shape {codes.shape} cannot have packed_axis={packed} and "
                f"padded={self.padded}."
            )

    def rearranged(self, sources: tuple[int | None, ...]) -> dict[str, Any]:
        old = self._coding
        new = old._replace(
            shape=tuple(1 if axis is None else old.shape[axis] for axis in sources),
            blocks=tuple(1 if axis is None else old.blocks[axis] for axis in sources),
            packed_axis=None if old.packed_axis is None else sources.index(old.packed_axis),
        )
        return static_fields(new, self.dtype)

    def check_piece(self, axis: int, size: int) -> None:
        check_piece(self._coding, axis, size)

    def type_name(self) -> str:
        return "q8" if self.format_name == "int8" else f"q{self.format_name}"

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        notes = [] if self.dtype == jnp.float32 else [self.dtype.name]
        if any(block not in (1, None) for block in self.blocks):
            notes.append("groups=" + "x".join(str(block or "all") for block in self.blocks))
        if not self.symmetric:
            notes.append("asymmetric")
        suffix = "{" + ",".join(notes) + "}" if notes else ""
        return super().str_short(short_dtypes, mesh_axis_types) + suffix


def check_piece(coding: Coding, axis: int, size: int) -> None:
    unit = coding.unit(axis)
    if size % unit or coding.shape[axis] % unit:
        what = "a byte of two codes" if coding.blocks[axis] in (1, None) else "a group of values"
        raise ValueError(
            f"Sharding axis {axis} of a {coding.format} array into pieces of {size} would cut "
            f"through {what}. Make each piece a multiple of {unit}, or shard another axis."
        )


@hijax.hitype(type=QArrayTy)
class QArray:
    """An array of low-precision codes, in which each block shares a scale. `quantize` makes one.

    An entry is `(code - zero_point) * scale`. `QArray(qvalue, scale)` wraps int8 codes that have
    one scale per row, and the other arguments describe codes that were quantized in other ways.

    Attributes:
        qvalue: The codes. Those of 4 bits are two to a uint8, the even index in the low bits, and
            those of fp8 are their bit patterns as uint8.
        affine: The scales. If there are zero points, a last axis holds each scale and zero point.
        format_name: The name of the number format.
        dtype: The dtype of the array that this stands for.
        symmetric: Whether there are no zero points.
        trailing_blocks: `blocks`, without its leading ones.
        packed_axis: For 4 bits, the axis along which codes are paired, counted from the end.
        padded: Whether that axis has an odd size, so that its last byte holds one code.
    """

    qvalue: jax.Array = hijax.component()
    affine: jax.Array = hijax.component()
    format_name: str
    dtype: Any
    symmetric: bool
    trailing_blocks: tuple[int | None, ...]
    packed_axis: int | None
    padded: bool

    if TYPE_CHECKING:  # `hitype` adds an array's attributes and methods.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(
        self,
        qvalue: Any,
        scale: Any,
        zero_point: Any = None,
        *,
        format: str = "int8",
        blocks: Sequence[int | None] = (None,),
        dtype: Any = jnp.float32,
        packed_axis: int | None = None,
        padded: bool = False,
    ) -> None:
        if zero_point is not None:
            scale = jnp.stack([scale, jnp.asarray(zero_point, jnp.result_type(scale))], axis=-1)
        if packed_axis is not None and packed_axis >= 0:
            packed_axis -= jnp.ndim(qvalue)
        self.__dict__.update(
            qvalue=qvalue,
            affine=scale,
            format_name=format,
            dtype=jnp.dtype(dtype),
            symmetric=zero_point is None,
            trailing_blocks=tuple(itertools.dropwhile(lambda block: block == 1, blocks)),
            packed_axis=packed_axis,
            padded=padded,
        )

    @property
    def blocks(self) -> tuple[int | None, ...]:
        """For each axis, how many consecutive entries share a scale, or None if all do."""
        return jax.typeof(self).blocks

    @property
    def scale(self) -> jax.Array:
        """One scale per block. An axis along which all entries share a scale is dropped."""
        return self.affine if self.symmetric else self.affine[..., 0]

    @property
    def zero_point(self) -> jax.Array | None:
        """The code that stands for zero in each block, or None if symmetric."""
        return None if self.symmetric else self.affine[..., 1]

    @property
    def levels(self) -> tuple[float, ...] | None:
        """For a format whose codes index a table, as nf4's do, that table."""
        return getattr(_formats.FORMATS[self.format_name], "levels", None)

    def materialize(self) -> jax.Array:
        return _dense(self.qvalue, self.affine, coding_of(self), self.dtype)

    def __repr__(self) -> str:
        return f"QArray({jax.typeof(self)}, blocks={self.blocks})"


@functools.partial(jax.jit, static_argnums=(2, 3))
def _dense(stored: jax.Array, affine: jax.Array, coding: Coding, dtype: Any) -> jax.Array:
    return _codec.in_dtype(_codec.unpacked(stored, coding), affine, coding, dtype)


def coding_of(q: Any) -> Coding:
    return jax.typeof(q)._coding


def assemble(stored: jax.Array, affine: jax.Array, coding: Coding, dtype: Any) -> QArray:
    return hijax.pack(QArray, stored, affine, **static_fields(coding, dtype))


def is_quantized(x: Any) -> bool:
    """Whether `x` is a `QArray`, or a tracer of one."""
    return isinstance(x, QArray) or isinstance(getattr(x, "aval", None), QArrayTy)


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

    def to_tangent_spec(self) -> Any:
        return self.spec
