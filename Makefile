PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard llm/backends/cpu/kernels/*)

.PHONY: run test lint

# make run ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
run: $(VENV)/installed
	$(BIN)/hotslot serve $(ARGS)

test: $(VENV)/installed-for-tests lint
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(VENV)/installed-for-tests: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[test]'
	touch $(VENV)/installed $@
