"""Compiled CPU kernels for products with hijax's quantized arrays."""

from hijax_qarray_cpu._library import instruction_set

__all__ = ["instruction_set"]
