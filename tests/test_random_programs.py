"""Random programs on hi values, each against its dense twin, for values and gradients.

A program is a matrix of some type, a few operations on it, and a use of the result. Each step may
sit inside control flow, and the whole inside a transformation and on a mesh. `HIJAX_PROGRAMS` is
the range of seeds, as `start:stop`.
"""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import hijax
from hijax_qarray import quantize
from hijax_rank1 import lora, low_rank, outer
from hijax_sparse import from_coo

N, P = 8, jax.P
FORMATS = [
    *(f"int{bits}" for bits in range(2, 9)),
    *("uint4", "nf4", "iq4_nl", "fp4", "fp8_e4m3", "fp8_e5m2", "mxfp4", "mxfp8", "nvfp4"),
]
ORDER = np.array([3, 1, 7, 0, 0, 5, 2, 6])
ROWS = np.arange(N) % 3 == 0


class Draw:
    """Makes the choices in `script`, and then random ones."""

    def __init__(self, seed, script=()):
        self.rng, self.choices, self.script = np.random.default_rng(seed), [], iter(script)

    def one(self, options):
        names = list(options)
        self.choices.append(name := next(self.script, names[self.rng.integers(len(names))]))
        return options[name] if isinstance(options, dict) else name

    def array(self, dtype, *shape):
        return np.asarray(self.rng.standard_normal(shape) / 2, dtype)


def quantized(draw, dtype):
    format = draw.one(FORMATS)
    options = {"axis": draw.one([0, 1])}
    if not format.startswith(("mx", "nv")):
        options["group_size"] = draw.one([None, 4])
        options["scale_dtype"] = draw.one([None, None, "float16"])
    if format.startswith("int"):
        options["symmetric"] = draw.one([True, True, False])
    return functools.partial(quantize, format=format, **options), [draw.array(dtype, N, N)]


def factored(draw, dtype):
    if draw.one(["rank 1", "rank 3"]) == "rank 1":
        return outer, [draw.array(dtype, N), draw.array(dtype, N)]
    return low_rank, [draw.array(dtype, N, 3), draw.array(dtype, 3, N)]


def adapted(draw, dtype):
    dense = lambda draw, dtype: (jnp.asarray, [draw.array(dtype, N, N)])
    base, parts = draw.one({"quantized": quantized, "dense": dense})(draw, dtype)
    factors = [draw.array(dtype, N, 2), draw.array(dtype, 2, N)]
    return lambda left, right, *parts: lora(base(*parts), left, right, 0.5), [*factors, *parts]


def scattered(draw, dtype):
    rows, columns = draw.rng.integers(N, size=(2, 20))
    return lambda values: from_coo(rows, columns, values, (N, N)), [draw.array(dtype, 20)]


TYPES = {"QArray": quantized, "another QArray": quantized, "low rank": factored, "LoRA": adapted}
TYPES |= {"sparse": scattered}

# Each takes the matrix and a vector of its dtype, and gives a matrix like the first.
STEPS = {
    "transpose": lambda w, v: w.T,
    "scale": lambda w, v: -w * v[0] / 3,
    "scale columns": lambda w, v: w * v,
    "scale rows": lambda w, v: w / (2 + v[:, None] ** 2),
    "cast": lambda w, v: w.astype(jnp.float32).astype(w.dtype),
    "sum": lambda w, v: w - 0.25 * w.T,
    "shift": lambda w, v: w + v[1] * jnp.eye(N, dtype=w.dtype),
    "diagonal": lambda w, v: jnp.diag(v) - w,
    "swap halves": lambda w, v: jnp.concatenate(jnp.split(w, 2, axis=1)[::-1], axis=1),
    "rotate rows": lambda w, v: jnp.concatenate([w[3:], w[:3]]),
    "reverse": lambda w, v: w[:, ::-1],
    "reorder": lambda w, v: jnp.take(w, ORDER, axis=0),
    "stack": lambda w, v: jnp.stack([w, w, w])[jnp.argmax(v[:3])],
    "experts": lambda w, v: jnp.stack([w, 2 * w])[jnp.array([[1], [0]])][0, 0],
    "regroup": lambda w, v: w.reshape(2, 4, N).transpose(1, 0, 2).reshape(N, N),
    "heads": lambda w, v: w.reshape(N, 2, 4)[:, ::-1].reshape(N, N),
    "update": lambda w, v: lax.dynamic_update_slice(w, w[:4], (jnp.argmax(v), 0)),
    "set": lambda w, v: w.at[:, 4:].set(w[:, :4]),
    "write a row": lambda w, v: w.at[jnp.argmin(v)].set(v),
    "add at": lambda w, v: w.at[ORDER[:5], ORDER[3:]].add(v[:5]),
    "pad": lambda w, v: jnp.pad(w[:4], ((0, 4), (0, 0))),
    "where": lambda w, v: jnp.where(ROWS[:, None], w, 0.5 * w),
    "tanh": lambda w, v: jnp.tanh(w),
    "square": lambda w, v: w @ w,
    "label": lambda w, v: lax.optimization_barrier(checkpoint_name(jax.device_put(w), "w")),
    "frozen": lambda w, v: lax.stop_gradient(w),
}

# Each takes the matrix, and rows of its dtype.
USES = {
    "x @ w": lambda w, x: x @ w,
    "w @ x": lambda w, x: w @ x[0],
    "einsum": lambda w, x: jnp.einsum("bi,ji,bj->b", x, w, x),
    "wider": lambda w, x: x.astype(jnp.float32) @ w.astype(jnp.float32).T,
    "batched": lambda w, x: jnp.einsum("ij,bi,bj->ib", w, x, x),
    "lookup": lambda w, x: w[ORDER.reshape(2, 4)] * x[0],
    "entries": lambda w, x: w[ORDER, ORDER[::-1]] * x,
    "window": lambda w, x: x[:, :3] @ lax.dynamic_slice(w, (jnp.argmax(x[0]), 2), (3, 4)),
    "sums": lambda w, x: w.sum(0) * x + w.mean(1),
    "trace": lambda w, x: jnp.trace(w) * x + jnp.diag(w),
    "norm": lambda w, x: jnp.linalg.norm(w) * x,
    "ragged": lambda w, x: lax.ragged_dot(x, w.reshape(1, N, N), jnp.array([len(x)])),
    "convolution": lambda w, x: lax.conv(x.T[None], w.reshape(N, N, 1), (1,), "SAME"),
    "itself": lambda w, x: w,
}


def with_rule(f, w, x):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, dots: (g(*primals), 2 * jax.jvp(f, primals, dots)[1]))
    return g(w, x)


def with_backward_rule(f, w, x):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *args: (f(*args), args), lambda args, ct: jax.vjp(f, *args)[1](2 * ct))
    return g(w, x)


def on_two_devices(f, w, x):
    mesh = jax.make_mesh((2,), ("j",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P())(w, x)


def around(f, w, x):
    return f(w, x)


CALLS = {
    **{f"plainly {n}": around for n in range(6)},
    "jit": lambda f, w, x: jax.jit(f)(w, x),
    "checkpoint": lambda f, w, x: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)(
        w, x
    ),
    "cond": lambda f, w, x: lax.cond(x.sum() > 0, f, lambda w, x: f(w.T, x), w, x),
    "mapped by scan": lambda f, w, x: lax.map(lambda w: f(w, x), jnp.stack([w, w]))[1],
    "vmap": lambda f, w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x]))[1],
    "custom_jvp": with_rule,
}
LOOPS = {"carried": lambda f, w, v: lax.fori_loop(0, 2, lambda _, w: f(w, v), w)}


def weighed(y):
    weights = np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)
    return jnp.sum(y.astype(jnp.float32) * weights)


def directional(f):
    def run(w, v, x):
        return jax.jvp(lambda v, x: f(w, v, x), (v, x), (v[::-1], jnp.cos(x)))[1]

    return run


TRANSFORMATIONS = {
    "none": lambda f, module: f,
    "vmap": lambda f, module: (
        lambda w, v, x: module.vmap(f, (None, 0, None))(w, jnp.stack([v, -v]), x)
    ),
    "checkpoint": lambda f, module: module.checkpoint(f),
    "jvp": lambda f, module: directional(f),
    "scan": lambda f, module: lambda w, v, x: lax.map(lambda v: f(w, v, x), v[None]),
}


def program(draw, mesh, transformation):
    calls = CALLS | ({"shard_map": on_two_devices} if mesh == "none" else {})
    calls |= {"custom_vjp": with_backward_rule} if transformation != "jvp" else {}
    steps = [(draw.one(calls | LOOPS), draw.one(STEPS)) for _ in range(draw.one([0, 1, 1, 2, 3]))]
    call = draw.one(calls)
    # JAX's ragged_dot takes no explicit mesh, and no vmap.
    is_ragged_fit = mesh != "Explicit" and "vmap" not in (transformation, draw.choices[-1])
    use = draw.one({name: f for name, f in USES.items() if is_ragged_fit or name != "ragged"})

    def f(w, v, x):
        for wrap, step in steps:
            w = wrap(step, w, v)
        return call(use, w, x)

    return f


def on_mesh(kind):
    if kind == "none":
        return contextlib.nullcontext()
    return jax.set_mesh(jax.make_mesh((2,), ("i",), (getattr(jax.sharding.AxisType, kind),)))


@pytest.mark.parametrize(
    "seed", range(*map(int, os.environ.get("HIJAX_PROGRAMS", "0:30").split(":")))
)
@pytest.mark.promotes
@pytest.mark.slow
def test_a_random_program_agrees_with_its_dense_twin(seed):
    compare(Draw(seed))


def test_a_checkpoint_around_a_scan_of_hi_values():
    start = ["float32", "low rank", "rank 1", "none", "checkpoint", 3, "mapped by scan", "square"]
    rest = ["checkpoint", "scale", "checkpoint", "label", "plainly 0", "convolution", "lift"]
    compare(Draw(0, start + rest))


def test_a_primitive_with_an_array_constant_inside_shard_map():
    start = ["bfloat16", "QArray", "int6", 0, None, None, True, "none", "none", 1]
    compare(Draw(0, [*start, "shard_map", "rotate rows", "plainly 0", "itself", "lift"]))


def compare(draw):
    dtype = jnp.dtype(draw.one(["float32"] * 4 + ["bfloat16", "float16"]))
    make, parts = draw.one(TYPES)(draw, dtype)
    v, x = draw.array(dtype, N), draw.array(dtype, 4, N)
    mesh, name = draw.one(["none"] * 4 + ["Auto", "Explicit"]), draw.one(list(TRANSFORMATIONS))
    f, transform = program(draw, mesh, name), TRANSFORMATIONS[name]
    twin = lambda w, v, x: f(hijax.materialize(w), v, x)
    lifted = lambda *args: hijax.materialize(hijax.lift(f)(*args))
    # The second leaves all fusion to hijax.jit, after the derivative has been taken.
    actual = draw.one({"lift": lifted, "lift again": lifted, "materialize": twin})

    def results(g, w, v, x):
        if mesh == "Auto":
            x = lax.with_sharding_constraint(x, P("i"))
        y, pull = jax.vjp(g, w, v, x)
        return y, hijax.to_arrays(pull(jax.grad(weighed)(y)))

    with on_mesh(mesh):
        w = jax.jit(make)(*parts)
        run = lambda g: hijax.jit(functools.partial(results, transform(g, hijax)))(w, v, x)
        try:
            found = run(actual)
        except hijax.MaterializationError as error:
            # A write that would make a quantized array dense is refused, and this is the advice.
            assert "Cannot write into a q" in str(error) and actual is lifted
            found = run(twin)
        dense = lambda w, v, x: transform(f, jax)(hijax.materialize(w), v, x)
        expected = jax.jit(functools.partial(results, dense))(w, v, x)

    # Sums cancel, so an error is judged against the largest number anywhere in the twin's results.
    pairs = list(zip(*map(jax.tree.leaves, (found, expected)), strict=True))
    size = max(1, *(np.abs(np.asarray(want, float)).max(initial=0) for _, want in pairs))
    allowed = size * jnp.finfo(dtype).eps.item() * (100 if dtype == "float32" else 8)
    for got, want in pairs:
        assert (got.shape, got.dtype) == (want.shape, want.dtype), draw.choices
        np.testing.assert_allclose(
            *(np.asarray(y, float) for y in (got, want)), 0, allowed, err_msg=str(draw.choices)
        )
