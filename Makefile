PYTHON ?= python3
VENV := .venv
PEERS := .venv-peers
OLDEST := .venv-oldest
BIN := $(VENV)/bin

.PHONY: demo test test-peers test-oldest lint format docs bench clean

# The demo's own rules, which are the ones to copy, are in examples/demo.mk.
demo: demo-outputs
OFFLINEKIT := $(BIN)/offlinekit
RECORD := $(BIN)/python examples/record.py
TOOLS := $(VENV)/.demo
include examples/demo.mk

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses auto

test-peers: $(PEERS)/.installed
	$(PEERS)/bin/pytest -m peers tests/peers

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest --numprocesses auto

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.demo
	$(BIN)/python docs/generate_commands.py > docs/commands.md

bench: $(VENV)/.test $(PEERS)/.installed
	$(BIN)/python -m benchmarks --peers $(PEERS)/bin/python $(JOBS)

clean:
	rm -rf build dist

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[demo]'
	touch $@

# Without --no-deps, d4rl and robomimic pull in simulators, and then fail to import.
$(VENV)/.test: $(VENV)/.demo requirements/test.txt
	$(BIN)/pip install --quiet --editable '.[arrow,images,video,dask,demo]' -r requirements/test.txt
	$(BIN)/pip install --quiet --no-deps d4rl==1.1
	touch $@

$(VENV)/.lint: $(VENV)/.test requirements/lint.txt
	$(BIN)/pip install --quiet -r requirements/lint.txt
	touch $@

$(PEERS)/.installed: pyproject.toml requirements/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet torch==2.13.0
	$(PEERS)/bin/pip install --quiet --editable . -r requirements/peers.txt
	$(PEERS)/bin/pip install --quiet --no-deps d4rl==1.1 robomimic==0.3.0
	touch $@

# Each library at the lower bound that pyproject.toml states; gym at the version that d4rl is tested with.
$(OLDEST)/.installed: pyproject.toml requirements/test.txt
	$(PYTHON) -m venv $(OLDEST)
	sed -nE '/"(gym|hatchling|torch)>/d; s/.*"([a-z0-9]+)>=([0-9.]+)".*/\1==\2/p' $< > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install --quiet --editable . -r $(OLDEST)/bounds.txt -r requirements/test.txt
	$(OLDEST)/bin/pip install --quiet --no-deps d4rl==1.1
	touch $@
