"""A user's file, for `test_typing.py`. Each mistake ends with the error that mypy must give."""

from typing import assert_type

import jax
import jax.numpy as jnp

import hijax
import hijax_testing
from hijax_qarray import QArray, quantize
from hijax_rank1 import LowRank, low_rank
from hijax_sparse import sparse


def layer(w: jax.Array, x: jax.Array, *, scale: float = 1.0) -> jax.Array:
    return scale * (x @ w)


x = jnp.ones((4, 4))
q, factored = quantize(x), low_rank(x, x)
assert_type(q, QArray)
assert_type(factored, LowRank)

# A transformed function keeps its signature, and a lifted one takes hi values.
assert_type(hijax.lift(layer)(q, x, scale=2.0), jax.Array)
assert_type(hijax.jit(hijax.lift(layer, strict=True))(w=factored, x=x), jax.Array)
assert_type(hijax.vmap(layer, (None, 0))(sparse(x), x), jax.Array)
assert_type(hijax.checkpoint(layer)(q, x), jax.Array)
assert_type(hijax.shard_map(layer, out_specs=jax.P())(x, x), jax.Array)
hijax.lift(layer)(q)  # error: call-arg
hijax.lift(layer)("w", x)  # error: arg-type
hijax.jit(layer)(q, x, scael=2.0)  # error: call-arg
hijax.jit(static_argnames="scale")(layer)(q, x, scale="2")  # error: arg-type
hijax.vmap(layer)(q)  # error: call-arg
hijax.checkpoint(layer)()  # error: call-arg
hijax.shard_map(out_specs=jax.P())(layer)(x)  # error: call-arg

# A value has an array's operators, and nothing that is misspelt.
results = x @ q, q @ x, q * 2, 2 * q, -q, q.T, q[0], q.astype(jnp.bfloat16), jnp.tanh(q), q.sum()
assert_type(q.shape, tuple[int, ...])
assert_type(q.nbytes + q.bits, int)
assert_type(q.scale, jax.Array)
wrong = q @ "2"  # error: operator
print(q.scael)  # error: attr-defined
print(factored.lfet)  # error: attr-defined

# So do the modules, whose lazy names are still known.
assert_type(hijax.__version__, str)
print(hijax.load, hijax.nnx.Optimizer, hijax_testing.Case)
print(hijax.lfit)  # error: attr-defined
print(hijax_testing.Csae)  # error: attr-defined


@hijax.hitype("... n")
class Scaled(hijax.HiArray):
    codes: jax.Array = hijax.component("... n")
    step: float = 1.0

    def materialize(self) -> jax.Array:
        return self.codes * self.step


@hijax.hitype("... n", tangent="self")
class Interval(hijax.HiValue):
    low: jax.Array = hijax.component("... n")
    high: jax.Array = hijax.component("... n")


@hijax.primitive
def width(interval: Interval, *, padding: float = 0.0) -> jax.Array:
    return interval.high - interval.low + padding


assert_type(hijax.lift(layer)(Scaled(x, step=0.5), x), jax.Array)
assert_type(width(Interval(x, x), padding=1.0), jax.Array)
assert_type(Interval(x, x).ndim, int)
print(Scaled.Type.of)
Scaled(x, stpe=0.5)  # error: call-arg
width(q)  # error: arg-type
hijax.lift(layer)(Interval(x, x), x)  # error: arg-type
print(Interval(x, x) @ x)  # error: operator
