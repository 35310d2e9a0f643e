PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv finds or fetches the Python that .python-version names, so any Python can start the set-up.
UV_HOME ?= .uv
UV := $(UV_HOME)/bin/uv
INSTALL := $(UV) pip install --quiet --python $(VENV) --only-binary :all: --editable

.PHONY: demo test test-slow test-exhaustive lint

demo: $(VENV)/has-io
	$(BIN)/jaxneuro compare $(if $(FILE),"$(FILE)") $(OPTIONS) --out results

test: $(VENV)/has-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

test-slow: $(VENV)/has-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m "slow and not exhaustive"

test-exhaustive: $(VENV)/has-dev
	$(BIN)/pytest -n 2 --dist loadgroup -m exhaustive

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/has-%: pyproject.toml $(VENV)/created
	$(INSTALL) ".[$*]"
	touch $@

$(VENV)/created: .python-version | $(UV)
	$(UV) venv --quiet --clear $(VENV)
	touch $@

# Inside this folder, pyenv would refuse to run any Python unless it has the one named here.
$(UV):
	cd / && $(PYTHON) -m venv "$(abspath $(UV_HOME))"
	$(UV_HOME)/bin/pip install --quiet uv
