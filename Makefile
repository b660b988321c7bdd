PYTHON ?= python3
BIN := .venv/bin
# Tests and demos run several processes, so each keeps to one thread.
export OMP_NUM_THREADS := 1

.PHONY: test lint docs demo bench

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/.peers: .venv/.installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet -r requirements.txt -r benchmarks/requirements.txt
	touch $@

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

docs: .venv/.installed
	$(BIN)/sphinx-build --quiet --fail-on-warning docs docs/_build

demo: .venv/.installed
	$(BIN)/mfrl run examples/demo.toml --out results/demo

bench: .venv/.peers
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.own_models
	$(BIN)/python -m benchmarks.solver_peers plain_numpy open_spiel bench_mfg
	$(BIN)/python -m benchmarks.stage_games
	$(BIN)/python -m benchmarks.simulators
