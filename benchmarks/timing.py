"""Timing contenders in turn, so that a machine's moods affect them all alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

import hijax


def interleaved(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, calls: int = 1, settle: bool = False
) -> dict[str, float]:
    """The median seconds of one call of each, after a round that warms up.

    With `settle`, each timed call follows an untimed one of the same contender, so that none pays
    for waking its threads, or for the memory that the one before it is still freeing.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            if settle:
                jax.block_until_ready(run())
            began = time.perf_counter()
            for _ in range(calls):
                result = run()
            jax.block_until_ready(result)
            times[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def memory_bandwidth() -> float:
    """Bytes a second, by the fastest reader known here: NumPy's BLAS on CPU, and XLA elsewhere.

    BLAS keeps its threads spinning after a call, so this takes no turns with anything else.
    """
    matrix = np.ones((8 * 4096, 4096), np.float32)
    read = lambda: matrix @ matrix[0]
    if jax.default_backend() != "cpu":
        read = functools.partial(jax.jit(jax.numpy.sum), jax.device_put(matrix))
    return matrix.nbytes / interleaved({"": read}, 15)[""]


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(hijax.format_table([header, *rows], markdown=True))
