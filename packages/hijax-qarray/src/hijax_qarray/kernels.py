"""What a plugin needs in order to offer kernels for quantized products.

A quantized `dot_general` arrives at the `hijax_kernel` hook as `dot_q`, and `ragged_dot` as
`ragged_dot_q`. Under `lift`, a product with a scan's layer or with chosen experts is offered first
as `dot_q_taken`, which has the whole stack.

`pallas_call` also takes a hi value as an argument. A `BlockSpec` is then over the value's own axes,
and the kernel reads a block as a smaller value of the same type. A block that would cut through a
group is an error. That has run only with `interpret=True`, so for a real device pass the
components.
"""

from hijax_qarray._products.activations import rounded
from hijax_qarray._products.chips import Chip, find_chip
from hijax_qarray._products.forms import Form, Method
from hijax_qarray._products.matrices import Arrangement, Declined, Matrices, merged_block
from hijax_qarray._products.plain import plain_form

__all__ = [
    "Arrangement",
    "Chip",
    "Declined",
    "Form",
    "Matrices",
    "Method",
    "find_chip",
    "merged_block",
    "plain_form",
    "rounded",
]
