PYTHON ?= python3
# The release that the tests and the published figures use. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# torchvision's wheels need PyPI's own build of torch, so the frameworks get their own environment.
FRAMEWORKS_TORCH ?= torch==2.14.1
FRAMEWORKS_VENV ?= .venv-integration

.PHONY: demo test test-integration lint bench bench-images

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# More processes than cores, as many tests wait for a timeout.
test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 3

test-integration: $(FRAMEWORKS_VENV)/.installed
	$(FRAMEWORKS_VENV)/bin/python -m pytest tests/integration

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/transport.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/encryption.py
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/packing.py
	$(BIN)/python benchmarks/shuffle.py
	$(BIN)/python benchmarks/gpu.py

# make bench-images PHOTOS=folder. benchmarks/images.py lists the system packages that its peers need.
bench-images: $(INSTALLED) $(FRAMEWORKS_VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/image_libraries.py --photos '$(PHOTOS)'
	$(FRAMEWORKS_VENV)/bin/python benchmarks/image_quality.py --photos '$(PHOTOS)'
	$(BIN)/python benchmarks/images.py --photos '$(PHOTOS)'

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

$(FRAMEWORKS_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(FRAMEWORKS_VENV)
	$(FRAMEWORKS_VENV)/bin/python -m pip install --quiet '$(FRAMEWORKS_TORCH)' --editable '.[dev,integration]'
	touch $@
