"""The device time of each kernel in a call, from JAX's profiler."""

import collections
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jax_sparse_attn._kernels.catalog import CATALOG

_OURS = sorted({variant.kernel for variant in CATALOG}, key=len, reverse=True)


def kernel_seconds(function: Callable[[], Any], calls: int = 5) -> dict[str, float]:
    """Seconds per call in each of our kernels, and in "other" device work. Empty without a GPU."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(calls):
                jax.block_until_ready(function())
        [path] = Path(directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    seconds: dict[str, float] = collections.defaultdict(float)
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    name = next((name for name in _OURS if event.name.startswith(name)), "other")
                    seconds[name] += event.duration_ns * 1e-9 / calls
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
