# Each target sets up what it needs in .venv. Only Python 3.10+ and make are required.

PYTHON ?= python3
PINNED_TORCH := $(shell sed -n 's/^torch==//p' constraints.txt)
# `make test TORCH=2.9.1` tests another release, in .venv-2.9.1.
TORCH ?= $(PINNED_TORCH)
# Passed on to the program: `make test ARGS="-k scaler"`.
ARGS ?=

VENV := $(if $(filter $(PINNED_TORCH),$(TORCH)),.venv,.venv-$(TORCH))
BIN := $(CURDIR)/$(VENV)/bin
RUN := PATH="$(BIN):$$PATH" "$(BIN)/python"
INSTALL := $(RUN) -m pip install --quiet
# Many images set this, and then each of the tests' thousands of processes compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-fast test-gpu lint bench monitoring
.NOTPARALLEL:

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1: /p' Makefile

demo: $(VENV)/.has-demo ## train on four ranks with one bad record, or with FAULT=drop, divergence, drift or rollback
	@$(RUN) examples/demo.py $(if $(FAULT),--fault="$(FAULT)") $(ARGS)

test: $(VENV)/.has-test ## run the tests; the summary lists each skipped one with its reason
	$(RUN) -m pytest -n 2 --dist loadfile -ra $(ARGS)

test-fast: $(VENV)/.has-test ## run the tests of the pure layer, which take seconds
	$(RUN) -m pytest tests/core -m pure $(ARGS)

test-gpu: $(VENV)/.has-test ## run the CUDA tests, on a GPU or else on the simulator
	$(RUN) -m pytest tests/gpu $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint ## run ruff, mypy and import-linter
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	"$(BIN)/lint-imports"

bench: $(VENV)/.has-test ## run the benchmarks
	$(RUN) -m benchmarks $(ARGS)

monitoring: $(VENV)/.has-test ## rewrite the alert rules and the dashboard from k8s/monitoring
	$(RUN) -m k8s.monitoring $(ARGS)

# torch goes in first and alone, or another package would pull in the newest one.
$(VENV)/.has-torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10+ is needed: set PYTHON=")'
	@echo "Installing torch $(TORCH) into $(VENV); this can take some minutes."
	@test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	@$(INSTALL) torch==$(TORCH)
	@touch $@

# Without NumPy, every rank would start with a warning from torch.
$(VENV)/.has-demo: PACKAGES := numpy
$(VENV)/.has-test: EXTRA := test
$(VENV)/.has-lint: EXTRA := lint
$(VENV)/.has-demo $(VENV)/.has-test $(VENV)/.has-lint: $(VENV)/.has-torch pyproject.toml
	@echo "Installing ddp-sentinel$(EXTRA:%=[%]) into $(VENV)."
ifeq ($(TORCH),$(PINNED_TORCH))
	@$(INSTALL) --constraint constraints.txt --editable ".$(EXTRA:%=[%])" $(PACKAGES)
else
	@# This torch may lie outside the range in pyproject.toml: that is how the range gets wider.
	@$(INSTALL) --no-deps --editable .
	@$(RUN) .ci/requirements_without_torch.py $(EXTRA) > $(VENV)/requirements.txt
	@$(INSTALL) --no-warn-conflicts torch==$(TORCH) --requirement $(VENV)/requirements.txt $(PACKAGES)
endif
	@touch $@
