"""Run the CuPy suite on the stand-in for a GPU, which needs a process of its own."""

import os
import shutil
import sys

import pytest

from tests.processes import CHECKOUT, output_of

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"),
    reason="the stand-in for a GPU needs Linux and g++",
)


CATALOGUE = "tests/cupy_suite/test_catalogue.py"
PARTS = {"catalogue": [CATALOGUE], "rest": ["tests/cupy_suite", "--ignore", CATALOGUE]}


@pytest.mark.parametrize("part", PARTS)
def test_cupy_suite(part):
    environment = {**os.environ, "OPTIMCORE_TEST_GPU": "0"}
    command = [sys.executable, "-m", "pytest", "-q", *PARTS[part]]
    output = output_of(*command, cwd=CHECKOUT, env=environment)
    assert " passed" in output


def test_numpy_training_needs_no_gpu_and_leaves_cupy_alone():
    script = """
import sys, numpy as np, optimcore as oc
w = np.ones(3)
oc.SGD(w, lr=1.0, fused=True).step(np.ones(3))
assert "cupy" not in sys.modules
import cupy
oc.SGD(w, lr=1.0, fused=True).step(np.ones(3))
print(w.tolist())
"""
    assert output_of(sys.executable, "-c", script, cwd=CHECKOUT).strip() == "[-1.0, -1.0, -1.0]"
