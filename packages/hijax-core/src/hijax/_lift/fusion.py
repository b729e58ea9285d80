"""Giving a kernel several equations at once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hijax import operations as ops
from hijax._jax import calls, equations, lowering, records, tracing, values
from hijax._jax.equations import Equation, Step
from hijax._jax.tracing import Program
from hijax._lift import attention, misses, report
from hijax._lift.attention import Made
from hijax._lift.lazy import Lazy
from hijax._lift.rules import layout
from hijax._plugins import manager
from hijax._primitives import autodiff, kernels
from hijax._primitives.builtin import Builtin
from hijax.typing import AxisData, Tree, Value

# Runs a program on arrays and lazy arrays, looking for what to fuse if the last argument says so.
Evaluate = Callable[[Program, Sequence[Any], bool], list[Any]]

_FLOATS = set(map(jnp.dtype, ("float32", "bfloat16", "float16")))
_has_product = equations.Search(lambda e: e.kind in ("dot_general", "Einsum"), only_hi=False)
_has_exp = equations.Search(lambda e: e.kind == "exp", only_hi=False)


class Fused(Builtin):
    """An `operation` for a kernel. Without one, and under a transformation, it is its steps again."""

    operation: ops.Operation
    _evaluate: Evaluate

    def steps(
        self, function: Callable[..., Value], operands: Sequence[Any], fuses: bool = True
    ) -> Value:
        """Run a function of the arguments on flat operands, as `lift` would."""
        given = [Lazy(lowering.as_one_value(x)) if lowering.is_hi(x) else x for x in operands]
        types = [
            values.ShapedArray(layout.shape_of(x), lowering.dense_type(ty).dtype)
            for x, ty in zip(given, self.in_avals_flat)
        ]
        program = tracing.trace(lambda *xs: [function(*self.in_tree.unflatten(xs))], types)
        return self._evaluate(program, given, fuses)[0]

    def expand(self, *args: Tree) -> Value:
        with report.under(report.Settings()):
            return self.steps(self.operation, jax.tree.leaves(args), fuses=False)

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Value, Value]:
        live = [x is not None and not autodiff.is_zero(x) for x in tangents]
        function = lambda *xs: self.expand(*values.fill(live, xs, primals))
        xs, dots = (list(itertools.compress(x, live)) for x in (primals, tangents))
        return jax.jvp(function, xs, dots)

    def transpose(self, cotangent: Value, *args: Any) -> None:
        live = [isinstance(x, values.GradAccum) for x in args]
        sums = list(itertools.compress(args, live))
        function = lambda *xs: [self.expand(*values.fill(live, xs, args))]
        for total, x in zip(sums, tracing.transpose(function, [x.aval for x in sums], [cotangent])):
            total.accum(x)

    def batch(self, axis: AxisData, args: Sequence[Tree], dims: Sequence[Any]) -> tuple[Value, int]:
        with report.under(report.Settings()):
            return self.steps(jax.vmap(self.operation, tuple(dims)), jax.tree.leaves(args)), 0


def is_possible() -> bool:
    """Only a recorded program can drop the equations that a kernel has made needless."""
    is_plain = tracing.is_only_staged() and jax.sharding.get_abstract_mesh().empty
    return is_plain and not report.settings().is_linear and manager.is_implemented("hijax_kernel")


class Fuser:
    """Notes how each value of a pass is made, and replaces a product that completes attention."""

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate, self._count = evaluate, 0
        # Each value is held, so that no other takes its id.
        self._notes: dict[int, tuple[Value, Equation, Sequence[Any], int]] = {}

    def after(
        self, step: Step, equation: Equation, operands: list[Any], results: Sequence[Any]
    ) -> Sequence[Any]:
        """The results of an equation that `step` has just run, or better ones."""
        maker, count = functools.partial(self._maker, step), self._count
        if equation.kind == "dot_general" and not isinstance(results[0], Lazy):
            results = self._attention(maker, equation, operands) or results
        elif _may_end_attention(maker, equation, operands):
            # A call stays whole unless that gains something, since an outer `lift` may know it.
            opened = _opened(step, equation, operands)
            results = opened if opened and self._count > count else results
        for n, x in enumerate(results):
            if not any(x is operand for operand in operands):
                self._notes.setdefault(id(x), (x, equation, operands, n))
        return results

    def _maker(self, step: Step, x: Value) -> Made:
        if (note := self._notes.get(id(x))) is None:
            return Made()
        _, equation, operands, n = note
        # A backward pass needs the weights of the softmax anyway.
        if not _is_plain(equation) or "jvp" in equation.transformations:
            return Made()
        if (reading := records.read(equation)) is not None:
            return Made(reading, operands)
        opened = _opened(step, equation, operands)
        # From now on it is noted as the last step of that call made it.
        same = opened[n] if opened else None
        if (inner := self._notes.get(id(same))) is None or any(same is y for y in operands):
            del self._notes[id(x)]
            return Made()
        self._notes[id(x)] = x, *inner[1:]
        return self._maker(step, x)

    def _attention(
        self, maker: attention.Maker, equation: Equation, operands: list[Any]
    ) -> list[Value] | None:
        dot, (out,) = records.read(equation), equation.out_types
        if not isinstance(dot, ops.Dot) or not _is_plain(equation):
            return None
        if (found := attention.find(maker, dot, operands)) is None:
            return None
        types = tuple(jax.tree.map(values.typeof, found.operands))
        result = values.ShapedArray((*types[0].shape[:-1], types[2].shape[-1]), types[0].dtype)
        fused = Fused(types, result, operation=found.operation, _evaluate=self._evaluate)
        if misses.platform() not in kernels.find(fused):
            return None
        self._count += 1
        mixed = layout.transpose(fused(*found.operands), found.order)
        return [mixed.reshape(out.shape).astype(out.dtype)]


def _may_end_attention(maker: attention.Maker, call: Equation, operands: Sequence[Any]) -> bool:
    if call.kind != "Einsum" and not (call.kind == "jit" and _has_product.finds_inside(call)):
        return False
    return _has_exp.finds_inside(call) or any(attention.is_softmax(maker, x) for x in operands)


def _is_plain(equation: Equation) -> bool:
    """Whether it has arrays of a fixed size on one device, with floats of 16 or 32 bits if any."""
    types = *equation.in_types, *equation.out_types
    is_fixed = lambda ty: all(type(size) is int and size for size in ty.shape)
    if not all(
        type(t) is values.ShapedArray and is_fixed(t) and t.sharding.mesh.empty for t in types
    ):
        return False
    # A call is judged by its steps, and a select's first operand is its mask.
    numbers = () if equation.kind == "jit" else types[equation.kind == "select_n" :]
    return all(ty.dtype in _FLOATS for ty in numbers)


def _opened(step: Step, equation: Equation, operands: Sequence[Any]) -> list[Any] | None:
    """The results of a call, computed again one equation at a time."""
    body = None if any(isinstance(x, Lazy) for x in operands) else calls.plain_body(equation)
    with report.under(report.Settings()):  # The first time has been reported.
        return body and equations.interpret(body, operands, step, caller=equation)
