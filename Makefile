PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SOURCE_FOLDERS := $(shell find cli events runtime sandbox -type d -not -name __pycache__)

.PHONY: demo test lint format race clean

demo: $(VENV)/installed
	$(BIN)/refold demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist worksteal $(TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# From a wheel, as users have it.
race:
	$(PYTHON) -m venv build/race
	build/race/bin/pip install --quiet --disable-pip-version-check .
	build/race/bin/python benchmarks/race.py --install --agents codex,pi
	REFOLD_BIN=$(CURDIR)/build/race/bin/refold build/race/bin/python benchmarks/race.py \
		--agents refold,codex,pi --scenarios B,C,D,L,W,E,T --runs 15 --budget 4

clean:
	rm -rf $(VENV) build *.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"refold needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# The install links each source file, so it is made again when a folder gains or loses one.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check \
	--config-settings editable_mode=strict --editable

$(VENV)/installed: pyproject.toml $(SOURCE_FOLDERS) | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/installed-dev: pyproject.toml $(SOURCE_FOLDERS) | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/installed
