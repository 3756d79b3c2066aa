PYTHON ?= python3
VENV ?= .venv
SLOW ?= slow
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The test tools are large, so their modules are compiled when first used, and have to be kept then.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-slow lint benchmark refit docs

demo: $(VENV)/.installed
	$(BIN)/perfsim compare --model llama-3-70b --tp 4 --batch 64 --seq-kv 8k --page-size 64

install: $(VENV)/.installed

test: $(VENV)/.developer
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m "not slow"

test-slow: $(VENV)/.triton
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m "$(SLOW)"

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.triton
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/launches.py

refit: $(VENV)/.installed
	$(BIN)/python benchmarks/refit.py

docs: $(VENV)/.triton
	$(BIN)/perfsim claims --markdown > docs/claims.md
	$(BIN)/python docs/images/draw.py
	$(BIN)/python docs/outputs.py

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q hwspecs kernels_ref perfsim
	touch $@

$(VENV)/.developer: $(VENV)/.installed
	$(INSTALL) --no-compile --editable ".[test,lint]"
	touch $@

$(VENV)/.triton: $(VENV)/.developer tests/triton_kernels/packages.txt
	$(INSTALL) --no-compile --no-deps --requirement tests/triton_kernels/packages.txt
	touch $@
