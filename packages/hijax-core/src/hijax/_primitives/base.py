"""`HiPrim`, the base class of primitives."""

from typing import Any

import jax

from hijax._primitives import checks, dispatch, rules
from hijax._types.static import kinds_of


class HiPrim:
    """An operation that JAX traces as one equation, and transforms by the rules defined here.

    A subclass sets three attributes and then calls `super().__init__()`. It must define `expand`;
    each other method is needed only by the transformation that it names.

    Attributes:
        in_avals: A tuple with the type, or pytree of types, of each argument.
        out_aval: The type, or pytree of types, of the result.
        params: Hashable static parameters, which also become attributes.
        effects: The JAX effects of `expand`, if it has any.
    """

    in_avals: tuple[Any, ...]
    out_aval: Any
    params: dict[str, Any]
    effects: frozenset[Any] = frozenset()

    # Whether rule results are resharded, and summed or cast over manual axes, to fit their types.
    _fits_results = False

    def __init__(self) -> None:
        checks.check_definition(self)
        rules.check_consistent(self)
        self._in_types, self._in_tree = jax.tree.flatten(tuple(self.in_avals))
        self._out_types, self._out_tree = jax.tree.flatten(self.out_aval)
        checks.check_signature(self)
        self.__dict__.update(self.params)

    def __call__(self, *args: Any) -> Any:
        """Apply the primitive to arguments of the types in `in_avals`."""
        return dispatch.apply(self, args)

    @rules.placeholder
    def expand(self, *args: Any) -> Any:
        """Compute the result with JAX operations. Hi arguments arrive as their value classes."""
        raise NotImplementedError(f"{self._name} has no implementation. Define `expand` on it.")

    @rules.placeholder
    def jvp(self, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        """Return the result and its tangent. An input tangent may be a `Zero`."""
        raise rules.missing(self, "jvp")

    @rules.placeholder
    def vjp_fwd(self, nzs_in: tuple[Any, ...], /, *args: Any) -> tuple[Any, Any]:
        """Return the result and residuals. `nzs_in` says which arguments are differentiated."""
        raise rules.missing(self, "vjp")

    @rules.placeholder
    def vjp_bwd_retval(self, residuals: Any, cotangent: Any, /) -> tuple[Any, ...]:
        """Return each argument's cotangent, or None for zero. Parts of `cotangent` may be `Zero`."""
        raise rules.missing(self, "vjp")

    @rules.placeholder
    def vjp_bwd(self, residuals: Any, cotangent: Any, /, *accumulators: Any) -> None:
        """In place of `vjp_bwd_retval`: pass each argument's cotangent to its `.accum`."""
        raise rules.missing(self, "vjp")

    @rules.placeholder
    def lin(self, nzs_in: tuple[Any, ...], /, *args: Any) -> tuple[Any, Any]:
        """For `jax.linearize`, return the result and residuals."""
        raise rules.missing(self, "linearize")

    @rules.placeholder
    def linearized(self, residuals: Any, /, *tangents: Any) -> Any:
        """For `jax.linearize`, return the result's tangent."""
        raise rules.missing(self, "linearize")

    @rules.placeholder
    def transpose(self, cotangent: Any, /, *args: Any) -> None:
        """For a linear primitive: pass a cotangent to each argument that is a `GradAccum`."""
        raise rules.missing(self, "transpose")

    @rules.placeholder
    def batch(
        self, axis_data: Any, args: tuple[Any, ...], dims: tuple[Any, ...]
    ) -> tuple[Any, Any]:
        """Return the batched result and its batch axis. `dims` is None for unbatched arguments."""
        raise rules.missing(self, "batch")

    @rules.placeholder
    def dce(self, used_outs: Any) -> tuple[Any, Any, "HiPrim | None"]:
        """Drop work for unused results: return `(used_ins, produced_outs, primitive)`.

        The first two are booleans or pytrees of them, and the primitive takes and returns just
        those. A primitive of None removes the equation. A second parameter, `live_ins`, is
        optional.
        """
        if any(jax.tree.leaves(used_outs)) or self.effects:
            return True, True, self
        return False, False, None

    @rules.placeholder
    def remat(self, policy: Any, /, *args: Any) -> tuple[Any, ...]:
        """Return `(result, saved, recompute)`, where `recompute(saved, *args)` repeats the result.

        `(result, recompute)` with `recompute(*args)` will also do. JAX asks only when its
        `jax_remat3` option is on.
        """
        return self(*args), (), lambda _, *args: self(*args)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _own_rule(self, transformation: str) -> Any:
        return rules.from_methods(self, transformation)

    def _derived_rule(self, transformation: str) -> Any:
        return None

    def _key(self) -> tuple[Any, ...]:
        types = tuple(self._in_types), self._in_tree, tuple(self._out_types), self._out_tree
        return type(self), tuple(self.params.items()), kinds_of(tuple(self.params.values())), types

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HiPrim) and self._key() == other._key()

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        return f"{self._name}[{params}]" if params else self._name
