"""The exceptions and warnings that hijax defines."""

from typing import NoReturn


class PluginWarning(UserWarning):
    """An installed plugin could not be loaded, and is left out."""


class DenseWarning(UserWarning):
    """Plain JAX built the dense array of a large hi value, which `lift` might have spared."""


class PluginConflictError(RuntimeError):
    """Two packages claim the same class, name or rule."""


class MaterializationError(TypeError):
    """An operation needed a hi value's array, which nobody asked for, or `strict=True` forbids."""


class UnreadableComponentError(AttributeError):
    """Code outside a primitive read a component of a tracer."""


def refuse_jacobian(stack: object, *where: object) -> NoReturn:
    """JAX calls this as the method `_split`, to cut a stack of derivatives into a Jacobian's blocks."""
    raise AttributeError(
        "JAX's own Jacobians need derivatives that are arrays, but these are hi values. Use "
        "hijax.jacrev, hijax.jacfwd or hijax.hessian."
    )
