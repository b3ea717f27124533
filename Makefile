PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most of what is installed is never imported, and compiling it all takes a minute.
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
INSTALL := $(PIP) --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
# In the order of their paths, the longest files come early.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo install-dev quick test integration cluster all-tests lint gpu

demo: $(VENV)/.installed
	$(BIN)/python -m pretrain.demo

install-dev: $(VENV)/.installed-dev

quick: lint
	$(PYTEST) -m "not (slow or integration or cluster)"

test: lint
	$(PYTEST) -m "not (integration or cluster)"

integration: $(VENV)/.installed-dev
	$(PYTEST) -m "integration and not cluster"

cluster: $(VENV)/.installed-dev
	$(PYTEST) -m cluster

# One start of pytest for the three tiers, so that a core waits for the other's last file only once.
all-tests: $(VENV)/.installed-dev
	$(PYTEST) --durations 15

# PART names some of the parts. OFFLINE=1 installs nothing, and uses $(PYTHON) as it is.
RESULTS ?= runs/gpu
gpu: $(if $(OFFLINE),,$(VENV)/.installed-dev)
	$(if $(OFFLINE),$(PYTHON),$(BIN)/python) -m benchmarks.gpu --results "$(RESULTS)" $(if $(REHEARSE),--rehearse) $(PART)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed tests/support/transformers_4.txt
	$(INSTALL) --editable ".[all,datatrove,dev]"
	$(PIP) --no-deps --upgrade --target $(VENV)/transformers-4 --requirement tests/support/transformers_4.txt
	$(PIP) --no-deps --upgrade --target $(VENV)/triton "triton==3.7.*; sys_platform == 'linux'"
	touch $@
