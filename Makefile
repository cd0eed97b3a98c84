PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo

test: lint
	$(BIN)/pytest --numprocesses 2

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/installed-demo
	$(BIN)/semalign demo --output-dir output/demo

.venv/installed-test: EXTRAS := [test]
.venv/installed-%: setup.py requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".$(EXTRAS)"
	touch $@
