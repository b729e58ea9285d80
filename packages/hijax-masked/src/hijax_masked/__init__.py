"""Masked arrays for JAX, as in `numpy.ma`, in code that was written for arrays.

A plain array counts as one that misses nothing. An entry of a result is missing in these cases:

- Entrywise maths, comparisons and `astype`: where any operand is. Also where `log`, `sqrt`, a
  division, a power, or an inverse sine, cosine or hyperbolic tangent is not finite.
- `where`: where the condition is, or the entry that it chooses.
- `sum`, `prod`, `max`, `min`, `any`, `all`, `mean`, `average`, `median`, `quantile` and
  `logsumexp`: where every entry of the slice is.
- `var` and `std`: where no more than `ddof` entries are present.
- `cov`, which takes only its default options: where two rows have fewer than two columns in common.
- `softmax`, `cumsum` and its kin: where the entry itself is. The other entries are computed without
  it.
- `@`, `dot` and `einsum`: where no term has both of its factors, as in `numpy.ma.dot`.
- Convolutions: where any entry of the window is, as in `numpy.ma.convolve`.
- Indexing, joins, padding, reshaping and `.at[].set`: where the entry that moves there is.
  `.at[].add` and its kin also keep the target's gaps.

`sort` and `top_k` put missing entries last, and a descending sort puts them first. `argmax`,
`argmin` and `argsort` give plain arrays, and a slice with no entry gives 0. Functions that JAX
builds from all these, such as `jax.nn.log_softmax` and `jnp.linalg.norm`, follow from them.
"""

from hijax_masked import _functions, _rules  # noqa: F401  They register the rules.
from hijax_masked._array import MaskedArray, masked

__all__ = ["MaskedArray", "masked"]
