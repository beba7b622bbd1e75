"""A checkpoint moves between NumPy and CuPy, and resumes on CuPy bit for bit."""

import numpy as np
import pytest

import optimcore as oc
from tests.checkpoints.helpers import ALL_OPTIONS, everything, model, train
from tests.cupy_suite.device import counted, cp
from tests.rules import problem


def run(seed, convert, dtype="float32"):
    params = model(seed, dtype, convert)
    return oc.AdamW(params, 0.1, fused=True, **ALL_OPTIONS), params


def test_from_numpy_to_cupy_and_back(tmp_path):
    path = tmp_path / "run.safetensors"
    host, device, back = run(0, np.asarray), run(1, cp.asarray), run(2, np.asarray)
    oc.save(path, train(*host, range(5)))
    oc.load(path, device[0])
    assert everything(*device) == everything(*host)
    assert isinstance(device[0].state["weight"]["exp_avg"], cp.ndarray)
    oc.save(path, train(*device, range(5, 9), cp.asarray), cp.asarray([1, 2]))
    assert oc.load(path, back[0]).tolist() == [1, 2]
    assert everything(*back) == everything(*device)
    train(*host, range(5, 9))
    problem.assert_close(back[1]["weight"].data, host[1]["weight"].data, "float32")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_resuming_on_the_device(dtype, tmp_path):
    path = tmp_path / "run.safetensors"
    straight, resumed = run(0, cp.asarray, dtype), run(1, cp.asarray, dtype)
    train(*straight, range(5), cp.asarray)
    with counted() as counts:
        oc.save(path, straight[0])
        oc.load(path, resumed[0])
    assert counts.largest_allocation <= 4 * straight[1]["weight"].data.size
    train(*straight, range(5, 8), cp.asarray)
    train(*resumed, range(5, 8), cp.asarray)
    assert everything(*resumed) == everything(*straight)
