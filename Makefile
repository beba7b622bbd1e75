# Each target sets up the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test lint bench clean

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/digits.py

test: lint
	.venv/bin/python -m pytest -n 2

lint: .venv/.installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# For example: make bench ARGS="--quick tiny mlp"
bench: .venv/.installed
	.venv/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-demo build dist digits.png benchmarks/results

.venv/bin/python .venv-demo/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

# The demo has an environment of its own, so that it does not wait for PyTorch and JAX.
.venv-demo/.installed: pyproject.toml | .venv-demo/bin/python
	.venv-demo/bin/python -m pip install --quiet --editable ".[examples]"
	touch $@

.venv/.installed: pyproject.toml tests/requirements.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable ".[examples]" -r tests/requirements.txt
	touch $@
