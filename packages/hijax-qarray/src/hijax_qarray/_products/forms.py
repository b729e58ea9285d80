"""Which form a product takes on an accelerator. Every such choice is made in `choose`.

XLA's GPU compiler fuses a cast into a dot's operand, but not the unpacking and scaling of groups.
It writes their result to memory, and the product then moves more bytes than a dense one would.
So a form either keeps the scales out of the dot, or has no dot. The limits here come from reading
what that compiler makes, and `nox -s compile` fails when one stops being true.
"""

import dataclasses
import enum
import math

import jax
import jax.numpy as jnp
from jax import lax

from hijax.operations import Dot
from hijax_qarray._codec import packing
from hijax_qarray._codec.decoding import Coding
from hijax_qarray._products.activations import BLOCK
from hijax_qarray._products.chips import Chip

# A weight of up to this many entries is decoded whole on every platform.
SMALLEST = 2**12

# Partial results of up to this many bytes stay in any accelerator's cache.
_CACHED = 2**20
_MOST_SUMMED_ROWS = 8
# XLA cuts the sum of a dot with few rows into as many as this, and writes each part.
_SPLITS = 8
_FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))
_FP8 = "fp8_e4m3", "fp8_e5m2", "mxfp8"


class Method(enum.Enum):
    """How plain XLA computes a product."""

    #: The codes are cast inside the dot, and the scales go on its result or on the other operand.
    CAST = enum.auto()
    #: Both operands of the dot have 8 bits, and the scales go on its result.
    NARROW = enum.auto()
    #: `lax.scaled_dot` takes microscaled codes with their scales.
    SCALED = enum.auto()
    #: There is no dot. One loop decodes, multiplies and sums.
    SUMMED = enum.auto()
    #: The weight is decoded, and then multiplied.
    DECODED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Form:
    """How a product is computed on an accelerator when no kernel takes it.

    A row is one vector that meets the weight, such as one token. A product takes the first of these
    that fits. Only the last writes the dense weight to memory.

    - `lax.scaled_dot`: on CUDA, mxfp4 or mxfp8 times another such array, or times bfloat16 if the
      weight is `[out, in]`.
    - A dot of 8-bit numbers: two quantized operands, or rounded activations, in integers of 4 or 8
      bits or in fp8. With scales in groups it writes a partial result for each group. It is chosen
      only while those are smaller than the dense weight, or than a quarter of it for
      `activations="int8"`.
    - The codes are cast inside the dot: integers of 4 or 8 bits, or fp8, with a scale for each
      output or for each input.
    - One loop decodes, multiplies and sums: any format with one row. On a GPU, up to 8 rows if the
      weight is `[out, in]` and does not have 5 or 7 bits.
    - A dot for each group: integers of 4 or 8 bits, or fp8, while the partial results are under a
      quarter of the dense weight.
    - The weight is decoded and then multiplied: everything else, convolutions included.

    An A100 has no fp8 arithmetic, so there fp8 counts as any other format. On an H100, an 8-bit
    float dot copies the codes of an `[in, out]` weight to transpose them. So does `scaled_dot` on
    any chip.

    Attributes:
        method: The kind of computation.
        group: If the sum is cut into groups that each give a partial result, their size.
        is_direct: Whether the matrix units read the codes, and little else is written. A kernel
            has little to gain over such a form.
        why_dense: Why the dense weight is written to memory, if it is.
    """

    method: Method
    group: int | None = None
    is_direct: bool = False
    why_dense: str | None = None


@dataclasses.dataclass(frozen=True)
class Product:
    """`dot` of a `weight` on `side` and `x`, which is quantized too if it is a `Coding`."""

    x: Coding | jax.ShapeDtypeStruct
    weight: Coding
    dot: Dot
    side: int

    @property
    def contracted(self) -> tuple[int, ...]:
        return self.dot.contracting[self.side]

    @property
    def free(self) -> tuple[int, ...]:
        return self.dot.free(self.side, len(self.weight.shape))

    @property
    def rows(self) -> int:
        shape = self.x.shape
        return math.prod(shape[axis] for axis in self.dot.free(1 - self.side, len(shape)))

    @property
    def terms(self) -> int:
        return math.prod(self.weight.shape[axis] for axis in self.contracted)

    def partial_bytes(self, group: int) -> int:
        """The size of the float32 results of each group, from each half of a byte."""
        halves = 2 if self.weight.packed_axis in self.contracted else 1
        return 4 * halves * self.rows * math.prod(self.weight.shape) // group

    def is_lean(self, nbytes: int) -> bool:
        """Whether this is under a quarter of the weight in bfloat16."""
        return 2 * nbytes < math.prod(self.weight.shape)


def choose(product: Product, chip: Chip) -> Form:
    """The form of a product, for a chip. An NVIDIA GPU that is unknown is taken for a Hopper."""
    x, weight, dot = product.x, product.weight, product.dot
    if any(map(jax.export.is_symbolic_dim, (*x.shape, *weight.shape))):
        return Form(Method.DECODED, why_dense="its shape is symbolic")
    size = math.prod(weight.shape)
    decoded = lambda why: Form(Method.DECODED, why_dense=why if size > SMALLEST else None)
    if unusual := [t for t in (x.dtype, weight.dtype, dot.dtype) if t not in _FLOATS]:
        return decoded(f"it is computed in {unusual[0]}")
    if not size or not product.rows or not product.contracted:
        return decoded("nothing is summed")
    if form := _scaled(product, chip) or _narrow(product, chip):
        return form
    if size > SMALLEST and not isinstance(x, Coding):
        # A dot reads packed codes twice, and one row gains nothing from the matrix units.
        sums_first = product.rows == 1 and weight.packed_axis is not None
        for attempt in (_summed,) if sums_first else (_cast, _summed, _by_groups):
            if form := attempt(product, chip):
                return form
    if product.rows > 64:
        return decoded(f"with {product.rows} rows, it is faster to decode the weight once")
    return decoded(f"XLA cannot fuse this weight into a product with {product.rows} rows")


def _has_fp8(chip: Chip) -> bool:
    return chip.platform != "cuda" or (chip.capability or 90) >= 89


def _is_castable(coding: Coding, chip: Chip) -> bool:
    """Whether a mask and a cast make numbers of the codes."""
    if coding.format in _FP8:
        return _has_fp8(chip)
    return coding.grid.is_integer and coding.grid.bits in (4, 8) and has_planes(coding)


def has_planes(coding: Coding) -> bool:
    """Whether the codes at each place of a pack make an array with the same scales."""
    if (axis := coding.packed_axis) is None:
        return True
    count = packing.codes_per_pack(coding.grid.bits)
    return coding.shape[axis] % count == 0 and (coding.blocks[axis] or count) % count == 0


def is_shared(coding: Coding, axes: tuple[int, ...]) -> bool:
    """Whether all the entries along these axes have one scale."""
    return all((coding.blocks[axis] or math.inf) >= coding.shape[axis] for axis in axes)


def _scaled(product: Product, chip: Chip) -> Form | None:
    x, weight, dot, side = product.x, product.weight, product.dot, product.side

    def is_microscaled(coding: Coding, axes: tuple[int, ...]) -> bool:
        is_whole = coding.blocks[axes[0]] == 32 and coding.shape[axes[0]] % 32 == 0
        is_known = coding.format == "mxfp4" or (coding.format == "mxfp8" and _has_fp8(chip))
        return is_known and is_whole and coding.packed_axis in (None, axes[0])

    is_matrix = len(weight.shape) == 2 and len(product.contracted) == 1 and not dot.batch[0]
    if chip.platform != "cuda" or not is_matrix or not is_microscaled(weight, product.contracted):
        return None
    if isinstance(x, Coding):
        fits = is_microscaled(x, dot.contracting[1 - side])
    else:
        # XLA would transpose the codes of an `[in, out]` weight. And this has no derivative, so
        # programs that may never see a GPU are spared it.
        fits = product.contracted == (1,) and chip.capability is not None
        fits = fits and x.dtype == weight.dtype == jnp.bfloat16 and not weight.activations
    return Form(Method.SCALED, is_direct=True) if fits else None


def _group(product: Product, blocks: list[int | None]) -> int | None:
    """The largest group along the only contracted axis within which these blocks are constant."""
    sizes = [block for block in blocks if block and block < product.terms]
    group = math.gcd(*sizes)
    fits = len(product.contracted) == 1 and group >= 16 and product.terms % group == 0
    return group if fits and group % 2 == 0 else None


def _narrow(product: Product, chip: Chip) -> Form | None:
    x, weight, own = product.x, product.weight, product.contracted
    if not _is_castable(weight, chip) or weight.packed_axis not in (None, *own):
        return None
    if isinstance(x, Coding):
        theirs = product.dot.contracting[1 - product.side]
        is_signed = x.grid.is_integer and x.grid.low < 0
        if not x.symmetric or not (is_signed if weight.grid.is_integer else x.format in _FP8):
            return None
        if is_shared(x, theirs) and is_shared(weight, own):
            overflows = weight.grid.is_integer and product.terms * 128**2 >= 2**31
            return None if overflows else Form(Method.NARROW, is_direct=True)
        block = x.blocks[theirs[0]]
    elif weight.activations and weight.grid.is_integer:
        block = BLOCK
    else:
        return None
    if (group := _group(product, [block, weight.blocks[own[0]]])) is None:
        return None
    if product.rows == 1 and math.prod(weight.shape) > _CACHED:
        return None  # XLA would turn these dots into sums, and widen the codes in memory for them.
    # Past these sizes, the partial results cost more than 8-bit arithmetic saves.
    nbytes = product.partial_bytes(group)
    if nbytes <= _CACHED or product.is_lean(nbytes // 4 if isinstance(x, Coding) else nbytes):
        return Form(Method.NARROW, group, is_direct=True)
    return None


def _cast(product: Product, chip: Chip) -> Form | None:
    weight = product.weight
    if not _is_castable(weight, chip) or weight.packed_axis in product.dot.batch[product.side]:
        return None
    if not is_shared(weight, product.contracted) and not is_shared(weight, product.free):
        return None
    is_split = product.rows <= 64 and not product.is_lean(
        product.partial_bytes(max(product.terms // _SPLITS, 1))
    )
    return Form(Method.CAST, is_direct=weight.grid.bits == 8 and not is_split)


def _summed(product: Product, chip: Chip) -> Form | None:
    # XLA shares the decoding among several rows only if it is short, and the sum runs along memory.
    # A TPU has too little arithmetic outside its matrix units for more than one.
    is_along = len(product.weight.shape) - 1 in product.contracted and chip.platform != "tpu"
    is_along = is_along and packing.bytes_per_pack(product.weight.grid.bits) <= 3
    is_exact = not isinstance(product.dot.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    fits = is_exact and product.rows <= (_MOST_SUMMED_ROWS if is_along else 1)
    return Form(Method.SUMMED) if fits else None


def _by_groups(product: Product, chip: Chip) -> Form | None:
    weight, own = product.weight, product.contracted
    if not _is_castable(weight, chip) or weight.packed_axis not in (None, *own):
        return None
    group = _group(product, [weight.blocks[own[0]]])
    if group is None or not product.is_lean(product.partial_bytes(group)):
        return None
    return Form(Method.CAST, group)
