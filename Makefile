# Each target sets up what it needs. They require Python 3.11 or later and a C++20 compiler.
PYTHON ?= python3
# A regular expression: build, or list, only the kernels whose names match.
KERNELS ?=
# The script in benchmarks/ for `make bench` and `make profile`, and the kernel to profile in it.
BENCH ?= block_sparse
KERNEL ?= attend_tiles
# The git revision for `make same-ptx`.
BASE ?= HEAD
# More arguments for the tests or the benchmark.
ARGS ?=

# Empty without an NVIDIA GPU; otherwise such as 9.0, and the JAX extra that suits the driver.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 -E '^[0-9]+\.[0-9]+$$')
EXTRA := $(if $(GPU),$(shell nvidia-smi | grep -qE 'CUDA Version: 1[3-9]' && echo cuda13 || echo cuda12))
SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find csrc jax_sparse_attn -name '*.py' -o -name '*.cc' -o -name '*.h')
OLDEST_JAX := $(shell sed -n 's/.*"jaxlib==\([0-9.]*\)".*/\1/p' pyproject.toml)
CPU_TESTS := pytest -n auto --maxprocesses 8 -m 'not gpu'
comma := ,

# $(call install,ENVIRONMENT,KERNEL FILTER,PIP ARGUMENTS). The verbose log holds the build's progress.
define install
	test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)
	JAX_SPARSE_ATTN_KERNELS='$(2)' $(1)/bin/pip -v $(3) 2>&1 | $(PROGRESS)
endef
SHELL := bash
.SHELLFLAGS := -o pipefail -c
PROGRESS := tee build/last.log | grep --line-buffered -E '^ *(\[[0-9]+/[0-9]+\]|[0-9]+ kernels|Successfully)' \
	|| { tail -n 40 build/last.log; exit 1; }

.PHONY: help demo test test-large memcheck versions lint wheel cubins kernels clocks same-ptx bench profile clean has-ncu FORCE

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' Makefile

demo: .venv-demo/installed ## Check and time the main job, compiling only for the local GPU
	.venv-demo/bin/python -P -m jax_sparse_attn

test: .venv/installed ## Build every kernel and run the tests; ARGS="--level full" adds more
	OMP_NUM_THREADS=1 .venv/bin/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-large: .venv/installed ## Run the tests that need the GPU's memory to themselves
	.venv/bin/pytest --level full -m large $(ARGS)

memcheck: .venv/installed ## Run each cubin for the local GPU under compute-sanitizer
	.venv/bin/pytest --level full tests/cubins/test_memcheck.py
	tests/memcheck.sh .venv/bin/python -P -m pytest --level full tests/cubins/test_variants.py $(ARGS)

versions: | build ## Run the CPU tests on one wheel, with the oldest jax and with the newest
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "set PYTHON to 3.12 or later, which the newest jax needs")'
	rm -rf build/versions
	$(call install,build/versions/oldest,,wheel --no-deps --wheel-dir build/versions .)
	$(call install,build/versions/oldest,,install "$$(echo build/versions/*.whl)[dev]" jax==$(OLDEST_JAX))
	build/versions/oldest/bin/$(CPU_TESTS) $(ARGS)
	$(call install,build/versions/newest,,install "$$(echo build/versions/*.whl)[dev]")
	build/versions/newest/bin/$(CPU_TESTS) tests/project/test_example.py
	build/versions/newest/bin/pip install --upgrade jax
	build/versions/newest/bin/$(CPU_TESTS) --ignore tests/project/test_example.py $(ARGS)

lint: .venv/installed ## Run ruff and mypy
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

wheel: | build ## Build a wheel into dist/
	$(call install,.venv,$(KERNELS),wheel --no-deps --wheel-dir dist .)

cubins: build/dsl/installed ## Compile the kernels alone, into build/cubins
	cd jax_sparse_attn && ../build/dsl/bin/python -B -m _kernels.build ../build/cubins --filter '$(KERNELS)'

kernels: .venv/installed ## List the kernels with their registers, shared memory and spills
	.venv/bin/python -P -m jax_sparse_attn kernels $(ARGS) '$(KERNELS)'

clocks: .venv/installed ## Count the clocks of each hot loop in the machine code
	.venv/bin/python tools/count_clocks.py $(ARGS)

same-ptx: build/dsl/installed ## Check that the kernels' PTX is that of the revision BASE, apart from names
	build/dsl/bin/python tools/same_ptx.py '$(BASE)' --filter '$(KERNELS)'

bench: .venv/installed ## Run BENCH: block_sparse, dense, long_keys, indexer, decode, steps, token_sparse, token_batches, token_indexer or sweep; try ARGS=--help
	.venv/bin/python benchmarks/$(BENCH).py $(ARGS)

# As in tests/memcheck.sh, the tool does not follow the assemblers that XLA starts.
profile: has-ncu .venv/installed ## Profile KERNEL's first launch with Nsight Compute, on BENCH's case in ARGS
	ncu --target-processes application-only --set full --clock-control none \
		--kernel-name 'regex:^$(KERNEL)' --launch-count 1 --page details \
		--force-overwrite --export build/profile .venv/bin/python benchmarks/$(BENCH).py --once $(ARGS)

clean: ## Remove the environments and build products
	rm -rf .venv .venv-demo build dist

has-ncu:
	@command -v ncu >/dev/null || { echo "ncu (Nsight Compute) is not on the PATH"; exit 1; }

build:
	@mkdir -p build

# Touched only when the filter changes, so that the environment is rebuilt then.
build/filter: FORCE | build
	@echo '$(KERNELS)' | cmp -s - $@ || echo '$(KERNELS)' > $@

.venv/installed: $(SOURCES) build/filter
	$(call install,.venv,$(KERNELS),install '.[dev$(if $(EXTRA),$(comma)$(EXTRA))]')
	@touch $@

build/dsl/installed: pyproject.toml | build
	$(call install,build/dsl,,install $$(grep -oE -m2 'nvidia-(cutlass-dsl|cuda-cuobjdump)[^"]*' pyproject.toml))
	@touch $@

.venv-demo/installed: $(SOURCES) | build
	$(call install,.venv-demo,$(if $(GPU),for:sm_$(subst .,,$(GPU)),none),install '.$(if $(EXTRA),[$(EXTRA)])')
	@touch $@
