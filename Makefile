PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadscope
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-all lint check-deploy install redis

demo: install
	$(BIN)/python -m examples.demo $(ARGS)

test: install
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test
	$(MAKE) check-deploy & $(PYTEST) -m slow $(ARGS); tests=$$?; wait $$! && exit $$tests

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-deploy: install
	bash .ci/check-deploy
	$(BIN)/python .ci/check-images

install: $(VENV)/installed redis

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("lensq needs Python 3.14 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

redis:
	@if command -v redis-server || command -v valkey-server; then :; \
	elif command -v apt-get; then $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq redis-server; \
	elif command -v dnf; then $(SUDO) dnf install -y valkey || $(SUDO) dnf install -y redis; \
	elif command -v pacman; then $(SUDO) pacman -S --noconfirm valkey; \
	elif command -v brew; then brew install redis; \
	else echo "Install Redis or Valkey, then try again." >&2; exit 1; \
	fi >/dev/null
