# Each target sets up what it needs. They require Python 3.11 or later and a C++20 compiler.
PYTHON ?= python3
# A regular expression: build, or list, only the kernels whose names match.
KERNELS ?=
# The kernel for `make profile`, and more arguments for the tests or the benchmark.
KERNEL ?= attend_tiles
ARGS ?=

# Empty without an NVIDIA GPU; otherwise such as 9.0, and the JAX extra that suits the driver.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 -E '^[0-9]+\.[0-9]+$$')
EXTRA := $(if $(GPU),$(shell nvidia-smi | grep -qE 'CUDA Version: 1[3-9]' && echo cuda13 || echo cuda12))
SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find csrc jax_sparse_attn -name '*.py' -o -name '*.cc' -o -name '*.h')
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

.PHONY: help demo test lint wheel kernels bench profile clean FORCE

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "  make %-8s %s\n", $$1, $$2}' Makefile

demo: .venv-demo/installed ## Check and time the main job, compiling only for the local GPU
	.venv-demo/bin/python -P -m jax_sparse_attn

test: .venv/installed ## Build every kernel and run the tests; ARGS="--level full" adds GPU cases
	.venv/bin/pytest -n auto --maxprocesses 8 $(ARGS)

lint: .venv/installed ## Run ruff and mypy
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

wheel: | build ## Build a wheel into dist/
	$(call install,.venv,$(KERNELS),wheel --no-deps --wheel-dir dist .)

kernels: .venv/installed ## List the kernels with their registers, shared memory and spills
	.venv/bin/python -P -m jax_sparse_attn kernels $(ARGS) '$(KERNELS)'

bench: .venv/installed ## Run the benchmark; ARGS=--help shows its options
	.venv/bin/python benchmarks/block_sparse.py $(ARGS)

profile: .venv/installed ## Profile KERNEL with Nsight Compute, on the benchmark case in ARGS
	@command -v ncu >/dev/null || { echo "ncu (Nsight Compute) is not on the PATH"; exit 1; }
	ncu --set full --clock-control none --kernel-name 'regex:^$(KERNEL)' --launch-count 1 --page details \
		--force-overwrite --export build/profile .venv/bin/python benchmarks/block_sparse.py --once $(or $(ARGS),correlated)

clean: ## Remove the environments and build products
	rm -rf .venv .venv-demo build dist

build:
	@mkdir -p build

# Touched only when the filter changes, so that the environment is rebuilt then.
build/filter: FORCE | build
	@echo '$(KERNELS)' | cmp -s - $@ || echo '$(KERNELS)' > $@

.venv/installed: $(SOURCES) build/filter
	$(call install,.venv,$(KERNELS),install '.[dev$(if $(EXTRA),$(comma)$(EXTRA))]')
	@touch $@

.venv-demo/installed: $(SOURCES) | build
	$(call install,.venv-demo,$(if $(GPU),for:sm_$(subst .,,$(GPU)),none),install '.$(if $(EXTRA),[$(EXTRA)])')
	@touch $@
