PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# The number of pytest's worker processes. With 0 it runs the tests itself.
export WORKERS ?= 2
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile

# Most files of the packages are never imported. So installs compile nothing, and imports keep what they compile.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-xla test-newest test-vgf test-ecosystem test-cluster lint docs bench

demo: .venv/.core
	$(BIN)/accel fit text

test: .venv/.dev
	$(PYTEST) -m "not slow and not xla and not vgf and not ecosystem and not cluster"

test-slow: .venv/.dev
	$(PYTEST) -m "slow and not xla and not vgf and not ecosystem and not cluster"

test-xla:
	bash scripts/test-xla.sh

test-newest:
	bash scripts/test-newest.sh

test-vgf:
	bash scripts/test-vgf.sh

test-ecosystem:
	bash scripts/test-ecosystem.sh

test-cluster:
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
	$(BIN)/python -c "import accel.trainer.trainer, torch._dynamo"  # Compiles what every run imports.
	touch $@

.venv/.dev: .venv/.core scripts/spare_gc.py
	$(INSTALL) -e ".[dev]"
	$(BIN)/python scripts/spare_gc.py
	touch $@
