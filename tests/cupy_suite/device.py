"""CuPy, on a real GPU or on the stand-in, and the counting of what it is asked to do."""

import contextlib
import os
from types import SimpleNamespace

import pytest

from tests import cuda_on_cpu

IS_REAL = os.environ.get("OPTIMCORE_TEST_GPU") == "1"

if IS_REAL:
    import cupy as cp

    try:
        cp.zeros(1).get()
    except Exception as error:
        pytest.exit(f"CuPy found no usable GPU: {error}", returncode=1)
else:
    cp = cuda_on_cpu.install()


@contextlib.contextmanager
def counted():
    """Count within the block. A real driver shows only `largest_allocation`; the rest are 0."""
    names = [] if IS_REAL else ["launches", "to_host", "to_device", "syncs"]
    before = {name: cuda_on_cpu.counter(name).value for name in names}
    compiled = len(cuda_on_cpu.sources)
    counts = SimpleNamespace(launches=0, to_host=0, to_device=0, syncs=0, largest_allocation=0)

    def allocate(size):
        counts.largest_allocation = max(counts.largest_allocation, size)
        return cp.get_default_memory_pool().malloc(size)

    with cp.cuda.using_allocator(allocate):
        yield counts
    vars(counts).update({name: cuda_on_cpu.counter(name).value - before[name] for name in names})
    counts.compilations = len(cuda_on_cpu.sources) - compiled
