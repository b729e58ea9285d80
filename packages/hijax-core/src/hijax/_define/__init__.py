"""The short forms, `@hitype` and `@primitive`, which derive what their authors leave out."""
