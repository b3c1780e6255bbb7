PYTHON ?= python3
BIN := .venv/bin
GRAPH_FUZZERS := tests/fuzz/test_fuzzed_graphs.py tests/fuzz/test_random_graphs.py
TILE_FUZZERS := tests/fuzz/test_fuzzed_chains.py tests/fuzz/test_fuzzed_layers.py tests/fuzz/test_fuzzed_sizes.py

.PHONY: demo test lint wheel-check fuzz fuzz-targets bench gpu-check arm-check

demo: .venv/base
	$(BIN)/opwright demo

test: .venv/opencl
	$(MAKE) -j 2 lint wheel-check
	$(BIN)/pytest -n 2

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q src bench

wheel-check: | $(BIN)/python
	$(BIN)/python tools/check_install.py

fuzz: .venv/opencl
	OPWRIGHT_TEST_SEEDS=0:20000 $(BIN)/pytest -q -n auto tests/fuzz/test_fuzzed_graphs.py
	OPWRIGHT_TEST_SEEDS=20000:26000 OPWRIGHT_TEST_CPU=avx2 $(BIN)/pytest -q -n auto tests/fuzz/test_fuzzed_graphs.py
	OPWRIGHT_TEST_SEEDS=26000:27000 OPWRIGHT_TEST_CPU=sse2 $(BIN)/pytest -q -n auto tests/fuzz/test_fuzzed_graphs.py
	OPWRIGHT_TEST_SEEDS=0:20000 $(BIN)/pytest -q -n auto tests/fuzz/test_fuzzed_programs.py
	OPWRIGHT_TEST_SEEDS=0:1000 $(BIN)/pytest -q -n auto tests/fuzz/test_random_graphs.py tests/fuzz/test_random_blueprints.py
	OPWRIGHT_TEST_SEEDS=0:1000 $(BIN)/pytest -q -n auto $(TILE_FUZZERS)
	OPWRIGHT_TEST_SEEDS=1000:2000 OPWRIGHT_TEST_TILES=1 $(BIN)/pytest -q -n auto $(GRAPH_FUZZERS)
	OPWRIGHT_TEST_SEEDS=0:700 $(BIN)/pytest -q -n auto tests/fuzz/test_fuzzed_readers.py
	$(BIN)/python tools/check_torch_ops.py
	$(MAKE) fuzz-targets

# PoCL's optimiser is on for the last seeds, as it is for users.
fuzz-targets: .venv/opencl
	OPWRIGHT_TEST_SEEDS=1000:1200 OPWRIGHT_TEST_TARGET=interpreter $(BIN)/pytest -q -n auto $(TILE_FUZZERS)
	OPWRIGHT_TEST_SEEDS=1200:1300 OPWRIGHT_TEST_TARGET=triton $(BIN)/pytest -q -n auto $(TILE_FUZZERS)
	OPWRIGHT_TEST_SEEDS=1300:1400 OPWRIGHT_TEST_TARGET=opencl $(BIN)/pytest -q -n auto $(TILE_FUZZERS)
	OPWRIGHT_TEST_SEEDS=0:500 OPWRIGHT_TEST_TARGET=triton $(BIN)/pytest -q -n auto $(GRAPH_FUZZERS)
	OPWRIGHT_TEST_SEEDS=500:1000 OPWRIGHT_TEST_TARGET=opencl $(BIN)/pytest -q -n auto $(GRAPH_FUZZERS)
	OPWRIGHT_TEST_SEEDS=1000:1050 OPWRIGHT_TEST_TARGET=opencl POCL_EXTRA_BUILD_FLAGS= \
		$(BIN)/pytest -q -n auto $(GRAPH_FUZZERS)

bench: .venv/bench
	$(BIN)/python -m bench $(or $(ARGS),--chart docs/speed.png)
	$(if $(ARGS),,$(BIN)/python -m bench.costs)
	$(if $(ARGS),,$(BIN)/python -m bench.lengths)
	$(if $(ARGS),,$(BIN)/python -m bench.half_precision)
	$(if $(ARGS),,$(BIN)/python -m bench.bfloat16_models)
	$(if $(ARGS),,$(BIN)/python -m bench.recurrent)
	$(if $(ARGS),,$(BIN)/python -m bench.candidates)
	$(if $(ARGS),,$(BIN)/python -m bench.first_calls)

gpu-check: .venv-gpu/ready
	.venv-gpu/bin/python -m bench.gpu_check $(ARGS)

# It sees the machine's own packages, so that a PyTorch that suits the driver is used as it is.
.venv-gpu/ready: pyproject.toml
	$(PYTHON) -m venv --system-site-packages .venv-gpu
	.venv-gpu/bin/pip install --quiet -e '.[gpu,plot]' pytest pytest-xdist scipy
	touch $@

# It needs micromamba, and Debian's qemu-user-static and libc6-arm64-cross.
arm-check: .venv-arm/ready
	PYTHONPATH=src:.venv-arm/wheels qemu-aarch64-static -L /usr/aarch64-linux-gnu \
		.venv-arm/python/bin/python3 tools/check_arm.py

.venv-arm/ready: pyproject.toml constraints.txt | $(BIN)/python
	rm -rf .venv-arm
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-arm/python --platform linux-aarch64 \
		--channel conda-forge python=3.11 libstdcxx
	$(BIN)/pip install --quiet -c constraints.txt --target .venv-arm/wheels --only-binary :all: \
		--python-version 3.11 $(patsubst %,--platform manylinux%_aarch64,2014 _2_27 _2_28) .
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/test .venv/bench: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@

# The PoCL that pip installs cannot compile for the newest CPUs. conda-forge's then takes its place.
.venv/opencl: .venv/test
	$(BIN)/python -c 'import opwright as ow; (ow.ones(2, device="opencl") * 2).tolist()' 2> /dev/null || { \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/pocl --channel conda-forge pocl-cpu=7.1 && \
		cp .venv/pocl/etc/OpenCL/vendors/pocl.icd .venv/lib/*/site-packages/pyopencl/.libs/; }
	touch $@
