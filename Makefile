PYTHON ?= python3
VENV := .venv
PEERS := .venv-peers
TFDS := .venv-tfds
LEROBOT := .venv-lerobot
LEROBOT_V2 := .venv-lerobot-v2
CLIENTS := $(PEERS) $(TFDS) $(LEROBOT) $(LEROBOT_V2)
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

# These clients cannot share an environment, so each runs its own tests.
test-peers: $(CLIENTS:=/.installed)
	$(PEERS)/bin/pytest -m peers tests/peers --ignore-glob '*_lerobot*' --ignore-glob '*_tfds*'
	$(TFDS)/bin/pytest -m peers tests/peers/test_tfds*.py
	$(LEROBOT)/bin/python -m pytest -m peers tests/peers/test_lerobot*.py
	$(LEROBOT_V2)/bin/python -m pytest -m peers tests/peers/test_lerobot*.py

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
	$(BIN)/python docs/generate.py

bench: $(VENV)/.test $(CLIENTS:=/.installed)
	$(BIN)/python -m benchmarks --peers $(PEERS)/bin/python $(JOBS)

clean:
	rm -rf build dist

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[demo]'
	touch $@

# Without --no-deps, d4rl and robomimic pull in simulators, and then fail to import.
$(VENV)/.test: $(VENV)/.demo requirements/test.txt
	$(BIN)/pip install --quiet --editable '.[arrow,excel,images,video,rlds,ros,zarr,dask,hf,http,s3,gcs,demo]' -r requirements/test.txt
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

# In two steps, since TensorFlow asks for an older h5py, which it needs only to save models.
$(TFDS)/.installed: pyproject.toml requirements/tfds.txt
	$(PYTHON) -m venv $(TFDS)
	$(TFDS)/bin/pip install --quiet -r requirements/tfds.txt
	$(TFDS)/bin/pip install --quiet --no-warn-conflicts --editable '.[arrow,images,video,rlds]'
	touch $@

# LeRobot needs Python 3.12, and a torch, torchvision and torchcodec that were built together.
# conda-forge has those for the CPU, so this one needs micromamba.
$(LEROBOT)/.installed: pyproject.toml requirements/lerobot.txt
	test -d $(LEROBOT)/conda-meta || micromamba create --quiet --yes --prefix $(CURDIR)/$(LEROBOT) \
		--channel conda-forge python=3.12 pip 'pytorch=2.10=cpu*' 'torchvision=*=cpu*' \
		'torchcodec=0.10=cpu*' 'numpy<2.3'
	$(LEROBOT)/bin/pip install --quiet --editable '.[arrow,images,video,ros]' -r requirements/lerobot.txt
	$(LEROBOT)/bin/pip install --quiet --no-deps lerobot==0.6.1
	touch $@

$(LEROBOT_V2)/.installed: $(LEROBOT)/.installed requirements/lerobot-v2.txt
	$(LEROBOT)/bin/python -m venv --system-site-packages $(LEROBOT_V2)
	$(LEROBOT_V2)/bin/pip install --quiet -r requirements/lerobot-v2.txt
	$(LEROBOT_V2)/bin/pip install --quiet --no-deps lerobot==0.3.3
	touch $@

$(OLDEST)/.installed: pyproject.toml requirements/oldest.py requirements/test.txt
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) requirements/oldest.py > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install --quiet --editable . -r $(OLDEST)/bounds.txt -r requirements/test.txt
	$(OLDEST)/bin/pip install --quiet --no-deps d4rl==1.1
	touch $@
