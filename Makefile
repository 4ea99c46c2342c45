PYTHON ?= python3
# The release that the tests and the published figures use. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# torchvision's wheels need PyPI's own build of torch, so the frameworks get their own environment.
FRAMEWORKS_TORCH ?= torch==2.14.1
FRAMEWORKS_VENV ?= .venv-integration

# The peers of streaming.py, each in an environment of its own, and of media.py. Only `make bench` needs them.
PEER_litdata := litdata==0.2.78
PEER_mosaic := mosaicml-streaming==0.13.0
PEER_torchcodec := torchcodec==1.0.0
PEERS := .venv-litdata/.installed .venv-mosaic/.installed

# The S3 server of the tests and benchmarks. Without micromamba, the tests that need it are skipped.
SEAWEEDFS := $(if $(shell command -v micromamba),.venv-seaweedfs/bin/weed)

# The tests start hundreds of interpreters, and each would otherwise compile zmqloader again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-integration test-versions test-windows lint bench gpu-report

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# More processes than cores, as many tests wait for a timeout.
test: $(INSTALLED) $(SEAWEEDFS)
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal

# The parts that start few processes or none: scheduling, encoding, stores, packing and the decoders.
test-quick: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 tests/schedule tests/wire tests/store tests/pack \
		tests/vision tests/media --ignore tests/pack/test_pack.py

test-integration: $(FRAMEWORKS_VENV)/.installed
	$(FRAMEWORKS_VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal tests/integration

# These two install the Pythons that they need from conda-forge, with micromamba.
test-versions: $(SEAWEEDFS)
	PYTHON='$(PYTHON)' .ci/test-versions

test-windows: $(INSTALLED)
	TORCH='$(TORCH)' LINUX_PYTHON='$(abspath $(BIN))/python' .ci/test-windows

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# make bench PHOTOS=folder writes docs/performance.md, from a folder of JPEG files.
# benchmarks/images.py lists the system packages that its peers need.
bench: $(INSTALLED) $(SEAWEEDFS) $(FRAMEWORKS_VENV)/.installed $(PEERS)
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(FRAMEWORKS_VENV)/bin/python -m pip install --quiet '$(PEER_torchcodec)'
	$(BIN)/python benchmarks/report.py --photos '$(PHOTOS)' --frameworks-python $(FRAMEWORKS_VENV)/bin/python

# make gpu-report tests the GPU code and writes docs/performance-gpu.md, within 8 minutes. It uses the
# Python that is already set up for the GPU, installs nothing, and says what is missing.
# PHOTOS=folder names JPEG files to train on. GPU_OPTIONS=--quick rehearses on the CPU.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py --photos '$(PHOTOS)' $(GPU_OPTIONS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

$(FRAMEWORKS_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(FRAMEWORKS_VENV)
	$(FRAMEWORKS_VENV)/bin/python -m pip install --quiet --no-compile '$(FRAMEWORKS_TORCH)' --editable '.[dev,integration]'
	touch $@

$(PEERS): .venv-%/.installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile '$(FRAMEWORKS_TORCH)' '$(PEER_$*)'
	touch $@

# In 4.09, several conditional puts that race can all succeed.
.venv-seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix '$(CURDIR)/.venv-seaweedfs' --channel conda-forge 'seaweedfs>=4.18'
