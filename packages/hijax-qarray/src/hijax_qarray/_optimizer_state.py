"""`quantized_state`: an optimizer's state in 8 bits.

The state is plain arrays and no hi values, since it passes through code that knows only arrays:
Optax's other wrappers, Flax's optimizers and Orbax.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from hijax.typing import Tree
from hijax_qarray._codec import logarithmic


class QuantizedState(NamedTuple):
    """The fields' names and order are in users' checkpoints.

    Attributes:
        inner: The wrapped optimizer's state, with codes of the same shape for each large array.
        bounds: For each of its leaves, the bounds of the blocks, or None if it is not quantized.
        steps: How many steps were taken, which seeds the rounding.
    """

    inner: Tree
    bounds: list[jax.Array | None]
    steps: jax.Array


def quantized_state(optimizer: Any, *, min_size: int = 4096) -> Any:
    """Wrap an Optax optimizer, so that the large arrays of its state take 9 bits for each entry.

    Each step decodes the state, runs the optimizer in floats, and rounds the new state at random
    and without bias. Zeros, infinities and NaNs are kept, and a positive average stays positive.
    Integers and small arrays stay as they are. So does an array that starts as a copy of the
    parameters, as in a schedule-free optimizer, since it has to add up steps far smaller than itself.
    L-BFGS is refused, since it subtracts stored values from each other.

    Args:
        optimizer: Any `optax.GradientTransformation`.
        min_size: The fewest entries for which an array is quantized.

    Returns:
        An `optax.GradientTransformationExtraArgs`.
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            "quantized_state takes an Optax optimizer, such as optax.adam(1e-3), but got "
            f"{optimizer!r}. With a QuantizedOptimizer, it goes inside: "
            "QuantizedOptimizer(quantized_state(optax.adam(1e-3)))."
        )
    if not isinstance(min_size, int) or min_size < logarithmic.BLOCK:
        raise ValueError(
            f"min_size must be an integer of at least {logarithmic.BLOCK}, which is one block, "
            f"not {min_size!r}."
        )
    import optax  # It is no dependency, but whoever has such an optimizer has it.

    inner = optax.with_extra_args_support(optimizer)

    def is_large(x: object) -> bool:
        is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
        return is_float and x.dtype.itemsize > 1 and x.size >= min_size  # type: ignore[attr-defined]

    def init(params: Tree) -> QuantizedState:
        state = inner.init(params)
        is_lbfgs = lambda part: isinstance(part, optax.ScaleByLBFGSState)
        if any(map(is_lbfgs, jax.tree.leaves(state, is_lbfgs))):
            raise ValueError(
                "L-BFGS subtracts the last step's parameters from the new ones, and in 8 bits that "
                "difference would be only noise. Use it without quantized_state."
            )
        chosen = list(map(is_large, jax.tree.leaves(state)))
        for n in _copies_of_parameters(inner, params):
            chosen[n] = False
        return _encoded(state, chosen, jnp.zeros((), jnp.uint32))

    def update(
        updates: Tree, state: QuantizedState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, QuantizedState]:
        if not isinstance(state, QuantizedState):
            raise TypeError(
                f"This optimizer's state is a QuantizedState, not a {type(state).__name__}. Get it "
                "from the `init` of what quantized_state returned."
            )
        leaves, tree = jax.tree.flatten(state.inner)
        pairs = zip(leaves, state.bounds, strict=True)
        floats = [x if bounds is None else logarithmic.decode(x, bounds) for x, bounds in pairs]
        updates, new = inner.update(updates, tree.unflatten(floats), params, **extra)
        return updates, _encoded(new, [x is not None for x in state.bounds], state.steps + 1)

    return optax.GradientTransformationExtraArgs(init, update)


def _encoded(state: Tree, chosen: Sequence[bool], count: jax.Array) -> QuantizedState:
    leaves, tree = jax.tree.flatten(state)
    pairs = [
        logarithmic.encode(x, count * len(leaves) + n) if is_chosen else (x, None)
        for n, (x, is_chosen) in enumerate(zip(leaves, chosen, strict=True))
    ]
    return QuantizedState(tree.unflatten(x for x, _ in pairs), [x for _, x in pairs], count)


def _copies_of_parameters(optimizer: Any, params: Tree) -> list[int]:
    """Which leaves of the first state depend on the parameters' values. `vmap` maps just those."""
    found: list[int] = []
    probe = custom_vmap(lambda arrays: arrays)

    @probe.def_vmap
    def note(size: int, is_mapped: Sequence[dict[int, bool]], arrays: Tree) -> tuple[Tree, Tree]:
        found.extend(n for n, flag in is_mapped[0].items() if flag)
        return arrays, is_mapped[0]

    def start(params: Tree) -> None:
        leaves = enumerate(jax.tree.leaves(optimizer.init(params)))
        probe({n: x for n, x in leaves if isinstance(x, jax.Array)})

    stack = lambda params: jax.tree.map(lambda x: x[None], params)
    jax.eval_shape(lambda params: jax.vmap(start, axis_size=1)(stack(params)), params)
    return found
