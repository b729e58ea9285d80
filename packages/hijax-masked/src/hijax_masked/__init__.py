"""Masked arrays for JAX, as in `numpy.ma`, in code that was written for arrays."""

from hijax_masked import _functions, _rules  # noqa: F401  They register the rules.
from hijax_masked._array import MaskedArray, masked

__all__ = ["MaskedArray", "masked"]
