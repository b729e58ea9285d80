"""The exceptions and warnings that hijax defines."""


class PluginWarning(UserWarning):
    """An installed plugin could not be loaded, and is left out."""


class PluginConflictError(RuntimeError):
    """Two packages claim the same class, name or rule."""


class MaterializationError(TypeError):
    """An operation needed a hi value's array, which `strict=True` or `implicit=False` forbids."""


class UnreadableComponentError(AttributeError):
    """Code outside a primitive read a component of a tracer."""
