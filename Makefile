PYTHON ?= python3
BIN := .venv/bin
BUILT_FROM := pyproject.toml hatch_build.py replayer/client/_token_chunks.c

.PHONY: demo test test-real lint benchmark bytecode

demo: .venv/installed
	$(BIN)/replayer capacity scenarios/quickstart.yaml

test: bytecode
	$(BIN)/pytest -q -n 2

# Needs root on Debian, micromamba, chromium, espeak-ng, Prometheus and a way to huggingface.co: see docs/architecture.md.
test-real: bytecode .venv/installed-ray .cache/llama/bin/llama-server .cache/tiny.gguf .cache/whole.gguf \
		.cache/embedding.gguf .cache/rerank.gguf \
		.cache/lint/bin/actionlint .cache/compose/bin/docker-compose .cache/image/base.done
	$(BIN)/pytest -q -m real
	$(BIN)/pytest -q -n 2 -m "slow and not real"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# As an installed package has it. Where Python may not write it, every command under test would compile it anew.
bytecode: .venv/installed-dev
	$(BIN)/python -m compileall -q replayer

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "replayer needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/installed-dev: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@ .venv/installed

.venv/installed-ray: .venv/installed-dev
	$(BIN)/python -m pip install --quiet -e '.[ray]'
	touch $@

.cache/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/llama --channel conda-forge 'llama.cpp=*=cpu*'

.cache/lint/bin/actionlint:
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/lint --channel conda-forge actionlint

.cache/compose/bin/docker-compose:
	micromamba create --yes --quiet --prefix $(CURDIR)/.cache/compose --channel conda-forge docker-compose

# Stands in for the Dockerfile's base image: a minimal Debian, with Python in /usr/local.
.cache/image/base.done:
	rm -rf .cache/image
	mkdir -p .cache/image
	apt-get update -qq
	cd .cache/image && apt-get download -qq debootstrap && dpkg-deb -x debootstrap_*.deb tool
	cd .cache/image && DEBOOTSTRAP_DIR=$$PWD/tool/usr/share/debootstrap tool/usr/sbin/debootstrap \
		--variant=minbase --include=ca-certificates bookworm base >debootstrap.log
	rm -r .cache/image/base/usr/local
	micromamba create --yes --quiet --always-copy --prefix $(CURDIR)/.cache/image/base/usr/local \
		--relocate-prefix /usr/local --channel conda-forge python=3.12 pip
	touch $@

.cache/tiny.gguf: | .venv/installed-dev
	mkdir -p .cache
	$(BIN)/python tests/real/make_gguf.py $@.draft
	mv $@.draft $@

.cache/whole.gguf: | .venv/installed-dev
	mkdir -p .cache
	$(BIN)/python tests/real/make_gguf.py $@.draft 30
	mv $@.draft $@

.cache/embedding.gguf: ENCODER := sentence-transformers/all-MiniLM-L6-v2
.cache/rerank.gguf: ENCODER := cross-encoder/ms-marco-MiniLM-L6-v2
.cache/embedding.gguf .cache/rerank.gguf: | .venv/installed-dev
	mkdir -p .cache
	$(BIN)/python tests/real/make_bert_gguf.py $(ENCODER) $@.draft
	mv $@.draft $@

benchmark: bytecode
	$(BIN)/python -m benchmarks.client
