"""Applying a primitive, and answering JAX's questions about it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from hijax._adapter import binding, tracing, values
from hijax._plugins import manager
from hijax._primitives import autodiff, checks, kernels, rules
from hijax._types import lowering, scope
from hijax._types.derived import DerivedType

Values = Sequence[Any]


def apply(primitive: Any, args: tuple[Any, ...]) -> Any:
    if not hasattr(primitive, "_in_tree"):
        raise TypeError(f"{primitive._name}.__init__ must end by calling `super().__init__()`.")
    flat = checks.arguments(primitive, args)
    if scope.is_expanding() and tracing.keeps_hi_values():
        flat = _as_single_values(flat)
    outputs: Values = binding.bind(Application(primitive), flat)
    if tracing.checks_varying_axes() and not scope.is_expanding():
        outputs = _assume_varying(primitive, outputs)
    return jax.tree.unflatten(primitive._out_tree, outputs)


def _assume_varying(primitive: Any, outputs: Values) -> Values:
    """Arrays that come from a type that does not record its varying axes may vary along any."""
    mesh = jax.sharding.get_abstract_mesh()
    hi_types = filter(lowering.is_hi_type, primitive._in_types)
    if not mesh.manual_axes or all(lowering.records_varying_axes(ty, mesh) for ty in hi_types):
        return outputs
    return [
        out if lowering.is_hi_type(ty) else values.vary(out, mesh.manual_axes)
        for out, ty in zip(outputs, primitive._out_types)
    ]


def _as_single_values(flat: Values) -> list[Any]:
    from hijax._primitives.fields import as_one_value  # Its primitives are built on this module.

    return list(map(as_one_value, flat))


@functools.lru_cache(maxsize=1024)
def _compiled_choice(application: "Application", plugins: int) -> Any:
    """Layers of one shape then share one trace of each kernel and of `expand`."""
    choose = lambda *components: application._by_platform(*components)
    choose.__name__ = application.name
    return jax.jit(choose)


class Application:
    """A primitive's rules on flat lists, with every result checked."""

    def __init__(self, primitive: Any) -> None:
        self.primitive = primitive

    name = property(lambda self: self.primitive._name)
    out_avals = property(lambda self: self.primitive._out_types)
    effects = property(lambda self: self.primitive.effects)

    @property
    def params(self) -> dict[str, Any]:
        shown = self.primitive.params.items()
        return {name: value for name, value in shown if not name.startswith("_")}

    def __hash__(self) -> int:
        return hash(self.primitive)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Application) and self.primitive == other.primitive

    def __repr__(self) -> str:
        return repr(self.primitive)

    def _run(self, method: str, function: Callable[..., Any], args: Values) -> list[Any]:
        primitive = self.primitive
        with scope.expanding():
            result = function(*jax.tree.unflatten(primitive._in_tree, args))
            return checks.outputs(primitive, method, result)

    def expand(self, args: Values) -> Values:
        primitive = self.primitive
        if not kernels.find(primitive):
            return self._run("expand", primitive.expand, args)
        components = lowering.lower_all(primitive._in_types, args)
        with scope.expanding():
            if not tracing.is_staging():
                return self._by_platform(*components)
            return _compiled_choice(self, manager.generation())(*components)

    def _by_platform(self, *components: Any) -> Values:
        primitive = self.primitive

        def run(method: str, function: Callable[..., Any], *arrays: Any) -> list[Any]:
            args = lowering.raise_all(primitive._in_types, arrays)
            with scope.expanding():
                return _as_single_values(self._run(method, function, args))

        branches = {
            platform: functools.partial(run, f"hijax_kernel({platform})", kernel)
            for platform, kernel in kernels.find(primitive).items()
        }
        default = functools.partial(run, "expand", primitive.expand)
        return lax.platform_dependent(*components, default=default, **branches)

    def expansion(self, args: Values) -> tracing.Program:
        """The array operations that these arguments lead to, as a program of constants alone."""
        from hijax._primitives.packing import components_of

        types = self.primitive._in_types
        components = [array for arg in args for array in components_of(arg)]

        def run(*arrays: Any) -> list[Any]:
            with kernels.use_kernels(False):
                outputs = self.expand(lowering.raise_all(types, arrays))
            return lowering.lower_all(self.out_avals, outputs)

        program = tracing.trace(run, list(map(values.typeof, components)), lower=True)
        return tracing.Program(program.opened(), [*program.consts, *components])

    def jvp(self, primals: Values, tangents: Values) -> tuple[Values, Values]:
        autodiff.check_varying_axes(self, primals)
        return autodiff.jvp(self, primals, tangents)

    def linearize(self, is_vjp: bool, nonzero: Sequence[bool], args: Values) -> Any:
        autodiff.check_varying_axes(self, args)
        return autodiff.linearize(self.primitive, is_vjp, nonzero, args)

    def transpose(self, cotangents: Values, args: Values) -> None:
        primitive = self.primitive
        rule = rules.require(primitive, "transpose")
        if autodiff.any_nonzero(cotangents) and any(map(checks.is_live, args)):
            cotangent = jax.tree.unflatten(primitive._out_tree, cotangents)
            if rule(cotangent, *checks.accumulators(primitive, "transpose", args)) is not None:
                raise TypeError(
                    f"{primitive._name}.transpose must return None. Pass each cotangent to the "
                    "`.accum` of the argument that is a GradAccum."
                )

    def batch(self, axis: Any, args: Values, dims: Values) -> tuple[Values, Values]:
        primitive = self.primitive
        by_hand = not primitive._fits_results and rules.defines(primitive, "batch")
        if all(dim is None for dim in dims) and not by_hand:
            return binding.bind(self, args), [None] * len(self.out_avals)
        dims = [
            ty._axis(dim, ty.ndim + 1) if isinstance(ty, DerivedType) and dim is not None else dim
            for ty, dim in zip(primitive._in_types, dims)
        ]
        unflatten = functools.partial(jax.tree.unflatten, primitive._in_tree)
        answer = rules.require(primitive, "batch")(axis, unflatten(args), unflatten(dims))
        result, result_dims = checks.pair(primitive, "batch", "result, batch axis", answer)
        outputs = checks.flatten(primitive, "batch", "a result", primitive._out_tree, result)
        out_dims = values.broadcast_prefix(result_dims, result, is_leaf=lambda x: x is None)
        for index, (output, dim) in enumerate(zip(outputs, out_dims)):
            whole = values.typeof(output)
            if type(dim) is int and (shape := getattr(whole, "shape", None)) is not None:
                if not -len(shape) <= dim < len(shape) or shape[dim] != axis.size:
                    raise TypeError(
                        f"{primitive._name}.batch says that axis {dim} of its result, {whole}, is "
                        f"the batch axis, but that must have size {axis.size}."
                    )
                out_dims[index] = dim = dim % len(shape)
            element = whole if dim is None else whole.dec_rank(axis.size, dim)
            checks.check(primitive, "batch", "elements", self.out_avals[index], element)
            if lowering.is_hi_type(whole) and not hasattr(whole, "shape") and not whole.lo_ty():
                out_dims[index] = None  # Nothing in it could carry the axis.
        return outputs, out_dims

    def dce(self, used: Sequence[bool]) -> Any:
        primitive = self.primitive
        everything = [True] * len(primitive._in_types), [True] * len(used), self
        if not rules.defines(primitive, "dce"):
            return everything if any(used) or self.effects else None
        args = [jax.tree.unflatten(primitive._out_tree, used)]
        if len(inspect.signature(primitive.dce).parameters) > 1:
            args.append(jax.tree.unflatten(primitive._in_tree, everything[0]))
        needed, produced, smaller = primitive.dce(*args)
        needed = values.broadcast_prefix(needed, tuple(primitive.in_avals))
        produced = values.broadcast_prefix(produced, primitive.out_aval)
        if any(u and not (p and smaller) for u, p in zip(used, produced)):
            raise TypeError(f"{primitive._name}.dce dropped a result that `used_outs` asks for.")
        if smaller is None:
            return everything if self.effects else None
        for kept, old, new in (
            (needed, primitive._in_types, smaller._in_types),
            (produced, primitive._out_types, smaller._out_types),
        ):
            old = [aval for aval, keep in zip(old, kept) if keep]
            if len(old) != len(new) or not all(map(lowering.same_type, old, new)):
                raise TypeError(
                    f"{primitive._name}.dce kept values of the types {old}, but the primitive that "
                    f"it returned declares {new}."
                )
        return needed, produced, self if smaller is primitive else Application(smaller)

    def remat(self, policy: Any, args: Values) -> tuple[Values, Values, Callable[..., Values]]:
        primitive = self.primitive
        result, *saved, recompute = primitive.remat(policy, *primitive._in_tree.unflatten(args))

        def again(saved: Values, *args: Any) -> Values:
            result = recompute(*saved, *primitive._in_tree.unflatten(args))
            return checks.outputs(primitive, "remat", result)

        return checks.outputs(primitive, "remat", result), saved, again
