"""`hijax.jit`."""
