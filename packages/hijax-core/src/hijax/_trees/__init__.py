"""Pytrees and Flax NNX models whose leaves may be hi values."""

# A pickle of a tree from `to_arrays` may hold these names.
from hijax._types.parts import Kind as _Kind  # noqa: F401
from hijax._types.parts import Parts as Arrays  # noqa: F401
