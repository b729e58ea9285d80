"""The kernel: one thread block multiplies a few rows by a tile of the weight, along part of the sum.

With few rows, the time goes on reading the codes. So they are copied to shared memory several steps
ahead, decoded in registers, and given to the matrix units as the left operand, whose tiles have 64
rows where the right one's have 8. Sums are in float32. `_tiling` explains cells and planes.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from hijax_qarray_gpu import _decoding, _instructions
from hijax_qarray_gpu._decoding import Field, Place, divided
from hijax_qarray_gpu._tiling import TERMS, Tiling
from hijax_qarray_gpu._weights import TABLE, Codes

# Its names differ between the versions of JAX, and a type checker sees only one.
plgpu: Any = mosaic_gpu
Ref = Any


def is_supported() -> bool:
    """Whether this JAX has Ampere's matrix instruction, as it does from 0.11."""
    return hasattr(plgpu, "mma")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visits:
    """Which tile of `x` meets which matrix, in each of `count` products.

    Attributes:
        tiles: The tile of each visit, or None for one after another.
        matrices: The matrix of each `repeats` visits, or None likewise. A negative one skips them.
    """

    tiles: jax.Array | None
    matrices: jax.Array | None
    count: int = dataclasses.field(metadata={"static": True})
    repeats: int = dataclasses.field(default=1, metadata={"static": True})


def run(x: jax.Array, codes: Codes, visits: Visits, tiling: Tiling) -> jax.Array:
    """Partial results, as `[visit, split, lane, cell, row]`.

    Args:
        x: Tiles of `x_height` rows, one below another, with `terms` columns for each step.
        codes: The weight.
        visits: The products.
        tiling: The plan.
    """
    t, (outer, _) = tiling, tiling.matrices.stack
    lines = outer * (t.matrices.shape[0] // t.cell[0])
    codes = jax.tree.map(jnp.ravel, codes)
    words = lax.bitcast_convert_type(codes.stored.reshape(lines, -1, 2), jnp.uint16)
    arrays, tree = jax.tree.flatten((x, visits, dataclasses.replace(codes, stored=words)))
    shape = visits.count, t.splits, t.lanes[0], t.tiles * t.outputs, t.rows

    def quantized_product(*refs: Ref) -> None:
        *arrays, out, table = refs
        x, visits, codes = tree.unflatten(arrays)
        _block(x, visits, codes, out, table, t)

    call = plgpu.kernel(
        quantized_product,
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=[plgpu.SMEM((TABLE,), jnp.float32)],
        grid=(visits.count * t.splits * t.tiles,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    with _compiling_for(t.capability):
        return call(*arrays)


@dataclasses.dataclass(frozen=True)
class _Described(jax.sharding.AbstractDevice):
    compute_capability: str = ""


def _compiling_for(capability: int) -> contextlib.AbstractContextManager[object]:
    """Mosaic takes an abstract device for a Hopper, unless it has a real device's attribute."""
    mesh = jax.sharding.get_abstract_mesh()
    if (device := mesh.abstract_device) is None or mesh.axis_names:
        return contextlib.nullcontext()
    version = f"{capability // 10}.{capability % 10}"
    device = _Described(device.device_kind, device.num_cores, device.platform, version)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def _block(x: Ref, visits: Visits, codes: Codes, out: Ref, table: Ref, t: Tiling) -> None:
    # Neighbouring blocks visit the same tile of the weight, so that they share it in the cache.
    rest, visit = _divmod(lax.axis_index("block"), visits.count)
    tile, split = _divmod(rest, t.splits)
    x_tile = visit if visits.tiles is None else visits.tiles[visit]
    matrix = divided(visit, visits.repeats)
    matrix = matrix if visits.matrices is None else visits.matrices[matrix]

    @pl.when(matrix >= 0)
    def _() -> None:
        weight = codes
        if codes.table is not None:
            table[...] = codes.table[...]
            weight = dataclasses.replace(codes, table=table)
        first = jnp.minimum(tile * t.outputs, t.cells[0] - t.outputs)
        reader = _Reader(weight, t, *_divmod(matrix, t.matrices.stack[1]), first, split * t.steps)
        for lane, total in enumerate(_sums(x, x_tile, reader)):
            out[visit, split, lane, pl.ds(tile * t.outputs, t.outputs)] = total


def _divmod(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    quotient = divided(x, divisor)
    return quotient, x - quotient * divisor


def _copied(shape: tuple[int, int], corner: Any, width: int | None) -> Any:
    """A block of a 16-bit array. Tiles of a `width` spread its columns over the memory's banks."""
    transforms: tuple[object, ...] = ()
    if width:
        transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)
    return plgpu.BlockSpec(
        tuple(map(pl.Element, shape)),
        corner,
        transforms=transforms,
        oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
    )


def _sums(x: Ref, x_tile: jax.Array, reader: "_Reader") -> Sequence[jax.Array]:
    """The block's sums, one for each lane of the free axis."""
    t = reader.tiling
    x_corner = lambda step: (x_tile * t.x_height, (reader.first_step + step) * t.terms)
    specs = [_copied((t.x_height, t.terms), x_corner, t.x_width), *reader.copies()]
    sources = [x] + [reader.codes.stored] * (len(specs) - 1)
    pipeline = functools.partial(
        plgpu.emit_pipeline, grid=(t.steps,), in_specs=specs, max_concurrent_steps=t.stages
    )

    def pairs(step: jax.Array, tiles: Sequence[Ref]) -> Iterator[tuple[int, jax.Array, int]]:
        """The lane to add to, a decoded plane, and which run of the rows of `x` it multiplies."""
        for (lane, x_lane), plane in reader.planes(step, tiles):
            high = plane.astype(t.dtype)
            yield from ((lane, high, part * t.lanes[1] + x_lane) for part in range(t.x_parts))
            if t.weight_parts > 1:
                yield lane, (plane - high.astype(jnp.float32)).astype(t.dtype), x_lane

    def columns(x: Ref, n: int) -> Ref:
        return x.at[pl.ds(n * t.rows, t.rows)].transpose((1, 0))

    def release() -> None:
        """The next copy overwrites this step's tiles, and the copy engine does not wait for loads."""
        if t.capability >= 90:
            plgpu.commit_smem()

    def with_wgmma(*totals: Ref) -> list[jax.Array]:
        def step(index: tuple[jax.Array], x: Ref, *tiles: Ref) -> None:
            for lane, plane, n in pairs(index[0], tiles):
                plgpu.wgmma(totals[lane], plane, columns(x, n))
            plgpu.wgmma_wait(0)
            release()

        pipeline(step)(*sources)
        return [total[...] for total in totals]

    def step(index: tuple[jax.Array], x: Ref, *rest: Any) -> list[jax.Array]:
        *tiles, totals = rest
        totals, layout = list(totals), plgpu.Layout.MMA_RHS(t.dtype)
        load = functools.cache(lambda n: plgpu.load(columns(x, n), layout=layout))
        for lane, plane, n in pairs(index[0], tiles):
            totals[lane] = _instructions.mma(totals[lane], plane, load(n))
        release()
        return totals

    shape = t.outputs, t.rows
    if t.uses_wgmma:
        return pl.run_scoped(with_wgmma, *[plgpu.ACC(shape, jnp.float32)] * t.lanes[0])
    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.MMA_ACC(t.dtype))
    return pipeline(step, init_carry=[zeros] * t.lanes[0])(*sources)


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads and decodes one block's part of a matrix. Its arrays are `[outputs, terms]`."""

    codes: Codes
    tiling: Tiling
    outer: jax.Array
    inner: jax.Array
    first_output: jax.Array
    first_step: jax.Array

    @property
    def layout(self) -> Any:
        t = self.tiling
        return plgpu.Layout.WGMMA if t.uses_wgmma else plgpu.Layout.MMA_LHS(t.dtype)

    def first_term(self, step: jax.Array) -> jax.Array:
        """A step that would pass the end moves back. `x` is zero where it then overlaps."""
        t = self.tiling
        return jnp.minimum((self.first_step + step) * t.terms, t.cells[1] - t.terms)

    def corner(self, word: int, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where this word of a step's first cell is in the array of words."""
        t = self.tiling
        row, column = t.oriented((self.first_output, self.first_term(step)))
        (rows, columns), inners = t.oriented(t.cells), t.matrices.stack[1]
        column += self.inner * columns
        column = column * t.words + word if t.is_strided else column + word * inners * columns
        return self.outer * rows + row, column

    def copies(self) -> list[Any]:
        t = self.tiling
        rows, columns = t.oriented((t.outputs, t.terms))
        if not t.is_copied:
            return []
        if t.is_strided:
            return [_copied((rows, columns * t.words), functools.partial(self.corner, 0), None)]
        corners = [functools.partial(self.corner, n) for n in range(t.words)]
        return [_copied((rows, columns), corner, t.swizzled_width) for corner in corners]

    def iota(self, shape: tuple[int, int], axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self.layout)

    def words(self, step: jax.Array, tiles: Sequence[Ref]) -> list[jax.Array]:
        """Each word of the step's cells."""
        t = self.tiling
        if t.is_copied and not t.is_strided:
            turned = tiles if t.matrices.contract else [tile.transpose((1, 0)) for tile in tiles]
            return [plgpu.load(tile, layout=self.layout) for tile in turned]
        source = tiles[0] if t.is_copied else self.codes.stored
        rows, columns = t.oriented(tuple(self.iota((t.outputs, t.terms), n) for n in (0, 1)))
        index = rows * source.shape[1] + columns * t.words_across
        corners = [(0, n) if t.is_copied else self.corner(n, step) for n in range(t.words)]
        return [
            _instructions.gather(
                source, jnp.add(index, row * source.shape[1] + column), self.layout
            )
            for row, column in corners
        ]

    def field(self, words: Sequence[jax.Array], row: int, column: int) -> Field:
        """The codes at this place of every cell."""
        bits = self.tiling.bits
        if self.tiling.matrices.packed_axis != 0:
            n, start = divmod(column * bits, 16)
            return Field(words[n] | words[n + 1] << 16 if start + bits > 16 else words[n], start)
        # Each half of a word belongs to one column, whose bits go on in the next word.
        n, start = divmod(row * bits, 8)
        if start + bits <= 8:
            return Field(words[n], 8 * column + start)
        low, high = (words[n] >> 8, words[n + 1] >> 8) if column else (words[n] & 255, words[n + 1])
        return Field(low | high << 8, start)

    def scales(self, step: jax.Array, lane: int, x_lane: int) -> Sequence[jax.Array | None]:
        """The scale and any shift of each entry of a plane."""
        t, first = self.tiling, self.first_term(step)
        block = t.oriented(t.matrices.blocks)[1]

        def read(outputs: jax.Array, terms: jax.Array, layout: Any) -> Sequence[jax.Array | None]:
            entries = (outputs + self.first_output) * t.lanes[0] + lane, terms * t.lanes[1] + x_lane
            place = Place(self.outer, self.inner, *t.oriented(entries), layout)
            return _decoding.scale_and_shift(self.codes, place)

        run = self.run_of_cells(block)
        if run is None:
            outputs, terms = (self.iota((t.outputs, t.terms), n) for n in (0, 1))
            return read(outputs, terms + first, self.layout)

        # Whole runs of cells share a scale, so a thread reads it once, and for two outputs only.
        layout, shape = self.layout.reduce(1), (t.outputs, max(run, TERMS))
        outputs = plgpu.broadcasted_iota(jnp.int32, (t.outputs,), 0, layout=layout)
        runs = [read(outputs, outputs * 0 + (first + n), layout) for n in range(0, t.terms, run)]

        def spread(vectors: Sequence[jax.Array]) -> jax.Array:
            wide = [
                plgpu.layout_cast(lax.broadcast_in_dim(v, shape, (0,)), self.layout)
                for v in vectors
            ]
            if run < TERMS:
                is_first = self.iota(shape, 1) < run
                wide = [jnp.where(is_first, *pair) for pair in zip(wide[::2], wide[1::2])]
            return jnp.concatenate(wide, 1)

        return [None if own[0] is None else spread(own) for own in zip(*runs)]

    def run_of_cells(self, block: int) -> int | None:
        """How many cells along the contracted axis are sure to lie in one block, if at least 8."""
        t = self.tiling
        if block >= t.cells[1] * t.lanes[1]:
            return t.terms
        fits = lambda run: block % (run * t.lanes[1]) == 0 and t.cells[1] % run == 0
        return next((run for run in (64, 32, 16, 8) if run <= t.terms and fits(run)), None)

    def planes(
        self, step: jax.Array, tiles: Sequence[Ref]
    ) -> Iterator[tuple[tuple[int, int], jax.Array]]:
        """Each plane's lanes along the free and contracted axes, and its entries in float32."""
        t = self.tiling
        words = [word.astype(jnp.int32) for word in self.words(step, tiles)]
        scales = functools.cache(functools.partial(self.scales, step))
        for lanes in itertools.product(*map(range, t.lanes)):
            level = _decoding.levels(self.codes, self.field(words, *t.oriented(lanes)), self.layout)
            # The planes of a cell share their scales unless a block ends inside it.
            blocks = t.oriented(t.matrices.blocks)
            own = [n if block % count else 0 for n, block, count in zip(lanes, blocks, t.lanes)]
            scale, shift = scales(*own)
            assert scale is not None
            yield (lanes[0], lanes[1]), _decoding.scaled(self.codes, level, scale, shift)
