PYTHON ?= python3
BIN := .venv/bin
CORE := .venv-core
LOWEST := .venv-lowest
EXTRAS := transformers diffusers vision data audio lightning onnx sentence-transformers ultralytics \
	quantize compressed-tensors
CORE_TESTS := tests/api tests/base tests/calibration tests/checkpoint tests/coupling tests/cuts \
	tests/masks tests/tracing tests/training/test_pruner.py \
	tests/compiler/test_private.py tests/compiler/test_calls.py

.PHONY: test test-core test-lowest lint demo

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable '.[dev]'
	touch $@

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

# The oldest supported torch and no extra, with prunus installed as users install it.
test-core:
	$(PYTHON) -m venv $(CORE)
	$(CORE)/bin/pip install --quiet torch==2.13.0 einops hypothesis pytest pytest-xdist .
	OMP_NUM_THREADS=1 $(CORE)/bin/pytest -q -n 2 --no-extras $(CORE_TESTS)

# The lowest version of each dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv einops hypothesis playwright pytest pytest-xdist
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--requirements pyproject.toml $(EXTRAS:%=--extra %) --editable .
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

demo: .venv/installed
	$(BIN)/python examples/demo.py
