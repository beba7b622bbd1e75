"""The CuPy suite runs on the stand-in for a GPU, or on a real one with `OPTIMCORE_TEST_GPU=1`."""

import pytest

from tests import cuda_on_cpu
from tests.cupy_suite.device import IS_REAL


@pytest.fixture(autouse=True)
def our_kernels_compile_for_a_gpu(request):
    """g++ accepts much that NVRTC does not."""
    # The front end refuses a source, and the costly optimizer need only see whole programs.
    optimize = request.path.name == "test_programs.py"
    start = len(cuda_on_cpu.sources)
    yield
    for source, options in [] if IS_REAL else cuda_on_cpu.sources[start:]:
        if "typedef long long Word" in source:
            assert ".entry" in cuda_on_cpu.compile_for_gpu(source, options, optimize=optimize)
