PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DATA ?=
EXTRAS ?=

.PHONY: demo test lint docs browser-test benchmark

# A stamp for each set of extras, so that a target installs only what it needs, and only once.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

demo: $(VENV)/.has-leiden
	$(BIN)/python tutorials/demo.py $(if $(DATA),"$(DATA)")

# Runs the device tests too if PyTorch is installed: `make test EXTRAS=gpu`.
test: $(VENV)/.has-test $(EXTRAS:%=$(VENV)/.has-%)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile -m "not browser" $(PYTEST_ARGS)

browser-test: $(VENV)/.has-test $(VENV)/.has-explore $(VENV)/.has-browser
	$(BIN)/python -m pytest -q tests/explorer src/scanpy_sam/_explorer

lint: $(VENV)/.has-lint $(VENV)/.has-test $(VENV)/.has-explore
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

# Dependency groups need pip 25.1.
benchmark: $(VENV)/.has-leiden $(VENV)/.has-explore
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group benchmark
	$(BIN)/python benchmarks/surface.py $(BENCHMARK_ARGS)

# Also executes the tutorials.
docs: $(VENV)/.has-docs
	$(BIN)/python -m sphinx -W --keep-going -b html docs docs/_build/html
