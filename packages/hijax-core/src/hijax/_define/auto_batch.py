"""The derived batch rule: a primitive that maps another one, and each of its rules."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from hijax._jax import batching, binding, lowering, values
from hijax._jax.auxiliary import with_aux
from hijax._jax.values import TreeDef, fill
from hijax._primitives import autodiff, checks, rules
from hijax._primitives.autodiff import is_zero
from hijax._primitives.base import application_of
from hijax._primitives.builtin import Builtin, BuiltinApplication
from hijax._primitives.dispatch import Application
from hijax._primitives.rule_helpers import Static
from hijax._transforms.rule_mapping import vmap_rule
from hijax._types import batch_dims
from hijax._types.parts import move_batch_axis
from hijax.typing import AxisData, Spec, Tree, Type, Value

Values = Sequence[Any]


def batch_by_mapping(
    applied: Application, axis: AxisData, args: Tree, dims: Tree
) -> tuple[Any, Any]:
    flat, flat_dims = (applied.in_tree.flatten_up_to(tree) for tree in (args, dims))
    mask = tuple(dim is not None for dim in flat_dims)
    flat = [move_batch_axis(axis, x, d) if m else x for x, d, m in zip(flat, flat_dims, mask)]
    outputs = Mapped(applied, axis, mask, list(map(values.typeof, flat)))(*flat)
    unflatten = applied.out_tree.unflatten
    return unflatten(outputs), unflatten(map(_leading, applied.out_types))


def _batch_by_dim_rule(
    applied: Application, axis: AxisData, args: Tree, dims: Tree
) -> tuple[Any, Any]:
    """Map every rule, and put each result's batch axis where `batch_dim_rule` says."""
    answer = applied.primitive.batch_dim_rule(axis, dims)
    wanted = checks.per_leaf(applied, "batch_dim_rule", "batch axes", applied.out_tree, answer)
    outputs = applied.out_tree.flatten_up_to(batch_by_mapping(applied, axis, args, dims)[0])

    def placed(stack: Value, ty: Type, dim: object) -> tuple[Value, object]:
        if lowering.is_hi_type(ty):
            return stack, _leading(ty)
        return stack[0] if dim is None else move_batch_axis(axis, stack, 0, dim), dim

    results, result_dims = zip(*map(placed, outputs, applied.out_types, wanted))
    return applied.out_tree.unflatten(results), applied.out_tree.unflatten(result_dims)


rules.DERIVATIONS["batch_dim_rule"] = _batch_by_dim_rule


def _leading(aval: Type) -> object:
    return aval.leading_axis_spec()


class _MappedApplication(BuiltinApplication):
    def own_rule(self, transformation: str) -> Any:
        mapped = self.primitive
        if transformation == "vjp" and mapped.inner.written("vjp"):
            return mapped.forward, rules.Accumulating(mapped.backward)
        return super().own_rule(transformation)


class Mapped(Builtin):
    """`inner` along the leading axis of the arguments that `mask` marks, and of every result."""

    _applied_as = _MappedApplication
    inner: Application
    _axis: AxisData
    _mask: tuple[bool, ...]

    def __init__(
        self, inner: Application, axis: AxisData, mask: tuple[bool, ...], avals: Values
    ) -> None:
        outputs = [batch_dims.batched_type(axis, aval) for aval in inner.out_types]
        self.effects = inner.effects
        super().__init__(tuple(avals), outputs, inner=inner, _axis=axis, _mask=mask)

    def _dims(self, xs: Values, mask: Iterable[bool]) -> list[Spec]:
        """The leading axis of each marked value, which may be a symbolic zero."""
        types = (x.aval if is_zero(x) else values.typeof(x) for x in xs)
        return [_leading(ty) if marked else None for ty, marked in zip(types, mask)]

    def expand(self, *args: Value) -> list[Value]:
        inner = self.inner

        def run(*arrays: Value) -> Values:
            return inner.expansion(lowering.raise_all(inner.in_types, arrays))()

        dims = [
            dim
            for aval, marked in zip(inner.in_types, self._mask)
            for dim in batch_dims.component_dims(aval, _leading(aval) if marked else None)
        ]
        arrays = lowering.lower_all(self.in_avals, args)
        return lowering.raise_all(self.out_aval, vmap_rule(self._axis, run, dims, 0)(*arrays))

    def jvp(self, primals: Values, tangents: Values) -> tuple[Values, Values]:
        dims = self._dims(primals, self._mask), self._dims(tangents, self._mask)
        rule = functools.partial(autodiff.call_jvp, self.inner)
        return vmap_rule(self._axis, rule, dims, 0)(primals, tangents)

    def forward(self, nzs_in: Sequence[bool], *args: Value) -> tuple[Values, Tree]:
        count, in_dims = len(self.out_aval), self._dims(args, self._mask)

        def rule(*xs: Value) -> tuple[Values, TreeDef]:
            outputs, residuals, _ = autodiff.call_forward(self.inner, "vjp", nzs_in, xs)
            leaves, tree = jax.tree.flatten(residuals)
            return [*outputs, *leaves], tree

        # Residuals stay where they fall, so that one which is the same for all is saved once.
        batches, tree = with_aux(batching.run_batched, rule, self._axis, args, in_dims)
        found, dims = batches
        outputs = [move_batch_axis(self._axis, *pair) for pair in zip(found[:count], dims)]
        return outputs, (found[count:], Static((tree, dims[count:], nzs_in)))

    def _map_backward(
        self,
        rule: Callable[[Values, Values], tuple[Values, binding.Logs]],
        known: Values,
        dims: Values,
        cts: Values,
        mask: Sequence[bool],
        sums: Values,
    ) -> binding.Logs:
        """Map `rule(known, cotangents)`, and add what it gives to the `sums` that `mask` marks."""
        # The cotangent of an argument that was not mapped is the sum over the batch.
        out_dims = [0 if batched else None for batched in itertools.compress(self._mask, mask)]
        in_dims = dims, self._dims(cts, itertools.repeat(True))
        found, logs = vmap_rule(self._axis, rule, in_dims, (out_dims, 0), sum_match=True)(
            known, cts
        )
        for total, cotangent in zip(itertools.compress(sums, mask), found):
            total.accum(cotangent)
        return logs

    def backward(
        self, residuals: Tree, cotangents: Values, *sums: values.GradAccum
    ) -> binding.Logs:
        leaves, static = residuals
        tree, dims, mask = static.value

        def rule(known: Values, cts: Values) -> tuple[Values, binding.Logs]:
            return autodiff.backward_values(self.inner, tree.unflatten(known), cts, mask)

        return self._map_backward(rule, leaves, dims, cotangents, mask, sums)

    def transpose(self, cotangents: Values, *args: Value) -> binding.Logs:
        inner, linear = self.inner, [isinstance(arg, values.GradAccum) for arg in args]
        fixed = [not marked for marked in linear]

        def rule(known: Values, cts: Values) -> tuple[Values, binding.Logs]:
            avals = [aval for aval, marked in zip(inner.in_types, linear) if marked]
            sums = [values.ValAccum(aval.to_ct_aval()) for aval in avals]
            logs = inner.transpose(cts, fill(fixed, known, fill(linear, sums, args)))
            return [total.freeze() for total in sums], logs

        known = [(arg, batched) for arg, batched, keep in zip(args, self._mask, fixed) if keep]
        arrays, mask = [arg for arg, _ in known], [batched for _, batched in known]
        return self._map_backward(rule, arrays, self._dims(arrays, mask), cotangents, linear, args)

    def batch(self, axis_data: AxisData, args: Tree, dims: Tree) -> tuple[Tree, Tree]:
        return batch_by_mapping(application_of(self), axis_data, args, dims)
