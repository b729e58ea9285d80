"""Comparing static values: the fields of a type and the params of a primitive."""

from typing import Any

import numpy as np

_FLOATS, _COMPLEX = (float, np.floating), (complex, np.complexfloating)


def kinds_of(static: Any) -> Any:
    """What tells 2 from 2.0, which are equal, but promote an array's dtype in different ways."""
    if isinstance(static, tuple):
        return tuple(map(kinds_of, static))
    return isinstance(static, _FLOATS) + 2 * isinstance(static, _COMPLEX)
