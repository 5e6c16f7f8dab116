PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt $(PIP_FLAGS)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: install run test test-fast test-long bench lint format docs editor check-editor

install: .venv/.dev

run: .venv/.core
	$(BIN)/plait run $(ARGS)

test: .venv/.dev
	$(PYTEST) -m 'not long' $(ARGS)

test-fast: .venv/.dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-long: .venv/.dev
	$(PYTEST) -m long $(ARGS)

bench: .venv/.dev
	$(PIP) --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.core
	$(BIN)/plait ops --pages docs/ops

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

editor: editor/node_modules/.package-lock.json
	cd editor && npm run --silent format && npm run --silent build

check-editor: editor/node_modules/.package-lock.json
	cd editor && npm run --silent lint && npm test --silent

editor/node_modules/.package-lock.json: editor/package.json editor/package-lock.json
	cd editor && npm ci --loglevel=error

.venv/.core: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch .venv/.core $@
