"""Each format's products on a GPU or TPU, as a multiple of the speed of bfloat16 in the same run.

It needs no network. Qwix is measured too if it is installed.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, table

import hijax
from hijax_qarray import quantize

Runner = Callable[[jax.Array], jax.Array]

FORMATS = {
    "int4, groups of 128": {"format": "int4", "group_size": 128},
    "int4, groups of 32, zero points": {"format": "int4", "group_size": 32, "symmetric": False},
    "int8": {"format": "int8"},
    "int8, groups of 32": {"format": "int8", "group_size": 32},
    "nf4, groups of 64": {"format": "nf4", "group_size": 64},
    "int3, groups of 32": {"format": "int3", "group_size": 32},
    "int6, groups of 16": {"format": "int6", "group_size": 16},
    "fp8_e4m3": {"format": "fp8_e4m3"},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
}
# These are also measured in the other layout, and without kernels.
MAIN = "int4, groups of 128", "int8"


def target(name: str, rows: int) -> float | None:
    if name.startswith("Qwix") or "XLA only" in name or not name.startswith(("int4", "int8")):
        return None
    return (3.0 if name.startswith("int4") else 1.7) if rows <= 16 else {256: 0.9}.get(rows)


def chain(product: Callable[..., jax.Array], weights: list, kernels: bool = True) -> Runner:
    compiled = hijax.jit(hijax.lift(lambda x, weights: functools.reduce(product, weights, x)))

    def run(x: jax.Array) -> jax.Array:
        with hijax.use_kernels(kernels):
            return compiled(x, weights)

    return run


def contenders(dense: list[jax.Array]) -> Iterator[tuple[str, Runner, list[jax.Array]]]:
    """Each one's name, its chain of products, and the `[out, in]` matrices that it should equal."""
    turned = lambda x, w: x @ w.T
    for name, options in FORMATS.items():
        weights = [quantize(w, axis=1, **options) for w in dense]
        decoded = hijax.materialize(weights)
        yield name, chain(turned, weights), decoded
        if name in MAIN:
            yield f"{name}, [in, out]", chain(jnp.matmul, [q.T for q in weights]), decoded
            yield f"{name}, XLA only", chain(turned, weights, kernels=False), decoded
    if importlib.util.find_spec("qwix"):
        import qwix

        for name, codes, tiles in ("int8", jnp.int8, {}), ("int4", jnp.int4, {0: 128}):
            own = [qwix.quantize(w.T, codes, channelwise_axes=[1], tiled_axes=tiles) for w in dense]
            yield f"Qwix {name}", chain(qwix.dot, own), [qwix.dequantize(q).T for q in own]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="of each square weight")
    parser.add_argument("--depth", type=int, default=16, help="enough to outgrow the cache")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256])
    options = parser.parse_args()
    size, keys = options.size, jax.random.split(jax.random.key(0), options.depth + 1)
    dense = [jax.random.normal(key, (size, size), "bfloat16") / size**0.5 for key in keys[1:]]
    inputs = {rows: jax.random.normal(keys[0], (rows, size), "bfloat16") for rows in options.rows}
    plain = jax.jit(lambda x, weights: functools.reduce(lambda x, w: x @ w.T, weights, x))

    lines = []
    for name, run, decoded in contenders(dense):
        cells, error = [], 0.0
        for rows, x in inputs.items():
            found, expected = (np.asarray(y, np.float32) for y in (run(x), plain(x, decoded)))
            error = np.maximum(error, np.linalg.norm(found - expected) / np.linalg.norm(expected))
            pair = {"own": functools.partial(run, x), "dense": functools.partial(plain, x, dense)}
            seconds = interleaved(pair, rounds=9, calls=10)
            speed, least = seconds["dense"] / seconds["own"], target(name, rows)
            cells.append(f"{speed:.2f}" + (f" (under {least})" if least and speed < least else ""))
        lines.append([name, *cells, f"{error:.1%}"])
    plugins = ", ".join(plugin.name for plugin in hijax.plugins() if not plugin.error)
    print(
        f"{jax.devices()[0].device_kind}; {options.depth} weights of {size} x {size}; {plugins}\n"
    )
    print(table(["Speed over bfloat16", *(f"{n} rows" for n in inputs), "Error"], lines))


if __name__ == "__main__":
    main()
