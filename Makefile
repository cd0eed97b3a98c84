PYTHON ?= python3
BIN := .venv/bin
IS_TOO_OLD := -c 'import sys; sys.exit(sys.version_info >= (3, 11))'

# Python compiles only the modules that are used, and keeps them for the many commands that the tests start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick lint demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

quick: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 -m "not slow"

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/installed-demo
	$(BIN)/semalign demo --output-dir output/demo

.venv/installed-test: EXTRAS := [test]
.venv/installed-%: setup.py requirements.txt
	@if test -x $(BIN)/python && $(BIN)/python $(IS_TOO_OLD); then \
		echo "Removing .venv, which has $$($(BIN)/python --version 2>&1)."; rm -rf .venv; fi
	@if ! test -x $(BIN)/pip && $(PYTHON) $(IS_TOO_OLD); then \
		echo "SemAlign needs Python 3.11 or newer, and $(PYTHON) is $$($(PYTHON) --version 2>&1)." >&2; \
		echo "Install a newer one and name it, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; fi
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".$(EXTRAS)"
	touch $@
