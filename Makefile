# Each target makes the virtual environment if it is missing, and installs what it needs at the
# versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS := --constraint constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --no-compile $(PINS)
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadgroup

.PHONY: demo test test-all test-newest lint docs bench bench-plan plan constraints

demo: $(VENV)/installed-examples
	$(BIN)/python examples/pointer_decoder.py

test: $(VENV)/installed-test
	$(PYTEST) --slice $(ARGS)

test-all: $(VENV)/installed-test
	$(PYTEST) $(ARGS)

test-newest:
	rm -rf .venv-newest
	$(MAKE) test-all VENV=.venv-newest PINS=

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

# An environment of its own: with the CUDA compiler and no GPU, JAX warns at every start.
bench-plan:
	$(MAKE) plan VENV=.venv-plan

plan: $(VENV)/installed-plan
	$(BIN)/python benchmarks/plan.py $(ARGS)

constraints: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --group build --universal --upgrade \
		--python-version 3.11 --no-annotate --no-emit-package jax-relaxations \
		--custom-compile-command "make constraints" --output-file constraints.txt

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) editables hatchling
	$(INSTALL) --no-build-isolation --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
