# Each target makes the virtual environment if it is missing, and installs what it needs at the
# versions in constraints.txt, or with Triton in constraints-triton.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS := --constraint constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --no-compile $(PINS)
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadgroup
# An environment of its own, since jax-triton holds JAX back. It needs Python 3.12 or later.
WITH_TRITON := $(MAKE) VENV=.venv-kernels PINS="--constraint constraints-triton.txt"

.PHONY: demo test test-all test-newest test-kernels test-cards test-gpu lint docs constraints
.PHONY: bench bench-plan bench-plan-kernels
.PHONY: install-kernels kernels-without-gpu cards kernels-on-gpu timings plan

demo: $(VENV)/installed-examples
	$(BIN)/python examples/pointer_decoder.py

test: $(VENV)/installed-test
	$(PYTEST) -m quick $(ARGS)

test-all: $(VENV)/installed-integration
	$(PYTEST) $(ARGS)

test-newest:
	rm -rf .venv-newest
	$(MAKE) test-all VENV=.venv-newest PINS=

install-kernels:
	$(WITH_TRITON) .venv-kernels/installed-kernels

test-kernels:
	$(WITH_TRITON) kernels-without-gpu

kernels-without-gpu: $(VENV)/installed-kernels
	TRITON_INTERPRET=1 $(PYTEST) tests/kernels $(ARGS)

test-cards:
	$(WITH_TRITON) cards

cards: $(VENV)/installed-kernels
	JAX_PLATFORMS=cpu $(PYTEST) tests/cards $(ARGS)

test-gpu:
	$(WITH_TRITON) kernels-on-gpu

kernels-on-gpu: $(VENV)/installed-kernels $(VENV)/installed-integration
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) tests/kernels $(ARGS)
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench:
ifeq ($(wildcard /dev/nvidiactl),)
	$(MAKE) timings
else
	$(WITH_TRITON) .venv-kernels/installed-kernels timings
endif

timings: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks.timings.speed $(ARGS)

# An environment of its own: with the CUDA compiler and no GPU, JAX warns at every start.
bench-plan:
	$(MAKE) plan VENV=.venv-plan

bench-plan-kernels:
	$(WITH_TRITON) .venv-kernels/installed-kernels plan ARGS="--only fused $(ARGS)"

plan: $(VENV)/installed-plan
	$(BIN)/python -m benchmarks.compilation.plan $(ARGS)

# `make constraints UPGRADE=` keeps every pin that still fits.
UPGRADE ?= --upgrade
COMPILE := $(BIN)/uv pip compile pyproject.toml --quiet --group build --universal $(UPGRADE) \
	--no-annotate --no-emit-package jax-relaxations --custom-compile-command "make constraints"

constraints: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(COMPILE) $(addprefix --extra=,integration lint docs bench plan prompt) --python-version 3.11 -o constraints.txt
	$(COMPILE) $(addprefix --extra=,kernels integration bench) --python-version 3.12 -o constraints-triton.txt

$(VENV)/installed-%: pyproject.toml $(wildcard constraints*.txt) | $(BIN)/python
	$(INSTALL) editables hatchling
	$(INSTALL) --no-build-isolation --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
