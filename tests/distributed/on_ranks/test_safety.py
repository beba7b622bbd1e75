"""A NaN, weights loaded late or a schedule that goes its own way on one rank stop every rank."""

import numpy as np
import pytest

import optimcore as oc
from tests.distributed.on_ranks import world
from tests.distributed.on_ranks.world import LAST, RANK, Pair, adam, gradients, parameters, refused

IS_ODD_ONE = RANK == LAST


def spoiled(grads, name):
    if IS_ODD_ONE:
        grads[name].flat[-1] = np.nan
    return grads


@pytest.mark.parametrize("name", ["weight", "gain"])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}], ids=str)
def test_a_nan_on_one_rank_is_named_on_all(spread, options, name):
    pair = Pair(adam, spread, **options)
    for step in range(2):
        with refused(pair.optimizer, pair.params, f"step {step}, the gradient of '{name}'"):
            pair.optimizer.step(spoiled(pair.gradients(), name))
        pair.step()
    pair.check()


def test_the_bad_window_is_dropped_on_all(spread):
    pair = Pair(adam, spread, update_every=2)
    pair.optimizer.step(spoiled(pair.gradients(), "bias"))
    with pytest.raises(ValueError, match=r"'bias'.*window"):
        pair.optimizer.step(pair.gradients())
    pair.step(times=4)
    pair.check()


@pytest.mark.parametrize("rule", [oc.AdamW, lambda p, **k: oc.Optimizer(p, oc.polyak_sgd(), **k)])
def test_a_bad_loss_on_one_rank(spread, rule):
    params = parameters()
    opt = rule(params, **spread)
    with refused(opt, params, "value, the loss"):
        opt.step(gradients(0), value=np.nan if IS_ODD_ONE else 1.0)
    skipping = rule(params, **spread, skip_nonfinite=True)
    skipping.step(gradients(0), value=np.nan if IS_ODD_ONE else 1.0)
    assert skipping.skipped


def test_weights_that_are_loaded_after_the_constructor(spread):
    w = np.zeros(5)
    opt = oc.Optimizer(w, oc.contrib.schedule_free_adamw(1e-3), **spread)
    w[:] = 5 * (RANK == 0)
    with pytest.raises(ValueError, match="the ranks differ: parameter '0'"):
        opt.step(np.zeros(5))
    w[:] = 5
    opt.step(np.zeros(5))
    assert w.tolist() == [5] * 5


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("fault", ["raises", "differs"])
@pytest.mark.parametrize("wrap", [lambda tx: tx, oc.per_leaf], ids=["whole", "per_leaf"])
@pytest.mark.filterwarnings("ignore:running eagerly")
def test_a_schedule_inside_a_ready_rule(spread, wrap, fault, bad_step):
    def schedule(count):
        if is_faulty and count == bad_step and fault == "raises":
            raise ValueError("no rate")
        return 0.2 if is_faulty and count == bad_step else 0.1

    is_faulty, params = False, parameters()
    opt = oc.Optimizer(params, wrap(oc.sgd(schedule)), **spread)
    is_faulty = IS_ODD_ONE
    for step in range(bad_step):
        opt.step(gradients(step))
    with refused(opt, params, "no rate" if fault == "raises" else "value of a schedule"):
        opt.step(gradients(0))
    is_faulty = False
    opt.step(gradients(0))
    world.assert_same_on_all_ranks(params)
