"""Time functions against each other, for the self-check and the benchmarks."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

SAMPLE_SECONDS = 0.02  # long enough to hide the host's share of a call


def _seconds_per_call(function: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def median_seconds(
    functions: Mapping[str, Callable[[], Any]], rounds: Iterable[Any]
) -> dict[str, float]:
    """One sample each a round, in changing order: a GPU's clock depends on what it has just run."""
    calls = {}
    for name, function in functions.items():
        _seconds_per_call(function, 1)  # compiles
        calls[name] = min(200, max(1, round(SAMPLE_SECONDS / _seconds_per_call(function, 1))))
    samples: dict[str, list[float]] = {name: [] for name in functions}
    rng = random.Random(0)
    for _ in rounds:
        for name in rng.sample(list(functions), len(functions)):
            samples[name].append(_seconds_per_call(functions[name], calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
