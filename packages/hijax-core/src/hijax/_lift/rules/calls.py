"""Passing lazy arrays into and out of loops, branches and other calls.

A lazy array is a pytree of its hi value, so hijax's own transformations can carry it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from hijax._jax import calls, lowering, tracing, values
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program
from hijax._lift import lazy, registry, report, stacks
from hijax._lift.lazy import Lazy
from hijax._transforms import control, placement
from hijax._transforms.scan import scan
from hijax._transforms.shard_map import shard_map
from hijax._transforms.through import Boundary
from hijax._types import facts, split_join
from hijax._types.derived import DerivedType
from hijax._types.parts import close_tree, open_tree
from hijax.typing import Tree, Type, Value

T = TypeVar("T")
Evaluate = Callable[[Program, Sequence[Any]], list[Any]]

_CHANGES = (
    "its type is not the same at every step, or on every branch. If a plain array meets it there, "
    "its class needs a `promote`"
)


# For each carry or result whose types have disagreed: the hi type that its plain arrays are taken
# into, or None if its hi values must become arrays.
Agreed = Mapping[int, Type | None]


class _TypesDiffer(Exception):
    """Two steps or branches disagree. `args[0]` says where, and what might settle it."""


def _until_types_agree(attempt: Callable[[Agreed], T]) -> T:
    """Trace again until the types agree. A position gets one try at promotion, so this ends."""
    agreed: dict[int, Type | None] = {}
    while True:
        try:
            with report.tentatively():
                return attempt(agreed)
        except _TypesDiffer as difference:
            agreed |= {n: None if n in agreed else ty for n, ty in difference.args[0].items()}


def _require_same(first: Sequence[Value], second: Sequence[Value]) -> None:
    def remedy(*pair: Value) -> Type | None:
        types = [lowering.unplaced(x.type) for x in pair if isinstance(x, Lazy)]
        return types[0] if len(types) == 1 and registry.can_promote(types[0]) else None

    pairs = enumerate(zip(first, second))
    if changed := {n: remedy(x, y) for n, (x, y) in pairs if _form(x) != _form(y)}:
        raise _TypesDiffer(changed)


def _promoted(x: Value, ty: Type) -> Value:
    if isinstance(x, Lazy):
        return x
    # Only the type is known, since the value that had it belonged to the trace that was given up.
    like = split_join.join(ty, [jnp.zeros(aval.shape, aval.dtype) for aval in ty.lo_ty()])
    promoted = registry.promote(x, like)
    return x if promoted is None else Lazy(promoted)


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


class Enter:
    """Applies one equation again, around bodies that `evaluate` runs."""

    def __init__(self, equation: Equation, evaluate: Evaluate) -> None:
        self._equation, self._evaluate = equation, evaluate

    def __call__(self, call: calls.Call, operands: Sequence[Any]) -> Sequence[Any]:
        match call:
            case calls.Scan():
                return self._scan(call, operands)
            case calls.While():
                return self._while(call, operands)
            case calls.Cond():
                return self._cond(call, operands)
            case calls.Wrapper():
                return self._wrapper(call, operands)
            case calls.ShardMap():
                return self._shard_map(call, operands)
            case calls.LinearSolve():
                return self._linear_solve(call, operands)
        raise NotImplementedError(call)

    def _run(self, body: Program, *args: Tree) -> list[Any]:
        return self._evaluate(body, _fresh(args))

    def _force(self, x: Value, reason: str) -> Value:
        return lazy.force(x, self._equation, reason)

    def _meeting(self, xs: Sequence[Value], agreed: Agreed) -> list[Value]:
        """Carries or branch results, each in the form in which it meets those of the others."""

        def one(n: int, x: Value) -> Value:
            if n in agreed:
                x = self._force(x, _CHANGES) if agreed[n] is None else _promoted(x, agreed[n])
            return _joinable(x, self._equation)

        return [one(n, x) for n, x in enumerate(xs)]

    def _next_carry(
        self, old: Sequence[Value], new: Sequence[Value], agreed: Agreed
    ) -> list[Value]:
        # A carry that starts as an array, and cannot be promoted, stays one without a second trace.
        stays_plain = lambda x, y: (
            isinstance(y, Lazy) and not isinstance(x, Lazy) and not registry.can_promote(y.type)
        )
        plain = {n: None for n, pair in enumerate(zip(old, new)) if stays_plain(*pair)}
        new = self._meeting(new, {**agreed, **plain})
        _require_same(old, new)
        return [
            y.noting(path=x.origin.path or y.origin.path) if isinstance(y, Lazy) else y
            for x, y in zip(old, new)
        ]

    def _decision(self, x: Value) -> jax.Array:
        """A loop's condition or a branch's index. A type that only wraps it has no other meaning."""
        if isinstance(x, Lazy) and len(x.type.lo_ty()) == 1:
            return x.dense()
        return self._force(x, "it decides which code runs")

    def _scan(self, call: calls.Scan, operands: Sequence[Any]) -> list[Any]:
        consts, end = operands[: call.consts], call.consts + call.carried
        xs = [self._sliceable(x, call.options["length"]) for x in operands[end:]]
        sources = {n: stacks.for_scan(x) for n, x in enumerate(xs) if stacks.is_stack(x)}
        indices = [source.indices[:, None] for source in sources.values()]

        def step(
            agreed: Agreed, carry: Sequence[Any], slices: Sequence[Any]
        ) -> tuple[list[Any], list[Any]]:
            x = slices[: len(xs)]
            for (n, source), index in zip(sources.items(), slices[len(xs) :]):
                x[n].source = source._replace(indices=index)
            results = self._run(call.body, *consts, *carry, *x)
            stacked = list(map(self._stackable, results[call.carried :]))
            return self._next_carry(carry, results[: call.carried], agreed), stacked

        def attempt(agreed: Agreed) -> tuple[list[Any], list[Any]]:
            init = self._meeting(_fresh(operands[call.consts : end]), agreed)
            return scan(functools.partial(step, agreed), init, [*xs, *indices], **call.options)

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
            return self._decision(going)

        def step(agreed: Agreed, carry: Sequence[Any]) -> list[Any]:
            results = self._run(call.body, *operands[call.body_consts], *carry)
            return self._next_carry(carry, results, agreed)

        def attempt(agreed: Agreed) -> list[Any]:
            init = self._meeting(_fresh(operands[call.consts :]), agreed)
            return control.while_loop(test, functools.partial(step, agreed), init)

        return _until_types_agree(attempt)

    def _cond(self, call: calls.Cond, operands: Sequence[Any]) -> list[Any]:
        index = self._decision(operands[0])

        def attempt(agreed: Agreed) -> list[Any]:
            seen: list[list[Value]] = []

            def branch(body: Program) -> list[Any]:
                results = self._meeting(self._run(body, *operands[1:]), agreed)
                seen.append(results)
                _require_same(seen[0], results)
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
            operands, carry, lambda ty: not call.takes_hi or facts.of(ty).has_hi_tangent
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
        return shard_map(body, **options)(*args)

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
