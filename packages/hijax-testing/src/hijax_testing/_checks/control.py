"""An operation inside loops, branches and checkpoints."""

import jax
import jax.numpy as jnp

import hijax
from hijax.typing import Tree
from hijax_testing import _trees
from hijax_testing._checks.registry import operation_check
from hijax_testing._subject import Subject
from hijax_testing._trees import stack

_RULES = "a rule that works only on concrete values, or only when JAX calls it directly"


@operation_check(f"dec_rank and inc_rank, or {_RULES}")
def scan(s: Subject) -> None:
    """A scan over stacked arguments that stacks the results, and its gradient."""
    rows = s.samples(3)
    each = lambda function, args: hijax.scan(lambda _, row: ((), function(*row)), (), args)[1]
    results = s.modes.scan(*stack(rows))
    s.close(
        "The result of scan", hijax.vmap(s.view)(results), stack([s.value(row) for row in rows])
    )
    if s.is_differentiable:
        gradient = jax.jit(_trees.grad(lambda *args: each(s.loss, args).sum()))(*stack(rows))
        s.close("The gradient of scan", gradient, stack([s.gradient(row) for row in rows]))


@operation_check(_RULES)
def while_loop(s: Subject) -> None:
    """A loop whose carry holds the arguments and the result."""

    def run(first: Tree, second: Tree) -> Tree:
        step = lambda carry: (carry[0] + 1, second, s.case.operation(*carry[1]))
        start = 0, first, s.case.operation(*first)
        return jax.lax.while_loop(lambda carry: carry[0] < 2, step, start)[2]

    s.close("The loop's result", s.view(jax.jit(run)(*s.samples(2))), s.value(s.sample(1)))


@operation_check(_RULES)
def cond(s: Subject) -> None:
    """Both branches of a `cond`, and their gradients."""
    other = s.sample(1)

    def choose(flag: jax.Array, *args: Tree) -> Tree:
        return s.view(
            jax.lax.cond(flag, s.case.operation, lambda *_: s.case.operation(*other), *args)
        )

    def both(flag: jax.Array, *args: Tree) -> Tree:
        loss = lambda *args: _trees.weighted_sum(choose(flag, *args))
        return choose(flag, *args), _trees.grad(loss)(*args) if s.is_differentiable else ()

    run = jax.jit(both)
    (taken, gradient), (skipped, zeros) = run(True, *s.args), run(False, *s.args)
    s.close("The result of cond", (taken, skipped), (s.value(s.args), s.value(other)))
    if s.is_differentiable:
        s.close("The gradient of cond", gradient, s.gradient(s.args))
        arrays = _trees.floats(hijax.to_arrays(zeros))
        s.close("The gradient of the branch not taken", arrays, list(map(jnp.zeros_like, arrays)))


@operation_check(_RULES)
def checkpoint(s: Subject) -> None:
    """The gradient through `checkpoint`, saving nothing and saving everything."""
    s.require_differentiable()
    for policy in None, jax.checkpoint_policies.everything_saveable:
        saved = hijax.checkpoint(s.case.operation, policy=policy)
        loss = lambda *args, f=saved: _trees.weighted_sum(s.view(f(*args)))
        s.close(
            "The gradient of checkpoint", jax.jit(_trees.grad(loss))(*s.args), s.gradient(s.args)
        )


@operation_check(f"the batch rule together with the derivative rules, or {_RULES}")
def compositions(s: Subject) -> None:
    """`vmap` of `grad` of a scan of a checkpointed `cond` whose predicate is batched."""
    s.require_differentiable()
    rows, flags = s.samples(3), jnp.array([True, False, True])

    def looped(flag: jax.Array, *args: Tree) -> Tree:
        branch = lambda *args: hijax.cond(flag, s.loss, lambda *args: 2 * s.loss(*args), *args)
        step = lambda total, _: (total + hijax.checkpoint(hijax.jit(branch))(*args), None)
        return hijax.scan(step, jnp.zeros(()), length=2)[0] / jnp.where(flag, 2, 4)

    gradient = lambda flag, *args: _trees.grad(lambda *args: looped(flag, *args))(*args)
    found = hijax.jit(hijax.vmap(gradient))(flags, *stack(rows))
    s.close("The composed gradient", found, stack([s.gradient(row) for row in rows]))
