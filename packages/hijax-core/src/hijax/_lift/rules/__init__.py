"""What `lift` does with each family of equations: which records it offers to a type's rules."""

# Each of these registers its family with `site.rewrite`.
from hijax._lift.rules import entrywise, indexing, layout, libraries, products  # noqa: F401
