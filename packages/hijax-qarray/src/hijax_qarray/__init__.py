"""Quantized arrays for JAX."""

from hijax_qarray import _pickles  # noqa: F401
from hijax_qarray._array.exchange import Codes, from_codes, to_codes
from hijax_qarray._array.qarray import QArray, QArrayP, QArraySpec, QArrayTy
from hijax_qarray._array.quantize import quantize
from hijax_qarray._calibration.calibrate import calibrate
from hijax_qarray._calibration.report import Cost, Costs
from hijax_qarray._conversions import dequantize, quantize_like
from hijax_qarray._models.model import quantize_model
from hijax_qarray._models.report import Choice, Choices
from hijax_qarray._models.tracing import find_input_axes
from hijax_qarray._models.trees import quantize_tree
from hijax_qarray._optimizer_state import quantized_state
from hijax_qarray._products import rules as _product_rules  # noqa: F401
from hijax_qarray._products.activations import with_activations
from hijax_qarray._products.dot import dot_q, matmul_q
from hijax_qarray._products.ragged import ragged_dot as ragged_dot_q
from hijax_qarray._products.taken import dot_q_taken
from hijax_qarray._rules import overloads as _overloads  # noqa: F401
from hijax_qarray._rules import writes as _writes  # noqa: F401
from hijax_qarray._training import QuantizedOptimizer
from hijax_qarray._transformed import rules as _transformed_rules  # noqa: F401
from hijax_qarray._transformed.matrix import Transformed

__all__ = [
    "Choice",
    "Choices",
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
    "dot_q_taken",
    "find_input_axes",
    "from_codes",
    "matmul_q",
    "quantize",
    "quantize_like",
    "quantize_model",
    "quantize_tree",
    "quantized_state",
    "ragged_dot_q",
    "to_codes",
    "with_activations",
]
