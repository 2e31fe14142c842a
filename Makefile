# Every target sets up what it needs in a virtual environment. Only the runtime tests may need root, for apt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNTIMES := horovod horovod-mpi byteps mpi xla mxnet jax timm clang
# A GPU machine brings its own torch: `make test-gpu GPU_PYTHON=...` names the Python that has it.
GPU_PYTHON ?= python3

.PHONY: demo test lint test-runtimes $(RUNTIMES:%=test-%) test-install test-scale test-cuda-emulated test-gpu
.PHONY: test-compile test-full bench bench-docs bench-networks soak sanitize clean
.NOTPARALLEL:
# Or each of the tests' hundreds of processes would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

demo: $(VENV)/has-demo
	$(BIN)/syncbn demo

test: lint
	$(BIN)/pytest -m 'not compiles'

test-compile: $(VENV)/has-all
	$(BIN)/pytest -m compiles

test-full:
	PYTEST_ADDOPTS=--full RANDOM_COMPILED_NETWORKS=10 .ci/run

lint: $(VENV)/has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-runtimes: $(RUNTIMES:%=test-%)

$(RUNTIMES:%=test-%): test-%:
	tests/runtimes/$*/run

test-install: $(VENV)/has-all
	$(BIN)/pytest tests/install

test-scale: $(VENV)/has-all
	$(BIN)/pytest --driver tests.scale.driver tests/contract tests/scale

test-cuda-emulated: $(VENV)/has-all
	tests/cuda_emulated/run $(BIN)/python

test-gpu:
	tests/gpu/run $(GPU_PYTHON)

bench: $(VENV)/has-all
	$(BIN)/python -m benchmarks.cpu $(ARGS)

bench-docs: $(VENV)/has-all
	$(BIN)/python -m benchmarks.cpu --output docs/performance.json $(ARGS)
	$(BIN)/python -m benchmarks.publish

# In the environment of test-timm, which has the other networks' libraries.
bench-networks:
	python=$$(tests/runtimes/install timm)/bin/python && $$python -m pip install --quiet ultralytics-opencv-headless==8.4.190 && \
	  HF_HUB_OFFLINE=1 $$python -m benchmarks.networks $(ARGS)

soak: $(VENV)/has-all
	$(BIN)/python -m tests.node.soak
	MAILBOX_EXCHANGES=100000 tests/cuda_emulated/run $(BIN)/python -k test_many_exchanges_with_random_lags

sanitize: $(VENV)/has-all
	tests/native/sanitize $(BIN)/python

clean:
	rm -rf $(VENV) build dist *.egg-info adapters/syncbn_adapters/_native/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

EXTRAS_demo := demo
EXTRAS_all := demo,bench,test,test-cuda,lint

# The editable install compiles the extension, so it is redone when the C or the core changes.
# Importing torch once writes the bytecode of the small part that is used.
NATIVE := adapters/syncbn_adapters/_native
$(VENV)/has-%: pyproject.toml setup.py $(wildcard $(NATIVE)/*.[ch] $(NATIVE)/*/*.[ch] syncbn_core/*.py) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable '.[$(EXTRAS_$*)]'
	$(BIN)/python -c 'import torch._inductor.compile_fx'
	touch $@
