"""Run the tests in `on_ranks/` under mpiexec, and what needs no second rank here."""

import json
import os
import re
import sys
import tempfile

import numpy as np
import pytest

import optimcore as oc
from tests.processes import CHECKOUT, on_ranks, output_of

SUITE = "tests/distributed/on_ranks"


def run_suite(ranks, *arguments, **variables):
    # Without the plugins, a rank starts in a fraction of the time.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
    options = ["-x", "-q", "-p", "no:cacheprovider"]
    # Ranks that share a folder with older runs would race to clear those away.
    with tempfile.TemporaryDirectory() as environment["PYTEST_DEBUG_TEMPROOT"]:
        output = on_ranks(ranks, "-m", "pytest", *options, *arguments, env=environment)
    assert output.count(" passed") == ranks


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_ranks(ranks):
    run_suite(
        ranks, SUITE, "--ignore", f"{SUITE}/test_cupy.py", "--ignore", f"{SUITE}/test_hosts.py"
    )


def test_one_rank_is_enough():
    run_suite(1, f"{SUITE}/test_steps.py", "-k", "one_process")


@pytest.mark.parametrize("name", ["cupy", "hosts"])
def test_other_libraries(name):
    run_suite(2, f"{SUITE}/test_{name}.py", OPTIMCORE_TEST_GPU="0")


def test_the_example_trains_alike_on_any_number_of_ranks(tmp_path):
    def losses(ranks, *arguments):
        script = CHECKOUT / "examples/data_parallel.py"
        output = on_ranks(ranks, "-m", "mpi4py", script, *arguments, cwd=tmp_path, seconds=120)
        return [float(loss) for loss in re.findall(r"loss (\S+),", output)]

    alone = losses(1, "--epochs=3")
    spread = losses(2, "--epochs=2", "--shard") + losses(3, "--epochs=3", "--resume")
    assert spread == pytest.approx(alone, abs=2e-3)
    assert alone[-1] < alone[0] / 4


def test_the_benchmark_runs():
    output = on_ranks(2, "-m", "mpi4py", "-m", "benchmarks.ranks", "1", "mlp")
    figures = {figure["case"]: figure for figure in map(json.loads, output.splitlines())}
    assert figures["2 ranks, shard, mlp"]["at_least"] == 1
    assert figures["memory a rank, shard, mlp"]["detail"] == "of which state 0.9 MB"


def test_shard_needs_comm():
    with pytest.raises(ValueError, match="pass comm="):
        oc.SGD(np.ones(3), lr=0.1, shard=True)
    with pytest.raises(TypeError, match="shard must be True or False"):
        oc.SGD(np.ones(3), lr=0.1, shard=2)


def test_mpi4py_is_needed_only_for_comm():
    script = """
import sys, numpy as np, optimcore as oc
sys.modules["mpi4py"] = None
optimizer = oc.SGD(np.ones(3), lr=1.0, comm=None)
optimizer.step(np.ones(3))
try:
    oc.SGD(np.ones(3), lr=1.0, comm="world")
except TypeError as error:
    print(error)
"""
    assert "install the extra `mpi`" in output_of(sys.executable, "-c", script, cwd=CHECKOUT)
