"""Quantized arrays for JAX."""

from hijax_qarray import _overloads as _overloads
from hijax_qarray import _transformed_rules as _transformed_rules
from hijax_qarray._activations import with_activations
from hijax_qarray._calibration.calibrate import calibrate
from hijax_qarray._calibration.report import Cost, Costs
from hijax_qarray._codes import Codes, from_codes, to_codes
from hijax_qarray._dot import dot_q, dot_q_general, matmul_q
from hijax_qarray._quantize import dequantize, quantize, quantize_like, quantize_tree
from hijax_qarray._ragged import ragged_dot as ragged_dot_q
from hijax_qarray._taken import dot_q_taken
from hijax_qarray._training import QuantizedOptimizer
from hijax_qarray._transformed import Transformed
from hijax_qarray._type import QArray, QArrayP, QArraySpec, QArrayTy

__all__ = [
    "Codes",
    "Cost",
    "Costs",
    "QArray",
    "QArrayP",
    "QArraySpec",
    "QArrayTy",
    "QuantizedOptimizer",
    "Transformed",
    "calibrate",
    "dequantize",
    "dot_q",
    "dot_q_general",
    "dot_q_taken",
    "from_codes",
    "matmul_q",
    "quantize",
    "quantize_like",
    "quantize_tree",
    "ragged_dot_q",
    "to_codes",
    "with_activations",
]
