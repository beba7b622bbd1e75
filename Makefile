# Each target sets up the virtual environment that it needs.
PYTHON ?= python3

# The tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# The GPU targets can instead use an interpreter that has what they need, and then install nothing:
#   make bench-gpu GPU_PYTHON=python3
GPU_PYTHON ?=
GPU_EXTRA ?= cuda13
GPU_SETUP = $(if $(GPU_PYTHON),,.venv-$(GPU_EXTRA)/.installed)
# PyPI's build of the pinned PyTorch needs CUDA 13, and 2.10 is its last for CUDA 12.
GPU_PYTORCH = $(if $(filter cuda12,$(GPU_EXTRA)),torch<2.11,$(shell grep '^torch=' tests/requirements.txt))
GPU_RUN = PYTHONPATH="$(CURDIR):$(CURDIR)/backends$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(or $(GPU_PYTHON),.venv-$(GPU_EXTRA)/bin/python)

# What `make check` runs. With the linters, it must fit in two minutes on two cores.
QUICK_TESTS = tests/optimizer \
	tests/checkpoints/test_contents.py tests/checkpoints/test_version_1.py \
	tests/compat/test_keras_numbers.py tests/compat/test_neunet.py \
	tests/engine/test_branches.py tests/engine/test_operations.py \
	tests/long_runs/test_accumulation.py tests/long_runs/test_copies.py \
	tests/losses/test_arguments.py \
	tests/rules/test_arguments.py tests/rules/test_fused.py tests/rules/test_lbfgs.py \
	tests/rules/test_parity.py::test_class_matches_pytorch tests/rules/test_table.py \
	tests/rules/test_wrappers.py \
	tests/test_docs.py tests/test_lr_scheduler.py tests/test_public_names.py \
	tests/user_rules/test_surroundings.py

.PHONY: demo check test test-gpu lint docs bench bench-gpu clean

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/digits.py

check: lint
	.venv/bin/python -m pytest -n 2 --dist worksteal $(QUICK_TESTS)

test: lint docs
	.venv/bin/python -m pytest -n 2 --dist worksteal

test-gpu: $(GPU_SETUP)
	OPTIMCORE_TEST_GPU=1 $(GPU_RUN) -m pytest tests/cupy_suite

lint: .venv/.installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# The site, in site/.
docs: .venv/.installed
	.venv/bin/mkdocs build --strict

# For example: make bench ARGS="--quick tiny mlp"
bench: .venv/.installed
	.venv/bin/python -m benchmarks $(ARGS)

bench-gpu: $(GPU_SETUP:.installed=.pytorch)
	$(GPU_RUN) -m benchmarks.gpu $(ARGS)

clean:
	rm -rf .venv .venv-demo .venv-cuda12 .venv-cuda13 build dist site benchmarks/results
	rm -f char_gpt.safetensors data_parallel.safetensors digits.png fit_model.png paths_and_schedules.png
	rm -f fine_tune.safetensors fine_tuned_model.safetensors

.venv/bin/python .venv-demo/bin/python .venv-$(GPU_EXTRA)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

# The demo has an environment of its own, so that it does not wait for PyTorch and JAX.
.venv-demo/.installed: pyproject.toml | .venv-demo/bin/python
	.venv-demo/bin/python -m pip install --quiet --editable ".[examples]"
	touch $@

# Most installed modules are never imported, and compiling them would be most of the time.
.venv/.installed: pyproject.toml tests/requirements.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[examples,fine-tune]" \
		-r tests/requirements.txt
	touch $@

# Only some of the tests' requirements: the rest would pin CuPy to the stand-in's CUDA version.
.venv-$(GPU_EXTRA)/.installed: pyproject.toml tests/requirements.txt | .venv-$(GPU_EXTRA)/bin/python
	grep -E '^(array-api-strict|hypothesis|ml_dtypes|pytest)[=>]' tests/requirements.txt \
		> $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --editable ".[$(GPU_EXTRA)]" -r $(@D)/requirements.txt
	touch $@

# Only the benchmark needs PyTorch.
.venv-$(GPU_EXTRA)/.pytorch: .venv-$(GPU_EXTRA)/.installed
	$(@D)/bin/python -m pip install --quiet --editable ".[$(GPU_EXTRA)]" "$(GPU_PYTORCH)"
	touch $@
