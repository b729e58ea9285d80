"""Rank-1 and low-rank matrices, and LoRA, for JAX."""

from hijax_rank1 import _lora_rules, _overloads  # noqa: F401  (They register the rules.)
from hijax_rank1._adapters import attach_adapters, init_adapters, merge_adapters
from hijax_rank1._linalg import norm, trace
from hijax_rank1._lora import LoRA, lora
from hijax_rank1._products import inner, matmul_r1
from hijax_rank1._systems import logdet, slogdet, solve
from hijax_rank1._truncation import approximate, recompress
from hijax_rank1._types import LowRank, Rank1, Rank1Ty, factors, low_rank, outer

__all__ = [
    "LoRA",
    "LowRank",
    "Rank1",
    "Rank1Ty",
    "approximate",
    "attach_adapters",
    "factors",
    "init_adapters",
    "inner",
    "logdet",
    "lora",
    "low_rank",
    "matmul_r1",
    "merge_adapters",
    "norm",
    "outer",
    "recompress",
    "slogdet",
    "solve",
    "trace",
]
