PYTHON ?= python3
BIN := .venv/bin

# pip would compile every module, on one core, for minutes. Python caches the few that are imported.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint docs bench

demo: .venv/installed
	$(BIN)/camber demo --out camber-demo

test: lint docs
	$(BIN)/pytest -q -n 2

quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict --quiet

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(INSTALL) torch==2.13.0 --editable .
	touch $@

.venv/installed-dev: pyproject.toml requirements-peers.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0 --editable ".[dev]"
	$(INSTALL) --no-deps --requirement requirements-peers.txt
	touch $@ .venv/installed
