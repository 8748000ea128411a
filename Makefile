PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= auto
REPORT ?= gpu-report.md
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Tests start hundreds of processes, which should not each compile the source.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n $(WORKERS) --maxprocesses 8 --dist worksteal
LOWEST_TESTS ?= tests/api tests/cli/test_commands.py tests/cli/test_file_flags.py tests/formats \
	tests/search/test_attributes.py tests/serve/test_protocol.py tests/store/test_remote.py \
	tests/stream/test_hps_messages.py tests/bucket/test_snapshots.py::test_of_two_writers_one_wins_whole
# The pinned releases of these need a newer NumPy, protobuf or botocore than the lowest.
LOWEST_TOOLS := pandas==2.2.3 pytz==2025.2 tzdata==2025.2 tritonclient==2.48.0 boto3==1.35.0 s3transfer==0.10.2
# The oldest and the newest that pyproject.toml accepts.
TRITONS := 3.6.0 3.9.0
TRITON_TESTS := tests/kernels/test_gpu_compiles.py tests/nn/test_on_device.py::test_every_optimizer_gives_the_cpus_bits \
	tests/search/test_on_gpu.py::test_rows_that_change_on_the_device_show_in_the_next_search
# It is installed without its dependencies, since it asks for the CUDA build of FBGEMM.
TORCHREC := torchrec==1.8.0

.PHONY: demo test test-slow test-all test-lowest test-tritons triton-check lint docs bench large soak crashes test-extras gpu-check

demo: .venv/has-demo
	$(BIN)/embertier demo

test: .venv/has-test
	$(PYTEST) -m "not slow"

test-slow: .venv/has-test
	$(PYTEST) -m slow

test-all: .venv/has-test
	$(PYTEST)

test-lowest: .venv/has-test .venv/lowest
	PYTHONPATH=$(CURDIR)/.venv/lowest $(PYTEST) -m "not slow" $(LOWEST_TESTS)

test-tritons: .venv/has-test $(TRITONS:%=.venv/triton-%)
	for version in $(TRITONS); do PYTHONPATH=$(CURDIR)/.venv/triton-$$version $(PYTEST) $(TRITON_TESTS) || exit; done

triton-check: .venv/has-test .venv/triton
	EMBERTIER_TEST_TRITON=$(CURDIR)/.venv/triton $(BIN)/pytest tests/compat/test_triton.py

lint: .venv/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --quiet

test-extras: .venv/has-test
	$(BIN)/python -m tests.extras

crashes: .venv/has-test
	$(BIN)/python -m tests.crashes

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(CASES)

large: .venv/has-bench
	$(BIN)/python -m benchmarks.large

soak: .venv/has-bench
	$(BIN)/python -m benchmarks.soak

# This installs nothing: it uses the PyTorch and Triton that the GPU machine has.
gpu-check: export PYTHONPATH := $(CURDIR)/src
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --report $(REPORT) $(PARTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: requirements/%.txt requirements/core.txt requirements/peers.txt requirements/services.txt pyproject.toml | $(BIN)/python
	$(PIP) -r $< -e .
	$(if $(filter-out demo docs,$*),$(PIP) --no-deps $(TORCHREC))
	touch $@

# These go in folders of their own, beside the pinned packages.
.venv/lowest: pyproject.toml requirements/lowest.py | $(BIN)/python
	rm -rf $@
	$(BIN)/python requirements/lowest.py | $(PIP) --no-warn-conflicts --target $@ -r /dev/stdin
	$(PIP) --no-deps --target $@ $(LOWEST_TOOLS)

.venv/triton: | $(BIN)/python
	$(PIP) --no-deps --target $@ nvidia-pytriton==0.7.0

.venv/triton-%: | $(BIN)/python
	$(PIP) --no-deps --no-compile --target $@ triton==$*
