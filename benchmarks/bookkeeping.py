"""How the work around a step grows with the number of groups and of tensors."""

import gc
import statistics
import tempfile
from pathlib import Path

import numpy as np

import optimcore as oc
from benchmarks.measurement import Measurement
from benchmarks.text import duration
from benchmarks.timing import wall_clock


def with_groups(count, path):
    groups = [{"params": [np.ones(4, np.float32)]} for _ in range(count)]
    opt = oc.AdamW(groups)
    scheduler = oc.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=1000)
    scheduler.step(0)  # It is timed without the optimizer, which would otherwise warn.
    oc.save(path, opt)

    def set_decays():
        for group in opt.param_groups:
            group["weight_decay"] *= 0.5

    return {
        "construct": lambda: oc.AdamW(groups),
        "a OneCycleLR step": scheduler.step,
        "set each group's decay": set_decays,
        "load": lambda: oc.load(path, opt),
    }


def with_tensors(count, path):
    params = {f"w{i}": np.ones(4, np.float32) for i in range(count)}
    opt = oc.AdamW(params)
    opt.step(oc.tree.ones_like(params))  # Until then it holds no state.
    return {
        "read every opt.state[name]": lambda: [opt.state[name] for name in params],
        "save": lambda: oc.save(path, opt),
        "load": lambda: oc.load(path, opt),
    }


def seconds(action):
    gc.collect()  # Garbage that the larger model left would otherwise count against the smaller.
    return wall_clock(action)


def growth(effort):
    sizes = [("groups", with_groups, 50, 800, 24), ("tensors", with_tensors, 500, 5000, 14)]
    for what, prepare, few, many, limit in sizes:
        with tempfile.TemporaryDirectory() as folder:
            small, large = (prepare(count, Path(folder, str(count))) for count in (few, many))
            for name in small:
                rounds = [
                    (seconds(small[name]), seconds(large[name])) for _ in range(effort.rounds)
                ]
                short, long = map(statistics.median, zip(*rounds, strict=True))
                case = f"{many:,} {what} against {few}: {name}"
                detail = f"{duration(long)}; {duration(short)}"
                yield Measurement(case, detail, long / short, "x the time", at_most=limit)
