"""The emulator gives exact products for another compiler's SM100 code, unless it misreads PTX."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_sparse_attn._cuda.runtime.installed import Kernel
from jax_sparse_attn._cuda.runtime.program import Program
from jax_sparse_attn._kernels.params import Address
from jax_sparse_attn._kernels.variant import Variant
from support import built, emulator
from support.backends import EMULATED
from support.emulator import MODEL, Schedule
from support.emulator.witness import Product, ScaledProduct, compile_product

PRODUCTS = {
    "M64": Product(64, 32, 128, 32),
    "M64 at lane 16": Product(64, 256, 64, 128, b_mn_major=True),
    "M64 at lane 16, N256": Product(64, 512, 64, 256, b_mn_major=True),
    "M128": Product(128, 128, 128, 128),
    "A in tensor memory": Product(128, 128, 128, 128, store_shape="16x128b", b_mn_major=True),
    "both MN-major": Product(128, 128, 128, 128, "32x32b", a_mn_major=True, b_mn_major=True),
    "e4m3": Product(128, 128, 128, 128, narrow=True),
    "NVFP4": ScaledProduct(128, 128, 256),
}
# For a product that must then go wrong: the model's text, and another reading of the manual.
MISREADINGS = {
    "M64 at lane 16": ("quarter * (m / 4) + tile + group;", "4 * group + quarter + tile;"),
    "A in tensor memory": ("k / 2 + i / 2 * 4][at + i % 2 * 8]", "k + i / 2][at + i % 2 * 8]"),
    "both MN-major": ("a_mn_major = bits(c.idesc, 15, 1)", "a_mn_major = false"),
    "e4m3": ('MMA_SYNC("32", "e4m3")', 'MMA_SYNC("32", "e5m2")'),
    "NVFP4": ("row / 32][32 * quarter + row % 32]", "row % 4][32 * quarter + row / 4]"),
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def draw(case, rng):
    """The operands by name, and their product. Small numbers make it exact."""
    if isinstance(case, Product):
        a, b = (rng.integers(-8, 9, shape) for shape in ((case.M, case.K), (case.K, case.N)))
        dtype = jnp.float8_e4m3fn if case.narrow else jnp.bfloat16
        return {"a": jnp.asarray(a, dtype), "b": jnp.asarray(b, dtype)}, a @ b
    codes = [rng.integers(0, 16, (rows, case.K), np.uint8) for rows in (case.M, case.N)]
    scales = [rng.choice([0.5, 1, 1.5, 2], (len(x), case.K // 16)) for x in codes]
    a, b = (E2M1[x] * scale.repeat(16, 1) for x, scale in zip(codes, scales, strict=True))
    arrays = [jnp.asarray(x[:, ::2] | x[:, 1::2] << 4) for x in codes]
    arrays += [jnp.asarray(x, jnp.float8_e4m3fn) for x in scales]
    return dict(zip(("a", "b", "a_scales", "b_scales"), arrays, strict=True)), a @ b.T


def wrong_elements(case, schedule, model=MODEL):
    EMULATED[0].activate()  # skips if it must
    ptx, shared_bytes = compile_product(case)
    operands, product = draw(case, np.random.default_rng(0))
    manifest = dict(symbol=re.search(r"\.entry (\w+)", ptx)[1], threads=128, ctas_per_sm=0)
    manifest |= dict(shared_bytes=shared_bytes, starts_early=False)
    program = Program(operands, {"d": jax.ShapeDtypeStruct((case.M, case.N), jnp.float32)})
    values = program.places | {"scratch": None, "trace": None}
    signature = NamedTuple("Product", [(name, Address) for name in values])
    kernel = Kernel(Variant("product", signature, "", "sm_100f"), manifest, None)
    emulator.launch_stand_in(program, kernel, 1, values, ptx, schedule, model)
    return (np.asarray(program.call()["d"]) != product).sum()


@pytest.mark.gpu
@pytest.mark.parametrize("reorder", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact(name, reorder):
    assert wrong_elements(PRODUCTS[name], Schedule(timeout_ms=8000, reorder=reorder)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", MISREADINGS)
def test_a_misreading_fails(name):
    assert wrong_elements(PRODUCTS[name], Schedule(), MODEL.replace(*MISREADINGS[name])) > 1000


@pytest.mark.parametrize("name", MISREADINGS)
def test_each_misreading_changes_the_model(name):
    assert MODEL.count(MISREADINGS[name][0]) == 1


@pytest.mark.skipif(not (built.tool("nvcc") and built.tool("ptxas")), reason="needs nvcc and ptxas")
@pytest.mark.parametrize("name", PRODUCTS)
def test_translations_assemble(name):
    ptx, _ = compile_product(PRODUCTS[name])
    assert f"tcgen05.ld.sync.aligned.{PRODUCTS[name].load_shape}" in ptx
    assert emulator.assemble(ptx).startswith(b"\x7fELF")
