"""The array operations that a type can take over, with `hijax.overload` or `hijax_overload`.

Each record is callable on arrays, and that call defines what it means. Axes are never negative.
"""

from hijax.operations._attention import Attention
from hijax.operations._base import Function, Operation, Primitive
from hijax.operations._entrywise import (
    Add,
    AddDiagonal,
    Cast,
    Compare,
    Elementwise,
    Scale,
    ScaleAxis,
    Where,
)
from hijax.operations._indexing import Gather, Scatter, Slice, Take, UpdateSlice
from hijax.operations._layout import (
    Broadcast,
    Concatenate,
    Pad,
    Reshape,
    Reverse,
    Split,
    Stack,
    Transpose,
)
from hijax.operations._products import (
    Convolution,
    Dot,
    MatMul,
    RaggedDot,
    TakenDot,
    TransposedMatMul,
)
from hijax.operations._reductions import Accumulate, Reduce

__all__ = [
    "Accumulate",
    "Add",
    "AddDiagonal",
    "Attention",
    "Broadcast",
    "Cast",
    "Compare",
    "Concatenate",
    "Convolution",
    "Dot",
    "Elementwise",
    "Function",
    "Gather",
    "MatMul",
    "Operation",
    "Pad",
    "Primitive",
    "RaggedDot",
    "Reduce",
    "Reshape",
    "Reverse",
    "Scale",
    "ScaleAxis",
    "Scatter",
    "Slice",
    "Split",
    "Stack",
    "Take",
    "TakenDot",
    "Transpose",
    "TransposedMatMul",
    "UpdateSlice",
    "Where",
]
