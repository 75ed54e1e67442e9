# `make help` lists the targets. SEEDS=N scales the experiments, and CLUSTER=slurm runs them as arrays.
# To use an environment that you already have, set PYTHON to its interpreter.
# TORCH=cpu installs PyTorch's small CPU build in place of the CUDA one.

VERSION := $(shell cat .python-version)
ifeq ($(origin PYTHON),command line)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
VENV_READY := .venv/.installed-$(VERSION)
DEV_READY := .venv/.dev-$(VERSION)
PEERS_READY := .venv/.peers-$(VERSION)
endif
export ORT_DISABLE_TELEMETRY ?= 1
PIP = $(PYTHON) -m pip install --quiet
ADVATTACK = $(PYTHON) -m advattack
RUN = $(ADVATTACK) $(if $(filter slurm,$(CLUSTER)),submit --wait,run)
RUNS ?= results/runs
PUBLISH ?= results

.DEFAULT_GOAL := help
.PHONY: help install demo test lint benchmark benchmark-commands reproduce

help:
	@grep -h '^[a-z%-]*:.*## ' $(MAKEFILE_LIST) | sed 's/:.*## /\t/' | expand -t 22

.venv/.installed-$(VERSION): pyproject.toml
	@scripts/make_venv.sh $(VERSION) .venv
	$(if $(filter cpu,$(TORCH)),$(PIP) torch torchvision --index-url https://download.pytorch.org/whl/cpu)
	$(PIP) --editable .
	@touch $@

# ctgan comes without its dependencies, so that the tests run on the pandas that a plain install has.
.venv/.dev-$(VERSION): .venv/.installed-$(VERSION)
	$(PIP) --editable '.[annotations,dev,transformers]'
	$(PIP) --no-deps 'ctgan>=0.12.1' 'rdt>=2'
	@touch $@

.venv/.peers-$(VERSION): .venv/.dev-$(VERSION)
	$(PIP) --editable '.[peers]'
	@touch $@

install: $(DEV_READY) ## Set up .venv, with the tools for tests

demo: $(VENV_READY) ## A small MNIST run, audited, with its report
	$(ADVATTACK) run experiment=quick

# pytest starts a process for each core, so further threads would only contend. LOKY_MAX_CPU_COUNT makes
# workers=auto 1, and the tests of concurrency set their own. Bytecode is cached for the tests' subprocesses.
test: $(DEV_READY) ## The tests
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 PYTHONDONTWRITEBYTECODE= $(PYTHON) -m pytest \
		-n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

node_modules/.installed: package.json
	npm install --no-package-lock --no-audit --no-fund --loglevel=error
	@touch $@

lint: $(DEV_READY) node_modules/.installed ## ruff, mypy, and Biome for the pages (needs Node.js)
	node_modules/.bin/biome check --error-on-warnings
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

benchmark: benchmark-evaluation benchmark-natural benchmark-latent benchmark-pixel benchmark-tabular benchmark-analysis benchmark-report benchmark-commands ## Speed, beside other tools

benchmark-commands: $(VENV_READY)
	$(PYTHON) scripts/benchmark_commands.py

reproduce: tables figures tuning guided faces fraud ## Every table and figure of both papers, and ours

include $(wildcard make/*.mk)
