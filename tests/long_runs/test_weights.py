"""`step(weight=n)` makes a window of unequal micro-batches one large batch."""

import pickle
import sys

import numpy as np
import pytest
import torch

import optimcore as oc
from tests.checkpoints.helpers import bits
from tests.long_runs.helpers import ALL_OPTIONS, HALVES, draws

NAN = np.full(1, np.nan)


def test_a_window_is_pytorchs_one_batch_of_all_its_tokens(fused):
    rng, w = np.random.default_rng(0), np.ones(4)
    opt = oc.AdamW(w, lr=0.1, update_every=3, clip_norm=2.0, loss_scale=8, fused=fused)
    theirs = torch.ones(4, dtype=torch.float64, requires_grad=True)
    peer, traces = torch.optim.AdamW([theirs], lr=0.1), []
    for counts in [(5, 1, 9), (2, 3), (0, 7, 2), (4, 4, 0), (1, 0, 30), (6, 0)]:
        batches = [rng.normal(size=(count, 4)) for count in counts]
        for x in batches:
            with np.errstate(invalid="ignore"):
                loss, grad = np.sum((x @ w) ** 2) / len(x), 2 * x.T @ (x @ w) / len(x)
            opt.step(grad * opt.loss_scale, value=loss, weight=len(x))
        opt.flush()
        peer.zero_grad()
        (torch.tensor(np.concatenate(batches)) @ theirs).square().mean().backward()
        torch.nn.utils.clip_grad_norm_([theirs], 2.0)
        peer.step()
        traces.append(opt.step_info().traces)
    np.testing.assert_allclose(w, theirs.detach().numpy(), rtol=1e-6)  # It adds 1e-6 to the norm.
    assert opt.steps == 6 and len(set(traces[1:])) == 1


@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
def test_weights_of_one_or_equal_powers_of_two_change_no_bit(dtype):
    def train(*weights):
        w = np.ones(19, dtype)
        opt = oc.Adam(w, fused=False, **ALL_OPTIONS)
        for call, grad in enumerate(draws(7)):
            opt.step((grad / 4 * opt.loss_scale).astype(dtype), weight=weights[call % len(weights)])
        opt.flush()
        assert opt.steps == 4
        return bits([w, opt.grad_norm, [opt.state[0][key] for key in ("exp_avg", "average")]])

    assert (
        train(None)
        == train(1, None, 1.0)
        == train(np.int64(1024), np.array(1024.0), torch.tensor(1024))
    )


def test_missing_gradients_empty_windows_and_skips(fused):
    params, one = [np.zeros(1), np.zeros(1)], np.ones(1)
    opt = oc.SGD(params, 1.0, weight_decay=1.0, update_every=2, skip_nonfinite=True, fused=fused)

    def window(*calls):
        for first, second, weight in calls:
            opt.step([first, second], weight=weight)
        opt.flush()
        return params[0][0], params[1][0], opt.steps, opt.skipped

    assert window((one, None, 3), (5 * one, 8 * one, 1)) == (-2, -2, 1, False)
    assert window((NAN, one, 9), (one, one, 9)) == (-2, -2, 1, True)
    assert window((NAN, NAN, 0), (None, None, 0)) == (-2, -2, 1, False)
    assert window((one, one, 0)) == (-2, -2, 1, False)
    assert window((3 * one, None, 0.25), (one, one, 0)) == (-3, -2, 2, False)


def test_an_error_drops_the_weights_with_the_window(fused):
    w = np.zeros(1)
    opt = oc.SGD(w, 1.0, update_every=2, fused=fused)
    opt.step(NAN, weight=100)
    with pytest.raises(ValueError, match="window of micro-batches was dropped"):
        opt.step(np.ones(1), weight=5)
    for weight in (1, 3):
        opt.step(np.full(1, 2.0), weight=weight)
    assert w[0] == -2


def test_a_rule_gets_the_loss_that_counts_and_no_weight(fused):
    def update(updates, state, params=None, *, value):
        return value * updates, state

    w, rule = np.zeros(1), oc.GradientTransformationExtraArgs(lambda params: (), update)
    opt = oc.Optimizer(w, rule, update_every=2, fused=fused)
    opt.step(np.ones(1), value=7.0, weight=3)
    opt.step(np.full(1, 5.0), value=10.0, weight=1)
    assert w[0] == 20
    opt.step(np.ones(1), value=7.0, weight=4)
    with pytest.raises(TypeError, match="value"):
        opt.step(NAN, value=0.0, weight=0)
    opt.flush(value=7.0)
    assert w[0] == 27


@pytest.mark.parametrize("way", ["file", "pickle", "state_dict", "added group"])
def test_a_half_filled_window_keeps_its_weight(way, tmp_path):
    def start():
        w = np.zeros(1)
        return w, oc.SGD([{"params": w}], 1.0, update_every=sys.maxsize, fused=False)

    (old, before), (w, opt), more = start(), start(), []
    before.step([np.ones(1)], weight=3)
    if way == "file":
        oc.save(tmp_path / "run", before)
        oc.load(tmp_path / "run", opt)
    elif way == "state_dict":
        opt.load_state_dict(before.state_dict())
    else:
        w, opt = pickle.loads(pickle.dumps((old, before)))
    if way == "added group":
        opt.add_param_group({"params": np.zeros(1)})
        more = [None]
    opt.step([np.full(1, 5.0), *more])
    opt.flush()
    assert w[0] == -2


def test_bad_weights_change_nothing():
    w = np.zeros(1)
    opt = oc.SGD(w, 1.0, update_every=2, fused=False)
    opt.step(np.ones(1), weight=2)
    before = bits([w, opt.state_dict()])
    for weight in (-1, np.nan, np.inf, 1e-30, 1e30, 10**400, "3", True, 1j, np.ones(2)):
        with pytest.raises((ValueError, TypeError), match="weight"):
            opt.step(np.ones(1), weight=weight)
    saved = opt.state_dict()
    saved["optimizer"]["window_weight"] = -1.0
    with pytest.raises(ValueError, match="window_weight"):
        opt.load_state_dict(saved)
    assert bits([w, opt.state_dict()]) == before
    with pytest.raises(ValueError, match="no effect without update_every or comm"):
        oc.SGD(w, 1.0).step(np.ones(1), weight=1)
