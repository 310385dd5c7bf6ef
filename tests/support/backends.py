"""The implementations that the conformance tests run on."""

import contextlib
import dataclasses

import jax
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda.runtime.target import local_arch, targets_for
from jax_sparse_attn._kernels.variant import FAMILIES, PORTABLE, SM90, SM100, Family
from support import built
from support.emulator import TENSOR_CORE, Schedule, emulate


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    family: Family | None = None  # None is the reference
    schedule: Schedule | None = None  # if it is emulated
    full_only: bool = False
    arch: str = "sm_100"  # that is emulated

    def marks(self):
        return [pytest.mark.gpu] * bool(self.family) + [pytest.mark.full] * self.full_only

    def as_param(self):
        return pytest.param(self, id=self.name, marks=self.marks())

    def options(self, **config):
        """The keyword arguments that select this implementation."""
        arch = self.arch if self.schedule else None
        return {
            "implementation": "cuda" if self.family else "reference",
            "config": jsa.Config(arch=arch, portable=self.family == PORTABLE, **config),
        }

    def activate(self):
        """A context to run this implementation in. Skips the test if it cannot run here."""
        gpu = local_arch()
        if self.schedule:
            if gpu != "sm_90" or not (built.tool("nvcc") and built.tool("ptxas")):
                pytest.skip(f"emulation needs a Hopper GPU, nvcc and ptxas; the GPU is {gpu}")
            return emulate(self.schedule)
        if self.family and not (gpu and self.family in [t.family for t in targets_for(gpu)]):
            pytest.skip(f"needs a GPU for the {self.name} kernels; the GPU is {gpu}")
        return contextlib.nullcontext()

    def attend(self, *arrays, config=None, **options):
        """Return the output and the lse."""
        options |= self.options(**config or {})
        return jsa.block_sparse_attention(*arrays, return_residual=True, **options)

    def run(self, case, **config):
        return self.attend(*case.arrays, config=config, **case.api_options())

    def gradients(self, case, cotangents, **config):
        """For the query, the key, the value and any sinks."""
        options = dict(case.api_options(), config=config)
        sinks = [options.pop("sinks")] if "sinks" in options else []

        def attend(query, key, value, sinks=None):
            return self.attend(query, key, value, case.indices, sinks=sinks, **options)

        pull_back = jax.jit(lambda floats, cotangents: jax.vjp(attend, *floats)[1](cotangents))
        return pull_back([*case.arrays[:3], *sinks], cotangents)


def _slow(*warps):
    return Schedule(sum(1 << warp for warp in warps))


# Every role of every kernel is slow under one of these, while some of its partners are not.
EMULATED = [
    Backend("emulated-slow-tensor-core", SM100, Schedule(TENSOR_CORE)),
    Backend("emulated-slow-consumer", SM100, _slow(0, 1, 2, 3, 6), full_only=True),
    Backend("emulated-slow-producers", SM100, _slow(9, 10, 11, 17, 21), full_only=True),
    Backend("emulated-slow-issuers", SM100, _slow(4, 8, 12, 16), full_only=True),
    Backend("emulated-slow-loaders", SM100, _slow(13, 14, 20), full_only=True),
    Backend("emulated-reordered", SM100, Schedule(reorder=True), full_only=True),
]
KERNEL_BACKENDS = [Backend(family.name, family) for family in FAMILIES] + EMULATED
BACKENDS = [Backend("reference"), *KERNEL_BACKENDS]
# For tests that are too large to emulate, or that cannot name an architecture.
NATIVE = [backend for backend in BACKENDS if not backend.schedule]
every_native = pytest.mark.parametrize("backend", [b.as_param() for b in NATIVE], indirect=True)
kernels_only = pytest.mark.parametrize("kernels", [b.as_param() for b in NATIVE[1:]], indirect=True)
hopper = pytest.mark.parametrize(
    "backend", [b.as_param() for b in BACKENDS if b.family == SM90], indirect=True
)
