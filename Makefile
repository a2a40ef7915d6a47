# Each target makes .venv and installs what it needs. Pass flags as ARGS="...".
PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
PYTEST := pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: probe test test-studies test-hub test-slow test-manual test-devices test-gpus test-tpus \
  test-versions test-oldest test-newest lint docs bench

probe: .venv/.has-hub .venv/.has-files
	$(BIN)/measureformer probe $(ARGS)

# Each worker has one core, so more threads would only wait for each other.
test test-studies test-oldest test-newest: export OPENBLAS_NUM_THREADS = 1

test: .venv/.has-dev
	$(BIN)/$(PYTEST) --ignore tests/studies --ignore tests/devices \
	  -m "not hub and not gpu and not slow$(if $(FULL_XLA),, and not full_xla)" $(ARGS)

test-studies: .venv/.has-dev
	$(BIN)/pytest tests/studies $(ARGS)

test-hub: .venv/.has-dev
	$(BIN)/pytest -m "hub and not slow" $(ARGS)

test-slow: .venv/.has-dev
	FULL_XLA=1 $(BIN)/$(PYTEST) -m "slow and not gpu" $(ARGS)

test-manual: .venv/.has-dev
	ALL_EXAMPLES=1 $(BIN)/pytest tests/test_manual.py $(ARGS)

# Compile for accelerators that are not here. Their compilers stay out of .venv.
test-devices: test-gpus test-tpus
test-gpus test-tpus: export FULL_XLA = 1
test-gpus test-tpus: export JAX_PLATFORMS = cpu

test-gpus: .venv-devices/cuda
	PYTHONPATH=$< $(BIN)/pytest tests/devices tests/kernels -rs \
	  -m "gpu$(if $(QUICK), and quick)" $(ARGS)

# libtpu asks a cloud metadata address who it is, so it only ever runs with no network.
test-tpus: .venv-devices/tpu
	@if unshare --net --map-root-user true; then \
	  unshare --net --map-root-user env PYTHONPATH=$< TPU_SKIP_MDS_QUERY=1 \
	    $(BIN)/pytest tests/devices -rs -m "tpu$(if $(QUICK), and quick)" $(ARGS); \
	else echo "SKIPPED: the TPU checks need a network namespace, and unshare cannot make one."; fi

.venv-devices/%: .venv/.has-dev
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ $$($(BIN)/python tests/devices/wheels.py $*)

# The suite at each end of the ranges in pyproject.toml, in a fresh environment of its own.
test-versions: test-oldest test-newest

test-oldest: PYTHON_AT_END = $(OLDEST_PYTHON)
test-oldest: RESOLUTION = lowest-direct
test-newest: PYTHON_AT_END = $(NEWEST_PYTHON)
test-newest: RESOLUTION = highest
test-oldest test-newest: test-%:
	$(PYTHON_AT_END) -m venv --clear .venv-$*
	.venv-$*/bin/pip install --quiet uv
	.venv-$*/bin/uv pip install --python .venv-$* --resolution $(RESOLUTION) --editable ".[dev]"
	.venv-$*/bin/$(PYTEST) $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.has-dev
	$(BIN)/mkdocs build --strict

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
