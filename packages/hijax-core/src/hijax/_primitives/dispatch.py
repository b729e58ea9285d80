"""Applying a primitive, and answering JAX's questions about it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax import lax

from hijax._jax import binding, late_choices, lowering, scope, tracing, values
from hijax._jax.tracing import FlatFunction
from hijax._plugins import manager
from hijax._primitives import accumulators, autodiff, checks, kernels, sharing
from hijax._primitives.rules import Resolved
from hijax.typing import AxisData, Tree, Value

Values = Sequence[Any]


@functools.lru_cache(maxsize=1024)
def _compiled_choice(application: "Application", plugins: int) -> Any:
    """Layers of one shape then share one trace of each kernel and of `expand`."""
    choose = lambda *components: application._by_platform(*components)
    choose.__name__ = application.name
    return jax.jit(choose)


class Application(Resolved):
    """A primitive's rules on flat lists, with every result checked."""

    effects = property(lambda self: self.primitive.effects)

    @property
    def params(self) -> dict[str, Any]:
        return type(self.primitive).pp_params(self.primitive)

    def stage(self, trace: Any, source: Any, args: Values) -> Values:
        if not self.defines("staging"):
            return binding.emit(self, trace, source, args)
        with tracing.under_trace(trace):
            result = self.primitive.staging(trace, source, *self.in_tree.unflatten(args))
        return checks.outputs(self, "staging", result)

    def __call__(self, *args: Tree) -> Tree:
        flat = checks.arguments(self, args)
        if scope.is_expanding() and tracing.keeps_hi_values():
            flat = list(map(lowering.as_one_value, flat))
        outputs: Values = binding.bind(self, flat)
        if tracing.checks_varying_axes() and not scope.is_expanding():
            outputs = self._assume_varying(outputs)
        return self.out_tree.unflatten(outputs)

    def _assume_varying(self, outputs: Values) -> Values:
        """Arrays that come from a type that does not record its varying axes may vary along any."""
        mesh = jax.sharding.get_abstract_mesh()
        hi_types = filter(lowering.is_hi_type, self.in_types)
        if not mesh.manual_axes or all(lowering.records_varying_axes(ty, mesh) for ty in hi_types):
            return outputs
        return [
            out if lowering.is_hi_type(ty) else values.vary(out, mesh.manual_axes)
            for out, ty in zip(outputs, self.out_types)
        ]

    def _run(self, method: str, function: Callable[..., Any], args: Values) -> list[Any]:
        with scope.expanding():
            result = function(*jax.tree.unflatten(self.in_tree, args))
            return checks.outputs(self, method, result)

    def expand(self, args: Values) -> Values:
        with scope.running_primitive():
            outputs = self._compute(args)
        return outputs if type(self.primitive).aliases is True else sharing.unshared(outputs, args)

    def has_kernel(self) -> bool:
        return bool(kernels.find(self.primitive))

    def _compute(self, args: Values) -> Values:
        if not self.has_kernel():
            return self._run("expand", self.primitive.expand, args)
        components = lowering.lower_all(self.in_types, args)
        with scope.expanding():
            if tracing.is_staging():
                arrays = _compiled_choice(self, manager.generation())(*components)
            else:
                default, branches = self._implementations()
                arrays = lax.platform_dependent(*components, default=default, **branches)
        return lowering.raise_all(self.out_types, arrays)

    def _implementations(self) -> tuple[FlatFunction, dict[str, FlatFunction]]:
        """`expand`, and each platform's kernel, as functions from components to components."""

        def run(method: str, function: Callable[..., Any], *arrays: Value) -> list[Any]:
            results = self._run(method, function, lowering.raise_all(self.in_types, arrays))
            with scope.expanding():
                return [array for x in results for array in lowering.components_of(x)]

        return functools.partial(run, "expand", self.primitive.expand), {
            platform: functools.partial(run, f"hijax_kernel({platform})", kernel)
            for platform, kernel in kernels.find(self.primitive).items()
        }

    def _by_platform(self, *components: Value) -> Values:
        default, branches = self._implementations()
        if all(isinstance(values.typeof(x), values.ShapedArray) for x in components):
            choose, plain = late_choices.choose, default
            if (likely := kernels.likely_platform()) in branches:
                # `expand` takes far longer to trace than a kernel. So the kernel's program stands
                # in for it too, until it is lowered for another platform.
                types = list(map(values.typeof, components))
                branches[likely] = tracing.trace(branches[likely], types, lower=True).__call__
                default = functools.partial(choose, branches[likely], plain, lambda _: True)
            branches = {
                platform: functools.partial(choose, kernel, plain, kernels.is_unfit)
                for platform, kernel in branches.items()
            }
        return lax.platform_dependent(*components, default=default, **branches)

    def expansion(self, args: Values) -> tracing.Program:
        """The array operations that these arguments lead to, as a program of constants alone."""
        types = self.in_types
        components = [array for arg in args for array in lowering.components_of(arg)]

        def run(*arrays: Value) -> list[Any]:
            with kernels.use_kernels(False):
                outputs = self.expand(lowering.raise_all(types, arrays))
            return lowering.lower_all(self.out_types, outputs)

        program = tracing.trace(run, list(map(values.typeof, components)), lower=True)
        return tracing.Program(program.opened(), [*program.consts, *components])

    def jvp(self, primals: Values, tangents: Values) -> tuple[Values, Values]:
        autodiff.check_varying_axes(self, primals)
        return autodiff.jvp(self, primals, tangents)

    def linearize(self, is_vjp: bool, nonzero: Sequence[bool], args: Values) -> Any:
        autodiff.check_varying_axes(self, args)
        return autodiff.linearize(self, is_vjp, nonzero, args)

    def transpose(self, cotangents: Values, args: Values) -> binding.Logs:
        rule = self.require("transpose")
        if not autodiff.any_nonzero(cotangents) or not any(map(accumulators.is_live, args)):
            return None
        cotangent = self.out_tree.unflatten(autodiff.unmarked(cotangents))
        answer = rule(cotangent, *accumulators.checked(self, "transpose", args))
        advice = "Pass each cotangent to the `.accum` of the argument that is a GradAccum."
        return checks.logs(self, "transpose", answer, advice)

    def batch(self, axis: AxisData, args: Values, dims: Values) -> tuple[Values, Values]:
        by_hand = not self.fits_results and self.defines("batch")
        if all(dim is None for dim in dims) and not by_hand:
            return binding.bind(self, args), [None] * len(self.out_types)
        dims = [
            ty._batch_spec(dim) if dim is not None and isinstance(ty, lowering.OwnType) else dim
            for ty, dim in zip(self.in_types, dims)
        ]
        unflatten = functools.partial(jax.tree.unflatten, self.in_tree)
        answer = self.require("batch")(axis, unflatten(args), unflatten(dims))
        result, result_dims = checks.pair(self, "batch", "result, batch axis", answer)
        outputs = checks.flatten(self, "batch", "a result", self.out_tree, result)
        out_dims = checks.per_leaf(self, "batch", "batch axes", self.out_tree, result_dims)
        for index, (output, dim) in enumerate(zip(outputs, out_dims)):
            whole = values.typeof(output)
            if type(dim) is int and (shape := getattr(whole, "shape", None)) is not None:
                if not -len(shape) <= dim < len(shape) or shape[dim] != axis.size:
                    raise TypeError(
                        f"{self.name}.batch says that axis {dim} of its result, {whole}, is "
                        f"the batch axis, but that must have size {axis.size}."
                    )
                out_dims[index] = dim = dim % len(shape)
            element = whole if dim is None else whole.dec_rank(axis.size, dim)
            checks.check(self, "batch", "elements", self.out_types[index], element)
            if lowering.is_hi_type(whole) and not hasattr(whole, "shape") and not whole.lo_ty():
                out_dims[index] = None  # Nothing in it could carry the axis.
        return outputs, out_dims

    def dce(self, used: Sequence[bool], live: Sequence[bool] | None) -> Any:
        primitive = self.primitive
        everything = [True] * len(self.in_types), [True] * len(used), self
        if not self.defines("dce"):
            return everything if any(used) or self.effects else None
        args = [jax.tree.unflatten(self.out_tree, used)]
        if len(inspect.signature(primitive.dce).parameters) > 1:
            args.append(jax.tree.unflatten(self.in_tree, live or everything[0]))
        needed, produced, smaller = primitive.dce(*args)
        needed = checks.per_leaf(self, "dce", "`used_ins`", self.in_tree, needed)
        produced = checks.per_leaf(self, "dce", "`produced_outs`", self.out_tree, produced)
        if any(u and not (p and smaller) for u, p in zip(used, produced)):
            raise TypeError(f"{self.name}.dce dropped a result that `used_outs` asks for.")
        if smaller is None:
            return everything if self.effects else None
        smaller = smaller._application
        for kept, old, new in (
            (needed, self.in_types, smaller.in_types),
            (produced, self.out_types, smaller.out_types),
        ):
            old = [aval for aval, keep in zip(old, kept) if keep]
            if len(old) != len(new) or not all(map(lowering.same_type, old, new)):
                raise TypeError(
                    f"{self.name}.dce kept values of the types {old}, but the primitive that "
                    f"it returned declares {new}."
                )
        return needed, produced, smaller

    def remat(self, policy: Any, args: Values) -> tuple[Values, Values, Callable[..., Values]]:
        primitive = self.primitive
        if self.defines("remat"):
            first = next(iter(inspect.signature(primitive.remat).parameters))
            policy = SimpleNamespace(policy=policy) if first.lstrip("_") == "trace" else policy
        result, *saved, recompute = primitive.remat(policy, *self.in_tree.unflatten(args))

        def again(saved: Values, *args: Tree) -> Values:
            result = recompute(*saved, *self.in_tree.unflatten(args))
            return checks.outputs(self, "remat", result)

        return checks.outputs(self, "remat", result), saved, again
