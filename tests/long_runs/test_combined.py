"""All options at once."""

import numpy as np
import pytest

import optimcore as oc
from tests.long_runs.helpers import ALL_OPTIONS, HALVES, average_of
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS

# SparseAdam is lazy, and so refuses update_every.
ONE_A_NAME = {x.call.name: x for x in FUNCTIONS + CLASSES if x.call.name != "SparseAdam"}.values()


def clipped_mean(window):
    """The options that come before the rule, in plain NumPy."""
    given = {name: [g[name] for g in window if g[name] is not None] for name in window[0]}
    limited = {n: np.clip(sum(gs) / len(window), -2, 2) for n, gs in given.items() if gs}
    factor = min(1, 5 / np.sqrt(sum(np.sum(g * g) for g in limited.values())))
    return {name: factor * limited[name] if name in limited else None for name in given}


@pytest.mark.parametrize("case", ONE_A_NAME, ids=lambda case: case.call.name)
def test_every_rule_with_all_options_equals_the_bare_rule_on_prepared_gradients(case):
    expected, *runs = (problem.parameters("float64", case.shapes) for _ in range(3))
    average = problem.parameters("float64", case.shapes)
    bare = problem.make_optimizer(case, expected, fused=False)
    optimizers = [
        problem.make_optimizer(case, params, fused=fused, **ALL_OPTIONS)
        for params, fused in zip(runs, (False, True), strict=True)
    ]
    grads = list(problem.gradients(7, "float64", case.missing, case.shapes))
    spoiled = oc.tree.map(lambda g: g * np.inf, grads[0])
    for window in (grads[:2], [spoiled, grads[1]], grads[2:4], grads[4:6], grads[6:]):
        extra = case.keywords(oc.tree.map(np.copy, expected), oc.tree.map(np.copy, average), 0)
        for opt in optimizers:
            for batch in window:
                opt.step(oc.tree.map(lambda g, s=opt.loss_scale: g * s, batch), extra=extra)
            opt.flush(extra=extra)
        if window[0] is not spoiled:
            mean = clipped_mean(window)
            bare.step(mean, extra=extra)
            for name in (name for name in mean if mean[name] is not None):
                average[name] += (expected[name] - average[name]) * 0.25 / (1 - 0.75**bare.steps)
    if problem.has_own_average(case):
        average = dict(zip(expected, average_of(bare, expected.values()), strict=True))
    for params, opt in zip(runs, optimizers, strict=True):
        assert (opt.steps, opt.loss_scale) == (4, 2**14)
        problem.assert_close(params, expected, "float64")
        problem.assert_close(average_of(opt, params.values()), [*average.values()], "float64")


@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
@pytest.mark.parametrize("update_every", [1, 2])
def test_the_gradients_are_read_twice_at_most(update_every, dtype):
    params = [np.ones((30, 20), dtype) for _ in range(3)]
    opt = oc.AdamW(params, fused=True, **{**ALL_OPTIONS, "update_every": update_every})
    passes = []
    for _ in range(2):
        opt.step([np.ones((30, 20), dtype)] * 3)
        passes.append(opt.step_info().passes)
    assert passes == ([2, 2] if update_every == 1 else [1, 2])


def test_unscaling_and_the_finite_check_add_no_traffic_to_clipping():
    w = np.ones((100, 100), np.float32)
    opt = oc.AdamW(w, loss_scale="dynamic", clip_value=1.0, clip_norm=1.0, fused=True)
    opt.step(w.copy())
    assert (opt.step_info().passes, opt.step_info().bytes_per_element) == (2, 32)
