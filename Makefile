PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard llm/backends/cpu/kernels/*)

# The tests' install compiles no bytecode, since few modules are ever imported. Python must
# therefore be free to cache those that are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-clients test-packages test-replicas test-hpu sanitize lint browser

# make run ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
run: $(VENV)/installed
	$(BIN)/hotslot serve $(ARGS)

# tests/conftest.py orders the files, so that the workers finish together.
test:
	@$(MAKE) --no-print-directory --jobs 2 browser lint $(VENV)/compiled
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# More real models, weight widths and instruction sets.
test-slow: $(VENV)/installed-for-tests
	$(BIN)/pytest -m slow $(ARGS)

# Agent frameworks, load and evaluation tools and the Node SDK, each against a real server.
test-clients: $(VENV)/installed-for-tests
	$(BIN)/pytest -m clients tests/clients $(ARGS)

# Installs a wheel, an sdist and a git URL outside the checkout, and serves from each.
test-packages: $(VENV)/installed-for-tests
	$(BIN)/pytest -m packages tests/packaging $(ARGS)

# The slower tests on Ray, and then the protocol's tests against two replicas.
PROTOCOL_TESTS := completions contrived_model errors formats generated_requests messages protocols \
	requests responses sampling streaming structured_output tools
test-replicas: $(VENV)/installed-for-tests
	$(BIN)/pytest -m "" tests/replicas $(ARGS)
	HOTSLOT_REPLICAS=2 HOTSLOT_MAX_NUM_SEQS=32 \
		$(BIN)/pytest $(PROTOCOL_TESTS:%=tests/e2e/test_%.py) $(ARGS)

# The end-to-end tests on the Gaudi's static shapes, without a card.
test-hpu: $(VENV)/installed-for-tests
	HOTSLOT_BACKEND=hpu $(BIN)/pytest tests/e2e -m "not cpu_backend" $(ARGS)

# The C kernels' tests under the address, undefined-behaviour and thread sanitizers.
sanitize: $(VENV)/installed-for-tests
	PYTHON=$(BIN)/python tests/sanitize.sh address,undefined $(ARGS)
	PYTHON=$(BIN)/python tests/sanitize.sh thread $(ARGS)

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The page's tests are skipped without Chromium.
browser:
	@command -v chromium > /dev/null || [ "$$(id -u)" != 0 ] || ! grep -qx ID=debian /etc/os-release \
		|| (apt-get update -qq && apt-get install -qq --no-install-recommends chromium > /dev/null)

# A current pip resolves the dependencies several times faster than Python 3.11's own.
$(BIN)/pip:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

$(VENV)/installed-for-tests: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --no-compile -c constraints.txt -e '.[test]'
	touch $(VENV)/installed $@

# Caches the bytecode of what the tests import while mypy runs, or each worker would compile it.
# Any error is left for the real run to show.
$(VENV)/compiled: $(VENV)/installed-for-tests
	-$(BIN)/pytest --collect-only > /dev/null
	touch $@
