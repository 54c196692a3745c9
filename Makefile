PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint setup

demo: $(READY)
	@mkdir -p runs
	$(BIN)/python examples/python_docs.py runs/python-docs.txt
	$(BIN)/lmloom train --data runs/python-docs.txt --out runs/demo --overwrite
	$(BIN)/lmloom generate runs/demo --prompt 'The "for" statement' --max-tokens 120 --temperature 0.7 --seed 1

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
