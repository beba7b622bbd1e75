"""A small run that can be made twice, and the comparison of two runs bit for bit."""

import contextlib

import numpy as np
import pytest

import optimcore as oc
from optimcore.arrays.memory import to_numpy
from tests.rules import problem

ALL_OPTIONS = {
    "update_every": 2,
    "loss_scale": "dynamic",
    "average_decay": 0.9,
    "clip_norm": 1.5,
    "clip_value": 1.0,
}
BAD_CALL = 3


def model(seed=0, dtype="float32", convert=np.asarray, shapes=None):
    arrays = problem.random_tree(seed, dtype, shapes=shapes)
    return {name: oc.Param(convert(array)) for name, array in arrays.items()}


def train(optimizer, params, calls, convert=np.asarray):
    """With a dynamic loss scale, one call overflows."""
    shapes = {name: tuple(params[name].data.shape) for name in sorted(params)}
    dtype = "complex64" if any("complex" in str(p.data.dtype) for p in params.values()) else "f4"
    for call in calls:
        size = np.inf if call == BAD_CALL and optimizer.loss_scale > 1 else optimizer.loss_scale
        with np.errstate(invalid="ignore"):
            grads = problem.random_tree(call + 1, dtype, size, shapes)
        for name, grad in grads.items():
            params[name].grad = convert(grad)
        optimizer.step()
    return optimizer


def bits(tree):
    def of(leaf):
        if not hasattr(leaf, "dtype"):
            return repr(leaf)
        array = to_numpy(leaf)
        return f"{array.dtype.name}{array.shape} {array.tobytes().hex()}"

    return oc.tree.map(of, tree)


def everything(optimizer, params):
    return bits([{name: p.data for name, p in params.items()}, optimizer.state_dict()])


@contextlib.contextmanager
def refused(optimizer, params, message):
    before = everything(optimizer, params)
    with pytest.raises(ValueError, match=message):
        yield
    assert everything(optimizer, params) == before
