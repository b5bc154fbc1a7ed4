PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check

.PHONY: setup demo test test-quick lint docs bench

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -e '.[all,dev]'
	touch $@

demo: setup
	$(BIN)/joulebook demo

# Many tests wait for a real Slurm or watcher, so a few workers pay off even on two cores.
# TESTS takes pytest's paths and flags, as in: make test TESTS="tests/web -x"
test: setup
	$(BIN)/python -m compileall -q joulebook  # The tests start it hundreds of times.
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(TESTS)

# Leaves out the tests that need a server, and those marked slow.
test-quick: setup
	$(BIN)/python -m compileall -q joulebook
	$(BIN)/pytest --quick --numprocesses 2 --dist loadfile -r fE -p no:schemathesis $(TESTS)

docs: setup
	$(BIN)/python -m docs.generate

# BENCH takes names and flags, as in: make bench BENCH="--quick report"
bench: setup
	$(INSTALL) -e '.[bench]'
	$(BIN)/python -m benchmarks $(BENCH)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
