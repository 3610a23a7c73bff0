PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# auto, cpu or cuda. It stays as it was last chosen. install_torch.py also reads TORCH_INDEX_URL.
LAST_TORCH_BUILD := $(patsubst $(VENV)/torch-%,%,$(wildcard $(VENV)/torch-*))
TORCH_BUILD ?= $(or $(LAST_TORCH_BUILD),auto)
PARALLEL := --no-print-directory --jobs 3

# Intel's image for Gaudi has a torch of its own, which the environment must see and keep.
FIND_BRIDGE := import importlib.util; print(importlib.util.find_spec("habana_frameworks") or "")
ifeq ($(shell $(PYTHON) -c '$(FIND_BRIDGE)'),)
CONSTRAINTS := -c constraints.txt
else
VENV_OPTIONS := --system-site-packages
endif

# Each of these files marks a finished step. Its name holds what else the step depends on, so
# that another build of torch is installed, and the kernels are built anew on another processor.
TORCH := $(VENV)/torch-$(TORCH_BUILD)
PROCESSOR := $(firstword $(shell grep -m 1 -E '^(flags|Features)' /proc/cpuinfo | cksum))
KERNELS := $(VENV)/kernels-$(PROCESSOR)

# The installs compile no bytecode, since few modules are ever imported. Python must therefore be
# free to cache those that are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install install-for-tests
.PHONY: test test-slow test-clients test-packages test-page test-replicas test-hpu
.PHONY: sanitize lint browser

# make run ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 9000"
run: install
	$(BIN)/hotslot serve $(ARGS)

# The kernels are built while pip downloads and unpacks.
install:
	@$(MAKE) $(PARALLEL) --silent $(KERNELS) $(VENV)/installed

install-for-tests:
	@$(MAKE) $(PARALLEL) --silent $(KERNELS) $(VENV)/installed-for-tests

# tests/conftest.py orders the files, so that the workers finish together.
test:
	@$(MAKE) $(PARALLEL) $(KERNELS) browser lint $(VENV)/compiled
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# More real models, weight widths and instruction sets.
test-slow: install-for-tests
	$(BIN)/pytest -m slow $(ARGS)

# Agent frameworks, load and evaluation tools and the Node SDK, each against a real server.
test-clients: install-for-tests
	$(BIN)/pytest -m clients tests/clients $(ARGS)

# Installs a wheel, an sdist and a git URL, the last also with uv and pipx, and serves from each.
test-packages: install-for-tests
	$(BIN)/pytest -m packages tests/packaging $(ARGS)

# All of the web page's tests, in Chromium and Firefox, at a desktop's size and a phone's.
test-page: install-for-tests browser
	@command -v firefox > /dev/null || $(call INSTALL_ON_DEBIAN,firefox-esr)
	TEST_PAGE_MATRIX=1 $(BIN)/pytest -m "" tests/e2e/page $(ARGS)

# The slower tests on Ray, and then the protocol's tests against two replicas.
PROTOCOL_TESTS := completions contrived_model errors formats generated_requests messages protocols \
	requests responses sampling streaming structured_output tools
test-replicas: install-for-tests
	$(BIN)/pytest -m "" tests/replicas $(ARGS)
	HOTSLOT_REPLICAS=2 HOTSLOT_MAX_NUM_SEQS=32 \
		$(BIN)/pytest $(PROTOCOL_TESTS:%=tests/e2e/test_%.py) $(ARGS)

# The end-to-end tests on the Gaudi's static shapes, without a card.
test-hpu: install-for-tests
	HOTSLOT_BACKEND=hpu $(BIN)/pytest tests/e2e -m "not cpu_backend" $(ARGS)

# The C kernels' tests under the address, undefined-behaviour and thread sanitizers.
sanitize: install-for-tests
	PYTHON=$(BIN)/python tests/sanitize.sh address,undefined $(ARGS)
	PYTHON=$(BIN)/python tests/sanitize.sh thread $(ARGS)

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the package of a missing program, but only as root on Debian.
INSTALL_ON_DEBIAN = command -v $(1) > /dev/null || [ "$$(id -u)" != 0 ] \
	|| ! grep -qx ID=debian /etc/os-release \
	|| (apt-get update -qq && apt-get install -qq --no-install-recommends $(1) > /dev/null)

# Without Chromium, `make test` skips the page's tests.
browser:
	@$(call INSTALL_ON_DEBIAN,chromium)

# A current pip resolves the dependencies several times faster than Python 3.11's own.
$(VENV)/tools:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV_OPTIONS) $(VENV)
	$(BIN)/pip install --quiet --no-compile --upgrade pip setuptools
	touch $@

$(KERNELS): setup.py $(wildcard llm/backends/cpu/kernels/*) | $(VENV)/tools
	@echo "Building the CPU kernels."
	rm -f $(VENV)/kernels-* llm/backends/cpu/_kernels_*.so
	KERNEL_BUILDS=native $(BIN)/python setup.py --quiet build_ext --inplace --force \
		--build-lib $(VENV)/build --build-temp $(VENV)/build
	rm -r $(VENV)/build
	touch $@

$(TORCH): constraints.txt | $(VENV)/tools
	rm -f $(VENV)/torch-*
	$(BIN)/python install_torch.py --build $(TORCH_BUILD) --no-compile
	touch $@

$(VENV)/installed: pyproject.toml $(TORCH)
	KERNEL_BUILDS=none $(BIN)/pip install --no-compile $(CONSTRAINTS) -e .
	touch $@

$(VENV)/installed-for-tests: pyproject.toml $(TORCH)
	KERNEL_BUILDS=none $(BIN)/pip install --no-compile $(CONSTRAINTS) -e '.[test]'
	touch $(VENV)/installed $@

# Caches the bytecode of what the tests import while mypy runs, or each worker would compile it.
# Any error is left for the real run to show.
$(VENV)/compiled: $(VENV)/installed-for-tests $(KERNELS)
	-$(BIN)/pytest --collect-only > /dev/null
	touch $@
