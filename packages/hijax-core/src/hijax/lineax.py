"""Hi matrices in Lineax's solvers. Only this module imports Lineax.

Lineax hands an operator to a primitive of its own, which takes only arrays. So the operator travels
as the arrays of its hi values, and each of its methods joins them again and runs under `lift`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import equinox as eqx
import equinox.internal as eqxi
import jax
import lineax as lx
from jax import lax
from jax.extend.core import Primitive

from hijax._jax import tracing, values
from hijax._jax.lowering import is_hi, stands_for_array
from hijax._lift.lift import lift
from hijax._trees.arrays import materialize
from hijax._types.parts import close_tree, open_tree
from hijax.typing import Tree, Value

__all__ = ["operator"]

_R = TypeVar("_R")
_Operator: TypeAlias = lx.AbstractLinearOperator
_PROPERTIES = (
    lx.is_symmetric,
    lx.is_diagonal,
    lx.is_tridiagonal,
    lx.is_lower_triangular,
    lx.is_upper_triangular,
    lx.is_positive_semidefinite,
    lx.is_negative_semidefinite,
    lx.has_unit_diagonal,
)


def operator(a: jax.Array, tags: object | Iterable[object] = ()) -> lx.AbstractLinearOperator:
    """A Lineax operator for a matrix of any hi type, whose products use the type's own rules.

    Iterative solvers, such as `lineax.CG`, never build the dense matrix. Direct ones do. For a
    derivative with respect to `a`, make the operator inside the function that is differentiated.

    Lineax's own operators also use the type's rules under `lift`. Outside `lift`, a
    `FunctionLinearOperator` may close over a hi matrix only if the matrix is not traced.

    Args:
        a: A hi value that stands for a matrix, or an array.
        tags: What Lineax may assume, such as `lineax.positive_semidefinite_tag`. It checks none.
    """
    if not is_hi(a):
        return lx.MatrixLinearOperator(a, tags)
    if not stands_for_array(ty := values.typeof(a)) or ty.ndim != 2:
        raise TypeError(f"An operator needs one matrix, but got {ty}. For a stack, use hijax.vmap.")
    return _opened(lift(lx.MatrixLinearOperator)(a, tags))


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What Lineax asks of an operator again and again, and what needs none of its numbers."""

    properties: frozenset[Callable[[_Operator], bool]]
    inputs: tuple[tuple[jax.ShapeDtypeStruct, ...], values.TreeDef]
    outputs: tuple[tuple[jax.ShapeDtypeStruct, ...], values.TreeDef]

    @staticmethod
    def of(op: _Operator) -> "_Facts":
        structures = map(jax.tree.flatten, (op.in_structure(), op.out_structure()))
        inputs, outputs = ((tuple(leaves), tree) for leaves, tree in structures)
        return _Facts(frozenset(holds for holds in _PROPERTIES if holds(op)), inputs, outputs)


class HiLinearOperator(lx.AbstractLinearOperator):
    """Another operator, with its hi values opened.

    Attributes:
        changes: The transpositions and conjugations to make of it. They wait, so that a product
            absorbs them even if the type has no rule for them.
    """

    opened: Tree
    changes: tuple[Callable[[_Operator], _Operator], ...] = eqx.field(static=True)
    facts: _Facts = eqx.field(static=True)

    def run(self, f: Callable[..., _R], *args: Tree) -> _R:
        """`f` of the operator that this stands for, with arrays for results."""

        def changed(op: _Operator, *args: Tree) -> _R:
            for change in self.changes:
                op = change(op)
            return f(op, *args)

        return materialize(lift(changed)(close_tree(self.opened), *args))

    def after(self, change: Callable[[_Operator], _Operator]) -> "HiLinearOperator":
        facts = self.run(lambda op: _Facts.of(change(op)))
        return HiLinearOperator(self.opened, (*self.changes, change), facts)

    def mv(self, vector: Tree) -> Tree:
        return self.run(lambda op, vector: op.mv(vector), vector)

    def as_matrix(self) -> jax.Array:
        return self.run(lambda op: op.as_matrix())

    def transpose(self) -> "HiLinearOperator":
        return self if lx.is_symmetric(self) else self.after(_transposed)

    def in_structure(self) -> Tree:
        return jax.tree.unflatten(self.facts.inputs[1], self.facts.inputs[0])

    def out_structure(self) -> Tree:
        return jax.tree.unflatten(self.facts.outputs[1], self.facts.outputs[0])


def _transposed(op: _Operator) -> _Operator:
    return op.transpose()


def _opened(op: _Operator) -> HiLinearOperator:
    return HiLinearOperator(open_tree(op, tracing.may_be_differentiated()), (), lift(_Facts.of)(op))


for _holds in _PROPERTIES:
    _holds.register(HiLinearOperator, lambda op, holds=_holds: holds in op.facts.properties)
for _function in lx.materialise, lx.diagonal, lx.tridiagonal:
    _function.register(HiLinearOperator, lambda op, function=_function: op.run(function))
lx.linearise.register(HiLinearOperator, lambda op: op)
lx.conj.register(HiLinearOperator, lambda op: op.after(lx.conj))


class _LiftedSolver(lx.AbstractLinearSolver):
    """A solver whose state and options hold opened hi values."""

    solver: lx.AbstractLinearSolver

    def init(self, operator: _Operator, options: Tree) -> Tree:
        return self.solver.init(operator, close_tree(options))

    def compute(self, state: Tree, vector: Tree, options: Tree) -> Tree:
        return materialize(lift(self.solver.compute)(*close_tree((state, vector, options))))

    def transpose(self, state: Tree, options: Tree) -> Tree:
        return _constants(lift(self.solver.transpose)(*close_tree((state, options))))

    def conj(self, state: Tree, options: Tree) -> Tree:
        return _constants(lift(self.solver.conj)(*close_tree((state, options))))

    def assume_full_rank(self) -> bool:
        return self.solver.assume_full_rank()


def _constants(tree: Tree) -> Tree:
    """Opened, and with no tangent at all, which Lineax requires of a solver's state."""
    stop = lambda x: lax.stop_gradient(x) if eqx.is_array(x) else x
    return jax.tree.map(stop, open_tree(tree, carry=False))


def solve_with_hi_values(
    primitive: Primitive, operands: Sequence[Value], params: dict[str, object]
) -> list[Value]:
    """Apply Lineax's primitive, as `lift` met it, to operands of which some are hi values."""

    def solve(
        op: _Operator, state: Tree, vector: Tree, options: Tree, solver: Tree, throw: bool
    ) -> Tree:
        state, options = _constants((state, options))
        arguments = _opened(op), state, materialize(vector), options, _LiftedSolver(solver), throw
        return eqxi.filter_primitive_bind(primitive, *arguments)

    return eqxi.filter_primitive_def(solve)(*operands, **params)
