"""Threads, memory, passes and compilation."""

import gc
import os
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optimcore as oc
from tests.engine.helpers import assert_trees_close, run

LARGE = [(700, 300), (100_001,), (16, 16), (300, 700)]


@pytest.fixture(autouse=True)
def default_threads():
    yield
    oc.set_num_threads(None)


def train(**options):
    params, optimizer = run(oc.lamb(0.01), LARGE, "float32", clip_norm=1.0, **options)
    return params, optimizer.state, optimizer.grad_norm


def test_results_do_not_depend_on_the_thread_count():
    oc.set_num_threads(1)
    expected = train(fused=True)
    assert_trees_close(expected[:2], train(fused=False)[:2])
    for threads in (2, 3, 7):
        oc.set_num_threads(threads)
        assert_trees_close(train(fused=True), expected, tolerance=0)


def test_optimizers_on_several_python_threads():
    oc.set_num_threads(3)
    expected = train(fused=True, steps=10)
    with ThreadPoolExecutor(3) as executor:
        for result in executor.map(lambda _: train(fused=True, steps=10), range(6)):
            assert_trees_close(result, expected, tolerance=0)


def test_the_thread_count_follows_affinity_then_the_environment_then_the_setting(monkeypatch):
    monkeypatch.delenv("OPTIMCORE_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {1, 4, 5}, raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert oc.get_num_threads() == 3
    for text, count in {"2": 2, " 2,1": 2, "64": 3, "": 3, "0": 3, "-1": 3, "x": 3, "1": 1}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", text)
        assert oc.get_num_threads() == count
    monkeypatch.setenv("OPTIMCORE_NUM_THREADS", "5")
    assert oc.get_num_threads() == 5
    oc.set_num_threads(2)
    assert oc.get_num_threads() == 2


@pytest.mark.parametrize("count", [0, -1, 1.5, "many"])
def test_a_bad_thread_count_is_refused(count, monkeypatch):
    with pytest.raises((TypeError, ValueError), match="threads"):
        oc.set_num_threads(count)
    monkeypatch.setenv("OPTIMCORE_NUM_THREADS", str(count))
    with pytest.raises(ValueError, match="OPTIMCORE_NUM_THREADS"):
        oc.get_num_threads()


@pytest.mark.parametrize("gradient", ["contiguous", "transposed", "float64"])
@pytest.mark.parametrize("rule", [oc.adamw(0.1), oc.lamb(0.1)], ids=["adamw", "lamb"])
def test_a_step_allocates_nothing_the_size_of_a_parameter(rule, gradient):
    params = [np.ones((500, 400), np.float32) for _ in range(3)]
    dtype, order = (
        np.float64 if gradient == "float64" else np.float32,
        "CF"[gradient == "transposed"],
    )
    grads = [np.ones((500, 400), dtype, order), None, np.ones((500, 400), dtype, order)]
    optimizer = oc.Optimizer(params, rule, clip_norm=1.0, fused=True)
    optimizer.step(grads)
    tracemalloc.start()
    optimizer.step(grads)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < params[0].nbytes / 100


@pytest.mark.parametrize(
    ("rule", "clip_norm", "cost"),
    [
        (oc.sgd(0.1), None, (1, 12)),
        (oc.adamw(oc.cosine_decay_schedule(0.1, 10)), None, (1, 28)),
        (oc.adamw(0.1), 1.0, (2, 32)),
        (oc.chain(oc.clip_by_global_norm(1.0), oc.adam(0.1)), None, (2, 32)),
        (oc.lamb(0.1), None, (2, 44)),
    ],
)
def test_passes_and_traffic(rule, clip_norm, cost):
    _, optimizer = run(rule, [(100, 100)] * 3, "float32", clip_norm=clip_norm)
    info = optimizer.step_info()
    assert (info.passes, info.bytes_per_element) == cost


def test_new_values_and_shapes_give_the_same_kernels():
    def kernels(shapes, lr, **arguments):
        params = [np.ones(shape, np.float32) for shape in shapes]
        opt = oc.AdamW(params, lr, **arguments, fused=True)
        return opt.explain(source=True).removeprefix(opt.explain())

    first = kernels([(3, 4), (5,)], 0.3, clip_norm=3.0)
    assert "llvm.sqrt" in first
    assert first == kernels(
        [(9,), (2, 2, 2), (70, 3)], 0.02, betas=(0.8, 0.95), weight_decay=0.3, clip_norm=0.7
    )


def test_a_dropped_optimizer_frees_its_state_without_the_collector():
    _, optimizer = run(oc.adam(0.1), [(5,)], fused=True)
    moment = weakref.ref(optimizer.state[0].mu[0])
    gc.disable()
    try:
        del optimizer
        assert moment() is None
    finally:
        gc.enable()


def test_the_callers_floating_point_mode_is_unchanged():
    train(fused=True)
    assert sys.float_info.min / 4 > 0
