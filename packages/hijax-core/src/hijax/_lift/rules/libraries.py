"""The primitives of other libraries that `lift` can give hi values to."""

import importlib

from hijax._lift import deferred
from hijax._lift.lazy import Lazy
from hijax._lift.site import Site, rewrite
from hijax.typing import Tree, Value


@rewrite.register
def _unread(reading: None, site: Site, *operands: Value) -> Tree:
    equation = site.equation
    if equation.kind != "linear_solve" or "flatten" not in equation.params:
        return None
    settled = [(x.settled() or site.force(x)) if isinstance(x, Lazy) else x for x in operands]
    given = [x.value if isinstance(x, Lazy) else deferred.whole(x) for x in settled]
    # The program has called Lineax, so it is installed. Core does not depend on it.
    solve = importlib.import_module("hijax.lineax").solve_with_hi_values
    return solve(equation.raw.primitive, given, equation.params)
