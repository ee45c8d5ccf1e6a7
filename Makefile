# Each target sets up .venv itself: CUDA vLLM where there is an NVIDIA GPU, the CPU build otherwise.
PYTHON ?= python3
BUILD ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo cuda || echo cpu)
BIN := .venv/bin
READY := .venv/.ready-$(BUILD)

.PHONY: demo test lint install pins

demo: $(READY)
	$(BIN)/accelerate launch --config_file accelerate_configs/$(if $(filter cuda,$(BUILD)),single_gpu,cpu).yaml \
		-m recipes.train --config recipes/quickstart.yaml

test: $(READY)
	$(BIN)/python -m pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(READY)

# The pins are complete, and the two builds of vLLM cannot share an environment.
$(READY): requirements/$(BUILD).txt pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Volley needs Python 3.11 or later.")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --no-deps -r $< -e .
	touch $@

pins: $(READY)
	for build in cpu cuda; do \
		$(BIN)/uv pip compile --quiet pyproject.toml --extra $$build --group dev --no-header --no-annotate \
			--override requirements/overrides.txt --constraint requirements/constraints.txt \
			--python-version 3.11 --python-platform x86_64-manylinux_2_35 -o requirements/$$build.txt; \
	done
