# Every target but gpu-check sets up its own environment in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Most of what is installed is never imported, and compiling all of it takes a minute.
INSTALL := $(BIN)/pip install --quiet --no-compile
NEWEST_PYTHON ?= python3.15
REPORT ?= build/gpu-report.md

.PHONY: test quick bench lint soak ecosystem versions oldest newest installs gpu-check

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The verbs, regions and checkpoints, without the cases that wait for torch.compile.
quick: $(VENV)/.dev
	$(BIN)/pytest -n 2 -k "not compiled" tests/operations tests/regions tests/checkpoints $(ARGS)

bench: $(VENV)/.base
	$(BIN)/optimgr bench $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Bounds checks are not part of numba's cache key, so they get a cache of their own.
soak: $(VENV)/.dev
	OPTIMGR_EXAMPLES=300 NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=build/checked-kernels \
		$(BIN)/pytest tests/test_state_machine.py tests/kernels/test_regions.py $(ARGS)
	OPTIMGR_EXAMPLES=60 $(BIN)/pytest tests/gpu/test_compiling.py tests/gpu/test_simulated.py
	$(BIN)/pytest -m soak
	$(BIN)/python benchmarks/endurance.py

# timm needs torchvision, which brings the torch that it was built for. Models are downloaded.
ecosystem:
	$(MAKE) VENV=build/ecosystem TORCH=torchvision build/ecosystem/.dev
	build/ecosystem/bin/pip install --quiet --no-compile --editable ".[ecosystem]"
	build/ecosystem/bin/pytest -n 2 --dist loadfile -m ecosystem $(ARGS)

versions: oldest newest installs

oldest:
	$(MAKE) test VENV=build/oldest TORCH="torch==2.11.*"

newest:
	$(MAKE) test VENV=build/newest TORCH=torch PYTHON=$(NEWEST_PYTHON)

installs:
	.ci/installs $(PYTHON) "$(TORCH)"

# Uses $(PYTHON) as it is, with its CUDA build of torch: it installs nothing and needs no network.
gpu-check:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) .ci/gpu_check.py "$(REPORT)"

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable ".[plot]"
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
	touch $@
