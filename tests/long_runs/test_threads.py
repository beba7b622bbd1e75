"""Threads that share an optimizer wait for each other."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optimcore as oc

SIZE = 300_000


def counting(fused):
    """Each step takes 1 from every weight, and adds 1 to the momentum."""
    params = [np.zeros(SIZE, np.float32) for _ in range(3)]
    rule = oc.chain(oc.sgd(1.0), oc.trace(1.0), oc.clip(1.0))
    return params, oc.Optimizer(params, rule, fused=fused)


def train(opt, steps):
    for _ in range(steps):
        opt.step([np.ones(SIZE, np.float32) for _ in range(3)])


def assert_whole(params, opt):
    for array in (*params, *opt.state[1].trace):
        assert array.min() == array.max() == -opt.steps


def test_no_step_is_lost(fused):
    params, opt = counting(fused)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, [opt] * 4, [15] * 4))
    assert opt.steps == 60
    assert_whole(params, opt)


@pytest.mark.parametrize("how", ["save", "state_dict"])
def test_a_thread_that_saves_finds_whole_steps(fused, how, tmp_path):
    params, opt = counting(fused)
    done, seen = threading.Event(), set()

    def keep_training():
        while not done.is_set():
            train(opt, 1)

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(keep_training)
        try:
            while len(seen) < 8 and not training.done():
                resumed, twin = counting(False)
                if how == "save":
                    oc.save(tmp_path / "run", opt)
                    oc.load(tmp_path / "run", twin)
                else:
                    twin.load_state_dict(opt.state_dict())
                    resumed = []
                assert_whole(resumed, twin)
                seen.add(twin.steps)
        finally:
            done.set()
    training.result()
    assert_whole(params, opt)


def test_a_copy_that_a_step_has_torn_is_refused():
    class SteppingMeanwhile(oc.Param):
        def __deepcopy__(self, memo):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(opt.step).result()
            return oc.Param(self.data.copy())

    opt = oc.Adam([SteppingMeanwhile(np.zeros(1), np.ones(1))])
    with pytest.raises(ValueError, match="another thread"):
        copy.deepcopy(opt)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_a_thread_that_it_lacks():
    w, inside, leave = np.zeros(1), threading.Event(), threading.Event()
    opt = oc.SGD(w, 1.0, fused=False)

    def closure(params):
        inside.set()
        leave.wait()
        return 0.0, np.ones(1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(opt.step, closure)
        inside.wait()
        if (child := os.fork()) == 0:
            threading.Timer(20, os._exit, [2]).start()
            opt.step(np.ones(1))
            os._exit(int(w[0] != -1))
        leave.set()
    assert os.waitpid(child, 0)[1] == 0
