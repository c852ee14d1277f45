# Every target sets up what it needs, in $(VENV). For another Python: make test PYTHON=python3.14 VENV=.venv-3.14
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet

.PHONY: demo test lint model test-model test-frameworks test-oldest test-package bench fit-tools schema

demo: $(VENV)/.product
	@$(BIN)/antiloop demo $(ARGS)

# Many tests wait on sockets, so three workers are quicker than two even on two cores.
test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 3 $(ARGS)

lint: $(VENV)/.test $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

model: $(VENV)/.group-model
	$(BIN)/python -m tests.support.real_model $(ARGS)

test-model: $(VENV)/.test $(VENV)/.group-model
	$(BIN)/pytest -m model

test-frameworks: $(VENV)/.test $(VENV)/.group-frameworks
	$(BIN)/pytest -m frameworks tests/frameworks $(ARGS)

test-oldest: $(VENV)/.group-tools
	$(BIN)/python -m tests.support.installs oldest

test-package: $(VENV)/.product
	$(BIN)/python -m tests.support.installs package

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks.overhead $(ARGS)

fit-tools: $(VENV)/.group-fit

schema: $(VENV)/.product
	$(BIN)/python -c "import json, antiloop; print(json.dumps(antiloop.RepetitionDetected.model_json_schema(), indent=2))" > docs/event.schema.json

$(VENV)/.product: pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(None if sys.version_info >= (3, 11) else 'antiloop needs Python 3.11+; try PYTHON=python3.11')"
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	$(PIP) --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.product
	$(PIP) --editable ".[langchain,otel,proxy]" --group test
	@touch $@

$(VENV)/.group-%: $(VENV)/.product
	$(PIP) --group $*
	@touch $@
