"""The only code that imports JAX's internals or looks at its version."""

from hijax._jax import version as version
