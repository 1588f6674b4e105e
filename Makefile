PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(or $(shell command -v python$(PYTHON_VERSION)),python3)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint soak test-compose test-install proto

demo: $(VENV)/.installed
	$(BIN)/fedwarden demo $(ARGS)

test: $(VENV)/.installed-dev $(VENV)/flower/.installed
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.installed-dev
	$(BIN)/pytest -m soak $(ARGS)

test-compose: $(VENV)/.installed-dev
	$(BIN)/pytest -m compose $(ARGS)

test-install: $(VENV)/.installed-dev
	$(BIN)/pytest -m install $(ARGS)

# The stubs are committed, so that an install needs no compiler for them.
proto: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -I proto \
		--python_out=proto --grpc_python_out=proto --mypy_out=quiet:proto --mypy_grpc_out=quiet:proto \
		proto/fedwarden_proto/v1/*.proto

# Checked first, because an environment of an older Python would be reused by every later call.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(PYTHON_VERSION)".split("."))))' || \
		{ echo "error: $(PYTHON) is older than $(PYTHON_VERSION). Pass a newer one as PYTHON=PATH." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/.installed

# flwr's pins conflict with ours, so it gets an environment that borrows torch through a .pth file.
SITE_PACKAGES = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(VENV)/flower/.installed: | $(VENV)/.installed-dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --no-compile 'flwr>=1.42'
	$(BIN)/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/parent.pth"
	touch $@
