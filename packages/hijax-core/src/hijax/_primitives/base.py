"""`HiPrim`, the base class of primitives."""

import functools
import inspect
from typing import Any, ClassVar

import jax

from hijax._jax import binding
from hijax._jax.values import TreeDef
from hijax._primitives import autodiff, checks, rules
from hijax._primitives.dispatch import Application
from hijax.typing import AxisData, Tree, Type


class HiPrim:
    """An operation that JAX traces as one equation, and transforms by the rules defined here.

    A subclass sets three attributes and then calls `super().__init__()`. It must define `expand`;
    each other method is needed only by the transformation that it names.

    Tangents and parts of a cotangent may be a symbolic `Zero`. Arguments, and the results of
    `expand` and of each rule, are checked against the declared shapes, dtypes and shardings.
    `batch` is called even if no argument is batched, and `move_batch_axis`, `bdims_at_front`,
    `unmap_avals` and `vmap_rule` help to write it.

    Attributes:
        in_avals: A tuple with the type, or pytree of types, of each argument.
        out_aval: The type, or pytree of types, of the result.
        params: Hashable static parameters, which also become attributes.
        effects: The JAX effects of `expand`, if it has any.
        aliases: Whether a result may share buffers with a hi argument, as when a container is built
            or read. Otherwise, outside `jit`, they are copied, so that donating one spares the other.
        skip_linearization_on_zero_tangents: Set it to False to have `vjp_fwd` or `lin` called even
            when no argument is differentiated. That needs JAX 0.11.
    """

    in_avals: tuple[Any, ...]
    out_aval: Any
    params: dict[str, Any]
    effects: frozenset[Any] = frozenset()
    aliases: ClassVar[bool] = False
    skip_linearization_on_zero_tangents: bool = True

    _applied_as: ClassVar[type[Application]] = Application

    def __init__(self) -> None:
        checks.check_definition(self)
        self._application = self._applied_as(self)
        checks.check_resolved(self._application)
        self.__dict__.update(self.params)
        if self._application.defines("check") and _accepts(type(self).check, self, *self.in_avals):
            type(self).check(self, *self.in_avals)

    @functools.cached_property
    def in_avals_flat(self) -> list[Type]:
        """The leaves of `in_avals`."""
        return self._application.in_types

    @functools.cached_property
    def out_avals_flat(self) -> list[Type]:
        """The leaves of `out_aval`."""
        return self._application.out_types

    @functools.cached_property
    def in_tree(self) -> TreeDef:
        """The structure of `in_avals`."""
        return self._application.in_tree

    @functools.cached_property
    def out_tree(self) -> TreeDef:
        """The structure of `out_aval`."""
        return self._application.out_tree

    @rules.placeholder
    def check(self, *arg_types: Tree) -> None:
        """Raise if the primitive does not apply to these types. Construction calls it."""

    def pp_params(self) -> dict[str, Any]:
        """The params that a printed jaxpr shows."""
        return {name: value for name, value in self.params.items() if not name.startswith("_")}

    @rules.placeholder
    def staging(self, trace: Any, source_info: Any, /, *args: Tree) -> Tree:
        """Record the primitive in a jaxpr. An override may apply other operations in its place."""
        applied = self._application
        flat = applied.in_tree.flatten_up_to(args)
        return applied.out_tree.unflatten(binding.emit(applied, trace, source_info, flat))

    def __call__(self, *args: Tree) -> Any:
        """Apply the primitive to arguments of the types in `in_avals`."""
        return application_of(self)(*args)

    @rules.placeholder
    def expand(self, *args: Tree) -> Tree:
        """Compute the result with JAX operations. Hi arguments arrive as their value classes."""
        raise NotImplementedError(
            f"{type(self).__name__} has no implementation. Define `expand` on it."
        )

    @rules.placeholder
    def jvp(self, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        """Return the result and its tangent. An input tangent may be a `Zero`."""
        raise self._application.missing("jvp")

    @rules.placeholder
    def vjp_fwd(self, nzs_in: tuple[Any, ...], /, *args: Tree) -> tuple[Any, Any]:
        """Return the result and residuals. `nzs_in` says which arguments are differentiated.

        A third value says which results have derivatives. A fourth holds structured residuals,
        which `vjp_bwd` then takes after the others.
        """
        raise self._application.missing("vjp")

    @rules.placeholder
    def vjp_bwd_retval(self, residuals: Tree, cotangent: Tree, /) -> tuple[Any, ...]:
        """Return each argument's cotangent, or None for zero. Parts of `cotangent` may be `Zero`."""
        raise self._application.missing("vjp")

    @rules.placeholder
    def vjp_bwd_retval_logs(self, residuals: Tree, cotangent: Tree, /) -> tuple[Tree, binding.Logs]:
        """In place of `vjp_bwd_retval`: return what it would, and a dict of logs."""
        return self.vjp_bwd_retval(residuals, cotangent), None

    @rules.placeholder
    def vjp_bwd(self, residuals: Tree, cotangent: Tree, /, *accumulators: Any) -> binding.Logs:
        """In place of `vjp_bwd_retval`: pass each argument's cotangent to its `.accum`.

        It may return a dict of logs, for `with_logs` of the function that `jax.vjp` returns.
        """
        applied, method = self._application, "vjp_bwd_retval_logs"
        answer = self.vjp_bwd_retval_logs(residuals, cotangent)
        cotangents, logs = checks.pair(applied, method, "cotangents, logs", answer)
        autodiff.accumulate(applied, method, cotangents, accumulators)
        return logs

    @rules.placeholder
    def lin(self, nzs_in: tuple[Any, ...], /, *args: Tree) -> tuple[Any, Any]:
        """For `jax.linearize`, return the result and residuals, and more as `vjp_fwd` may."""
        raise self._application.missing("linearize")

    @rules.placeholder
    def linearized(self, residuals: Tree, /, *tangents: Tree) -> Tree:
        """For `jax.linearize`, return the result's tangent."""
        raise self._application.missing("linearize")

    @rules.placeholder
    def transpose(self, cotangent: Tree, /, *args: Any) -> binding.Logs:
        """For a linear primitive: pass a cotangent to each argument that is a `GradAccum`.

        It may return a dict of logs, as `vjp_bwd` may.
        """
        raise self._application.missing("transpose")

    @rules.placeholder
    def batch(
        self, axis_data: AxisData, args: tuple[Any, ...], dims: tuple[Any, ...]
    ) -> tuple[Any, Any]:
        """Return the batched result and its batch axis. `dims` is None for unbatched arguments."""
        raise self._application.missing("batch")

    @rules.placeholder
    def batch_dim_rule(self, axis_data: AxisData, dims: tuple[Tree, ...], /) -> Tree:
        """In place of `batch`: return the result's batch axis, to have each other rule mapped."""
        raise self._application.missing("batch")

    @rules.placeholder
    def dce(self, used_outs: Any, live_ins: Tree = True) -> tuple[Any, Any, "HiPrim | None"]:
        """Drop work for unused results: return `(used_ins, produced_outs, primitive)`.

        The first two are booleans or pytrees of them, and the primitive takes and returns just
        those. A primitive of None removes the equation. A second parameter, `live_ins`, is
        optional.
        """
        if any(jax.tree.leaves(used_outs)) or self.effects:
            return True, True, self
        return False, False, None

    @rules.placeholder
    def remat(self, policy: Any, /, *args: Tree) -> tuple[Any, ...]:
        """Return `(result, saved, recompute)`, where `recompute(saved, *args)` repeats the result.

        `(result, recompute)` with `recompute(*args)` will also do. JAX asks only when its
        `jax_remat3` option is on. If the first parameter is named `trace`, as in newer JAX, the
        policy is its `.policy`.
        """
        return self(*args), (), lambda _, *args: self(*args)

    def __hash__(self) -> int:
        return hash(self._application.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HiPrim) and self._application.key == other._application.key

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in self.params.items())
        return self._application.name + (f"[{params}]" if params else "")


def _accepts(function: Any, *args: object) -> bool:
    """A `check` that cannot take the argument types is the author's own helper, not JAX's method."""
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    return True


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
