"""`average_decay` and `averaged`."""

import copy

import numpy as np
import pytest

import optimcore as oc
from tests.long_runs.helpers import HALVES, average_of, draws
from tests.optimizer.helpers import assert_close, error_naming, floats, refused, unchanged


def test_the_average_starts_at_the_weights_and_moves_once_an_update(fused):
    w, expected = np.ones(19, np.float32), np.ones(19)
    opt = oc.Adam(w, lr=0.1, average_decay=0.8, update_every=2, fused=fused)
    for call, grad in enumerate(draws(7)):
        assert_close(average_of(opt, [w]), [expected])
        opt.step(grad)
        expected = 0.8 * expected + 0.2 * w if call % 2 else expected


def test_a_slow_average_does_not_drift_from_weights_that_stand_still(fused):
    (w,) = draws(1, (1000,))
    opt = oc.SGD(w, average_decay=0.9999, fused=fused)
    for _ in range(50):
        opt.step(np.zeros_like(w))
    np.testing.assert_array_equal(average_of(opt, [w]), [w])


@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
def test_the_weights_come_back_exactly_even_after_an_error(dtype, fused):
    w = np.ones(19, dtype)
    opt = oc.Adam(w, lr=0.1, average_decay=0.5, fused=fused)
    opt.step(draws(1)[0])
    trained = w.copy()
    with unchanged(opt, w), pytest.raises(KeyError), opt.averaged():
        assert (w != trained).all()
        raise KeyError
    opt.step(draws(1)[0])
    assert opt.steps == 2


def test_what_would_take_the_average_for_the_weights_is_refused(fused):
    w = floats(1)
    opt = oc.SGD(w, lr=1.0, average_decay=0.5, fused=fused)
    opt.step(floats(1))
    saved = opt.state_dict()
    with opt.averaged():
        for action in (
            lambda: opt.step(floats(1)),
            opt.flush,
            lambda: opt.load_state_dict(saved),
            lambda: average_of(opt, [w]),
            lambda: copy.deepcopy(opt),
        ):
            with refused(opt, w, "averaged()"):
                action()
    assert w[0] == 0


def test_without_the_option_there_is_no_average():
    with error_naming("average_decay"):
        average_of(oc.SGD(floats(1)), [])
