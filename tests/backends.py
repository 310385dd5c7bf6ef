"""The implementations that the conformance tests run on."""

import contextlib
import dataclasses

import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn._cuda.target import Unsupported, find_target, local_arch
from jax_sparse_attn._kernels.catalog import FAMILIES, Family


@dataclasses.dataclass(frozen=True)
class Backend:
    family: Family | None = None  # None is the reference
    repeats: int = 100  # per thread, where a test looks for races

    @property
    def name(self):
        return self.family.name if self.family else "reference"

    def as_param(self):
        return pytest.param(self, id=self.name, marks=[pytest.mark.gpu] if self.family else [])

    def options(self, **config):
        """The keyword arguments that select this implementation."""
        implementation = "cuda" if self.family else "reference"
        return {"implementation": implementation, "config": jsa.Config(**config)}

    @contextlib.contextmanager
    def activate(self):
        if self.family:
            try:
                runs_here = find_target(self.options()["config"]).family == self.family
            except Unsupported:
                runs_here = False
            if not runs_here:
                pytest.skip(f"needs a GPU for the {self.name} kernels; found {local_arch()}")
        yield

    def attend(self, *arrays, config=None, **options):
        """Return the output and the lse."""
        options |= self.options(**config or {})
        return jsa.block_sparse_attention(*arrays, return_residual=True, **options)

    def run(self, case, **config):
        return self.attend(*case.arrays, config=config, **case.api_options())


KERNEL_BACKENDS = [Backend(family) for family in FAMILIES]
BACKENDS = [Backend(), *KERNEL_BACKENDS]
