"""Quantized arrays for JAX."""

from hijax_qarray._dot import dot_q, matmul_q
from hijax_qarray._quantize import dequantize, quantize, quantize_like, quantize_tree
from hijax_qarray._training import QuantizedOptimizer
from hijax_qarray._type import QArray, QArrayP, QArraySpec, QArrayTy

__all__ = [
    "QArray",
    "QArrayP",
    "QArraySpec",
    "QArrayTy",
    "QuantizedOptimizer",
    "dequantize",
    "dot_q",
    "matmul_q",
    "quantize",
    "quantize_like",
    "quantize_tree",
]
