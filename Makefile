PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/python -m pytest

.PHONY: demo test test-slow test-xla test-newest test-vgf test-ecosystem test-cluster lint docs bench

demo: .venv/.core
	$(BIN)/accel fit text

test: .venv/.dev
	$(PYTEST) -n 2 --dist loadfile -m "not slow and not xla and not vgf and not ecosystem and not cluster"

test-slow: .venv/.dev
	$(PYTEST) -n 2 --dist loadfile -m "slow and not xla and not vgf and not ecosystem and not cluster"

test-xla:
	bash scripts/test-xla.sh

test-newest:
	bash scripts/test-newest.sh

test-vgf:
	bash scripts/test-vgf.sh

test-ecosystem:
	bash scripts/test-ecosystem.sh

test-cluster: .venv/.dev
	bash scripts/test-cluster.sh

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/mkdocs build

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.core
	$(INSTALL) -e ".[dev]"
	touch $@
