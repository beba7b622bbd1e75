"""Signals, forks, threads, and what a long run must not pile up."""

import gc
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optimcore as oc
from optimcore.arrays.interrupts import interruptible
from tests.long_runs.helpers import ALL_OPTIONS, draws
from tests.processes import CHECKOUT


def python(*arguments):
    """Return what a process prints. The limit turns a deadlock into a failure."""
    done = subprocess.run(
        [sys.executable, *arguments], cwd=CHECKOUT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_ctrl_c_never_tears_a_step():
    assert python("-m", "tests.long_runs.interrupted") == "whole"


def test_no_signal_handler_tears_a_call_or_is_lost(tmp_path):
    assert python("-m", "tests.long_runs.signalled", tmp_path) == "whole"


def test_a_signals_error_at_the_very_end_of_a_trace_is_not_reported_again(request):
    before = signal.signal(signal.SIGINT, lambda *_: 1 / 0)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    handler = signal.getsignal(signal.SIGINT)
    block = interruptible()
    block.__enter__()
    with pytest.raises(BaseException):  # noqa: B017
        signal.raise_signal(signal.SIGINT)
    block.gen.close()  # As when the error comes before the first line of `__exit__`.
    assert signal.getsignal(signal.SIGINT) is handler


def test_freeing_an_optimizer_runs_no_python_in_which_a_signals_error_would_be_lost():
    opt, called = oc.SGD([np.zeros(2)], lr=1.0, fused=True), []
    opt.step([np.ones(2)])
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        del opt
        gc.collect()
    finally:
        sys.setprofile(None)
    # Hypothesis and JAX have callbacks of their own in the collector.
    assert [code for code in called if "site-packages" not in code.co_filename] == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_lack_of_memory_tears_no_step():
    assert python("-m", "tests.long_runs.short_of_memory") == "whole"


def test_a_fork_goes_on_with_the_optimizer_and_makes_new_ones():
    script = """
import glob, os, signal, warnings, numpy as np, optimcore as oc
oc.set_num_threads(3)
w, grad = np.zeros(1_000_000, np.float32), np.ones(1_000_000, np.float32)
opt = oc.SGD(w, lr=1.0, skip_nonfinite=True, fused=True)
opt.step(grad)
threads = []
os.register_at_fork(after_in_parent=lambda: threads.append(len(glob.glob("/proc/self/task/*"))))
warnings.simplefilter("always")
warnings.showwarning = print
if not (child := os.fork()):
    signal.alarm(200)
    opt.step(grad)
    oc.Lion(w, lr=1.0, fused=True).step(grad)
    os._exit(0 if (w == -3).all() else 1)
opt.step(grad)
print(os.waitpid(child, 0)[1], w.min(), w.max())
if threads != [0]:  # Linux tells, and Python 3.12 and later warn of any but the one that forks.
    assert threads == [1] and len(glob.glob("/proc/self/task/*")) >= 3
"""
    assert python("-c", script) == "0 -2.0 -2.0"


def test_two_optimizers_on_two_threads(fused):
    def train(make, barrier):
        w = np.ones(200_000, np.float32)
        opt = make(w, fused=fused, **ALL_OPTIONS)
        for grad in draws(6, w.shape):
            barrier.wait(timeout=300)
            opt.step(grad * opt.loss_scale)
        return w

    with ThreadPoolExecutor(2) as executor:
        together = list(executor.map(train, [oc.Adam, oc.LAMB], [threading.Barrier(2)] * 2))
    alone = [train(make, threading.Barrier(1)) for make in (oc.Adam, oc.LAMB)]
    np.testing.assert_array_equal(together, alone)


def growth(work, rounds):
    """Return the bytes and the threads that `rounds` calls leave behind, once caches are warm."""
    for _ in range(12):
        work()
    gc.collect()
    threads = threading.active_count()
    tracemalloc.start()
    try:
        for _ in range(rounds):
            work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], threading.active_count() - threads
    finally:
        tracemalloc.stop()


def test_thousands_of_steps_pile_nothing_up():
    w = np.ones(5, np.float32)
    opt = oc.Adam(w, fused=True, **{**ALL_OPTIONS, "loss_scale": 2.0})

    def work():
        opt.lr *= 0.999
        for value in (1.0, 2.0, np.nan, 1.0, 3.0):
            opt.step(np.full(5, value, np.float32))
        opt.flush()

    size, threads = growth(work, 1000)
    assert size < 20_000  # One object a step would be ten times that.
    assert threads == 0


def test_a_thousand_dropped_optimizers_leave_neither_memory_nor_threads():
    # Compiled code and native threads show only in what the system knows of the process.
    script = """
import gc, resource, sys, os, threading, numpy as np, optimcore as oc
oc.set_num_threads(2)
w, grad = np.zeros(300_000, np.float32), np.ones(300_000, np.float32)
def after(count):
    for _ in range(count):
        oc.SGD(w, momentum=0.9, fused=True).step(grad)
    gc.collect()
    # Python's cache of attribute names fills up with strings for a while, and is no leak.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    linux = sys.platform == "linux"
    threads = len(os.listdir("/proc/self/task")) if linux else threading.active_count()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if linux else 1)
    return np.array([peak, sys.getallocatedblocks(), threads])
first = after(50)
print(*(after(1000) - first))
"""
    size, objects, threads = map(int, python("-c", script).split())
    assert size < 10_000_000  # Each optimizer's state is 1.2 MB.
    assert objects < 100
    assert threads == 0
