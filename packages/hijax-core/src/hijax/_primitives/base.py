"""`HiPrim`, the base class of primitives."""

from typing import Any, ClassVar

import jax

from hijax._primitives import checks, rules
from hijax._primitives.dispatch import Application


class HiPrim:
    """An operation that JAX traces as one equation, and transforms by the rules defined here.

    A subclass sets three attributes and then calls `super().__init__()`. It must define `expand`;
    each other method is needed only by the transformation that it names.

    Attributes:
        in_avals: A tuple with the type, or pytree of types, of each argument.
        out_aval: The type, or pytree of types, of the result.
        params: Hashable static parameters, which also become attributes.
        effects: The JAX effects of `expand`, if it has any.
        aliases: Whether a result may share buffers with a hi argument, as when a container is built
            or read. Otherwise, outside `jit`, they are copied, so that donating one spares the other.
    """

    in_avals: tuple[Any, ...]
    out_aval: Any
    params: dict[str, Any]
    effects: frozenset[Any] = frozenset()
    aliases: ClassVar[bool] = False

    _applied_as: ClassVar[type[Application]] = Application

    def __init__(self) -> None:
        checks.check_definition(self)
        self._application = self._applied_as(self)
        checks.check_resolved(self._application)
        self.__dict__.update(self.params)

    def __call__(self, *args: Any) -> Any:
        """Apply the primitive to arguments of the types in `in_avals`."""
        return application_of(self)(*args)

    @rules.placeholder
    def expand(self, *args: Any) -> Any:
        """Compute the result with JAX operations. Hi arguments arrive as their value classes."""
        raise NotImplementedError(
            f"{type(self).__name__} has no implementation. Define `expand` on it."
        )

    @rules.placeholder
    def jvp(self, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        """Return the result and its tangent. An input tangent may be a `Zero`."""
        raise self._application.missing("jvp")

    @rules.placeholder
    def vjp_fwd(self, nzs_in: tuple[Any, ...], /, *args: Any) -> tuple[Any, Any]:
        """Return the result and residuals. `nzs_in` says which arguments are differentiated."""
        raise self._application.missing("vjp")

    @rules.placeholder
    def vjp_bwd_retval(self, residuals: Any, cotangent: Any, /) -> tuple[Any, ...]:
        """Return each argument's cotangent, or None for zero. Parts of `cotangent` may be `Zero`."""
        raise self._application.missing("vjp")

    @rules.placeholder
    def vjp_bwd(self, residuals: Any, cotangent: Any, /, *accumulators: Any) -> None:
        """In place of `vjp_bwd_retval`: pass each argument's cotangent to its `.accum`."""
        raise self._application.missing("vjp")

    @rules.placeholder
    def lin(self, nzs_in: tuple[Any, ...], /, *args: Any) -> tuple[Any, Any]:
        """For `jax.linearize`, return the result and residuals."""
        raise self._application.missing("linearize")

    @rules.placeholder
    def linearized(self, residuals: Any, /, *tangents: Any) -> Any:
        """For `jax.linearize`, return the result's tangent."""
        raise self._application.missing("linearize")

    @rules.placeholder
    def transpose(self, cotangent: Any, /, *args: Any) -> None:
        """For a linear primitive: pass a cotangent to each argument that is a `GradAccum`."""
        raise self._application.missing("transpose")

    @rules.placeholder
    def batch(
        self, axis_data: Any, args: tuple[Any, ...], dims: tuple[Any, ...]
    ) -> tuple[Any, Any]:
        """Return the batched result and its batch axis. `dims` is None for unbatched arguments."""
        raise self._application.missing("batch")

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

    def __hash__(self) -> int:
        return hash(self._application.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HiPrim) and self._application.key == other._application.key

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        return self._application.name + (f"[{params}]" if params else "")


def application_of(primitive: HiPrim) -> Application:
    """The primitive's flat signature and resolved rules."""
    try:
        return primitive._application
    except AttributeError:
        raise TypeError(
            f"{type(primitive).__name__}.__init__ must end by calling `super().__init__()`."
        ) from None


def application_of_any(cls: type[HiPrim]) -> Application:
    """Stands for every application of a class, having no types or params."""
    blank = object.__new__(cls)
    blank.in_avals, blank.out_aval, blank.params = (), (), {}
    blank._application = cls._applied_as(blank)
    del blank.in_avals, blank.out_aval
    return blank._application
