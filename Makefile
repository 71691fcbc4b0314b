PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt $(PIP_FLAGS)

.PHONY: setup demo test lint bench gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps --upgrade --target .venv/timm timm torchvision
	touch $@

demo: setup
	$(BIN)/frostline demo

test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check $(GPU_CHECK_FLAGS)

bench: setup
	$(BIN)/python -m benchmarks.compare --write
	$(BIN)/python -m benchmarks.pretrained --write
	$(BIN)/python -m benchmarks.precision --write
	$(BIN)/python -m benchmarks.processes --write
	$(BIN)/python -m benchmarks.growth --write
	$(BIN)/python -m benchmarks.switching --write
	$(BIN)/python -m benchmarks.overhead --write
