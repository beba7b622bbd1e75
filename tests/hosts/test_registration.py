"""`register_parameter_type`."""

import pickle

import numpy as np
import pytest

import optimcore as oc
from optimcore.params import frameworks
from tests.hosts.stand_ins import NeedleTensor


class Weight:
    def __init__(self, value, slope=None):
        self.value, self.slope = value, slope


class Bias(Weight):
    pass


def register(**changes):
    functions = {
        "read": lambda p: (p.value, p.slope),
        "write": lambda p, array: setattr(p, "value", array),
        "clear": lambda p: setattr(p, "slope", None),
    }
    oc.register_parameter_type(Weight, **functions | changes)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(frameworks, "_registered", {})


@pytest.mark.parametrize("has_grad", [False, True])
def test_endless_wrapping_is_pointed_to_the_hook(has_grad):
    tensor = NeedleTensor(np.ones(2))
    if has_grad:
        tensor.grad = NeedleTensor(np.ones(2))
    with pytest.raises(TypeError, match=r"parameter 'w'.*register_parameter_type"):
        oc.Adam({"w": tensor})


@pytest.mark.parametrize("fused", [True, False])
def test_writable_arrays_change_in_place_and_others_are_written(fused):
    register()
    writable, frozen = np.ones(2), np.ones(2)
    frozen.flags.writeable = False
    w, b, other = (
        Weight(writable, np.ones(2)),
        Bias(frozen, np.ones(2)),
        oc.Param([1.0], np.ones(1)),
    )
    optimizer = oc.SGD([w, b, other], lr=0.5, fused=fused)
    optimizer.step()
    optimizer.zero_grad()
    assert w.value is writable
    assert [*writable, *b.value, *other.data, *frozen] == [0.5] * 5 + [1, 1]
    assert w.slope is b.slope is other.grad is None


def test_load_writes_data_that_is_none(tmp_path):
    register()
    oc.save(tmp_path / "run", oc.Adam([Weight(np.arange(3.0))]))
    w = Weight(None)
    oc.load(tmp_path / "run", oc.Adam([w]))
    assert w.value.tolist() == [0, 1, 2]


def test_lambdas_do_not_stop_pickling():
    register()
    w = Weight(np.ones(1), np.ones(1))
    copied, optimizer = pickle.loads(pickle.dumps((w, oc.SGD([w], lr=0.5))))
    optimizer.step()
    assert (w.value[0], copied.value[0]) == (1, 0.5)


def test_a_reader_must_return_a_pair():
    register(read=lambda p: p.value)
    with pytest.raises(TypeError, match=r"\(data, gradient\)"):
        oc.SGD([Weight(np.ones((2, 3)))])


def test_zero_grad_does_not_pretend_to_clear():
    register(clear=None)
    with pytest.raises(TypeError, match="pass clear"):
        oc.SGD([Weight(np.ones(2), np.ones(2))]).zero_grad()


def test_clipping_does_not_pretend_to_replace_a_shared_gradient():
    register()
    shared = np.ones(2)
    with pytest.raises(TypeError, match="option clip_norm"):
        oc.clip_grad_value_([Weight(np.ones(2), shared), Weight(np.ones(2), shared)], 0.5)
    assert shared.tolist() == [1, 1]


@pytest.mark.parametrize(
    "arguments", [(Weight(None), len, len), (Weight, "value", len), (Weight, len, len, 0)]
)
def test_bad_arguments(arguments):
    with pytest.raises(TypeError, match="must be"):
        oc.register_parameter_type(*arguments)
