"""Transformations that take hi values wherever JAX's take arrays."""
