"""Passing lazy arrays into and out of loops, branches and other calls.

A lazy array is a pytree of its hi value, so hijax's own transformations can carry it.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from hijax._jax import calls, lowering, tracing, values
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program
from hijax._jax.values import Tree, Type, Value
from hijax._lift import lazy, report, stacks
from hijax._lift.lazy import Lazy, Returned
from hijax._lift.site import made_by
from hijax._transforms import control, placement
from hijax._transforms.closures import Boundary
from hijax._transforms.shard_map import shard_map
from hijax._types import split_join
from hijax._types.derived import DerivedType
from hijax._types.parts import close_tree, open_tree
from hijax.operations import Function

T = TypeVar("T")
Evaluate = Callable[[Program, Sequence[Any]], list[Any]]

_CHANGES = "its type is not the same at every step, or on every branch"


class _MustBeDense(Exception):
    """The carry or result at the position in `args[0]` has turned out not to keep one type."""


def _until_types_agree(attempt: Callable[[Collection[int]], T]) -> T:
    """Call `attempt` with more and more positions that must be arrays, until it succeeds."""
    dense: set[int] = set()
    while True:
        try:
            with report.tentatively():
                return attempt(dense)
        except _MustBeDense as change:
            dense.update(change.args[0])


def _form(x: Value) -> object:
    """What a lazy array must share with another, for either to take the other's place."""
    if not isinstance(x, Lazy):
        return None
    return lowering.unplaced(x.type), x.order, x.wider, [f.shape for f in x.factors], _sharding(x)


def _sharding(x: Lazy) -> object:
    return [values.partitions(aval) for aval in x.type.lo_ty()]


def _joinable(x: Value, equation: Equation) -> Value:
    """`x` in the form in which it meets the same value from another step or branch."""
    if not isinstance(x, Lazy):
        return x
    if not split_join.can_carry(x.type):
        return x.force(equation, "derivatives of its type cannot pass through its components")
    x = x.in_order() or x
    varying = values.varying_axes(lowering.dense_type(x.type))
    return x.but(value=placement.vary(x.value, varying)) if varying else x


def _fresh(xs: Sequence[Any]) -> list[Any]:
    """Copies that have not been computed, so that no array is remembered across a boundary."""
    return [x.but() if isinstance(x, Lazy) else x for x in xs]


def _left(results: Sequence[Any]) -> list[Any]:
    """What comes out of a body as a hi value may be handed back as one."""
    is_held = lambda x: isinstance(x, Lazy) and x.origin.returned is Returned.IF_KEEPING_TYPES
    return [x.noting(returned=Returned.ALWAYS) if is_held(x) else x for x in results]


class Enter:
    """Applies one equation again, around bodies that `evaluate` runs."""

    def __init__(self, equation: Equation, evaluate: Evaluate) -> None:
        self._equation, self._evaluate = equation, evaluate

    def __call__(self, call: calls.Call, operands: Sequence[Any]) -> Sequence[Any]:
        match call:
            case calls.Scan():
                return _left(self._scan(call, operands))
            case calls.While():
                return _left(self._while(call, operands))
            case calls.Cond():
                return _left(self._cond(call, operands))
            case calls.Wrapper():
                return _left(self._wrapper(call, operands))
            case calls.ShardMap():
                return self._shard_map(call, operands)
            case calls.LinearSolve():
                return self._linear_solve(call, operands)
        raise NotImplementedError(call)

    def _run(self, body: Program, *args: Tree) -> list[Any]:
        return self._evaluate(body, _fresh(args))

    def _force(self, x: Value, reason: str) -> Value:
        return lazy.force(x, self._equation, reason)

    def _meeting(self, xs: Sequence[Any], dense: Collection[int]) -> list[Any]:
        """Carries or branch results, with arrays at the positions in `dense`."""
        return [
            self._force(x, _CHANGES) if n in dense else _joinable(x, self._equation)
            for n, x in enumerate(xs)
        ]

    def _next_carry(self, old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
        new = self._meeting(new, [n for n, x in enumerate(old) if not isinstance(x, Lazy)])
        if changed := [
            n for n, pair in enumerate(zip(old, new)) if _form(pair[0]) != _form(pair[1])
        ]:
            raise _MustBeDense(changed)
        return [_merged(after, before) for before, after in zip(old, new)]

    def _scan(self, call: calls.Scan, operands: Sequence[Any]) -> list[Any]:
        consts, end = operands[: call.consts], call.consts + call.carried
        xs = [self._sliceable(x, call.options["length"]) for x in operands[end:]]
        sources = {n: stacks.for_scan(x) for n, x in enumerate(xs) if stacks.is_stack(x)}
        indices = [source.indices[:, None] for source in sources.values()]

        def step(carry: Sequence[Any], slices: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            x = slices[: len(xs)]
            for (n, source), index in zip(sources.items(), slices[len(xs) :]):
                x[n].source = source._replace(indices=index)
            results = self._run(call.body, *consts, *carry, *x)
            stacked = list(map(self._stackable, results[call.carried :]))
            return self._next_carry(carry, results[: call.carried]), stacked

        def attempt(dense: Collection[int]) -> tuple[list[Any], list[Any]]:
            init = self._meeting(_fresh(operands[call.consts : end]), dense)
            return control.scan(step, init, [*xs, *indices], **call.options)

        carry, ys = _until_types_agree(attempt)
        shifted = lambda y: y.but(order=(0, *(axis + 1 for axis in y.order)))
        return [*carry, *(shifted(y) if isinstance(y, Lazy) and y.order else y for y in ys)]

    def _sliceable(self, x: Value, length: int) -> Value:
        if not isinstance(x, Lazy):
            return x
        if (ordered := x.in_order()) is None:
            return self._force(x, x.obstacle)
        try:
            ordered.type.dec_rank(length, ordered.type.leading_axis_spec())
        except (NotImplementedError, TypeError, ValueError):
            return self._force(x, "its leading axis is no batch axis, so it cannot be scanned")
        return ordered.but(factors=[jnp.broadcast_to(f, (length, *f.shape[1:])) for f in x.factors])

    def _stackable(self, y: Value) -> Value:
        ty = y.type if isinstance(y, Lazy) else None
        if isinstance(ty, DerivedType) and ty.can_restructure((None, *range(ty.ndim))):
            return y
        return self._force(y, "its type has no batch axes to stack along")

    def _while(self, call: calls.While, operands: Sequence[Any]) -> list[Any]:
        def test(carry: Sequence[Any]) -> Value:
            (going,) = self._run(call.test, *operands[call.test_consts], *carry)
            return self._force(going, "it is the loop's condition")

        def step(carry: Sequence[Any]) -> list[Any]:
            return self._next_carry(
                carry, self._run(call.body, *operands[call.body_consts], *carry)
            )

        def attempt(dense: Collection[int]) -> list[Any]:
            init = self._meeting(_fresh(operands[call.consts :]), dense)
            return control.while_loop(test, step, init)

        return _until_types_agree(attempt)

    def _cond(self, call: calls.Cond, operands: Sequence[Any]) -> list[Any]:
        index = self._force(operands[0], "it is an index")

        def attempt(dense: Collection[int]) -> list[Any]:
            forms: list[list[object]] = []

            def branch(body: Program) -> list[Any]:
                results = self._meeting(self._run(body, *operands[1:]), dense)
                forms.append(list(map(_form, results)))
                if changed := [n for n, form in enumerate(forms[0]) if form != forms[-1][n]]:
                    raise _MustBeDense(changed)
                return results

            run = functools.partial(Boundary().run, saves_arrays=True)
            branches = [lambda body=body: run(lambda: branch(body)) for body in call.branches]
            return close_tree(call.switch(index, branches))

        return _until_types_agree(attempt)

    def _wrapper(self, call: calls.Wrapper, operands: Sequence[Any]) -> list[Any]:
        operands = [
            self._force(x, "the jit gives it a sharding") if n in call.fixed else x
            for n, x in enumerate(operands)
        ]
        # Before JAX 0.12 no hi value can be a result of a checkpoint, nor a cotangent.
        carry = tracing.may_be_differentiated()
        opened = open_tree(
            operands, carry, lambda ty: not call.takes_hi or lowering.has_hi_tangent(ty)
        )
        passed: dict[int, Lazy] = {}

        def run(*args: Tree) -> list[Any]:
            inputs = close_tree(list(args))
            with report.changed(in_checkpoint=True):
                results = self._evaluate(call.body, inputs)
            if call.returns_arrays:
                return [self._force(x, "the jit gives it a sharding") for x in results]
            outer = {id(x): y for x, y in zip(inputs, operands) if isinstance(x, Lazy)}
            passed.update((n, outer[id(x)]) for n, x in enumerate(results) if id(x) in outer)
            results = [
                None if n in passed else _joinable(x, self._equation) for n, x in enumerate(results)
            ]
            return open_tree(results, carry)

        staged = tracing.stage(run, *jax.tree.map(values.typeof, opened))
        flat = call.apply(staged.program.__call__, list(map(jax.tree.leaves, opened)))
        return [
            passed.get(n, x) for n, x in enumerate(close_tree(staged.structure.unflatten(flat)))
        ]

    def _shard_map(self, call: calls.ShardMap, operands: Sequence[Any]) -> Sequence[Any]:
        def entering(ty: Type, spec: jax.P) -> None:
            full = ty.partition_spec(spec)
            if isinstance(ty, DerivedType):
                ty._check_pieces(call.mesh, spec.partitions)
                ty.shard(call.mesh, call.axis_names, call.check_vma, full)

        def leaving(ty: Type, spec: jax.P) -> None:
            if not isinstance(ty, DerivedType):
                raise TypeError("only a @hitype can leave one")
            ty.unshard(call.mesh, call.check_vma, ty.partition_spec(spec))

        def body(*args: Tree) -> tuple[Any, ...]:
            results = zip(self._evaluate(call.body, args), call.out_specs)
            return tuple(self._shardable(x, spec, leaving) for x, spec in results)

        args = [self._shardable(x, spec, entering) for x, spec in zip(operands, call.in_specs)]
        options = {name: value for name, value in call._asdict().items() if name != "body"}
        return made_by(Function(jax.shard_map), shard_map(body, **options)(*args))

    def _shardable(self, x: Value, spec: jax.P, check: Callable[[Type, jax.P], None]) -> Value:
        if not isinstance(x, Lazy):
            return x
        if x.factors or (ordered := x.in_order()) is None:
            return self._force(x, x.obstacle)
        try:
            check(ordered.type, spec)
        except (NotImplementedError, TypeError, ValueError) as error:
            return self._force(x, f"its type cannot cross this shard_map ({error})")
        return ordered

    def _linear_solve(self, call: calls.LinearSolve, operands: Sequence[Any]) -> Sequence[Value]:
        remaining, carry = iter(operands), tracing.may_be_differentiated()
        opened = [open_tree([next(remaining) for _ in range(n)], carry) for n in call.counts]
        right_side = [self._force(x, "it is the right-hand side of a solve") for x in remaining]

        def run(body: Program, structure: Any, *args: Value) -> list[Value]:
            consts = close_tree(structure.unflatten(args[: structure.num_leaves]))
            results = self._evaluate(body, [*consts, *args[structure.num_leaves :]])
            return [self._force(x, "it is the result of a solve") for x in results]

        functions = [
            None if body is None else functools.partial(run, body, jax.tree.structure(consts))
            for body, consts in zip(call.bodies, opened)
        ]
        return call.apply(functions, list(map(jax.tree.leaves, opened)), right_side)


def _merged(after: Any, before: Any) -> Any:
    """A carry may be handed back only if it may at every step, and keeps the path that it had."""
    if not isinstance(after, Lazy):
        return after
    returned = min(after.origin.returned, before.origin.returned)
    return after.noting(returned=returned, path=before.origin.path or after.origin.path)
