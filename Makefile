PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-real lint benchmark

demo: .venv/installed
	$(BIN)/replayer capacity scenarios/quickstart.yaml

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2

# Needs micromamba, chromium, Prometheus and a way to huggingface.co: see docs/development.md.
test-real: .venv/installed-ray .cache/llama/bin/llama-server .cache/tiny.gguf .cache/lint/bin/actionlint
	$(BIN)/pytest -q -m real

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "replayer needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@ .venv/installed

.venv/installed-ray: .venv/installed-dev
	$(BIN)/python -m pip install --quiet -e '.[ray]'
	touch $@

.cache/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/llama --channel conda-forge 'llama.cpp=*=cpu*'

.cache/lint/bin/actionlint:
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/lint --channel conda-forge actionlint

.cache/tiny.gguf: | .venv/installed-dev
	mkdir -p .cache
	$(BIN)/python tests/real/make_gguf.py $@.draft
	mv $@.draft $@

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.client
