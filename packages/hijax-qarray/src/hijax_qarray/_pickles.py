"""A pickle names the module of each class in it, so the names that releases wrote stay valid."""

import sys

from hijax_qarray import _transformed
from hijax_qarray._array import pair, qarray
from hijax_qarray._transformed import matrix

sys.modules["hijax_qarray._type"] = qarray
sys.modules["hijax_qarray._pair"] = pair
vars(_transformed).update(Transformed=matrix.Transformed, TransformedTy=matrix.TransformedTy)
