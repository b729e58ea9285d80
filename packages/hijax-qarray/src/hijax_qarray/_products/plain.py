"""What becomes of each of the package's products on an accelerator when no kernel takes it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from hijax.operations import Dot, RaggedDot
from hijax.typing import Type
from hijax_qarray._array.qarray import QArrayTy
from hijax_qarray._codec.axes import at_most, replaced
from hijax_qarray._codec.decoding import Coding
from hijax_qarray._products import (
    convolution,
    dot,
    forms,
    gradients,
    narrow,
    narrow_ragged,
    ragged,
    taken,
)
from hijax_qarray._products.chips import Chip
from hijax_qarray._products.forms import Form, Method, Product


def plain_form(primitive: Any, chip: Chip) -> Form | None:
    """The form of one application of a primitive in plain XLA, or None if it is no product."""
    is_one: Callable[[object, Any], bool] = isinstance
    if is_one(primitive, (dot.dot_q, taken.dot_q_taken)):
        return _of_dot(primitive.in_avals[:2], primitive.dot, primitive.out_aval, chip)
    if is_one(primitive, ragged.ragged_dot):
        return _of_ragged(primitive.in_avals[0], primitive.in_avals[1], primitive.ragged, chip)
    if is_one(primitive, convolution.convolve):
        is_small = at_most(primitive.in_avals[1].size, forms.SMALLEST)
        return Form(Method.DECODED, why_dense=None if is_small else "XLA fuses nothing into it")
    return None


def _codings(types: Sequence[Type], op: Dot | RaggedDot) -> list[Coding | None]:
    """How the operands are coded, once a weight that `is_narrow` has rounded its input."""
    recipe = gradients.input_recipe(types, op.contracting)
    return [ty._coding if isinstance(ty, QArrayTy) else recipe and recipe.coding for ty in types]


def _of_narrow(types: Sequence[Type], op: Dot, chip: Chip) -> Form | None:
    """None where the product is handed on to another, which has a form of its own."""
    left, right = _codings(types, op)
    if not (left and right and gradients.format_of(types, op.contracting)):
        return None
    return _of_codes(left, right, op, chip)


def _of_codes(left: Coding, right: Coding, op: Dot, chip: Chip) -> Form | None:
    if not narrow.are_direct(left, right, op.contracting):
        return None
    if left.format != narrow.MICROSCALED:
        return Form(Method.NARROW, is_direct=True)
    if chip.platform == "tpu":
        return Form(Method.DECODED, why_dense="a TPU cannot multiply microscaled codes")
    return Form(Method.SCALED, is_direct=True)


def _of_dot(types: Sequence[Type], op: Dot, result: Type, chip: Chip) -> Form | None:
    if any(isinstance(ty, QArrayTy) and gradients.is_narrow(ty._coding) for ty in types):
        return _of_narrow(types, op, chip)

    def shard(ty: Type, spec: list[Any]) -> Coding | jax.ShapeDtypeStruct:
        sizes = [math.prod(result.sharding.mesh.shape[n] for n in dot.names(e)) for e in spec]
        shape = tuple(n // parts for n, parts in zip(ty.shape, sizes))
        if isinstance(ty, QArrayTy):
            return ty._coding._replace(shape=shape)
        return jax.ShapeDtypeStruct(shape, ty.dtype)

    operands = list(map(shard, types, dot.shard_specs(types, op)))
    side, op = int(isinstance(operands[1], Coding)), dot.local(op, result)
    if all(isinstance(ty, Coding) for ty in operands):
        side = int(at_most(*(math.prod(ty.shape) for ty in operands)))
    x, weight = operands[1 - side], operands[side]
    assert isinstance(weight, Coding)
    return _on_one_device(x, weight, op, side, chip)


def _on_one_device(
    x: Coding | jax.ShapeDtypeStruct, weight: Coding, op: Dot, side: int, chip: Chip
) -> Form:
    if isinstance(x, Coding):
        weight = weight._replace(activations=None)
        if (form := forms.choose(Product(x, weight, op, side), chip)).method != Method.DECODED:
            return form
        x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return forms.choose(Product(x, weight, op, side), chip)


def _of_ragged(x: Type, q: QArrayTy, op: RaggedDot, chip: Chip) -> Form:
    rows, group, coded = x.shape[op.ragged], op.group or 0, _codings((x, q), op)[0]
    is_trained = gradients.format_of((x, q), op.contracting)
    if is_trained and coded and narrow_ragged.are_direct(coded, q._coding, op):
        return Form(Method.NARROW, is_direct=True)
    if not at_most(rows, ragged.FEW_ROWS):
        why = f"with {rows} rows, the stack is decoded for one ragged dot"
        return Form(Method.DECODED, why_dense=why if q.size > forms.SMALLEST else None)
    tile, one = ragged.tile_size(rows, q.shape[group]), ragged.of_one_expert(op)
    shape, blocks, packed = q.shape, q.blocks, q._coding.packed_axis
    expert = q._coding._replace(
        shape=replaced(shape, group),
        blocks=replaced(blocks, group),
        packed_axis=None if packed in (None, group) else packed - (packed > group),
    )
    if gradients.is_narrow(expert):
        expert = expert._replace(activations=None, gradients=None)
    if coded is None:
        part = jax.ShapeDtypeStruct(replaced(x.shape, op.ragged, tile), x.dtype)
        form = _on_one_device(part, expert, one, 1, chip)
    else:
        coded = coded.resized(op.ragged, tile)
        direct = _of_codes(coded, expert, one, chip) if is_trained else None
        form = direct or _on_one_device(coded, expert, one, 1, chip)
    # The loop over experts copies the codes of each.
    return Form(form.method, form.group, why_dense=form.why_dense)
