"""What a class does once for each kind of tensor, and what it still does for each tensor."""

import gc
import itertools

import numpy as np
import pytest

import optimcore as oc
from optimcore.transforms import adam

CLASSES = [oc.AdamW, oc.Adafactor, oc.Adagrad, oc.ASGD, oc.Rprop, oc.Muon, oc.MuonAdamW, oc.NAdam]


@pytest.mark.parametrize("kind", CLASSES)
def test_tensors_of_one_kind_have_states_of_their_own(kind):
    random = np.random.default_rng(0)
    forms = [((4, 3), "f4"), ((4, 3), "f4"), ((3, 4), "f4"), ((4, 3), "f8"), ((4, 3), "f2")] * 2
    params, grads = ([random.normal(size=s).astype(d) for s, d in forms] for _ in range(2))
    copies = [x.copy() for x in params]
    together = kind(params, fused=False, average_decay=0.5)
    alone = [kind([x], fused=False, average_decay=0.5) for x in copies]
    for _ in range(2):
        together.step(grads)
        for optimizer, grad in zip(alone, grads, strict=True):
            optimizer.step([grad])
    for position, optimizer in enumerate(alone):
        np.testing.assert_array_equal(params[position], copies[position], strict=True)
        np.testing.assert_equal(dict(together.state[position]), dict(optimizer.state[0]))


def test_first_arrays_are_writable_and_apart():
    params = [np.ones((2, 2)) for _ in range(3)]
    optimizer = oc.AdamW(params, fused=False)
    optimizer.step(params)
    optimizer.reset()
    arrays = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    assert all(x.flags.writeable and x.flags.c_contiguous for x in arrays)
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations(arrays, 2)))


def test_a_class_runs_init_as_often_for_many_equal_tensors_as_for_one(monkeypatch):
    def calls_for(count):
        calls.clear()
        params = [np.ones(3) for _ in range(count)]
        oc.AdamW(params, fused=False).step(params)
        return len(calls)

    calls, original = [], adam.numerics.init_magnitude
    monkeypatch.setattr(adam.numerics, "init_magnitude", lambda x: calls.append(x) or original(x))
    assert calls_for(30) == calls_for(1) > 0


def test_a_users_init_sees_each_tensor_even_under_the_rule_of_a_class():
    def counting_from_the_weight(tx):
        rule = oc.GradientTransformation(lambda x: {"first": float(x[0])}, lambda g, s, p: (g, s))
        return oc.per_leaf(rule)

    class Wrapped(oc.SGD):
        wrap = staticmethod(counting_from_the_weight)

    optimizer = Wrapped([np.full(2, 1.0), np.full(2, 2.0)], fused=False)
    assert [state["first"] for state in optimizer.state.values()] == [1, 2]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        oc.AdamW([np.ones(2)], fused=False).step([np.ones(2)])
        with pytest.raises(ValueError, match="overlap"):
            oc.AdamW([np.ones(2)] * 2)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_muon_adamw_refuses_a_schedule_for_min_side():
    with pytest.raises(TypeError, match="min_side must be a whole number"):
        oc.MuonAdamW([np.ones((2, 2))], min_side=lambda step: 2)
    optimizer = oc.MuonAdamW([np.ones((2, 2))])
    with pytest.raises(TypeError, match="min_side must be a whole number"):
        optimizer.param_groups[0]["min_side"] = lambda step: 2
