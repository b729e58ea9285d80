"""What a plugin needs in order to offer kernels for quantized products."""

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
