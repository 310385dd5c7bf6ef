"""Check and time every operation of one kernel family, in this process."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.config import Config
from .._cuda.runtime.target import Target, Unsupported, find_target
from .accuracy import TOLERANCE, roundings, sampled_tokens
from .calls import CALLS, Call, Job
from .timing import median_seconds


def _results(call: Call, arrays: dict[str, Any], weights: jax.Array, **options: Any) -> Any:
    """The result, and any gradients by name, for a cotangent that `weights` [B, T] scale."""

    def function(floats: dict[str, Any]) -> jax.Array:
        return call.function(**arrays | floats, **options)

    if not call.floats:
        return function({}), {}
    result, pull_back = jax.vjp(function, {name: arrays[name] for name in call.floats})
    signs = np.resize(np.array([1, 1, -1], np.float32), result.shape[-1])
    cotangent = jnp.expand_dims(weights, range(2, result.ndim)) * signs
    return result, pull_back(jnp.broadcast_to(cotangent, result.shape).astype(result.dtype))[0]


def _reference(call: Call, sample: np.ndarray) -> Any:
    """In float32, for the sampled queries alone."""

    @functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
    def run(per_query: dict[str, Any], shared: dict[str, Any]) -> Any:
        arrays = jax.tree.map(lambda x: x[:, sample] if x.ndim else x, per_query) | shared
        arrays = jax.tree.map(lambda x: x.astype("f4") if x.dtype == jnp.bfloat16 else x, arrays)
        return _results(call, arrays, jnp.ones((1, len(sample))), implementation="reference")

    return jax.device_get(run(call.per_query, call.shared))


def _error(call: Call, got: Any, sample: np.ndarray) -> float:
    """The worst of the result and the gradients, in the units of TOLERANCE; or NaN."""
    (result, gradients), (want, want_gradients) = got, _reference(call, sample)
    result = np.asarray(result[:, sample])
    if result.dtype == np.int32:
        return 0 if (result == want).all() else np.inf
    errors = [roundings(result.astype(jnp.bfloat16), want, None if call.floats else -1)]
    for name, gradient in gradients.items():
        sampled = gradient[:, sample] if name in call.per_query else gradient
        errors.append(
            roundings(np.asarray(sampled).astype(jnp.bfloat16), want_gradients[name], None)
        )
    return float(np.max(errors))


def check(name: str, call: Call, target: Target | None) -> bool:
    """Print a line that starts with the name, and return whether the results are right."""
    portable = bool(target and target.family.name == "portable")
    config = Config(
        portable=portable, deterministic_backward=call.deterministic, max_workspace_bytes=1 << 30
    )
    options: Any = {"implementation": "cuda" if target else "reference", "config": config}
    call = call._replace(
        per_query=jax.device_put(call.per_query), shared=jax.device_put(call.shared)
    )
    arrays, queries = call.per_query | call.shared, jax.tree.leaves(call.per_query)[0].shape[1]
    ours, sample = jax.jit(functools.partial(_results, call, **options)), sampled_tokens(queries)
    sampled = np.isin(np.arange(queries), sample)[None].astype(np.float32)
    error = _error(call, ours(arrays, sampled), sample)
    if not error <= TOLERANCE:
        print(f"{name}: FAILED; {error:.1f} roundings from the reference, limit {TOLERANCE}")
        return False
    functions = {"sparse": functools.partial(ours, arrays, jnp.asarray(np.ones_like(sampled)))}
    if name == "attention":
        functions |= _dense(arrays, "cudnn" if target else "xla")
    times = median_seconds(functions, range(3))
    timed = ", ".join(f"{what}: {seconds * 1e3:.2f} ms" for what, seconds in times.items())
    print(f"{name}: ok; {error:.1f} roundings from the reference; {timed}")
    return True


def _dense(arrays: dict[str, Any], backend: Any) -> dict[str, Any]:
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=backend)
    dense = functools.partial(jax.jit(attend), *(arrays[n] for n in ("query", "key", "value")))
    try:
        dense()
    except (RuntimeError, NotImplementedError) as failure:
        print(f"dense ({backend}) is unavailable: {failure}")
        return {}
    return {f"dense ({backend})": dense}


def _target(family: str) -> Target:
    target = find_target(Config(portable=family == "portable"))
    if target.family.name != family:
        raise Unsupported(f"this GPU does not run the {family} kernels")
    return target


def check_family(family: str, names: Sequence[str] = tuple(CALLS)) -> bool:
    """Check "reference", or a kernel family that the local GPU runs."""
    try:
        target = None if family == "reference" else _target(family)
    except Unsupported as reason:
        print(f"FAILED: {reason}")
        return False
    job, passed = Job(16384, 64, 4, 16) if target else Job(512, 4, 1, 4), True
    print(f"job: {job}")
    for name in names:
        passed &= check(name, CALLS[name](job), target)
    return passed
