PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks docs site

demo: $(VENV)/.package
	$(BIN)/art-geometry demo --html build/demo.html --force

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/.dev
	$(BIN)/jupyter execute $(NOTEBOOK_FLAGS) notebooks/*.ipynb

docs: $(VENV)/.dev
	$(BIN)/python -m docs.result_tables
	$(BIN)/python -m docs.draw

site: $(VENV)/.dev
	$(BIN)/mkdocs build

$(VENV)/.package: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
