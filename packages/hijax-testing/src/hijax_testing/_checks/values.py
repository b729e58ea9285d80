"""Hi values as arguments, results, carries and constants of JAX's transformations."""

import contextlib
import functools
import io
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify

import hijax
from hijax.typing import Tree, Value
from hijax_testing import _trees
from hijax_testing._checks.registry import HI_TANGENTS, Need, Values, reused, several, type_check
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject, require, require_equal, require_identical, size_in
from hijax_testing._trees import grad, stack

_LOWERING = "lower_val or raise_val"
_MAPPING = "dec_rank, inc_rank, or the batch rules behind the case's view"
_DERIVATIVES = "the tangent type, or the derivative rules behind the case's view"


@type_check(_LOWERING)
def jit(s: Subject, values: Values) -> None:
    """Both `jit`s: as argument, result and constant, ahead of time, donated, and never retraced."""
    first, second = several(values, 2)
    for name, compile_ in ("jax.jit", jax.jit), ("hijax.jit", hijax.jit):
        traces: list[None] = []

        def swap(x: Value, traces: list[None] = traces) -> Tree:
            traces.append(None)
            return second, x

        compiled = compile_(swap)
        require_identical(f"the result of {name}", compiled(first), (second, first))
        require_identical(f"the result of {name}", compiled(compiled(first)[0]), (second, second))
        require_equal(f"The number of traces under {name}", len(traces), 1)
        ahead = compiled.lower(first).compile()
        require_identical(f"the result of compiled {name}", ahead(first), (second, first))
    require_equal("eval_shape", jax.eval_shape(lambda x: x, first), jax.typeof(first))
    donated = hijax.from_arrays(jax.tree.map(jnp.copy, hijax.to_arrays(first)))
    require_identical("a donated value", hijax.jit(lambda x: x, donate_argnums=0)(donated), first)
    kept = [part for part in _trees.components(donated) if part.size and not part.is_deleted()]
    require(not kept, f"Donation left components alive: {kept}")


@type_check(_MAPPING)
def vmap(s: Subject, values: Values) -> None:
    """`hijax.vmap` with no `axis_size`, nested, around `jit`, and broadcasting a constant."""
    rows = several(values, 3)
    stacked, flags = stack(rows), jnp.arange(3)
    pair = lambda x, _: (x, rows[1])
    require_identical(
        "the result", hijax.vmap(pair)(stacked, flags), (stacked, stack([rows[1]] * 3))
    )
    require_identical(
        "an unmapped result", hijax.vmap(lambda _: rows[0], out_axes=None)(flags), rows[0]
    )
    viewed = hijax.vmap(hijax.vmap(jax.jit(s.view), axis_size=3), axis_size=2)(stack([stacked] * 2))
    s.close("Nested vmap of jit", viewed, stack([stack([s.view(row) for row in rows])] * 2))


@type_check(_MAPPING)
def vmap_of_control_flow(s: Subject, values: Values) -> None:
    """`vmap` around `cond`, `switch`, `while_loop` and `scan`, with batched predicates and carries."""
    *rows, constant = several(values, 4)

    def run(count: Any, x: Value) -> Tree:
        looped = hijax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, x), (0, constant))
        scanned, ys = hijax.scan(lambda carry, _: (x, carry), constant, length=2)
        switched = hijax.switch(count, [lambda y: constant, lambda y: y], x)
        bounded = hijax.fori_loop(0, count, lambda _, carry: x, constant)
        return (
            (hijax.cond(count > 0, lambda: x, lambda: constant), looped[1], switched, bounded),
            scanned,
            ys,
        )

    chosen, scanned, ys = jax.jit(hijax.vmap(run))(jnp.array([1, 0, 1]), stack(rows))
    require_identical("the choices", chosen, (stack([rows[0], constant, rows[2]]),) * 4)
    require_identical("scan's carry", scanned, stack(rows))
    require_identical("scan's outputs", ys, stack([stack([constant, row]) for row in rows]))


@type_check(f"{_MAPPING}, or {_DERIVATIVES}")
def control_flow(s: Subject, values: Values) -> None:
    """JAX's and hijax's `scan`, `fori_loop` and `cond` on hi carries, inputs and outputs, with gradients."""
    *rows, start = several(values, 4)
    size, stacked = s.size, stack(rows)
    expected = s.size_gradient(start), stack([s.size_gradient(row) for row in rows])
    for module, length in (lax, 3), (hijax, None):

        def shift(start: Tree, xs: Value, module: Any = module, length: Any = length) -> Tree:
            last, ys = module.scan(lambda carry, x: (x, carry), start, xs, length or _length(xs))
            last = module.fori_loop(0, 2, lambda _, carry: carry, last)
            return module.cond(True, lambda x: x, lambda _: start, last), ys

        def total(start: Tree, xs: Value, shift: Any = shift) -> Tree:
            last, ys = shift(start, xs)
            return size(last) + hijax.vmap(size, axis_size=3)(ys).sum()

        shifted = rows[2], stack([start, *rows[:2]])
        require_identical(f"the result of {module.__name__}", shift(start, stacked), shifted)
        require_identical(
            f"the jitted result of {module.__name__}", jax.jit(shift)(start, stacked), shifted
        )
        s.close(
            f"The gradient through {module.__name__}",
            jax.jit(grad(total))(start, stacked),
            expected,
        )


def _length(xs: Value) -> int | None:
    return None if jax.typeof(xs).lo_ty() else 3


@type_check(_DERIVATIVES)
def custom_derivatives(s: Subject, values: Values) -> None:
    """`custom_jvp` and `custom_vjp` around a hi value, also under `hijax.jit`, and `stop_gradient`."""
    value, size = values(0), s.size
    forward, reverse = jax.custom_jvp(lambda x: size(x)), jax.custom_vjp(lambda x: size(x))
    forward.defjvp(lambda xs, dots: (size(*xs), 3 * jax.jvp(size, xs, dots)[1]))
    reverse.defvjp(lambda x: (size(x), x), lambda x, ct: grad(lambda x: 3 * ct * size(x))(x))
    stopped = lambda x: 3 * size(x) + size(hijax.stop_gradient(x))
    expected = jax.jit(grad(lambda x: 3 * size(x)))(value)
    for name, function in (
        ("custom_jvp", forward),
        ("custom_vjp", reverse),
        ("stop_gradient", stopped),
    ):
        s.close(f"The gradient of {name}", jax.jit(grad(hijax.jit(function)))(value), expected)


@type_check(
    _DERIVATIVES, needs=Need(lambda ty: not HI_TANGENTS.is_met(ty), "its tangents are hi values")
)
def jacobians(s: Subject, values: Values) -> None:
    """`jacfwd`, `jacrev`, `hessian` and `linear_transpose`, for a type with dense tangents."""
    value = values(0)
    if not hasattr(value, "dtype"):
        raise NotApplicable("JAX builds Jacobians only for values that have a dtype")
    size, array = s.size, s.view(value)

    @jax.jit
    def derivatives(x: Value) -> Tree:
        linear = jax.linearize(size, x)[1]
        transposed = jax.linear_transpose(linear, array)(jnp.ones(()))
        return jax.jacfwd(size)(x), jax.jacrev(size)(x), jax.hessian(size)(x), transposed

    s.close("A Jacobian", derivatives(value), derivatives(array))


@type_check(f"{_LOWERING}, on refs")
def refs(s: Subject, values: Values) -> None:
    """Reading and writing a `jax.new_ref`, directly and under `jit`."""
    first, second = several(values, 2)

    def swap(old: Tree, new: Tree) -> Tree:
        ref = jax.new_ref(old)
        before = ref[...]
        ref[...] = new
        return before, ref[...]

    require_identical("what a ref held", swap(first, second), (first, second))
    require_identical("what a ref held under jit", jax.jit(swap)(first, second), (first, second))


@type_check(
    f"{_LOWERING}, describe or written",
    needs=Need(lambda ty: isinstance(ty, hijax.DerivedType), "it is not a @hitype"),
)
def indexed_refs(s: Subject, values: Values) -> None:
    """Reading and writing a `@hitype` value's ref along a batch axis, directly and under `jit`."""
    first, second, third = several(values, 3)

    def edit(old: Tree, row: Tree, block: Tree, index: Any) -> Tree:
        ref = jax.new_ref(old)
        before = ref[index]
        ref[index] = row
        ref[jax.ds(index + 1, 1)] = block
        return before, ref[1:]

    args = stack([first, second, first]), third, stack([second]), 1
    for name, run in ("a ref", edit), ("a ref under jit", jax.jit(edit)):
        require_identical(f"what {name} held", run(*args), (second, stack([third, second])))


@type_check(_LOWERING)
def callbacks(s: Subject, values: Values) -> None:
    """`repr`, and through `to_arrays`: `debug.print`, `debug.callback` and `pure_callback`."""
    value, seen = values(0), []
    require(repr(value) and str(jax.typeof(value)), "A value or its type prints as nothing.")

    def run(x: Value) -> Tree:
        arrays = hijax.to_arrays(x)
        jax.debug.print("seen {}", arrays)
        jax.debug.callback(lambda arrays: seen.append(hijax.from_arrays(arrays)), arrays)
        return hijax.from_arrays(jax.pure_callback(lambda arrays: arrays, arrays, arrays))

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        result = jax.block_until_ready(jax.jit(run)(value))
        jax.effects_barrier()
    require_identical("the results of callbacks", [result, *seen], [value, value])
    require(printed.getvalue().startswith("seen"), "debug.print printed nothing.")


@type_check(_LOWERING)
def export(s: Subject, values: Values) -> None:
    """`jax.export` of a function of the value's arrays, serialized and read back."""
    arrays, tree = jax.tree.flatten(hijax.to_arrays(values(0)))
    function = jax.jit(lambda *xs: jax.tree.leaves(s.view(hijax.from_arrays(tree.unflatten(xs)))))
    exported = jax.export.deserialize(jax.export.export(function)(*arrays).serialize())
    second = jax.tree.leaves(hijax.to_arrays(values(1)))
    s.close("The exported function", exported.call(*second), s.view(values(1)))


@type_check(
    "a dtype that is not explicit, or a NaN that is computed and then hidden", each_value=True
)
def debug_modes(s: Subject, values: Values) -> None:
    """A gradient under x64, `debug_nans`, `enable_checks`, `checking_leaks` and `checkify`."""
    value, gradient = values(0), grad(functools.partial(size_in, s.case.view))
    checked = checkify.checkify(gradient, checkify.nan_checks)
    compiled = lambda: (jax.jit(gradient), hijax.jit(gradient), jax.jit(checked))
    plain, lifted, checking = reused(("debug modes", s.case.view), compiled)
    expected = plain(value)
    with jax.enable_x64(True):
        s.close("The gradient under x64", lifted(value), expected)
    with jax.debug_nans(True), jax.enable_checks(True), jax.checking_leaks():
        s.close("The gradient under the debugging options", gradient(value), expected)
    error, result = checking(value)
    require(error.get() is None, f"checkify reports: {error.get()}")
    s.close("The gradient under checkify", result, expected)


@type_check(_LOWERING)
def devices(s: Subject, values: Values) -> None:
    """`hijax.device_put`, `hijax.device_get`, `block_until_ready` and `nbytes`."""
    value, device = values(0), jax.local_devices()[-1]
    moved = jax.block_until_ready(hijax.device_put(value, device))
    fetched = hijax.device_get(moved)
    require_identical(
        "a moved value", [moved, fetched, hijax.jit(lambda x: x)(fetched)], [value] * 3
    )
    for part, copy in zip(_trees.components(moved), _trees.components(fetched)):
        require_equal("A component's device", part.devices(), {device})
        require(isinstance(copy, np.ndarray), f"device_get left a {type(copy).__name__}.")
    require_equal(
        "nbytes", hijax.nbytes(value), sum(part.nbytes for part in _trees.components(value))
    )
