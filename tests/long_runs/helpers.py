"""What the tests of long runs share."""

import numpy as np
from ml_dtypes import bfloat16

HALVES = [np.float16, bfloat16]

ALL_OPTIONS = {
    "loss_scale": "dynamic",
    "update_every": 2,
    "skip_nonfinite": True,
    "clip_value": 2.0,
    "clip_norm": 5.0,
    "average_decay": 0.75,
}


def average_of(optimizer, arrays):
    with optimizer.averaged():
        return [array.copy() for array in arrays]


def draws(count, shape=(19,), dtype=np.float32):
    return list(np.random.default_rng(0).standard_normal((count, *shape)).astype(dtype))
