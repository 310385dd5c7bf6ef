"""The quantized formats in jnp. _kernels/cache/formats.py has each one's twin for the kernels."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

FP8 = jnp.float8_e4m3fn
Leaves = tuple[jax.Array, jax.Array | None]  # the data, and any block scales


def divide(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x / jnp.where(scale == 0, jnp.inf, scale)


class Format:
    """Values are float32 [..., H], without the tensor scale."""

    name: str
    data_dtype: DTypeLike
    code_dtype: DTypeLike = FP8
    packed_channels = 1  # in one element of the data
    scale_dtype: DTypeLike = FP8
    channel_multiple = 1  # of H
    largest: tuple[float, ...]  # the factors of the largest value; none if block scales cover all

    def scales_in_row(self, channels: int) -> float:
        return 0

    def encode(self, values: jax.Array) -> Leaves:
        raise NotImplementedError

    def decode(self, data: jax.Array, block_scales: jax.Array | None) -> jax.Array:
        raise NotImplementedError


class Fp8(Format):
    name, data_dtype, largest = "fp8", FP8, (448.0,)

    def encode(self, values: jax.Array) -> Leaves:
        """The barrier keeps XLA from skipping the rounding where the result is decoded again."""
        return lax.optimization_barrier(values.clip(-448.0, 448.0).astype(FP8)), None

    def decode(self, data: jax.Array, block_scales: jax.Array | None) -> jax.Array:
        return data.astype(jnp.float32)


class Fp8Rows(Format):
    """A row's scale counts without its sign, so that it commutes with the indexer's ReLU."""

    name, data_dtype, scale_dtype, largest = "fp8_rows", FP8, jnp.float32, ()
    _LEAST = 1e-4  # stands in for a row's largest size where that is smaller

    def scales_in_row(self, channels: int) -> float:
        return 1

    def encode(self, values: jax.Array) -> Leaves:
        sizes = jnp.where(jnp.isfinite(values), jnp.abs(values), 0)
        scales = lax.stop_gradient(sizes).max(-1, keepdims=True, initial=self._LEAST) / 448
        return Fp8().encode(values / scales)[0], scales

    def decode(self, data: jax.Array, block_scales: jax.Array | None) -> jax.Array:
        assert block_scales is not None
        return data.astype(jnp.float32) * jnp.abs(block_scales)


class Nvfp4(Format):
    name, data_dtype, largest = "nvfp4", jnp.uint8, (448.0, 6.0)
    packed_channels, channel_multiple = 2, 16
    code_dtype = jnp.float4_e2m1fn
    _SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

    def scales_in_row(self, channels: int) -> float:
        return channels / 16 if channels % 16 else channels // 16

    def encode(self, values: jax.Array) -> Leaves:
        blocks = values.reshape(*values.shape[:-1], values.shape[-1] // 16, 16)
        fitted = jnp.abs(blocks).max(-1) / self._SIZES[-1]
        scales, _ = Fp8().encode(jnp.where(jnp.isnan(blocks).any(-1), jnp.nan, fitted))
        scaled = divide(blocks, scales.astype(jnp.float32)[..., None])
        return self._codes(scaled.reshape(values.shape)), scales

    def _codes(self, x: jax.Array) -> jax.Array:
        """Round to the nearest code, ties to the even one, and pack two to a byte."""
        size, edges = jnp.abs(x), [(a + b) / 2 for a, b in itertools.pairwise(self._SIZES)]
        passed = [size >= edge if i % 2 else size > edge for i, edge in enumerate(edges)]
        codes = sum((above.astype(jnp.uint8) for above in passed), 8 * (x < 0).astype(jnp.uint8))
        return codes[..., ::2] | codes[..., 1::2] << 4

    def decode(self, data: jax.Array, block_scales: jax.Array | None) -> jax.Array:
        assert block_scales is not None
        codes = lax.collapse(jnp.stack([data & 15, data >> 4], -1), -2)
        codes = codes.reshape(*block_scales.shape, 16)
        choices = [jnp.float32(size) for size in self._SIZES]
        sizes = jnp.select([codes & 7 == code for code in range(8)], choices)
        blocks = jnp.where(codes < 8, sizes, -sizes) * block_scales[..., None].astype(jnp.float32)
        return blocks.reshape(*data.shape[:-1], 2 * data.shape[-1])


FORMATS = {format.name: format() for format in Format.__subclasses__()}


def format_of(data: jax.Array, block_scales: jax.Array | None) -> Format:
    """Of quantized leaves, which are all that is stored."""
    if block_scales is None:
        return FORMATS["fp8"]
    return FORMATS["fp8_rows" if data.dtype == FP8 else "nvfp4"]


def decode(data: jax.Array, block_scales: jax.Array | None, scale: jax.Array | None) -> jax.Array:
    values = format_of(data, block_scales).decode(data, block_scales)
    return values if scale is None else values * scale
