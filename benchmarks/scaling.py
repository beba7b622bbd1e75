"""Harder cases that include the first step: start-up, and growth with the model."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.measurement import Measurement
from benchmarks.text import duration
from benchmarks.workloads import WORKLOADS

PROGRAM = """
import ast, time
start = time.perf_counter()
import numpy as np
import optimcore as oc
imported = time.perf_counter()
shapes = ast.literal_eval(input())
params, grads = ([np.full(shape, 0.5, np.float32) for shape in shapes] for _ in range(2))
made = time.perf_counter()
optimizer = oc.AdamW(params, fused=True)
optimizer.step(grads)
first = time.perf_counter()
later = []
for _ in range(7):
    before = time.perf_counter()
    optimizer.step(grads)
    later.append(time.perf_counter() - before)
print(imported - start, first - made, sorted(later)[3])
"""


def in_new_processes(shapes, effort):
    """Return the median seconds of the imports, of construction with a first step, and of a step.

    No kernel is cached between processes. Python's bytecode is, as it is in an installed package.
    """
    with tempfile.TemporaryDirectory() as bytecode:
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROGRAM]
        runs = [
            subprocess.check_output(command, input=repr(given), env=environment, text=True).split()
            for given in [[(1,)]] + [shapes] * (effort.rounds // 2 + 2)
        ]
    return [statistics.median(map(float, column)) for column in zip(*runs[1:], strict=True)]


def start_up(effort):
    for name in ("gpt-11m", "many"):
        imports, first, _ = in_new_processes(WORKLOADS[name].shapes, effort)
        detail = f"imports {duration(imports)}, the rest {duration(first)}"
        case = f"Import, construction and first step, {name}"
        yield Measurement(case, detail, imports + first, " s", at_most=0.6)
    few, many = (in_new_processes([(16, 16)] * count, effort)[1] for count in (50, 5000))
    case = "Construction and first step, 5,000 equal tensors against 50"
    detail = f"{duration(many)}; 50 tensors {duration(few)}"
    yield Measurement(case, detail, many / few, "x the time", at_most=3)


def growth(effort):
    pairs = {
        "tensors": ([(128, 128)] * 600, [(128, 128)] * 6000),
        "elements": ([(1000, 500)] * 20, [(1000, 5000)] * 20),
    }
    for what, models in pairs.items():
        small, large = (in_new_processes(shapes, effort)[1:] for shapes in models)
        for when, few, many in zip(("the first step", "a later step"), small, large, strict=True):
            detail = f"{duration(many)}; a tenth {duration(few)}"
            yield Measurement(
                f"Ten times the {what}, {when}", detail, many / few, "x the time", at_most=12
            )
