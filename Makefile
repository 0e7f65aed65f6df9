PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint generate bench

demo: .venv/.core
	$(BIN)/adktrace demo $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-quick: .venv/.dev
	$(BIN)/pytest tests/core tests/metrics tests/permissions tests/redaction tests/runtime $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/.dev
	$(BIN)/python docs/make_reference.py
	$(BIN)/python -m dashboards

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[all]' --group dev
	touch $@ .venv/.core
