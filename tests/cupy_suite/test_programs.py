"""The example, the page on GPUs and the benchmark run, however slowly."""

import os
import runpy
import subprocess
import sys

import pytest

from benchmarks import gpu, timing
from benchmarks.workloads import WORKLOADS, Workload
from tests.cupy_suite.device import IS_REAL, cp
from tests.processes import CHECKOUT
from tests.test_docs import GPU_PAGE, run_page

EXAMPLE = CHECKOUT / "examples/cupy_training.py"
SMALL = Workload("small", WORKLOADS["tiny"].shapes, target_ratio=1, clip_norm=0.1)
CODED = Workload("coded", ((64, 65), (65,)), target_ratio=1)


def test_the_example_learns(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert "CUDA kernels" in output
    assert float(output.rpartition("final loss:")[2]) < 0.01


def test_the_page_on_gpus(tmp_path, monkeypatch):
    run_page(GPU_PAGE, tmp_path, monkeypatch)


@pytest.mark.parametrize(("name", "workload"), [("many", SMALL), ("gpt-124m-8-bit-state", CODED)])
def test_the_benchmark_prints_a_table(name, workload, monkeypatch, capsys):
    monkeypatch.setitem(WORKLOADS, gpu.CASES[name].workload, workload)
    if not IS_REAL:
        monkeypatch.setattr(gpu, "why_pytorch_cannot_run", lambda: "PyTorch has no CUDA here")
        monkeypatch.setattr(cp.cuda, "get_elapsed_time", lambda start, end: 2.0)
        monkeypatch.setattr(cp.cuda.runtime, "deviceSynchronize", lambda: None)
        monkeypatch.setattr(cp.cuda.runtime, "getDeviceProperties", lambda _: {"name": b"A card"})
    gpu.main([name, "--quick"])
    output = capsys.readouterr().out
    assert all(text in output for text in (f"| {name} ", "CUDA events", "wall clock", "CuPy loop"))
    if not IS_REAL:
        assert all(text in output for text in ("2.00 ms", "A card.", "no CUDA", "unknown"))


def test_the_ratio_is_to_the_fastest_peer():
    seconds = {
        "optimcore, unchecked": 1.0,
        "optimcore, default": 1.1,
        "CuPy loop": 9.0,
        "PyTorch": 1.2,
    }
    results = {name: {"wall clock": seconds} for name in ("gpt-124m", "gpt-124m-clipped")}
    verdicts = [row.replace("|", "").split()[-3:] for row in gpu.time_table(results).split("\n")]
    assert verdicts[2:] == [["1.20", "1", "yes"], ["1.20", "1.3", "no"]]


def test_a_contestant_that_does_not_clip_is_caught():
    contestants = gpu.make_contestants(cp, SMALL, with_pytorch=False)
    contestants[1].clip_norm = None
    with pytest.raises(ValueError, match="unchecked and CuPy loop differ"):
        timing.check_same_weights(contestants)


def test_coded_state_that_strays_is_caught():
    contestants = gpu.make_contestants(cp, CODED, with_pytorch=False, state_dtype="int8")
    for ours in contestants[::2]:
        ours.optimizer.lr *= 1.5
    with pytest.raises(ValueError, match="of the distance moved in tensor 0"):
        gpu.check_near_weights(contestants, CODED)


@pytest.mark.parametrize("program", [[EXAMPLE], ["-m", "benchmarks.gpu"]], ids=["example", "bench"])
def test_without_a_gpu_they_say_so(program):
    done = subprocess.run(
        [sys.executable, *program],
        cwd=CHECKOUT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "needs CuPy and an NVIDIA GPU" in done.stderr
    assert "Traceback" not in done.stderr
