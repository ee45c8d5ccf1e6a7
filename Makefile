# Each target sets up .venv itself: CUDA vLLM where there is an NVIDIA GPU, the CPU build otherwise.
PYTHON ?= python3
BUILD ?= $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo cuda || echo cpu)
BIN := .venv/bin
READY := .venv/.ready-$(BUILD)
UV ?= $(BIN)/uv
# Without cached bytecode, every process that a test starts would compile torch and vLLM again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-newest test-newest-engine lint install pins

demo: $(READY)
	$(BIN)/accelerate launch --config_file accelerate_configs/$(if $(filter cuda,$(BUILD)),single_gpu,cpu).yaml \
		-m recipes.train --config recipes/quickstart.yaml

# The tests of a file share engines, so files are what is dealt out. On a GPU, an engine needs the card to itself.
test: $(READY)
	$(BIN)/python -m pytest -q --numprocesses $(if $(filter cuda,$(BUILD)),0,2) --dist loadfile $(TESTS)

# For the edit loop: the files that start no engine and no other process.
FAST := planner resident_scheduler resident_loop resident_weights scoring scorer trl_helpers trl_trainers constraints_language data recipes
FILES = $(wildcard $(foreach name,$(1),tests/test_$(name).py tests/*/test_$(name).py))
test-fast: $(READY)
	$(BIN)/python -m pytest -q --exitfirst --failed-first $(call FILES,$(FAST))

# What the README's `pip install` gives today. Without a GPU that vLLM cannot start, so these are the files that lean on
# other libraries' insides and can do without an engine.
NEWEST := update update_images update_recognition recognition rounding trl_helpers trl_trainers scoring scorer \
	token_loss same_loss same_draws resident_loop resident_weights resident_backend customised rloo distillation families episodes planner \
	released resuming streams data recipes_split recipes_stages
test-newest: $(READY)
	$(UV) venv --quiet --clear --python $(BIN)/python .newest/readme
	$(UV) pip install --quiet --compile-bytecode --python .newest/readme/bin/python -e ".[cuda,math,agents]" --group dev
	CUDA_VISIBLE_DEVICES= .newest/readme/bin/python -m pytest -q --numprocesses 2 --dist loadfile \
		$(call FILES,$(NEWEST))

# The engine's tests again, on the newest CPU build of vLLM. It packs Qwen3.5's convolution, as no GPU build does.
test-newest-engine: .newest/.venv/.ready-newest
	CUDA_VISIBLE_DEVICES= .newest/.venv/bin/python -m pytest -q tests/rollout/test_sampler.py tests/rollout/test_sync.py tests/rollout/test_open_batch.py \
		tests/rollout/test_resident_backend.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(READY)

# The pins are complete, and two builds of vLLM cannot share an environment.
$(READY): requirements/$(BUILD).txt pyproject.toml
.newest/.venv/.ready-newest: requirements/newest.txt pyproject.toml
$(READY) .newest/.venv/.ready-newest:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Volley needs Python 3.11 or later.")'
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --no-deps -r $< -e .
	touch $@

COMPILE = $(UV) pip compile --quiet pyproject.toml --extra math --extra agents --group dev --no-header --no-annotate \
	--python-version 3.11 --python-platform x86_64-manylinux_2_35

pins: $(READY)
	for build in cpu cuda; do \
		$(COMPILE) --extra $$build --override requirements/overrides.txt \
			--constraint requirements/constraints.txt -o requirements/$$build.txt; \
	done
	$(COMPILE) --extra cpu --override requirements/newest-overrides.txt -o requirements/newest.txt
