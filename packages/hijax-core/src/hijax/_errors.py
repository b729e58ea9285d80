"""The exceptions and warnings that hijax defines."""


class PluginWarning(UserWarning):
    """An installed plugin could not be loaded, and is left out."""


class PluginConflictError(RuntimeError):
    """Two packages claim the same class, name or rule."""


class MaterializationError(TypeError):
    """Under `strict=True`, an operation needed the dense array of a hi value."""
