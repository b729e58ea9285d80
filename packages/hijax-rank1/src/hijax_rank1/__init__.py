"""Rank-1 and low-rank matrices, and LoRA, for JAX.

A factored result is finite, and about as accurate, wherever the dense one is. The factors' own
sizes do not matter, since powers of two move between them as needed and sums are taken in float32
or wider. These are the special cases:

- A cast to a narrower range, such as float16, builds the dense array, because a factor alone could
  overflow. So does a cast to bfloat16 at rank 2 or more, because rounding each term would lose a
  small `a - b`. To keep the matrix factored, cast the factors.
- A cast of a `LoRA` to bfloat16 rounds the base as if it had no adapter, and keeps the factors.
- With an infinity among the inputs, the same entries are not finite as in the dense result, but
  they may be NaN where those are infinite.
- A scaling inside `shard_map` multiplies the left factor as it is, because the devices could not
  agree on a power of two.
- Under `hijax.jit`, in float32 or wider, the gradient of a determinant with respect to the factors
  is accurate at any condition number. Otherwise it is as accurate as the dense one.
- The backward pass of a slice, of a product with sharded operands, or of a product in a wider dtype
  builds a dense cotangent. For the last, cast the factors up first.

`hijax.apply_tangent` moves a factored or shifted matrix along its dense gradient, and keeps its
rank. It takes two sweeps of alternating least squares, each of which costs a few products with the
gradient. The result is close to the best approximation of that rank, and no further from the target
than the old matrix was.
"""

from hijax_rank1 import _lora_rules, _overloads  # noqa: F401  (They register the rules.)
from hijax_rank1._adapters import attach_adapters, detach_adapters, init_adapters, merge_adapters
from hijax_rank1._lora import LoRA, lora
from hijax_rank1._norms import norm, trace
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
    "detach_adapters",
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
