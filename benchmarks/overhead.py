"""What the framework itself costs, beside the same program written with pytrees."""

import collections
import dataclasses
import functools
import os
import re
import statistics
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, table

import hijax
from hijax_qarray import QArray, matmul_q, quantize, quantize_tree
from hijax_tuple import make_tup


@hijax.hitype("... m n")
class Scaled:
    codes: jax.Array = hijax.component("... m n")
    scale: jax.Array = hijax.component("... n")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Twin:
    codes: jax.Array
    scale: jax.Array


def product(x: jax.Array, w: Any) -> jax.Array:
    return (x @ w.codes.astype(x.dtype)) * w.scale


def weights(count: int) -> tuple[list[QArray], list[Twin]]:
    q = quantize(jnp.ones((8, 8)), axis=0)
    copies = [hijax.from_arrays(jax.tree.map(jnp.copy, hijax.to_arrays(q))) for _ in range(count)]
    return copies, [Twin(q.qvalue, q.scale) for q in copies]


def layers(multiply: Any) -> Any:
    """A new function each time, so that no cache has seen it."""
    return lambda x, ws: functools.reduce(lambda x, w: jnp.tanh(multiply(x, w)), ws, x)


def dispatch(count: int) -> float:
    """Every weight is passed, and the work is the same trifle."""
    hi, twins = weights(count)
    x = jnp.ones(8)
    ours, theirs = (jit(lambda x, ws: x + 1, keep_unused=True) for jit in (hijax.jit, jax.jit))
    found = interleaved({"hi": lambda: ours(x, hi), "twin": lambda: theirs(x, twins)}, 21, 200)
    return found["hi"] / found["twin"]


def lifting_call(count: int) -> tuple[float, float]:
    """A plain `jax.jit` inside `hijax.lifting()`, and outside it, over `hijax.jit`."""
    (hi, _), x = weights(count), jnp.ones(8)
    ours, plain = (jit(lambda x, ws: x + 1, keep_unused=True) for jit in (hijax.jit, jax.jit))
    calls = lambda f: lambda: [f(x, hi) for _ in range(50)]
    contenders = {
        "jit": calls(ours),
        "lifting": hijax.lifting()(calls(plain)),
        "plain": calls(plain),
    }
    found = interleaved(contenders, 11)
    return found["lifting"] / found["jit"], found["plain"] / found["jit"]


def nnx_call(count: int) -> float:
    """A call of `count` small layers through `nnx.jit`: lifted and quantized, over plain floats."""
    from flax import nnx

    rngs, x = nnx.Rngs(0), jnp.ones((1, 64))
    dense = nnx.Sequential(*(nnx.Linear(64, 64, rngs=rngs) for _ in range(count)))
    small = quantize_tree(dense, select="kernel", axis=0)
    call = lambda model, x: model(x)
    ours, theirs = nnx.jit(hijax.lift(call)), nnx.jit(call)
    found = interleaved({"hi": lambda: ours(small, x), "float": lambda: theirs(dense, x)}, 11, 20)
    return found["hi"] / found["float"]


def tracing(count: int, rounds: int) -> dict[str, float]:
    hi, twins = weights(count)
    x = jnp.ones((1, 8))
    contenders = {
        "matmul_q": lambda: hijax.jit(layers(matmul_q)).lower(x, hi),
        "x @ q": lambda: hijax.jit(layers(jnp.matmul)).lower(x, hi),
        "twin": lambda: jax.jit(layers(product)).lower(x, twins),
    }
    return interleaved(contenders, rounds)


def same_operations() -> bool:
    _, twins = weights(4)
    x, values = jnp.ones((1, 8)), [Scaled(twin.codes, twin.scale) for twin in twins]
    programs = (
        hijax.jit(layers(hijax.primitive(product))).lower(x, values),
        jax.jit(layers(product)).lower(x, twins),
    )
    ours, theirs = (
        collections.Counter(re.findall(r" = (\S+ [\w-]+)\(", program.compile().as_text()))
        for program in programs
    )
    return bool(ours) and ours == theirs


def tuple_growth() -> float:
    def lower(count: int) -> Any:
        tup = make_tup(*np.ones(count, np.float32))
        return lambda: hijax.jit(jax.grad(lambda tup: sum(x * x for x in tup))).lower(tup)

    found = interleaved({"short": lower(100), "long": lower(1000)}, 3)
    return found["long"] / found["short"]


def import_milliseconds() -> float:
    code = "import jax, time; t = time.perf_counter(); import hijax; print(time.perf_counter() - t)"
    # An ordinary install has bytecode, and an editable one gets it only if Python may write it.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    runs = [subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(7)]
    return 1e3 * statistics.median(map(float, runs))


def run() -> str:
    hundred, thousand = tracing(100, 9), tracing(1000, 3)
    rows = [
        [f"`hijax.jit` dispatch with {n} hi arguments", f"{dispatch(n):.2f} times a pytree call"]
        for n in (1, 100)
    ]
    rows += [
        [
            f"`nnx.jit(hijax.lift(f))` on {n} small layers",
            f"{nnx_call(n):.2f} times the float model",
        ]
        for n in (2, 100)
    ]
    for n in 1, 100:
        measured = "{:.1f} times `hijax.jit`, and {:.1f} without `lifting`".format(*lifting_call(n))
        rows.append([f"`jax.jit` inside `hijax.lifting()` with {n} hi arguments", measured])
    for name in "matmul_q", "x @ q":
        ratio, growth = hundred[name] / hundred["twin"], thousand[name] / hundred[name]
        rows.append([f"Tracing and lowering 100 layers of `{name}`", f"{ratio:.2f} times the twin"])
        rows.append(["The same with 1,000 layers", f"{growth:.1f} times 100 layers"])
    rows.append(
        ["The gradient of reading 1,000 tuple elements", f"{tuple_growth():.1f} times 100 elements"]
    )
    rows.append(
        ["Compiled operations", "the same as the twin's" if same_operations() else "differ"]
    )
    rows.append(["`import hijax` after `import jax`", f"{import_milliseconds():.0f} ms"])
    return table(["Overhead", "Measured"], rows)
