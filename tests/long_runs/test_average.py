"""`average_decay` and `averaged`."""

import copy

import numpy as np
import optax
import pytest

import optimcore as oc
from tests.long_runs.helpers import HALVES, average_of, draws
from tests.optimizer.helpers import assert_close, error_naming, floats, refused, unchanged


def test_the_average_is_that_of_optax_and_moves_once_an_update(fused):
    w = np.zeros(19, np.float32)
    opt = oc.Adam(w, lr=0.1, average_decay=0.8, update_every=2, fused=fused)
    w[:] = expected = np.ones(19)
    ema = optax.ema(0.8, debias=True)
    state = ema.init(w)
    for call, grad in enumerate(draws(7)):
        assert_close(average_of(opt, [w]), [expected])
        opt.step(grad)
        if call % 2:
            expected, state = ema.update(w.copy(), state)


def test_the_initial_weights_leave_no_trace(fused):
    w = floats(0.3)
    opt = oc.SGD(w, lr=1.0, average_decay=0.999, fused=fused)
    for gradient in [-1e-3, *[0] * 100]:
        opt.step(floats(gradient))
        assert average_of(opt, [w]) == [w]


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
    for grad in draws(2):
        opt.step(np.abs(grad))
    trained = w.copy()
    with unchanged(opt, w), pytest.raises(KeyError), opt.averaged():
        assert (w != trained).all()
        raise KeyError
    opt.step(draws(1)[0])
    assert opt.steps == 3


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
