"""Products with a chain of eight 4096 x 4096 weights, too many to stay in cache."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from timing import interleaved, memory_bandwidth, table

import hijax
from hijax_qarray import matmul_q, quantize, with_activations

SIZE, DEPTH = 4096, 8
ROUNDS = {1: 15, 8: 7, 256: 3}
DENSE = "dense"
Runner = Callable[[Any], Any]


def chain(product: Callable[[Any, Any], Any], weights: list[Any], kernels: bool = True) -> Runner:
    compiled = hijax.jit(lambda x, weights: functools.reduce(product, weights, x))

    def run(x: Any) -> Any:
        with hijax.use_kernels(kernels):
            return compiled(x, weights)

    return run


def onnx_runtime(bits: int, group_size: int, int8_activations: bool) -> Runner:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rng, nodes, constants = np.random.default_rng(0), [], []
    for n in range(DEPTH):
        codes = rng.integers(0, 256, (SIZE, SIZE // group_size, group_size * bits // 8), np.uint8)
        scales = np.full(SIZE * SIZE // group_size, 3.5 / 2**bits / SIZE**0.5, np.float32)
        constants += [
            numpy_helper.from_array(codes, f"w{n}"),
            numpy_helper.from_array(scales, f"s{n}"),
        ]
        options = {"K": SIZE, "N": SIZE, "bits": bits, "block_size": group_size}
        nodes.append(
            helper.make_node(
                "MatMulNBits",
                [f"x{n}", f"w{n}", f"s{n}"],
                [f"x{n + 1}"],
                domain="com.microsoft",
                accuracy_level=4 * int8_activations,
                **options,
            )
        )
    ends = [
        [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["m", SIZE])] for n in (0, DEPTH)
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "chain", *ends, constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = getattr(os, "process_cpu_count", os.cpu_count)()
    # Its threads may spin during a run, but not into the next contender's.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    return lambda x: session.run(None, {"x0": np.asarray(x)})


def contenders(dtype: str) -> tuple[dict[str, Runner], dict[str, int]]:
    """Each way to run the chain, and for hijax's the bytes of weights that it reads."""
    keys = jax.random.split(jax.random.key(0), DEPTH)
    dense = [jax.random.normal(key, (SIZE, SIZE), dtype) / SIZE**0.5 for key in keys]
    runners, sizes = {DENSE: chain(jnp.matmul, dense)}, {DENSE: hijax.nbytes(dense)}
    on_cpu = jax.default_backend() == "cpu"

    def add(name: str, product: Any, weights: list[Any], kernels: bool = True) -> None:
        runners[name], sizes[name] = chain(product, weights, kernels), hijax.nbytes(weights)

    for format, group_size in ("int8", None), ("int4", 32), ("nf4", 32):
        by_input = [quantize(w, format, axis=0, group_size=group_size) for w in dense]
        by_output = [q.T for q in by_input]
        add(f"hijax {format}", matmul_q, by_input)
        add(f"hijax {format}, [out, in] layout", lambda x, q: x @ q.T, by_output)
        if format != "nf4":
            name, rounding = f"hijax {format}, int8 activations", with_activations(by_input, "int8")
            add(name, matmul_q, rounding)
            add(f"{name}, [out, in] layout", lambda x, q: x @ q.T, [q.T for q in rounding])
        if on_cpu:
            add(f"hijax {format}, XLA only", matmul_q, by_input, kernels=False)

    rows = [quantize(w) for w in dense]
    convert_then_multiply = lambda x, w: (x * w[1]).astype(dtype) @ w[0].astype(dtype)
    runners["int8 converted, then multiplied"] = chain(
        convert_then_multiply, [(q.qvalue, q.scale) for q in rows]
    )
    for name, codes, tiles in ("int8", jnp.int8, {}), ("int4", jnp.int4, {0: 32}):
        weights = [qwix.quantize(w, codes, channelwise_axes=[1], tiled_axes=tiles) for w in dense]
        runners[f"Qwix {name}"] = chain(qwix.dot, weights)
    if on_cpu and dtype == "float32":
        runners["ONNX Runtime int8, int8 activations"] = onnx_runtime(8, 128, True)
        runners["ONNX Runtime int4"] = onnx_runtime(4, 32, False)
        runners["ONNX Runtime int4, int8 activations"] = onnx_runtime(4, 32, True)
    return runners, sizes


def run(dtype: str) -> tuple[str, dict[str, dict[int, float]]]:
    """A table, and each contender's speed by batch size, as a multiple of dense weights'."""
    runners, sizes = contenders(dtype)
    seconds = {}
    for batch, rounds in ROUNDS.items():
        x = jax.random.normal(jax.random.key(1), (batch, SIZE), dtype)
        seconds[batch] = interleaved(
            {k: functools.partial(f, x) for k, f in runners.items()}, rounds, settle=True
        )
    rates = {name: size / seconds[1][name] for name, size in sizes.items()}
    bandwidth = max(memory_bandwidth(), *rates.values())
    speeds = {
        k: {batch: found[DENSE] / found[k] for batch, found in seconds.items()} for k in runners
    }
    rows = [
        [
            name,
            *(f"{x:.2f}" for x in found.values()),
            f"{rates[name] / bandwidth:.0%}" if name in rates else "",
        ]
        for name, found in speeds.items()
    ]
    header = [
        f"Speed, as a multiple of dense {dtype}",
        *(f"Batch {n}" for n in ROUNDS),
        "Bandwidth at batch 1",
    ]
    each = ", ".join(f"{found[DENSE] / DEPTH * 1e3:.1f}" for found in seconds.values())
    note = f"Dense takes {each} ms for each weight. The memory bandwidth is {bandwidth / 1e9:.0f} GB/s."
    return f"{table(header, rows)}\n\n{note}", speeds
