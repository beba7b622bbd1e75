name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # The oldest that optimcore supports, and the newest that JAX 0.10 has wheels for.
        python: ["3.10", "3.14"]
    env:
      # Set this repository variable to the index of PyTorch's CPU builds. Without it pip takes
      # the default build, which also runs on a CPU but brings gigabytes of CUDA libraries.
      PIP_EXTRA_INDEX_URL: ${{ vars.PYTORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
      - run: make demo
