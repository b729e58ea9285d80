"""The only code that imports JAX's internals or looks at its version."""

from hijax._adapter import version as version  # First, so that its check precedes the imports.
