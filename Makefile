# Every target but gpu-check sets up its own environment in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
REPORT ?= build/gpu-report.md

.PHONY: test bench lint gpu-check

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 $(ARGS)

bench: $(VENV)/.base
	$(BIN)/optimgr bench $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Uses $(PYTHON) as it is, with its CUDA build of torch: it installs nothing and needs no network.
gpu-check:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) .ci/gpu_check.py "$(REPORT)"

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[plot]"
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
