"""`LBFGS` with its defaults beside PyTorch's: the time and the peak memory of a run.

Each run has a process of its own, because a process's peak memory never falls.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.measurement import Measurement
from benchmarks.text import duration

SIZE, STEPS = 200_000, 7
"""Five steps of 20 iterations fill the history, and the rest run with it full."""


def resident_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def run(library):
    """Minimize a quadratic whose condition is too poor for it to converge."""
    x, curvatures = np.ones(SIZE), np.geomspace(1e-4, 1, SIZE)

    def value_and_grad(x):
        grad = curvatures * x
        return float(np.einsum("i,i", grad, x)) / 2, grad  # `dot` would wake a second thread pool.

    if library == "torch":
        import torch

        def make(x):
            tensor = torch.from_numpy(x)
            optimizer = torch.optim.LBFGS([tensor])

            def closure():
                loss, grad = value_and_grad(x)
                tensor.grad = torch.from_numpy(grad)
                return loss

            return lambda: optimizer.step(closure)
    else:
        import optimcore as oc

        def make(x):
            optimizer = oc.LBFGS(x)
            return lambda: optimizer.step(value_and_grad)

    make(np.zeros(SIZE))()  # A step at the minimum imports all that the run needs.
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    step = make(x)
    for _ in range(STEPS):
        step()
    return time.perf_counter() - start, resident_bytes("VmHWM") - before, value_and_grad(x)[0]


def in_a_process(library):
    command = [sys.executable, "-m", "benchmarks.lbfgs", library]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def against_pytorch(effort):
    seconds, peak, loss = in_a_process("optimcore")
    their_seconds, their_peak, their_loss = in_a_process("torch")
    np.testing.assert_allclose(loss, their_loss, rtol=1e-3)
    case = f"LBFGS, {STEPS} steps on {SIZE:,} variables"
    detail = f"{duration(seconds)}; PyTorch {duration(their_seconds)}"
    yield Measurement(case, detail, their_seconds / seconds, "x faster", at_least=2)
    detail = f"{peak / 1e6:.0f} MB; PyTorch {their_peak / 1e6:.0f} MB"
    yield Measurement(f"{case}, peak", detail, peak / their_peak, "x the memory", at_most=1)


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1])))
