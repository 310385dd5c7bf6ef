"""The quantized formats in jnp.

Their twins for the kernels are in _kernels/cache/formats.py and token_sparse/dequantize.py.
"""

import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

FP8, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
Leaves = tuple[jax.Array, jax.Array | None]  # the data, and any block scales


def divide(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x / jnp.where(scale == 0, jnp.inf, scale)


def _blocks(channels: int, size: int) -> float:
    return channels / size if channels % size else channels // size


class Format:
    """Values are float32 [..., H], without the tensor scale."""

    name: str
    data_dtype: DTypeLike
    code_dtype: DTypeLike = FP8
    channel_multiple = 1  # of H
    largest: tuple[float, ...]  # the factors of the largest value; none if block scales cover all

    def channels(self, data_size: int) -> int:
        """H, given the size of the data's last axis."""
        return data_size

    def refusal(self, channels: int) -> str | None:
        """What H must be, if it cannot be this."""
        return (
            f"a multiple of {self.channel_multiple}" if channels % self.channel_multiple else None
        )

    def row_scales(self, channels: int) -> tuple[float, DTypeLike]:
        """The number and the type of a row's block scales."""
        return 0, FP8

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

    name, data_dtype, largest = "fp8_rows", FP8, ()
    _LEAST = 1e-4  # stands in for a row's largest size where that is smaller

    def row_scales(self, channels: int) -> tuple[float, DTypeLike]:
        return 1, jnp.float32

    def encode(self, values: jax.Array) -> Leaves:
        sizes = jnp.where(jnp.isfinite(values), jnp.abs(values), 0)
        scales = lax.stop_gradient(sizes).max(-1, keepdims=True, initial=self._LEAST) / 448
        return Fp8().encode(values / scales)[0], scales

    def decode(self, data: jax.Array, block_scales: jax.Array | None) -> jax.Array:
        assert block_scales is not None
        return data.astype(jnp.float32) * jnp.abs(block_scales)


class Nvfp4(Format):
    name, data_dtype, largest = "nvfp4", jnp.uint8, (448.0, 6.0)
    channel_multiple = 16
    code_dtype = jnp.float4_e2m1fn
    _SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

    def channels(self, data_size: int) -> int:
        return 2 * data_size

    def row_scales(self, channels: int) -> tuple[float, DTypeLike]:
        return _blocks(channels, 16), FP8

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
        both = data.astype(jnp.int32)[..., None]
        shifts = 4 * lax.broadcasted_iota(jnp.int32, (*data.shape, 2), data.ndim)
        codes = lax.collapse(both >> shifts, -2).reshape(*block_scales.shape, 16)
        size = codes & 7  # from 2 on, an exponent and a bit of mantissa
        bits = jnp.where(size == 0, 0, jnp.where(size == 1, 0, size << 22) + (126 << 23))
        values = lax.bitcast_convert_type(bits | (codes & 8) << 28, jnp.float32)
        blocks = values * block_scales[..., None].astype(jnp.float32)
        return blocks.reshape(*data.shape[:-1], 2 * data.shape[-1])


def _encode_blocks(values: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """e4m3 codes, and for each `size` channels the least power of two that keeps them in range."""
    blocks = values.reshape(*values.shape[:-1], values.shape[-1] // size, size)
    largest = jnp.where(jnp.isfinite(blocks), jnp.abs(blocks), 0).max(-1)
    bits = lax.bitcast_convert_type(largest, jnp.int32)
    exponents = jnp.maximum((bits + 0x1FFFFF >> 23) - 8, 1)  # 448 is 1.75 * 2**8
    scales, inverses = (
        lax.bitcast_convert_type(x << 23, jnp.float32) for x in (exponents, 254 - exponents)
    )
    codes, _ = Fp8().encode((blocks * inverses[..., None]).reshape(values.shape))
    # Integers have no tangent, so without this term a gradient would be 0 instead of refused.
    return codes, scales + (largest - lax.stop_gradient(largest))


def _decode_blocks(codes: jax.Array, scales: jax.Array) -> jax.Array:
    blocks = codes.reshape(*scales.shape, codes.shape[-1] // max(scales.shape[-1], 1))
    return (blocks.astype(jnp.float32) * scales[..., None].astype(jnp.float32)).reshape(codes.shape)


class Mxfp8(Format):
    name, data_dtype, largest, channel_multiple = "mxfp8", FP8, (), 32

    def row_scales(self, channels: int) -> tuple[float, DTypeLike]:
        return _blocks(channels, 32), E8M0

    def encode(self, values: jax.Array) -> Leaves:
        codes, scales = _encode_blocks(values, 32)
        return codes, scales.astype(E8M0)

    def decode(self, data: jax.Array, block_scales: jax.Array | None) -> jax.Array:
        assert block_scales is not None
        return _decode_blocks(data, block_scales)


class Fp8Latent(Format):
    """The data is bytes: e4m3 codes, and then the last 64 channels in bfloat16."""

    name, data_dtype, largest = "fp8_latent", jnp.uint8, ()
    WIDE = 64
    _BLOCKS: Mapping[int, int] = {576: 128, 512: 64}  # channels for a scale, by H

    def channels(self, data_size: int) -> int:
        return data_size - self.WIDE

    def refusal(self, channels: int) -> str | None:
        return None if channels in self._BLOCKS else "576 or 512"

    def row_scales(self, channels: int) -> tuple[float, DTypeLike]:
        return (4, jnp.float32) if channels == 576 else (8, E8M0)  # the eighth is spare

    def encode(self, values: jax.Array) -> Leaves:
        (count, dtype), most = self.row_scales(values.shape[-1]), float(jnp.finfo(jnp.bfloat16).max)
        narrow, wide = jnp.split(values, [values.shape[-1] - self.WIDE], -1)
        codes, scales = _encode_blocks(narrow, self._BLOCKS[values.shape[-1]])
        spare = [jnp.ones_like(scales[..., :1])] * int(count - scales.shape[-1])
        parts = codes, wide.clip(-most, most).astype(jnp.bfloat16)
        data = [
            lax.collapse(lax.bitcast_convert_type(x, jnp.uint8), values.ndim - 1) for x in parts
        ]
        return jnp.concatenate(data, -1), jnp.concatenate([scales, *spare], -1).astype(dtype)

    def decode(self, data: jax.Array, block_scales: jax.Array | None) -> jax.Array:
        assert block_scales is not None
        codes, wide = jnp.split(data, [data.shape[-1] - 2 * self.WIDE], -1)
        count = codes.shape[-1] // self._BLOCKS[self.channels(data.shape[-1])]
        narrow = _decode_blocks(lax.bitcast_convert_type(codes, FP8), block_scales[..., :count])
        wide = lax.bitcast_convert_type(wide.reshape(*wide.shape[:-1], self.WIDE, 2), jnp.bfloat16)
        return jnp.concatenate([narrow, wide.astype(jnp.float32)], -1)


FORMATS = {format.name: format() for format in Format.__subclasses__()}


def format_of(data: jax.Array, block_scales: jax.Array | None) -> Format:
    """Of quantized leaves, which are all that is stored."""
    if block_scales is None:
        return FORMATS["fp8"]
    if data.dtype == FP8:
        return FORMATS["mxfp8" if block_scales.dtype == E8M0 else "fp8_rows"]
    latent = data.shape[-1:] in ((640,), (576,)) and block_scales.dtype != FP8
    return FORMATS["fp8_latent" if latent else "nvfp4"]


def decode(data: jax.Array, block_scales: jax.Array | None, scale: jax.Array | None) -> jax.Array:
    values = format_of(data, block_scales).decode(data, block_scales)
    return values if scale is None else values * scale
