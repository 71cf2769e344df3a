# Each target makes its own virtual environment, .venv-NAME, from requirements/NAME.txt.
# ARGS goes to the command that it runs: make demo ARGS="--data DIR"
PYTHON ?= python3
ARGS ?=
# A test that hangs ends its worker, and fails with the stack of each thread.
PYTEST = -m pytest -n 2 -o faulthandler_timeout=400 -o faulthandler_exit_on_timeout=true

.PHONY: demo test test-slow fuzz fuzz-export test-devices test-cuda test-peers test-export test-models lint format bench report footprint docs site api wheel clean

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
test-cuda: .venv-cuda/ready
	.venv-cuda/bin/python -c "import pullback as pb; pb.ones(1, device='cuda')"
	PULLBACK_TEST_DEVICES=cuda .venv-cuda/bin/python $(PYTEST) tests/devices -k "not webgpu"
	.venv-cuda/bin/python benchmarks/run.py --device cuda $(ARGS)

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

.venv-%/ready: requirements/%.txt $(wildcard requirements/*.txt) pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $< -e .
	touch $@
