PYTHON ?= python3
# With `BIN=...`, the folder of a Python that has lmloom[dev] already, nothing is installed.
BIN := .venv/bin
READY := $(if $(filter .venv/bin,$(BIN)),.venv/.installed)

PROJECTS := pyproject.toml core/pyproject.toml $(wildcard plugins/*/pyproject.toml)
DATA ?= $(or $(LMLOOM_DATA),examples/data)

# The install compiles no bytecode, which saves a minute. Each module's is kept at its first import.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test docs lowest lint setup bench gpu

demo: $(READY)
	@mkdir -p runs
	$(BIN)/python examples/python_docs.py runs/python-docs.txt
	$(BIN)/lmloom train --data runs/python-docs.txt --budget 60s --out runs/demo --overwrite
	$(BIN)/lmloom generate runs/demo --prompt 'The "for" statement' --max-tokens 120 --temperature 0.7 --seed 1

# The tests that need a GPU are left to `make gpu`.
test: lint
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest $(if $(ALL),,-m "not slow") \
		--numprocesses auto --maxprocesses 8 --dist worksteal

docs: $(READY)
	$(BIN)/python docs/generate.py
	$(BIN)/python docs/stage.py
	$(BIN)/zensical build --clean --strict

# Two tests hold only at the pinned versions, as typer's help and OLMo 3's default base have changed.
lowest:
	$(PYTHON) -m venv .venv-lowest
	grep -hE '^(dependencies| +")' $(PROJECTS) | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' \
		| sort -u > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable '.[dev]'
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 .venv-lowest/bin/pytest $(if $(ALL),,-m "not slow") \
		-W ignore::DeprecationWarning -W "ignore:Support for Transformers:FutureWarning" \
		-k "not generated_pages_are_current and not olmo3-defaults" \
		--numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# docs/explanation/benchmarks.md says where the corpora in DATA come from.
bench: $(READY)
	$(BIN)/python benchmarks/step.py small
	$(BIN)/python benchmarks/step.py wide
	$(BIN)/python benchmarks/step.py large
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/generation.py --drafts
	$(BIN)/python benchmarks/generation.py --text "$(DATA)/wikitext2_raw/wiki.valid.raw"
	$(BIN)/python benchmarks/structured.py
	$(BIN)/python benchmarks/architectures.py
	$(BIN)/python benchmarks/sparsemax.py
	$(BIN)/python benchmarks/bpe.py "$(DATA)/tinyshakespeare/input.txt" "$(DATA)"/ptb/*.txt "$(DATA)"/wikitext2_raw/*.raw
	$(BIN)/python benchmarks/budget.py "$(DATA)/novels" --shares 0.5 0.25 0.125

# It downloads nothing. The tests run even if a figure fails. TINY=1 shrinks the models and budgets.
gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py $(if $(TINY),--tiny); figures=$$?; \
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m gpu $$(grep -rl --include='test_*.py' mark.gpu tests) \
		--numprocesses auto --maxprocesses 8 --dist worksteal && exit $$figures

setup: $(READY)

.venv/.installed: $(PROJECTS) constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@
