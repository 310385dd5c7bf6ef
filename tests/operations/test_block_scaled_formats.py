"""The formats with powers of two, and other engines' bytes, against their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_sparse_attn as jsa

SIZES = [("fp8_latent", 576, 128), ("fp8_latent", 512, 64), ("mxfp8", 96, 32)]
every_format = pytest.mark.parametrize(("format", "size", "block"), SIZES)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def e4m3(byte):
    exponent, mantissa = np.int64(byte) >> 3 & 15, byte & 7
    size = np.where(exponent > 0, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    return np.where(byte < 128, size, -size)


def e2m1(byte):
    return E2M1[np.stack([byte & 15, byte >> 4], -1)].reshape(*byte.shape[:-1], -1)


def e8m0(byte):
    return 2.0 ** (np.int64(byte) - 127)


@every_format
def test_each_block_takes_the_least_power_of_two(format, size, block):
    rng, narrow = np.random.default_rng(0), size - 64 * (format == "fp8_latent")
    x = rng.standard_normal((40, size), "f4") * np.float32(2.0 ** rng.integers(-90, 90, (40, 1)))
    x[0], x[1, :3], x[2], x[3] = (
        0,
        (np.nan, np.inf, 1),
        448 * 2.0**-20,
        np.nextafter(np.float32(448), 500),
    )
    blocks = np.float64(x[:, :narrow]).reshape(40, -1, block)
    largest = np.where(np.isfinite(blocks), abs(blocks), 0).max(-1, keepdims=True)
    scales = 2.0 ** np.ceil(np.log2(np.maximum(largest / 448, 2.0**-126)))
    codes = np.float64((blocks / scales).clip(-448, 448).astype(jnp.float8_e4m3fn))
    want = np.concatenate(
        [(codes * scales).reshape(40, -1), np.float64(x[:, narrow:].astype(jnp.bfloat16))], 1
    )
    cache = jsa.quantize(x, format)
    assert (cache.format, cache.shape, cache.dtype) == (format, x.shape, jnp.float8_e4m3fn)
    np.testing.assert_array_equal(cache.dequantize(), want)
    np.testing.assert_array_equal(
        np.float64(cache.block_scales)[:, : narrow // block], scales[..., 0]
    )


@pytest.mark.parametrize(
    ("format", "size", "token_bytes"),
    [("fp8_latent", 576, 656), ("fp8_latent", 512, 584), ("mxfp8", 512, 528)],
)
def test_a_token_takes_the_bytes_that_it_does_in_other_engines(format, size, token_bytes):
    cache = jsa.quantize(np.ones((10, size), "f4"), format)
    assert cache.data.nbytes + cache.block_scales.nbytes == 10 * token_bytes


@every_format
def test_appending_changes_only_its_rows(format, size, block):
    rng = np.random.default_rng(0)
    like, new = (
        jsa.quantize(np.zeros((8, 4, 1, size), "f4"), format),
        rng.standard_normal((2, 1, size), "f4"),
    )
    old = [
        rng.integers(0, 256, (*x.shape[:-1], x.shape[-1] * x.itemsize), np.uint8)
        for x in (like.data, like.block_scales)
    ]
    if format == "mxfp8":  # XLA may change the sign of a NaN
        old[0] &= 0xFE
    leaves = (
        jnp.array(x.view(y.dtype)) for x, y in zip(old, (like.data, like.block_scales), strict=True)
    )
    index = np.array([5, 0]), np.array([3, 1])
    cache = jax.jit(lambda cache: cache.at[index].set(new), donate_argnums=0)(
        jsa.Quantized(*leaves, like.tensor_scale)
    )
    added = jsa.quantize(new, format)
    for got, want, rows in zip(
        (cache.data, cache.block_scales), old, (added.data, added.block_scales), strict=True
    ):
        want[index] = np.asarray(rows).view(np.uint8)
        np.testing.assert_array_equal(np.asarray(got).view(np.uint8), want)


@every_format
def test_gradients_are_refused(on_cpu, format, size, block):
    query, lists = np.ones((1, 2, size), "f4"), np.zeros((1, 1, 2), int)

    def attend(cache):
        return jsa.token_sparse_attention(query, cache, lists, value_dim=size)

    for use in (attend, jsa.Quantized.dequantize):
        with pytest.raises(TypeError, match="8-bit values cannot carry a gradient"):
            jax.grad(lambda x, use=use: use(jsa.quantize(x, format)).sum())(
                np.ones((3, 1, size), "f4")
            )


def _tokens(layout, rng, shape):
    """A token's two runs of bytes, and its values."""

    def drawn(count, low=0, high=256):
        return rng.integers(low, high, (*shape, count), np.uint8)

    def scaled(codes, scales):
        return codes * scales.repeat(codes.shape[-1] // scales.shape[-1], -1)

    wide, floats = (
        rng.standard_normal((*shape, 64)).astype(jnp.bfloat16),
        rng.random((*shape, 4), "f4"),
    )
    codes, powers = drawn(512) & 0xFE, drawn(32, 120, 134)
    if layout == "v3.2":
        rest = np.concatenate([floats.view(np.uint8), wide.view(np.uint8)], -1)
        return codes, rest, np.concatenate([scaled(e4m3(codes), floats), np.float64(wide)], -1)
    if layout == "v4":
        values = np.concatenate(
            [scaled(e4m3(codes[..., :448]), e8m0(powers[..., :7])), np.float64(wide)], -1
        )
        return (
            np.concatenate([codes[..., :448], wide.view(np.uint8)], -1),
            powers[..., :8] | ([0] * 7 + [255]),
            values,
        )
    if layout == "v4.1":
        return codes, powers[..., :16], scaled(e4m3(codes), e8m0(powers[..., :16]))
    if layout == "v4.1_compressed":
        return (nibbles := drawn(256)), powers & 0x7E, scaled(e2m1(nibbles), e4m3(powers & 0x7E))
    if layout == "index_fp8":
        return (
            codes[..., :128],
            floats.view(np.uint8)[..., :4],
            e4m3(codes[..., :128]) * floats[..., :1],
        )
    return (nibbles := drawn(64)), powers[..., :4], scaled(e2m1(nibbles), e8m0(powers[..., :4]))


@pytest.mark.parametrize(
    ("layout", "format", "by_page"),
    [
        ("v3.2", "fp8_latent", False),
        ("v4", "fp8_latent", True),
        ("v4.1", "mxfp8", False),
        ("v4.1_compressed", "nvfp4", False),
        ("index_fp8", "fp8_rows", True),
        ("index_mxfp4", "fp8_rows", True),
    ],
)
def test_from_bytes(layout, format, by_page):
    *runs, want = _tokens(layout, np.random.default_rng(0), (3, 5, 1))
    data = np.concatenate([x.reshape(3, -1) if by_page else x for x in runs], -1)
    cache = jsa.Quantized.from_bytes(np.uint8(data).reshape(3, 5, 1, -1), layout=layout)
    assert cache.format == format
    np.testing.assert_array_equal(cache.dequantize(), np.float32(want))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jsa.quantize(np.ones(128), "fp8_latent"), "in fp8_latent with H 576 or 512"),
        (lambda: jsa.quantize(np.ones(48), "mxfp8"), "in mxfp8 with H a multiple of 32"),
        (lambda: jsa.Quantized.from_bytes(np.ones(600, "u1"), layout="v3.2"), r"\[..., 656\]"),
        (
            lambda: jsa.Quantized.from_bytes(np.ones((4, 584), "u1"), layout="v4"),
            "page_size, 1, 584",
        ),
        (lambda: jsa.Quantized.from_bytes(np.ones(656, "u1"), layout="v5"), "layout must be"),
        (lambda: jsa.Quantized.from_bytes(np.ones(656, "i1"), layout="v3.2"), "array of uint8"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
