"""A user's subclass of `PerParameterOptimizer` can do what the built-in classes can."""

import pickle
from typing import ClassVar

import numpy as np
import pytest
import torch

import optimcore as oc


class HeavyBall(oc.PerParameterOptimizer):
    state_keys: ClassVar = {"trace": "momentum_buffer"}

    def __init__(self, params, lr=0.1, momentum=0.9, **options):
        super().__init__(locals())

    @staticmethod
    def rule(lr: float, momentum: float):
        return oc.chain(oc.trace(momentum), oc.scale(-lr))


def groups(make=lambda x: x):
    return [{"params": [make(np.arange(4.0))]}, {"params": [make(np.ones(3))], "momentum": 0.5}]


def weights(opt):
    return [group["params"][0] for group in opt.param_groups]


def step(opt):
    opt.step([[np.cos(w)] for w in weights(opt)])


@pytest.mark.parametrize("fused", [True, False])
def test_groups_schedules_and_state_are_pytorchs(fused):
    ours = HeavyBall(groups(), lr=lambda count: 0.1 * 0.5**count, fused=fused)
    theirs = torch.optim.SGD(groups(torch.tensor), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(theirs, 0.5)
    for _ in range(4):
        step(ours)
        for w in weights(theirs):
            w.grad = torch.cos(w)
        theirs.step()
        scheduler.step()
    for name, mine, peer in zip(ours.state, weights(ours), weights(theirs), strict=True):
        np.testing.assert_allclose(mine, peer.numpy(), rtol=1e-12)
        assert list(ours.state[name]) == ["momentum_buffer"]
        buffer = theirs.state[peer]["momentum_buffer"].numpy()
        np.testing.assert_allclose(ours.state[name]["momentum_buffer"], buffer, rtol=1e-12)


def test_a_checkpoint_and_a_pickle_resume(tmp_path):
    opt, loaded = HeavyBall(groups(), lr=0.3), HeavyBall(groups())
    step(opt)
    oc.save(tmp_path / "run", opt)
    oc.load(tmp_path / "run", loaded)
    unpickled = pickle.loads(pickle.dumps(opt))
    for each in (opt, loaded, unpickled):
        step(each)
    assert type(unpickled) is HeavyBall
    np.testing.assert_equal(weights(loaded), weights(opt))
    np.testing.assert_equal(weights(unpickled), weights(opt))


@pytest.mark.parametrize("parent", [HeavyBall, oc.Adam, oc.AdamW, oc.Adafactor, oc.Muon, oc.LBFGS])
def test_a_subclass_writes_the_checkpoints_of_its_parent(parent):
    child = type("Child", (parent,), {})
    assert child([np.ones((2, 2))]).state_dict()["rule"] == parent.__name__


def test_a_misspelt_argument_is_refused():
    class Misspelt(HeavyBall):
        def __init__(self, params, lr=0.1, momentun=0.5, **options):
            oc.PerParameterOptimizer.__init__(self, locals())

    with pytest.raises(TypeError, match="no argument 'momentun'; did you mean 'momentum'"):
        Misspelt([np.ones(2)])
    with pytest.raises(TypeError, match="no argument 'options'"):
        HeavyBall([np.ones(2)], options={})


def test_a_class_without_a_rule_is_refused():
    with pytest.raises(TypeError, match="needs a static method `rule`"):
        oc.PerParameterOptimizer([np.ones(2)])


@pytest.mark.parametrize("fused", [True, False])
def test_a_rule_may_take_the_whole_tree_and_the_loss(fused):
    class Polyak(oc.PerParameterOptimizer):
        takes_keywords = True
        wrap = staticmethod(oc.with_extra_args_support)

        def __init__(self, params, lr=1.0, **options):
            super().__init__(locals())

        @staticmethod
        def rule(lr: float):
            return oc.polyak_sgd(lr)

    params = [np.zeros(1), np.zeros(1)]
    Polyak(params, fused=fused).step([np.array([3.0]), np.array([4.0])], value=5.0)
    np.testing.assert_allclose(params, [[-0.6], [-0.8]])
