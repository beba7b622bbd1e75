"""The NumPy back end reads CPython's and NumPy's structs, so it checks their offsets on loading."""

import sys

import numpy as np
import pytest

import optimcore as oc
from optimcore.fusion.registry import backend_for
from optimcore_numpy import binder


def test_steps_are_eager_where_an_offset_is_wrong(monkeypatch):
    monkeypatch.setattr(binder, "_FLAGS", binder._NDIM)
    monkeypatch.delitem(sys.modules, "optimcore_numpy")
    backend_for.cache_clear()
    weight, reason = np.zeros(2), "does not lay out its objects as the kernels expect"
    optimizer = oc.SGD(weight, lr=0.5)
    optimizer.step(np.ones(2))
    assert reason in optimizer.explain()
    with pytest.raises(ValueError, match=reason):
        oc.SGD(weight, lr=0.5, fused=True).step(np.ones(2))
    assert weight.tolist() == [-0.5, -0.5]
