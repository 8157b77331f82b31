PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

# Compiling every installed module takes minutes, so those that are used are compiled and kept on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-end-to-end test-all test-gpu lint ui lint-ui

demo: .venv/installed
	$(BIN)/fedloom demo

test: .venv/installed
	$(PYTEST) -m "not end_to_end"

test-end-to-end: .venv/installed
	$(PYTEST) -m end_to_end

test-all: .venv/installed
	$(PYTEST) --all

# To use a Python that has everything already, as in a GPU machine's image, give GPU_PYTHON.
GPU_PYTHON ?= $(BIN)/python
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/installed)
	$(GPU_PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest --numprocesses logical --maxprocesses 8 --dist worksteal --all -m gpu
	$(GPU_PYTHON) benchmarks/gpu.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The page's bundle is committed, so that an install needs no Node.
ui: ui/node_modules
	cd ui && npm run build

lint-ui: ui/node_modules
	cd ui && npm run lint && npm run build -- --outDir node_modules/.built
	diff --recursive --brief ui/node_modules/.built src/fedloom/web/static

ui/node_modules: ui/package-lock.json
	cd ui && npm ci
	touch $@

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@
