"""Timers' signals land anywhere in a call, and their handlers raise or save.

Run as `python -m tests.long_runs.signalled FOLDER`, away from pytest.
"""

import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import time
import warnings

import numpy as np

import optimcore as oc


class Alarm(Exception):
    """An ordinary exception, which `except Exception` would swallow."""


def ring(number, frame):
    raise Alarm


def duration_of(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


@contextlib.contextmanager
def alarm_within(seconds, handler=ring):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, seconds))
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


def until_it_rings(seconds, action):
    gc.collect()  # Python drops an error in a finalizer, and the last trial may have left one.
    gc.freeze()  # The next collection then has only that trial's objects to look at.
    deadline = time.monotonic() + 20 + seconds
    try:
        with alarm_within(seconds):
            while time.monotonic() < deadline:
                action()
    except Alarm:
        assert signal.getsignal(signal.SIGALRM) is ring
    else:
        raise AssertionError("the handler's exception was lost")


def counting(count=20, **options):
    params = [np.zeros(50, np.float32) for _ in range(count)]
    return params, oc.SGD(params, 1.0, **options), [np.ones(50, np.float32)] * count


def raising_during_steps():
    params, opt, grads = counting(fused=False)
    for _ in range(300):
        until_it_rings(2 * duration_of(lambda: opt.step(grads)), lambda: opt.step(grads))
        assert (np.array(params) == -opt.steps).all()


def saving_during_steps():
    _, opt, grads = counting(fused=False)
    resumed, twin, _ = counting()
    for _ in range(100):
        saved = []
        with alarm_within(2e-3, lambda *_, saved=saved: saved.append(oc.save("run", opt))):
            while not saved:
                opt.step(grads)
        oc.load("run", twin)
        assert (np.array(resumed) == -twin.steps).all()


def saving_during_a_line_search():
    x = np.array([3.0, 4.0])
    opt, calls = oc.LBFGS(x, max_iter=3, line_search_fn="strong_wolfe"), itertools.count()
    signal.signal(signal.SIGTERM, lambda *_: oc.save("run", opt))

    def closure(x):
        if next(calls) == 1:
            trial = x.copy()
            signal.raise_signal(signal.SIGTERM)
            assert (x == trial).all() and (x != [3, 4]).all()
        return (x**2).sum(), 2 * x

    opt.step(closure)
    assert np.allclose(x, 0)
    oc.load("run", opt)
    assert (opt.steps, x.tolist()) == (0, [3, 4])


def raising_around_the_average():
    params, opt, grads = counting(2, average_decay=0.5)

    def evaluate():
        with opt.averaged():
            assert params[0][0] != -opt.steps

    opt.step(grads)
    for _ in range(1500):
        opt.step(grads)
        until_it_rings(2 * duration_of(evaluate), evaluate)
        assert (np.array(params) == -opt.steps).all()


def raising_during_the_first_step():
    def first_step():
        runs.append(counting(3))
        runs[-1][1].step(runs[-1][2])

    runs = []
    first_step()
    for _ in range(500):
        until_it_rings(duration_of(first_step), first_step)
        params, opt, grads = runs[-1]
        opt.step(grads)
        assert opt.step_info().fused
        assert (np.array(params) == -opt.steps).all()
        runs.clear()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    warnings.simplefilter("error")
    raising_during_steps()
    saving_during_steps()
    saving_during_a_line_search()
    raising_around_the_average()
    raising_during_the_first_step()
    print("whole")
