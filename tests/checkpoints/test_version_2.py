"""A file of format 2 goes on loading. To write it anew, run this module."""

from pathlib import Path

import numpy as np
import pytest

import optimcore as oc
from optimcore import lr_scheduler

FILE = Path(__file__).with_name("version_2.safetensors")


def start(maximize=False, length=6):
    params, buffers = {"w": np.ones(2)}, {"mean": np.zeros(2)}
    optimizer = oc.Adam(params, 0.1, maximize=maximize, average_decay=0.9, buffers=buffers)
    return params, buffers, lr_scheduler.CosineAnnealingLR(optimizer, length)


def train(params, buffers, scheduler):
    for _ in range(2):
        scheduler.optimizer.step({"w": params["w"] * [1, -2]})
        buffers["mean"] += params["w"]
        scheduler.step()
    with scheduler.optimizer.averaged():
        average = params["w"].copy()
    return [params["w"], buffers["mean"], average]


def paused():
    run = start(maximize=True)
    run[2].optimizer.clip_value = 1.5
    train(*run)
    return run


def test_the_run_continues():
    resumed = start()
    oc.load(FILE, resumed[2].optimizer)
    np.testing.assert_allclose(train(*resumed), train(*paused()), rtol=1e-12)


def test_its_scheduler_is_compared():
    scheduler = start(length=7)[2]
    with pytest.raises(ValueError, match=r"T_max=6\.0"):
        oc.load(FILE, scheduler.optimizer)


if __name__ == "__main__":
    scheduler = paused()[2]
    oc.save(FILE, scheduler.optimizer)
