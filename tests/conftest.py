"""Options and fixtures. Tests that need a GPU skip, visibly, where there is none."""

import gc
import os
import shutil

import jax
import pytest

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
pytest.register_assert_rewrite("support")

from support.backends import BACKENDS, KERNEL_BACKENDS  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--level",
        choices=("quick", "full"),
        default="quick",
        help="'full' adds more cases; those that need tens of gigabytes run only without -n",
    )


def pytest_configure(config):
    """On a CPU most of the time goes to compiling small programs. These settings halve that."""
    if config.getoption("--level") == "quick" and not shutil.which("nvidia-smi"):
        jax.config.update("jax_disable_most_optimizations", True)
        if jax.__version_info__ < (0, 11):  # later versions have no other emitters
            flags = os.environ.get("XLA_FLAGS", "")
            os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("large"):  # JAX keeps their memory, and other workers would fail
            alone = "needs the GPU to itself: make test-large"
            item.add_marker(pytest.mark.full)
            item.add_marker(pytest.mark.skipif(hasattr(config, "workerinput"), reason=alone))
    if config.getoption("--level") == "quick":
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(params=[backend.as_param() for backend in BACKENDS])
def backend(request):
    """Every implementation."""
    with request.param.activate():
        yield request.param


@pytest.fixture(params=[backend.as_param() for backend in KERNEL_BACKENDS])
def kernels(request):
    """Every kernel family."""
    with request.param.activate():
        yield request.param


@pytest.fixture
def optimized():
    """For long sums, which run up to ten times slower under the quick level's settings."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def frozen_heap():
    """Checking for leaked tracers collects garbage often. This spares it all older objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=[backend.as_param() for backend in BACKENDS])
def options(request):
    """For each implementation. The reference's place is taken by the primitives' CPU lowering."""
    with request.param.activate():
        if request.param.family:
            yield request.param.options()
        else:
            with jax.default_device(jax.devices("cpu")[0]):
                yield {}
