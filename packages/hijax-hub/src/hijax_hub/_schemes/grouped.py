"""Integers in groups, as GPTQ, AWQ and compressed-tensors all hold them once unpacked."""

from typing import Annotated, Any

import numpy as np
import pydantic

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, constant
from hijax_hub._permuted import Permuted
from hijax_hub._schemes.layer import Layer
from hijax_qarray import from_codes


def _group(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("it must be positive, or -1 for a whole row")
    return size


GroupSize = Annotated[int, pydantic.AfterValidator(_group)]


def group_of(size: int, inputs: int) -> int:
    """How many of a row's inputs share a scale."""
    return inputs if size == -1 else min(size, inputs)


def weight(
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    order: np.ndarray | None,
    bits: int,
    group: int,
) -> Any:
    """`(codes - zeros) * scales` from unsigned codes `[N, K]`, in the dtype of the scales `[N, G]`.

    With no zeros, the middle code is zero. `order` lists the columns group by group.
    """
    if order is not None:
        return hijax.pack(
            Permuted, weight(codes[:, order], scales, zeros, None, bits, group), order
        )
    options: dict[str, Any] = {"blocks": (1, group), "dtype": scales.dtype}
    if zeros is None:
        return from_codes(_bits.signed(codes, bits), scales, format=f"int{bits}", **options)
    # A byte for each zero point is simplest to decode, unless it adds over 4.5% to the weight.
    stored = bits * group + 8 * scales.dtype.itemsize + bits
    zero_point: Any = zeros
    if 8 - bits > 0.045 * stored:
        zero_point = from_codes(
            zeros, 1.0, format=f"uint{bits}", blocks=(None, None), packed_axis=0
        )
    return from_codes(codes, scales, zero_point=zero_point, format=f"uint{bits}", **options)


def scattering(layer: Layer, suffix: str, inputs: int, group: int) -> list[Part]:
    """The columns' order as a part, if the tensor that gives each one's group scatters them."""
    if suffix not in layer:
        return []
    entry = layer.take(suffix, ["int32", "int64"], [inputs])
    groups, consecutive = entry.read(), np.arange(inputs) // group
    if (groups == consecutive).all():
        return []
    if (np.sort(groups) != consecutive).any():
        layer.refuse(f"{layer.name + suffix!r} does not make groups of {group}, as its config says")
    order = np.argsort(groups, kind="stable").astype(np.int32)
    return [constant(order, entry.nbytes)]
