PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 4 $(TESTS)

.PHONY: reproduce test test-all lint docs benchmarks

reproduce: $(VENV)/.core
	$(BIN)/statmech-jax reproduce --out results

test: $(VENV)/.test
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(PYTEST) -m optimized
	$(PYTEST) -m "not optimized" --dist loadfile

# In processes of their own: one that compiles all programs runs out of Linux's memory maps.
test-all: test
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(PYTEST) --slow -m "slow and optimized"
	$(PYTEST) --slow -m "slow and not optimized" --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

benchmarks: $(VENV)/.bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp file for each set of extras. The core has none.
$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
