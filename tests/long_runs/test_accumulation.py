"""`update_every` and `flush`."""

import numpy as np
import pytest

import optimcore as oc
from tests.long_runs.helpers import ALL_OPTIONS, draws
from tests.optimizer.helpers import assert_close, error_naming, floats, refused, unchanged


def test_each_window_applies_its_mean_and_flush_a_short_one(fused):
    w, expected, grads = np.ones(19, np.float32), np.ones(19, np.float32), draws(11)
    rate = oc.linear_schedule(0.1, 0.01, 4)
    opt = oc.Adam(w, lr=rate, clip_norm=2.0, update_every=3, fused=fused)
    plain = oc.Adam(expected, lr=rate, clip_norm=2.0, fused=False)
    for window in (grads[:3], grads[3:5], grads[5:6], grads[6:9]):
        for grad in window:
            assert opt.steps == plain.steps
            assert_close(w, expected)
            opt.step(grad)
        opt.flush()
        plain.step(np.mean(window, axis=0))
        assert_close(w, expected)
        assert_close(opt.grad_norm, plain.grad_norm)
    assert opt.steps == 4


@pytest.mark.parametrize("update_every", [1, 3])
def test_flush_with_nothing_pending_changes_nothing(update_every, fused):
    w = floats(1)
    opt = oc.AdamW(w, update_every=update_every, fused=fused)
    with unchanged(opt, w):
        opt.flush()


def test_missing_from_some_batches_is_zero_and_from_all_is_missing(fused):
    params = [floats(1), floats(1)]
    opt = oc.SGD(params, lr=1.0, weight_decay=0.5, update_every=2, fused=fused)
    opt.step([None, floats(2)])
    opt.step([floats(4), None])
    assert_close(params, [[-1.5], [-0.5]])
    opt.step([None, floats(2)])
    opt.step([None, floats(2)])
    assert_close(params, [[-1.5], [-2.25]])


@pytest.mark.parametrize("bad", [0, 1, 2])
def test_a_bad_batch_discards_its_window_and_no_other(bad, fused):
    params = [floats(0), floats(0)]
    opt = oc.SGD(params, lr=1.0, update_every=3, skip_nonfinite=True, fused=fused)
    for batch in range(3):
        opt.step([floats(np.nan if batch == bad else 1), floats(1)])
    assert (opt.skipped, opt.steps) == (True, 0)
    for grad in (None, floats(3), None):
        opt.step([grad, floats(2)])
        assert not opt.skipped
    assert_close(params, [[-1], [-2]])


def test_without_the_check_a_nan_also_ends_with_its_window(fused):
    w = floats(0)
    opt = oc.SGD(w, lr=1.0, update_every=2, check_finite=False, fused=fused)
    opt.step(floats(np.nan))
    opt.step(floats(1))
    assert np.isnan(w[0])
    w[0] = 0
    opt.step(floats(1))
    opt.step(floats(3))
    assert w[0] == -2


def test_a_refused_batch_leaves_the_window_as_it_was(fused):
    w = floats(0)
    opt = oc.SGD(w, lr=1.0, update_every=2, fused=fused)
    opt.step(floats(1))
    with refused(opt, w, "shape"):
        opt.step(floats(1, 2))
    opt.step(floats(3))
    assert w[0] == -2


def test_clipping_can_be_set_and_a_group_added_within_a_window(fused):
    a, b = oc.Param(floats(0), grad=floats(4)), oc.Param(floats(0), grad=floats(6))
    opt = oc.SGD([a], lr=1.0, update_every=2, average_decay=0.5, fused=fused)
    opt.step()
    opt.clip_norm = 2.5
    opt.add_param_group({"params": [b]})
    opt.step()
    with opt.averaged():
        assert_close([a.data, b.data], [[-2], [-1.5]])
    assert_close([a.data, b.data], [[-2], [-1.5]])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("update_every", value) for value in (0, 1.5, "2")),
        *(("loss_scale", value) for value in (0, -1.0, np.inf, np.nan, "auto", True)),
        *(("average_decay", value) for value in (1.0, -0.1, np.nan)),
        ("skip_nonfinite", "yes"),
    ],
)
def test_a_bad_option_is_refused(name, value):
    with error_naming(name):
        oc.SGD(floats(1), **{name: value})


@pytest.mark.parametrize("name", sorted(ALL_OPTIONS.keys() - {"average_decay"}))
def test_a_search_refuses_what_would_change_its_gradient(name):
    with error_naming(name):
        oc.LBFGS(floats(1), **{name: ALL_OPTIONS[name]})
