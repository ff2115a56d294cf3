PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A version of torch and the Triton and NumPy that the tests run with. Triton 3.6's interpreter needs
# NumPy below 2.4. A torch that brings its own Triton, as GPU builds do, keeps it.
TORCH ?= torch==2.13.0
TRITON ?= triton==3.6.0; sys_platform == "linux"
NUMPY ?= numpy<2.4
# Compiling every module of torch and transformers takes longer than installing them. Those in use are
# compiled on first import, and kept, since the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := -m pip install --quiet --no-compile
PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test quick unpinned lint bench reference

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

quick: $(VENV)/.dev
	HWSEL_TEST_DISPATCH=python OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "not slow"

unpinned:
	PYTHON=$(PYTHON) bash .ci/unpinned

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(VENV)/.dev
	$(BIN)/python docs/reference.py > docs/api.md

bench: $(VENV)/.dev
	mkdir -p results
	$(BIN)/python -m pytest benchmarks --benchmark-json results/benchmarks.json
	$(BIN)/python -m benchmarks.report results/benchmarks.json

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) '$(TORCH)' '$(NUMPY)' --editable '.[$*]'
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/python $(INSTALL) '$(TRITON)'
	touch $@
