# Each target makes .venv and installs what it needs. Pass flags as ARGS="...".
PYTHON ?= python3
BIN := .venv/bin

.PHONY: probe test test-hub lint docs bench

probe: .venv/.has-hub .venv/.has-files
	$(BIN)/measureformer probe $(ARGS)

test: .venv/.has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-hub: .venv/.has-dev
	$(BIN)/pytest -m hub $(ARGS)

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
