"""What goes wrong on one rank is raised on all. Nothing changes, and the run can go on."""

import numpy as np
import pytest

import optimcore as oc
from tests.distributed.on_ranks.world import LAST, RANK, Pair, adam, bits, parameters, refused

IS_ODD_ONE = RANK == LAST
BAD_GRADIENTS = {
    "shape": (lambda grads: grads | {"bias": np.ones(3)}, r"'bias' has shape \(3,\)"),
    "dtype": (lambda grads: grads | {"bias": np.ones(11, complex)}, "'bias' has dtype complex"),
    "type": (lambda grads: grads | {"bias": "x"}, "'bias' must be an array"),
    "structure": (lambda grads: {"bias": grads["bias"]}, "weight|empty"),
}


@pytest.mark.parametrize(
    ("changes", "options", "match"),
    [
        (
            {"bias": np.ones(12)},
            {},
            rf"'bias' is .* \(11,\) on rank 0 and .* \(12,\) on rank {LAST}",
        ),
        ({"bias": np.ones(11, np.float32)}, {}, "float32"),
        ({"more": np.ones(1)}, {}, "'more' is absent on rank 0"),
        ({"bias": np.ones(11, int)}, {}, "must be floating"),
        ({}, {"clip_norm": 1.0}, "clip_norm is None on rank 0 and 1.0"),
        ({}, {"update_every": 2}, "update_every is 1"),
        ({}, {"eps": 0.1}, "eps of group 0 is 1e-08"),
        ({}, {"amsgrad": True}, "amsgrad of group 0 is False"),
        ({}, {"eps": -1.0}, "eps must be"),
        ({}, {"epsilon": 1.0}, "did you mean 'eps'"),
    ],
)
def test_construction(spread, changes, options, match):
    params = parameters() | (changes if IS_ODD_ONE else {})
    before = bits(params)
    with pytest.raises((ValueError, TypeError), match=match):
        adam(params, **spread, **(options if IS_ODD_ONE else {}))
    assert bits(params) == before


def test_shard_itself_must_agree(spread):
    with pytest.raises(ValueError, match="shard is False on rank 0"):
        adam(parameters(), **spread | {"shard": IS_ODD_ONE})


def test_the_arguments_inside_a_ready_rule_must_agree(spread):
    with pytest.raises(ValueError, match="the rule's arguments"):
        oc.Optimizer(parameters(), oc.adam(0.1, b1=0.5 if IS_ODD_ONE else 0.9), **spread)


def test_a_search_is_refused(spread):
    with pytest.raises(ValueError, match="cannot honour comm"):
        oc.LBFGS(parameters(), **spread)


@pytest.mark.parametrize("update_every", [1, 2])
@pytest.mark.parametrize("kind", BAD_GRADIENTS)
def test_a_bad_gradient_in_the_call_that_applies(spread, kind, update_every):
    spoil, match = BAD_GRADIENTS[kind]
    pair = Pair(adam, spread, update_every=update_every)
    pair.step(times=2 * update_every - 1)
    grads = pair.gradients()
    with refused(pair.optimizer, pair.params, match):
        pair.optimizer.step(spoil(grads) if IS_ODD_ONE else grads)
    pair.step()
    pair.check()


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("kind", BAD_GRADIENTS)
def test_a_bad_micro_batch_is_raised_at_the_end_of_its_window(spread, kind, flush):
    spoil, match = BAD_GRADIENTS[kind]
    pair = Pair(adam, spread, update_every=3)
    pair.step(times=3)
    grads = pair.gradients()
    pair.optimizer.step(spoil(grads) if IS_ODD_ONE else grads)
    pair.optimizer.step(grads)
    with pytest.raises(ValueError, match=f"its window is lost.*({match})"):
        pair.optimizer.flush() if flush else pair.optimizer.step(grads)
    pair.check()
    pair.step(times=3)
    pair.check()


def test_a_closure_that_raises(spread):
    pair = Pair(adam, spread)
    kind = ZeroDivisionError if IS_ODD_ONE else RuntimeError
    with refused(pair.optimizer, pair.params, "division by zero", kind):
        pair.optimizer.step(lambda params: (1 / (LAST - RANK), pair.gradients()))


def test_a_parameter_that_changed_its_shape(spread):
    pair = Pair(adam, spread)
    pair.step()
    bias = pair.params["bias"]
    if IS_ODD_ONE:
        pair.params["bias"] = np.ones(2)
    with pytest.raises(ValueError, match="'bias' had shape"):
        pair.optimizer.step(pair.gradients())
    pair.params["bias"] = bias
    pair.check()


@pytest.mark.parametrize("name", ["lr", "clip_norm"])
def test_a_setting_that_changed_on_one_rank(spread, name):
    pair = Pair(adam, spread, clip_norm=1.0)
    pair.step()
    if IS_ODD_ONE:
        setattr(pair.optimizer, name, 0.5)
    with refused(pair.optimizer, pair.params, f"{name}.* 0.5 on rank {LAST}"):
        pair.optimizer.step(pair.gradients())


@pytest.mark.parametrize(
    ("extra", "match"), [({"size": RANK}, "keyword 'size' is 0"), ({"f": abs}, "hold a function")]
)
def test_keywords_that_would_drive_the_ranks_apart(spread, extra, match):
    pair = Pair(lambda params, **options: oc.Optimizer(params, oc.sgd(0.1), **options), spread)
    with refused(pair.optimizer, pair.params, match):
        pair.optimizer.step(pair.gradients(), extra=extra)


def test_ranks_in_different_calls(spread, folder):
    pair = Pair(adam, spread)
    with refused(pair.optimizer, pair.params, "the call is step on rank 0 and save"):
        oc.save(folder / "run", pair.optimizer) if IS_ODD_ONE else pair.step()


def test_a_flush_of_unequal_windows(spread):
    pair = Pair(adam, spread, update_every=3)
    if IS_ODD_ONE:
        pair.optimizer.step(pair.gradients())
    with refused(pair.optimizer, pair.params, "number of micro-batches is 0 on rank 0 and 1"):
        pair.optimizer.flush()


@pytest.mark.parametrize("group", [{"params": np.ones(4)}, {"params": np.ones(3), "lr": -1}])
def test_a_group_that_differs(spread, group):
    params = parameters()
    optimizer = adam([{"params": params}], **spread)
    with refused(optimizer, params, "ranks differ|lr must be"):
        optimizer.add_param_group(group if IS_ODD_ONE else {"params": np.ones(3)})
    assert len(optimizer.param_groups) == 1
