# Each target makes its own virtual environment, .venv-NAME, from requirements/NAME.txt.
# ARGS goes to the command that it runs: make demo ARGS="--data DIR"
PYTHON ?= python3
ARGS ?=
# A test that hangs ends its worker, and fails with the stack of each thread.
PYTEST = -m pytest -n 2 -o faulthandler_timeout=400 -o faulthandler_exit_on_timeout=true

# The tests that run under emulation, where time allows only a sample of them.
EMULATED = tests/operations tests/script tests/stored tests/test_files.py \
	tests/fuzz/test_found.py tests/fuzz/test_guards.py tests/linalg/test_lapack_library.py \
	tests/compiler/test_pool.py tests/compiler/test_private_cache.py \
	tests/compiler/test_threads.py::test_the_bits_do_not_depend_on_the_threads
# The Python of an existing environment, for test-cuda to use without installing anything.
CUDA_PYTHON ?=

.PHONY: demo test test-slow fuzz fuzz-export test-devices test-cuda test-peers test-export test-models
.PHONY: test-arm test-windows test-newest test-oldest
.PHONY: lint format bench report footprint docs site api wheel clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/classify.py $(ARGS)

test: .venv-test/ready
	.venv-test/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv-test/ready
	.venv-test/bin/python $(PYTEST) -m slow $(ARGS)

fuzz: .venv-test/ready
	.venv-test/bin/python tests/fuzz/campaign.py $(ARGS)

fuzz-export: .venv-peers/ready
	.venv-peers/bin/python tests/fuzz/campaign.py $(ARGS)

test-devices: .venv-test/ready
	.venv-test/bin/python $(PYTEST) tests/devices $(ARGS)

# The first line fails where there is no GPU, for which the tests would have a stand-in.
test-cuda: python = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(CUDA_PYTHON),.venv-cuda/bin/python)
test-cuda: $(if $(CUDA_PYTHON),,.venv-cuda/ready)
	$(python) -c "import pullback as pb; pb.ones(1, device='cuda')"
	PULLBACK_TEST_DEVICES=cuda $(python) $(if $(CUDA_PYTHON),-m pytest,$(PYTEST)) tests/devices -k "not webgpu"
	$(python) benchmarks/run.py --device cuda $(ARGS)

# One test in SAMPLE runs, and then the random programs of SEEDS.
test-arm: SAMPLE = 40
test-arm: SEEDS = --start -2 --count 20
test-windows: SAMPLE = 10
test-windows: SEEDS = --start -10 --count 60
test-arm test-windows: test-%: .venv-%/ready
	.venv-$*/bin/python $(PYTEST) -m "not slow" $(EMULATED) --sample $(SAMPLE) $(ARGS)
	rm -f .venv-$*/fuzz.jsonl
	.venv-$*/bin/python tests/fuzz/campaign.py --log .venv-$*/fuzz.jsonl $(SEEDS)

test-newest test-oldest: test-%: .venv-%/ready
	.venv-$*/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-peers: .venv-peers/ready
	.venv-peers/bin/python $(PYTEST) tests/peers $(ARGS)

test-export: .venv-peers/ready
	.venv-peers/bin/python $(PYTEST) tests/export $(ARGS)

test-models: .venv-peers/ready
	PULLBACK_TEST_MODELS=1 .venv-peers/bin/python -m pytest tests/peers/test_models_real.py $(ARGS)

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

format: .venv-lint/ready
	.venv-lint/bin/ruff check --fix-only .
	.venv-lint/bin/ruff format .

bench: .venv-peers/ready
	.venv-peers/bin/python benchmarks/run.py $(ARGS)

report: .venv-demo/ready
	.venv-demo/bin/python benchmarks/report.py $(ARGS)

footprint: .venv-peers/ready
	.venv-peers/bin/python benchmarks/footprint.py $(ARGS)

docs: .venv-test/ready
	.venv-test/bin/python docs/make_api.py
	.venv-test/bin/python docs/make_devices.py
	.venv-test/bin/python docs/make_onnx.py

site: .venv-site/ready
	.venv-site/bin/mkdocs build $(ARGS)

api: .venv-test/ready
	.venv-test/bin/python tests/public_api.py

wheel: .venv-lint/ready
	.venv-lint/bin/python -m build $(ARGS)

clean:
	rm -rf .venv-demo .venv-test .venv-peers .venv-cuda .venv-lint .venv-site dist site
	rm -rf .venv-arm .venv-windows .venv-newest .venv-oldest

.venv-arm/ready .venv-windows/ready: .venv-%/ready: tools/set_up_%.sh tools/emulation.sh \
		requirements/emulated.txt requirements/pins.txt pyproject.toml
	rm -rf $(@D)
	PYTHON=$(PYTHON) $< $(@D)
	touch $@

# These ignore pins.txt. One takes the latest releases, and one the lower bounds in pyproject.toml.
.venv-oldest/ready: bounds = $(shell grep -oE '[a-z0-9_-]+>=[0-9.]+' pyproject.toml | tr '>' '=')
.venv-newest/ready .venv-oldest/ready: requirements/common.txt requirements/demo.txt pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	grep -hv '^-' requirements/common.txt requirements/demo.txt >$(@D)/requirements.txt
	printf '%s\n' $(bounds) >$(@D)/bounds.txt
	$(@D)/bin/python -m pip install --quiet -r $(@D)/requirements.txt -c $(@D)/bounds.txt -e ".[models]"
	touch $@

.venv-%/ready: requirements/%.txt $(wildcard requirements/*.txt) pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $< -e .
	touch $@
