"""The forms of a product on an accelerator, in plain XLA. `forms.choose` picks one.

The axes of both operands get labels, as in `einsum`, so that no form depends on their order.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hijax.operations import Dot
from hijax_qarray._codec import packing
from hijax_qarray._codec.axes import in_groups, replaced, ungrouped
from hijax_qarray._codec.decoding import Coded, Coding, common_dtype, per_element
from hijax_qarray._products import activations, forms
from hijax_qarray._products.chips import Chip
from hijax_qarray._products.forms import Form, Method, Product

Labels = tuple[int, ...]

# XLA fuses into a sum across memory only if that is cut into enough runs to occupy the chip.
_RUN = 128
_NARROW_FLOATS = {
    "fp8_e4m3": jnp.float8_e4m3fn,
    "fp8_e5m2": jnp.float8_e5m2,
    "mxfp8": jnp.float8_e4m3fn,
    "mxfp4": jnp.float4_e2m1fn,
}


class Axes(NamedTuple):
    """The labels of the other operand, the weight and the result. The weight's are its axes."""

    x: Labels
    weight: Labels
    out: Labels

    @classmethod
    def of(cls, product: Product) -> "Axes":
        dot, side = product.dot, product.side
        ndim, x_ndim = len(product.weight.shape), len(product.x.shape)
        partners = {theirs: own for own, theirs in dot.places(side, ndim, x_ndim)[0].items()}
        x = tuple(partners.get(axis, ndim + axis) for axis in range(x_ndim))
        rows = tuple(label for label in x if label >= ndim)
        free = (*rows, *product.free) if side else (*product.free, *rows)
        return cls(x, tuple(range(ndim)), (*dot.batch[side], *free))


def _aligned(array: jax.Array, labels: Labels, target: Labels) -> jax.Array:
    """`array` with the axes of `target`, for broadcasting. It drops axes of one entry."""
    kept = [labels.index(label) for label in target if label in labels]
    array = array.transpose(*kept, *(n for n in range(array.ndim) if n not in kept))
    sizes = iter(array.shape)
    return array.reshape([next(sizes) if label in labels else 1 for label in target])


def branches(
    x: jax.Array | Coded, q: Coded, dot: Dot, side: int, chips: tuple[Chip, ...]
) -> dict[str, Callable[..., jax.Array]]:
    """By platform, the product as a function of `x` and `q`, unless the weight is decoded there."""
    other = x.coding if isinstance(x, Coded) else jax.ShapeDtypeStruct(x.shape, x.dtype)
    product = Product(other, q.coding, dot, side)
    chosen = {chip.platform: forms.choose(product, chip) for chip in chips}
    # Platforms that share a function share its trace.
    shared = functools.cache(lambda form: functools.partial(_multiply, product=product, form=form))
    return {name: shared(form) for name, form in chosen.items() if form.method != Method.DECODED}


def _multiply(x: jax.Array | Coded, q: Coded, product: Product, form: Form) -> jax.Array:
    axes = Axes.of(product)
    if form.method is Method.SCALED:
        return _scaled(x, q, product, axes).astype(product.dot.dtype)
    if form.method is Method.NARROW:
        return _factored(_narrowed(x, product), q, product, axes, form).astype(product.dot.dtype)
    assert not isinstance(x, Coded)
    dtype = common_dtype(x.dtype, q.coding.dtype)
    if q.coding.activations:
        x = activations.rounded(x, activations.axes_of(product.dot, product.side))
    if form.method is Method.SUMMED:
        return _summed(x.astype(jnp.float32), q, product, axes).astype(product.dot.dtype)
    return _factored(x.astype(dtype), q, product, axes, form).astype(product.dot.dtype)


def _thinned(coding: Coding, axis: int, step: int) -> Coding:
    """The coding of every `step`th entry along `axis`."""
    block = (old := coding.blocks[axis]) and -(-old // step)
    blocks = replaced(coding.blocks, axis, block)
    return coding.resized(axis, coding.shape[axis] // step)._replace(blocks=blocks)


def _every(x: jax.Array, axis: int, step: int, first: int) -> jax.Array:
    return lax.index_in_dim(in_groups(x, axis, step), first, axis + 1, keepdims=False)


def _interleaved(parts: list[jax.Array], axis: int) -> jax.Array:
    return ungrouped(jnp.stack(parts, axis + 1), axis, len(parts) * parts[0].shape[axis])


# A dot of the codes, with the scales outside it


def _narrowed(x: jax.Array | Coded, product: Product) -> Coded:
    """The other operand as 8-bit codes."""
    if not isinstance(x, Coded):
        return activations.encoded(x, product.dot.contracting[1 - product.side][0])
    if x.coding.grid.bits == 8:
        return x
    codes = x.coding.grid.decode(x.codes(), jnp.int8)
    return Coded(codes, x.affine, x.coding._replace(format="int8", packed_axis=None))


def _as_numbers(q: Coded) -> Iterator[tuple[jax.Array, float]]:
    """For each place in a byte, 8-bit numbers and the level that a 1 among them stands for.

    Unsigned codes come less half their range. XLA fuses a mask into a dot, but no shift.
    """
    grid, stored = q.coding.grid, q.stored
    if not grid.is_integer:
        yield lax.bitcast_convert_type(stored, _NARROW_FLOATS[q.coding.format]), 1
        return
    signed = lambda bits: lax.bitcast_convert_type(bits, jnp.int8)
    if not grid.low:
        stored ^= np.uint8(0x80 if grid.bits == 8 else 0x88)
    if grid.bits == 8:
        yield signed(stored), 1
    else:
        yield signed((stored & 15) ^ 8) - 8, 1
        yield signed(stored & np.uint8(0xF0)), 1 / 16


def _scale_and_offset(q: Coded) -> tuple[jax.Array, jax.Array | None]:
    """An entry is `scale * level + offset`, for the levels of `_as_numbers`."""
    grid, (scale, shift) = q.coding.grid, q.numbers()
    middle = 2 ** (grid.bits - 1) if grid.is_integer and not grid.low else 0
    if shift is None:
        return scale, scale * middle if middle else None
    return scale, shift + scale * middle if q.coding.additive else (middle - shift) * scale


def _spread(part: jax.Array, coding: Coding, shared: Labels, group: int | None) -> jax.Array:
    """A number for each entry, but only one along `shared`, or one for each `group` of it."""
    for axis in shared:
        coding = _thinned(coding, axis, group or coding.shape[axis])
    return per_element(part, coding)


def _factored(
    x: jax.Array | Coded, q: Coded, product: Product, axes: Axes, form: Form
) -> jax.Array:
    coding, contracted, group, packed = (
        q.coding,
        product.contracted,
        form.group,
        q.coding.packed_axis,
    )
    lanes, x_contracted = 8 // coding.grid.bits, tuple(map(axes.x.index, contracted))
    scales_input = group is None and not forms.is_shared(coding, contracted)
    shared = product.free if scales_input else contracted
    scale, offset = (
        None if part is None else _spread(part, coding, shared, group)
        for part in _scale_and_offset(q)
    )
    assert scale is not None

    # With groups, the label of the contracted axis passes to the groups, which the dot keeps.
    partial = (*contracted, *axes.out) if group else axes.out
    within = len(axes.x) + len(axes.weight)
    as_result = lambda array, labels: _aligned(array, labels, partial)

    def grouped(array: jax.Array, labels: Labels, size: int) -> tuple[jax.Array, Labels]:
        if group is None:
            return array, labels
        axis = labels.index(contracted[0])
        return in_groups(array, axis, size), replaced(labels, axis, labels[axis], within)

    x_scale = None
    if isinstance(x, Coded):
        x_scale = as_result(_spread(x.numbers()[0], x.coding, x_contracted, group), axes.x)
        x = next(_as_numbers(x))[0]
    operand = x
    if scales_input:
        # The product of two small numbers would underflow in float16.
        dtype = jnp.float32 if x.dtype == jnp.float16 else x.dtype
        operand = (x.astype(jnp.float32) * _aligned(scale, axes.weight, axes.x)).astype(dtype)

    parts = []
    for lane, (numbers, unit) in enumerate(_as_numbers(q)):
        own, size = operand, group or 0
        if packed in contracted:
            own, size = _every(operand, axes.x.index(packed), lanes, lane), size // lanes
        numbers = numbers if x_scale is not None else numbers.astype(own.dtype)
        pair = grouped(own, axes.x, size), grouped(numbers, axes.weight, size)
        parts.append(_dot(*pair, partial, product, is_narrow=x_scale is not None) * unit)
    is_interleaved = packed in product.free
    total = (
        _interleaved(parts, partial.index(packed)) if is_interleaved else sum(parts[1:], parts[0])
    )
    if not scales_input:
        total *= as_result(scale, axes.weight)
    if offset is not None:
        terms = x.astype(jnp.float32)
        if scales_input:
            terms *= _aligned(offset, axes.weight, axes.x)
        terms, labels = grouped(terms, axes.x, group or 0)
        over = [labels.index(within)] if group else x_contracted
        sums = as_result(terms.sum(over, keepdims=True), labels)
        total += sums if scales_input else sums * as_result(offset, axes.weight)
    total = total if x_scale is None else total * x_scale
    return total.sum(0) if group else total


def _dot(
    x: tuple[jax.Array, Labels],
    weight: tuple[jax.Array, Labels],
    out: Labels,
    product: Product,
    is_narrow: bool,
) -> jax.Array:
    """The dot of two labelled arrays, in float32. They may be two kinds of float8."""
    (left, own), (right, theirs) = (x, weight) if product.side else (weight, x)
    common = [label for label in own if label in theirs]
    batch = [label for label in out if label in common]
    summed = [label for label in common if label not in out]
    places = lambda labels: (tuple(map(own.index, labels)), tuple(map(theirs.index, labels)))
    dot = dataclasses.replace(
        product.dot,
        contracting=places(summed),
        batch=places(batch),
        dtype=jnp.int32 if left.dtype == jnp.int8 else jnp.float32,
        precision=None if is_narrow else product.dot.precision,
    )
    labels = (*batch, *(label for label in (*own, *theirs) if label not in common))
    return _aligned(dot(left, right).astype(jnp.float32), labels, out)


# Microscaling


def _scaled(x: jax.Array | Coded, q: Coded, product: Product, axes: Axes) -> jax.Array:
    def matrix(array: jax.Array, axis: int) -> jax.Array:
        return jnp.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

    def operand(value: jax.Array | Coded, axis: int) -> tuple[jax.Array, jax.Array | None]:
        if not isinstance(value, Coded):
            return matrix(value, axis), None
        stored, dtype = matrix(value.stored, axis), _NARROW_FLOATS[value.coding.format]
        # JAX 0.10 scrambles a constant whose bytes are reinterpreted as 4-bit numbers.
        stored, exponents = lax.optimization_barrier(stored), value.parts[0]
        assert not isinstance(exponents, Coded)
        return (
            lax.bitcast_convert_type(stored, dtype).reshape(len(stored), -1),
            lax.bitcast_convert_type(matrix(exponents, axis), jnp.float8_e8m0fnu),
        )

    (axis,), sizes = product.contracted, dict(zip(axes.x, product.x.shape))
    (left, left_scale), (right, right_scale) = operand(x, axes.x.index(axis)), operand(q, axis)
    total = lax.scaled_dot(
        left,
        right,
        lhs_scale=left_scale,
        rhs_scale=right_scale,
        dimension_numbers=(((1,), (1,)), ((), ())),
        preferred_element_type=jnp.float32,
    )
    del sizes[axis]
    return _aligned(total.reshape(*sizes.values(), -1), (*sizes, 1 - axis), axes.out)


# No dot


def _planes(q: Coded) -> tuple[list[jax.Array], Coding]:
    """The levels at each place of a pack, so that a loop reads each byte once, and their coding."""
    coding, axis = q.coding, q.coding.packed_axis
    if axis is None or not forms.has_planes(coding):
        lanes = [q.codes()]
    else:
        lanes = packing.lanes(q.stored, axis, coding.grid.bits)
        coding = _thinned(coding, axis, len(lanes))
    # A lookup is one operation. The selects that stand in for it elsewhere are too many to fuse.
    return [coding.grid.looked_up(codes, jnp.float32) for codes in lanes], coding


def powers_of_two(exponents: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(exponents, jnp.float8_e8m0fnu).astype(jnp.float32)


def _numbers(q: Coded) -> tuple[jax.Array, jax.Array | None]:
    """For an A100, XLA writes out all the scales that bit operations decode, but fuses a cast."""
    (scale, shift), stored = q.numbers(), q.parts[0]
    is_power = q.coding.definition.scales == "e8m0"
    if isinstance(stored, Coded) or not is_power or scale.dtype != jnp.float32:
        return scale, shift
    return lax.platform_dependent(cuda=lambda: powers_of_two(stored), default=lambda: scale), shift


def _summed(x: jax.Array, q: Coded, product: Product, axes: Axes) -> jax.Array:
    contracted, packed, (planes, each) = product.contracted, q.coding.packed_axis, _planes(q)
    scale, shift = (None if part is None else per_element(part, each) for part in _numbers(q))
    is_interleaved = len(planes) > 1 and packed not in contracted
    row_labels = tuple(label for label in axes.x if label not in axes.weight)
    x = _aligned(x, axes.x, (*row_labels, *axes.weight))
    row_shape, shape = x.shape[: len(row_labels)], x.shape[len(row_labels) :]

    def total(terms: jax.Array) -> jax.Array:
        if terms.ndim - 1 not in contracted:
            axis = max(contracted, key=terms.shape.__getitem__)
            run = _RUN // len(planes) if axis == packed else _RUN
            terms = lax.optimization_barrier(in_groups(terms, axis, run).sum(axis + 1))
        return terms.sum(contracted, keepdims=True)

    def scaled(pairs: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        """The sum of planes times inputs. XLA writes out decoded scales that it needs twice."""
        assert scale is not None
        terms = functools.reduce(operator.add, (plane * inputs for plane, inputs in pairs))
        if shift is None:
            return terms * scale
        shifted = shift * functools.reduce(operator.add, (inputs for _, inputs in pairs))
        return terms * scale + shifted if each.additive else (terms - shifted) * scale

    def times(row: jax.Array) -> jax.Array:
        is_cut = packed is not None and len(planes) > 1 and row.shape[packed] > 1
        pairs = [
            (plane, _every(row, packed or 0, len(planes), n) if is_cut else row)
            for n, plane in enumerate(planes)
        ]
        if is_interleaved:
            return _interleaved([total(scaled([pair])) for pair in pairs], packed or 0)
        return total(scaled(pairs))

    rows = jnp.stack([times(row) for row in x.reshape(math.prod(row_shape), *shape)])
    rows = rows.reshape(*row_shape, *rows.shape[1:])
    return _aligned(rows, (*row_labels, *axes.weight), axes.out)
