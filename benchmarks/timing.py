"""Timing contenders in turn, so that a machine's moods affect them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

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


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(hijax.format_table([header, *rows], markdown=True))
