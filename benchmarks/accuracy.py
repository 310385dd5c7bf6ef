"""The error of attention in each format, on what record_activations.py recorded from a model."""

import argparse
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_sparse_attn as jsa
from suite import implementation, stored

HEAD_DIM = 128  # of the kernels for quantized caches; zeros fill a smaller head
FORMATS: dict[str, Any] = {
    "bfloat16": (None, None),
    "fp8 cache": (None, "fp8"),
    "all in fp8": ("fp8", "fp8"),
    "NVFP4 cache": (None, "nvfp4"),
}


def errors(arrays: list[np.ndarray]) -> dict[str, tuple[float, float]]:
    """Relative to the output's norm: from the inputs as recorded, and as they were rounded."""
    size, kv_heads = arrays[0].shape[-1], arrays[1].shape[-2]
    exact = [jnp.pad(jnp.float32(x), ((0, 0), (0, 0), (0, HEAD_DIM - size))) for x in arrays]
    index = exact[0][:, :kv_heads], exact[1][:, :1]
    lists = jsa.select_blocks(
        *index, top_k=16, initial_blocks=1, is_causal=True, implementation="reference"
    )

    def attend(operands: Any, **how: Any) -> np.ndarray:
        options: Any = {"is_causal": True, "scale": size**-0.5, "implementation": "reference"} | how
        query, key, value = operands
        return np.asarray(jsa.block_sparse_attention(query, key, value, lists, **options), "f8")

    want, results = attend(exact), {}
    for name, (query_format, format) in FORMATS.items():
        pairs = zip(exact, (query_format, format, format), strict=True)
        given = [stored(x, own) if own else x.astype(jnp.bfloat16) for x, own in pairs]
        rounded = [
            x.dequantize() if isinstance(x, jsa.Quantized) else jnp.float32(x) for x in given
        ]
        got = attend(given, **implementation())
        total, own = (np.linalg.norm(got - x) / np.linalg.norm(x) for x in (want, attend(rounded)))
        results[name] = float(total), float(own)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("activations", type=Path, help="an .npz file")
    recorded = np.load(parser.parse_args().activations)
    layers = zip(*(recorded[name] for name in ("query", "key", "value")), strict=True)
    results = [errors(list(arrays)) for arrays in layers]
    print("For each layer: the whole error, and in brackets that of the arithmetic alone")
    for name in FORMATS:
        print(f"{name:12}", *(f"{x[name][0]:7.2%} ({x[name][1]:.2%})" for x in results))


if __name__ == "__main__":
    main()
