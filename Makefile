PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-triton test-gpu benchmark-gpu lint

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto -k "not triton"

# The interpreter is slow, so these take longer than all the others.
test-triton: $(VENV)/installed
	$(BIN)/pytest -q -n auto -k triton

test-gpu: $(VENV)/installed
	$(BIN)/pytest -q tests/nn tests/test_cuda.py --device cuda

benchmark-gpu: $(VENV)/installed
	$(BIN)/python benchmarks/drop_ins.py --device cuda --backend triton --dtype bfloat16
	$(BIN)/python benchmarks/drop_ins.py --device cuda --backend triton --dtype float32

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# PyTorch goes in first, so that the pinned build satisfies the package's open range.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[cluster,dev,triton]"
	touch $@
