# make serve ARGS="org/repo:Q4_K_M --port 9000"    with no model named, the default one
# make serve ENGINE=source                         scripts/install-engine --help lists the builds

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Ruff finds only files that end in .py by itself.
CODE = . $(shell grep -ls '^.!/usr/bin/env python' scripts/*)

# A file's tests share its fixtures, so they stay together. tests/conftest.py puts the longest files first.
ON_TWO_CORES = --numprocesses=2 --dist=loadfile --no-loadscope-reorder

# The tests start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve install install-test engine docs lint test test-slow test-heavy test-cuda test-vulkan test-peer test-image test-gpu

serve: install
	$(BIN)/fitserve serve $(ARGS)

install: $(VENV)/installed

install-test: $(VENV)/installed-test

docs: install-test
	$(BIN)/python -m tests.generated

lint: install-test
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/python -m pytest $(ON_TWO_CORES) -m "not slow" $(PYTEST_ARGS)

# The rest of the tests that start a whole server or run pip. They need nothing more than `make test` does.
test-slow: install-test
	$(BIN)/python -m pytest $(ON_TWO_CORES) -m slow $(PYTEST_ARGS)

test-heavy: install-test
	scripts/test-heavy $(PYTEST_ARGS)

# The part of test-heavy that needs only a compiler.
test-cuda: install-test
	$(BIN)/python -m pytest -o addopts=--import-mode=importlib $(ON_TWO_CORES) tests/heavy/cuda $(PYTEST_ARGS)

# Apart from test-heavy, for the time that its build takes. It needs Debian's mesa-vulkan-drivers.
test-vulkan: install-test
	$(BIN)/python -m pytest -o addopts=--import-mode=importlib tests/vulkan $(PYTEST_ARGS)

# Compares answers with llama-server's. CI compiles the engine without the library that that needs.
test-peer: install-test
	$(BIN)/python -m pytest -o addopts=--import-mode=importlib tests/peer $(PYTEST_ARGS)

# Builds the CPU image and serves from it. It needs root, and the first run compiles the engine.
test-image: install-test
	scripts/build-image $(BUILD_ARGS)
	$(BIN)/python -m pytest -o addopts=--import-mode=importlib tests/image $(PYTEST_ARGS)

# It fills the first NVIDIA card, which must be idle and have 16 GiB or more.
test-gpu: install-test
	$(BIN)/python -m pytest -o addopts=--import-mode=importlib tests/gpu $(PYTEST_ARGS)

# The tests serve across nodes, which no prebuilt wheel can.
install-test: export ENGINE_RPC := 1

# Runs every time, to notice changed flags, and before pip, which would compile the engine without ours.
engine: | $(BIN)/pip
	@$(BIN)/python scripts/install-engine $(BIN)/python

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fitserve needs Python 3.11 or later; name one, as in: make serve PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | engine
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/installed-test: pyproject.toml | engine
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	@touch $@ $(VENV)/installed
