# `make demo` and `make test` need only Python 3.11 or newer. They set up .venv by themselves.

PYTHON ?= python3
# The release that the tests run on. For the CPU build from PyTorch's own index, add
# PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test learning gpu lint

demo: .venv/.installed
	$(BIN)/asyncrl train cartpole

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

learning: .venv/.installed-dev
	$(BIN)/python benchmarks/learning.py

gpu: .venv/.installed-dev
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/gpu.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
