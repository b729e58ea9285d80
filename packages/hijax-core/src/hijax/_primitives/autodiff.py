"""Running a primitive's derivative rules for JAX."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax

from hijax._jax import batching, binding, lowering, refs, tracing, values
from hijax._jax.values import fill
from hijax._primitives import accumulators, checks, prefixes, rules
from hijax._primitives.rules import Resolved
from hijax.typing import AxisData, Tree, Value

Values = Sequence[Any]


def is_zero(x: Value) -> bool:
    return isinstance(x, values.Zero)


def any_nonzero(derivatives: Values) -> bool:
    return not all(map(is_zero, derivatives))


def nonzero(derivatives: Values) -> list[Any]:
    return [x for x in derivatives if not is_zero(x)]


def zero_tangents(avals: Values) -> list[Any]:
    return [values.Zero(lowering.tangent_or_none(aval) or aval) for aval in avals]


def unmarked(cotangents: Values) -> list[Value]:
    """Cotangents as a rule gets them. It may use any of their type's operations on them."""

    def one(ct: Value) -> Value:
        is_hi = not is_zero(ct) and lowering.is_hi(ct)
        return checks.relabelled(ct, values.typeof(ct).normalize()) if is_hi else ct

    return list(map(one, cotangents))


def _sharing_integers(applied: Resolved, types: Values, primals: Values) -> list[Value | None]:
    """The values whose tangents need their integer components, and None for the others."""
    needs = lambda ty: isinstance(ty, lowering.OwnType) and ty._shares_integers
    return [x if applied.aligns_tangents and needs(ty) else None for ty, x in zip(types, primals)]


def _aligned(primals: Values, tangents: Values) -> list[Value]:
    return [
        t if x is None or is_zero(t) else values.typeof(x)._aligned(x, t)
        for x, t in zip(primals, tangents)
    ]


def push_forward(function: Callable[..., Any], primals: Values, tangents: Values) -> Any:
    """`jax.jvp` of a flat function, which holds still the arguments whose tangents are zero."""
    is_still = lambda aval: lowering.is_float0(aval) or lowering.is_integer(aval)
    mask = [not is_zero(t) and not is_still(values.typeof(t)) for t in tangents]
    moving, dots = ([x for x, marked in zip(xs, mask) if marked] for xs in (primals, tangents))
    return jax.jvp(lambda *xs: function(*fill(mask, xs, primals)), moving, dots)


def call_jvp(applied: Resolved, primals: Values, tangents: Values) -> tuple[Values, Values]:
    """The primitive's forward rule, on flat lists."""
    unflatten = applied.in_tree.unflatten
    answer = applied.require("jvp")(unflatten(primals), unflatten(tangents))
    method = applied.name_of("jvp")
    result, tangent = checks.pair(applied, method, "result, tangent", answer)
    return checks.outputs(applied, method, result), checks.tangents(applied, method, tangent)


def with_structured(residuals: Tree, rest: Values) -> Tree:
    """The residuals of a forward rule, given what it returned after them."""
    has_structured = len(rest) > 1 and rest[1] is not None
    return binding.Named(residuals, rest[1]) if has_structured else residuals


def as_arguments(residuals: Tree) -> tuple[Tree, ...]:
    """What the second rule of a pair takes first: the residuals, and the structured ones if any."""
    return tuple(residuals) if isinstance(residuals, binding.Named) else (residuals,)


def call_forward(
    applied: Resolved, transformation: str, mask: Sequence[bool], args: Values
) -> tuple[Values, Any, list[bool]]:
    """`vjp_fwd` or `lin`: the outputs, the residuals, and which outputs have derivatives."""
    method, unflatten = applied.name_of(rules.METHODS[transformation][0]), applied.in_tree.unflatten
    forward, _ = applied.require(transformation)
    answer = forward(unflatten(list(mask)), *unflatten(args))
    result, residuals, *rest = checks.pair(applied, method, "result, residuals", answer, extra=2)
    residuals = with_structured(residuals, rest)
    outputs = checks.outputs(applied, method, result)
    flags = rest[0] if rest else any(mask) or applied.skips_constants
    marked = checks.per_leaf(applied, method, "which results move", applied.out_tree, flags)
    tangent_types = [aval.to_tangent_aval() for aval in applied.out_types]
    return (
        outputs,
        residuals,
        [m and not lowering.is_float0(t) for m, t in zip(marked, tangent_types)],
    )


def call_backward(
    applied: Resolved, residuals: Tree, cotangents: Values, targets: Values
) -> binding.Logs:
    """Run the backward rule, and add its results to one accumulator per input."""
    _, backward = applied.require("vjp")
    cotangent = applied.out_tree.unflatten(unmarked(cotangents))
    takes_structured = isinstance(backward, rules.Accumulating) and (
        applied.defines("vjp_bwd") or not applied.defines("vjp_bwd_retval_logs")
    )
    if isinstance(residuals, binding.Named) and not takes_structured:
        raise TypeError(
            f"{applied.name}.vjp_fwd returned structured residuals, so its backward rule must be "
            "`vjp_bwd(residuals, structured, cotangent, *accumulators)`."
        )
    if isinstance(backward, rules.Accumulating):
        sums = accumulators.checked(applied, "vjp_bwd", targets)
        answer = backward.function(*as_arguments(residuals), cotangent, *sums)
        advice = "To return cotangents, not pass them to `.accum`, name it `vjp_bwd_retval`."
        return checks.logs(applied, "vjp_bwd", answer, advice)
    method = applied.name_of("vjp_bwd_retval")
    sums = accumulators.checked(applied, method, targets)
    accumulate(applied, method, backward(residuals, cotangent), sums)
    return None


def accumulate(applied: Resolved, method: str, answer: Tree, sums: Tree) -> None:
    """Add the cotangents that a rule returned to the accumulators of its arguments."""
    is_nothing = lambda x: x is None or is_zero(x)
    count = len(applied.primitive.in_avals)
    if not is_nothing(answer) and (not isinstance(answer, tuple | list) or len(answer) != count):
        raise TypeError(
            f"{applied.name}.{method} must return a tuple of {count} cotangents, one for each "
            f"argument, but returned {answer!r}."
        )
    try:
        cotangents = prefixes.spread(answer, applied.in_tree, is_nothing)
    except ValueError as error:
        raise TypeError(
            f"{applied.name}.{method} must return cotangents with the structure of the "
            f"arguments, but {error}"
        ) from None
    for target, cotangent in zip(jax.tree.leaves(sums), cotangents):
        target.accum(cotangent)


def backward_values(
    applied: Resolved, residuals: Tree, cotangents: Values, mask: Sequence[bool]
) -> tuple[Values, binding.Logs]:
    """The cotangents of the inputs that `mask` marks, and the rule's logs."""
    pairs = zip(applied.in_types, mask)
    sums = [values.ValAccum(aval.to_ct_aval()) for aval, marked in pairs if marked]
    targets = fill(mask, sums, _null_accumulators(applied))
    logs = call_backward(applied, residuals, cotangents, targets)
    return [total.freeze() for total in sums], logs


def _null_accumulators(applied: Resolved) -> list[Any]:
    return [values.NullAccum(zero.aval) for zero in zero_tangents(applied.in_types)]


def jvp(applied: Resolved, primals: Values, tangents: Values) -> tuple[Values, Values]:
    tangents = [checks.incoming_tangent(applied, *pair) for pair in zip(applied.in_types, tangents)]
    tangents = _aligned(_sharing_integers(applied, applied.in_types, primals), tangents)
    outputs, moved = _jvp(applied, primals, tangents)
    return outputs, _aligned(_sharing_integers(applied, applied.out_types, outputs), moved)


def _jvp(applied: Any, primals: Values, tangents: Values) -> tuple[Values, Values]:
    reverse = applied.written("vjp") if tracing.is_staging() else None
    if reverse is None or (reverse.origin == "derived" and applied.find("jvp")):
        return call_jvp(applied, primals, tangents)
    # checkpoint and cond get their gradients by transposing a jvp. Recording the tangent as one
    # equation lets that transpose be the backward rule, which may differ from the forward rule.
    mask = tuple(not is_zero(tangent) for tangent in tangents)
    outputs = binding.bind(applied, primals)
    deferred = _DeferredTangent(applied, mask)
    present = binding.bind(deferred, [*primals, *nonzero(tangents)])
    return outputs, fill(deferred.out_mask, present, zero_tangents(applied.out_types))


def linearize(applied: Resolved, is_vjp: bool, mask: Sequence[bool], args: Values) -> Any:
    transformation = "vjp" if is_vjp else "linearize"
    out_mask: Sequence[bool]
    outputs: Values
    apply: Callable[..., Values]
    if applied.require(transformation) is FROM_JVP:
        rule = functools.partial(call_jvp, applied)
        outputs, out_mask, residuals, apply = binding.linearize(rule, mask, args)
    else:
        outputs, residuals, out_mask = call_forward(applied, transformation, mask, args)
        maker = _apply_backward_later if is_vjp else _apply_linearized
        apply = functools.partial(maker, applied, tuple(mask), tuple(out_mask))
    live = lambda xs, marks: [x if marked else None for x, marked in zip(xs, marks)]
    before = _sharing_integers(applied, applied.in_types, live(args, mask))
    after = _sharing_integers(applied, applied.out_types, live(outputs, out_mask))
    if any(x is not None for x in (*before, *after)):
        residuals, apply = _with_alignment(residuals, apply, before, after)
    if jax.sharding.get_abstract_mesh().manual_axes:
        residuals, apply = _for_shard_map(residuals, apply)
    return outputs, out_mask, residuals, apply


def _with_alignment(
    residuals: Tree, apply: Callable[..., Values], before: Values, after: Values
) -> tuple[Tree, Callable[..., Values]]:
    """Save the values whose integers the tangents need, beside the rule's own residuals."""
    own, *structured = as_arguments(residuals)
    join = binding.Named if structured else lambda saved: saved

    def aligned(saved: Tree, *tangents: Value) -> Values:
        (own, before, after), *structured = as_arguments(saved)
        return _aligned(after, apply(join(own, *structured), *_aligned(before, tangents)))

    return join((own, before, after), *structured), aligned


def _for_shard_map(
    residuals: Tree, apply: Callable[..., Values]
) -> tuple[Tree, Callable[..., Values]]:
    """Let each hi residual choose the form in which it leaves a `shard_map`."""
    leaves, tree = jax.tree.flatten(residuals)
    sent = [values.typeof(x)._as_residual(x) if lowering.is_hi(x) else x for x in leaves]
    is_opened = [new is not old for new, old in zip(sent, leaves)]

    def apply_to_sent(received: Values, *tangents: Value) -> Values:
        closed = [x.close() if opened else x for x, opened in zip(received, is_opened)]
        return apply(tree.unflatten(closed), *tangents)

    return sent, apply_to_sent


# A derived "vjp" or "linearize" rule that leaves it to JAX to split and transpose the jvp rule.
FROM_JVP = object()


def _apply_linearized(
    applied: Resolved, mask: Any, out_mask: Sequence[bool], residuals: Tree, *tangents: Tree
) -> Values:
    _, linearized = applied.require("linearize")
    answer = linearized(*as_arguments(residuals), *applied.in_tree.unflatten(tangents))
    flat = checks.tangents(applied, "linearized", answer)
    return [values.instantiate_zeros(x) if marked else x for x, marked in zip(flat, out_mask)]


def _apply_backward_later(
    applied: Resolved, mask: Any, out_mask: tuple[bool, ...], residuals: Tree, *tangents: Tree
) -> Values:
    leaves, tree = jax.tree.flatten(residuals)
    pullback = _Pullback(applied, mask, out_mask, tree)
    is_needed = any(out_mask) or pullback.effects
    present = binding.bind(pullback, [*leaves, *nonzero(tangents)]) if is_needed else []
    return fill(out_mask, present, zero_tangents(applied.out_types))


class _LinearStep:
    """An equation that is linear in its last operands, and whose transpose is a backward rule."""

    applied: Resolved
    mask: tuple[bool, ...]
    out_mask: tuple[bool, ...]
    skips_constants = True

    name = property(lambda self: f"{self.applied.name}_tangent")
    params = property(lambda self: {})

    @property
    def out_types(self) -> Values:
        pairs = zip(self.applied.out_types, self.out_mask)
        return [aval.to_tangent_aval() for aval, marked in pairs if marked]

    @property
    def effects(self) -> frozenset[object]:
        """The tangent of a ref is a ref. A step that changes one counts, even if it has no result."""
        types = itertools.compress(self.applied.in_types, self.mask)
        places = enumerate(types, len(self._all_inputs()) - sum(self.mask))
        return refs.writes(n for n, ty in places if isinstance(ty, values.AbstractRef))

    def _residuals(self, known: Values) -> Any:
        raise NotImplementedError

    def stage(self, trace: Any, source: Any, args: Values) -> Values:
        return binding.emit(self, trace, source, args)

    def expand(self, args: Values) -> Values:
        raise self.applied.missing("jvp")

    def transpose(self, cotangents: Values, args: Values) -> binding.Logs:
        if not any_nonzero(cotangents) and not self.effects:
            return None
        applied, known = self.applied, len(args) - sum(self.mask)
        zeros = [values.Zero(aval.to_ct_aval()) for aval in applied.out_types]
        linear = [
            arg if isinstance(arg, values.GradAccum) else values.NullAccum(values.typeof(arg))
            for arg in args[known:]
        ]
        targets = fill(self.mask, linear, _null_accumulators(applied))
        residuals = self._residuals(args[:known])
        return call_backward(applied, residuals, fill(self.out_mask, cotangents, zeros), targets)

    def expansion(self, args: Values) -> tracing.Program:
        return tracing.trace(lambda: [], ())

    def jvp(self, primals: Values, tangents: Values) -> tuple[Values, Values]:
        return push_forward(lambda *args: self.expand(args), primals, tangents)

    def linearize(self, is_vjp: bool, mask: Sequence[bool], args: Values) -> Any:
        return binding.linearize(self.jvp, mask, args)

    def batch(self, axis: AxisData, args: Values, dims: Values) -> tuple[Values, Values]:
        if all(dim is None for dim in dims):
            return binding.bind(self, args), [None] * len(self.out_types)
        return batching.run_batched(lambda *xs: self.expand(xs), axis, args, dims)

    def dce(self, used: Sequence[bool], live: Sequence[bool] | None) -> Any:
        return (self._all_inputs(), [True] * len(used), self) if any(used) or self.effects else None

    def _all_inputs(self) -> list[bool]:
        raise NotImplementedError

    def remat(self, policy: Any, args: Values) -> tuple[Values, Values, Callable[..., Values]]:
        return binding.bind(self, args), (), lambda _, *args: binding.bind(self, args)


@dataclasses.dataclass(frozen=True)
class _Pullback(_LinearStep):
    """Takes the residuals of `vjp_fwd` and tangents. It exists only to be transposed."""

    applied: Resolved
    mask: tuple[bool, ...]
    out_mask: tuple[bool, ...]
    residual_tree: Any

    def _residuals(self, known: Values) -> Any:
        return self.residual_tree.unflatten(known)

    def _all_inputs(self) -> list[bool]:
        return [True] * (self.residual_tree.num_leaves + sum(self.mask))


@dataclasses.dataclass(frozen=True)
class _DeferredTangent(_LinearStep):
    """Takes primals and tangents. It runs the forward rule, or transposes by the backward rule."""

    applied: Resolved
    mask: tuple[bool, ...]

    @property
    def out_mask(self) -> tuple[bool, ...]:  # type: ignore[override]
        return tuple(not lowering.is_float0(a.to_tangent_aval()) for a in self.applied.out_types)

    def expand(self, args: Values) -> Values:
        primals, present = args[: len(self.mask)], args[len(self.mask) :]
        tangents = fill(self.mask, present, zero_tangents(self.applied.in_types))
        _, out = call_jvp(self.applied, primals, tangents)
        return [values.instantiate_zeros(x) for x, marked in zip(out, self.out_mask) if marked]

    def _residuals(self, known: Values) -> Any:
        return call_forward(self.applied, "vjp", self.mask, known)[1]

    def _all_inputs(self) -> list[bool]:
        return [True] * (len(self.mask) + sum(self.mask))


def check_varying_axes(applied: Any, args: Values) -> None:
    """Refuse a derivative that a false claim of being the same on every shard would corrupt.

    JAX would mark such a result as varying, and the transpose of that mark is a sum over shards.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes or not tracing.checks_varying_axes():
        return
    for ty in (*applied.in_types, *applied.out_types):
        if lowering.is_hi_type(ty) and not lowering.records_varying_axes(ty, mesh):
            _refuse(applied, f"the type {ty} does not record its components' varying axes")
    varying = frozenset().union(*(lowering.varying_axes(values.typeof(arg)) for arg in args))
    declared = [lo for aval in applied.out_types for lo in lowering.lo_types(aval)]
    if applied.fits_results or all(varying <= values.varying_axes(lo) for lo in declared):
        return
    for claimed, real in zip(declared, applied.expansion(args).out_avals):
        if not values.varying_axes(real) <= values.varying_axes(claimed):
            _refuse(applied, f"`out_aval` says {claimed} where `expand` gives {real}")


def _refuse(applied: Resolved, reason: str) -> NoReturn:
    raise TypeError(
        f"Cannot differentiate {applied.name} in a shard_map with check_vma=True: {reason}, so "
        "the gradient would be wrong. Pass check_vma=False, or declare types that keep their "
        "varying axes, as @hijax.hitype and `aval.update(shape=...)` do."
    )
