"""Making the compiler move a value's components between devices, and not the array that they encode."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from hijax._jax import late_choices, lowering, scope, tracing, values
from hijax.typing import Tree, Value


def decode_late(
    function: Callable[..., jax.Array], *args: Tree, locally: Callable[..., jax.Array] | None = None
) -> jax.Array:
    """In a primitive's implementation, `function(*args)`, which decodes some arguments and uses them.

    Where the compiler chooses shardings, it would decode each shard and then exchange the large
    arrays. This makes it exchange the components of every argument that is not a plain array, and
    decode afterwards.

    Args:
        function: Gives one array. It must close over no traced value.
        *args: Arrays, and hi values or pytrees.
        locally: The same function for when the compiler chooses no shardings. It is free to slice
            and loop, which would make the compiler gather its arguments.
    """
    leaves, tree = jax.tree.flatten(args)
    types = list(map(values.typeof, leaves))
    is_encoded = [
        not isinstance(arg, jax.Array)
        for arg in args
        for leaf in jax.tree.leaves(arg)
        for _ in lowering.lo_types(values.typeof(leaf))
    ]

    def flat(f: Callable[..., jax.Array]) -> tracing.FlatFunction:
        def run(*arrays: Value) -> list[Value]:
            with scope.expanding():
                return [f(*tree.unflatten(lowering.raise_all(types, arrays)))]

        return run

    def partitioned(*arrays: Value) -> list[Value]:
        pairs = zip(arrays, is_encoded)
        late = [late_choices.sharded_by_its_uses(x) if encoded else x for x, encoded in pairs]
        # The second copy shows the compiler how the result is sharded. It is dropped afterwards,
        # since only then can the compiler see that the condition is true.
        always = late_choices.sharded_by_its_uses(jnp.array(True))
        return [lax.select(always, *flat(function)(*late), *flat(function)(*arrays))]

    arrays = lowering.lower_all(types, leaves)
    avals = list(map(values.typeof, arrays))
    usual = function if locally is None or late_choices.has_auto_axes(avals) else locally
    if not tracing.is_staging():
        return usual(*args)
    return late_choices.choose(flat(usual), partitioned, _is_partitioned, *arrays)[0]


def _is_partitioned(purpose: late_choices.Purpose) -> bool:
    return purpose.has_auto_axes or purpose.is_placed_late
