"""Guards, selects and calls."""

import numpy as np
import pytest

import optimcore as oc
from tests.engine.helpers import assert_fuses_to_eager, assert_trees_close, leafwise, run


def counting(update):
    """A rule from `update(grads, count)`, and the list of the counts that Python saw."""
    seen = []

    def counted(grads, count, params=None):
        seen.append(count)
        return update(grads, count), count + 1

    return oc.GradientTransformation(lambda params: 0, counted), seen


def scaled(grads, factor):
    return oc.tree.map(lambda g: factor * g, grads)


@pytest.mark.parametrize("branch", [oc.cond, lambda holds, yes, no: yes() if holds else no()])
def test_a_branch_on_the_count_is_traced_once_for_each_outcome(branch):
    rule, seen = counting(
        lambda grads, t: branch(t % 3 == 0, lambda: scaled(grads, -1.0), lambda: scaled(grads, 0.1))
    )
    run(rule, [(4,)], steps=20, fused=True)
    assert len(seen) == 2
    assert_fuses_to_eager(rule, steps=20)


def test_nested_branches_on_the_data():
    def update(grads, count):
        if oc.global_norm(grads) > 7.5:
            return scaled(grads, 0.5 if count % 2 else -0.5)
        return scaled(grads, 0.1 if grads[0].sum() > 0 else 0.2)

    assert assert_fuses_to_eager(counting(update)[0], steps=30).step_info().guards


def test_cond_on_each_tensor_needs_one_plan():
    traces = []

    def formula(xp, g, p, m):
        traces.append(g)
        return oc.cond(xp.sum(g) > 0, lambda: (0.1 * g, m + 1), lambda: (-0.1 * p, m))

    run(leafwise(formula), [(3,)] * 10, steps=20, fused=True)
    assert len(traces) == 10
    assert_fuses_to_eager(leafwise(formula), [(3,)] * 10, steps=20)


def test_too_many_plans_fall_back_with_the_same_result():
    rule = leafwise(lambda xp, g, p, m: (g if xp.sum(g) > 0 else -p, m))
    with pytest.warns(RuntimeWarning, match="more than 16 plans"):
        params, optimizer = run(rule, [(3,)] * 10, steps=30)
    assert_trees_close(params, run(rule, [(3,)] * 10, steps=30, fused=False)[0])
    assert optimizer.steps == 30


def test_a_call_is_not_made_in_a_branch_that_is_not_taken():
    rates = [0.1, 0.2, 0.3]
    rule, _ = counting(lambda g, t: scaled(g, oc.call(rates.__getitem__, t) if t < 3 else 0.01))
    assert_fuses_to_eager(rule, steps=6)


def test_a_call_may_give_integers_numpy_scalars_and_arrays():
    def update(grads, count):
        factor = oc.call(lambda t: 0 if t == 0 else np.sqrt(t), count)
        noise = oc.call(lambda t: np.random.default_rng(t).random(4, np.float32), count)
        return [factor * g + noise for g in grads]

    assert_fuses_to_eager(counting(update)[0], [(4,), (2, 4)], "float32")


def test_a_schedule_made_from_a_traced_hyperparameter():
    def rule(peak: float):
        return oc.sgd(oc.warmup_cosine_decay_schedule(0.0, peak, 2, 10))

    assert_fuses_to_eager(rule, hyperparams={"peak": 0.3}, steps=12)


def test_a_call_that_changes_its_shape_falls_back():
    def update(grads, count, params=None):
        return scaled(grads, oc.call(lambda t: np.ones(t + 1), count).sum()), count + 1

    rule = oc.GradientTransformation(lambda params: 0, update)
    with pytest.warns(RuntimeWarning, match="another shape"):
        params, _ = run(rule, [(3,)])
    assert_trees_close(params, run(rule, [(3,)], fused=False)[0])


def test_state_that_takes_its_form_at_the_first_step_fuses_from_the_second():
    def update(grads, last, params=None):
        return grads if last is None else oc.tree.map(lambda g, old: g - old, grads, last), grads

    optimizer = assert_fuses_to_eager(oc.GradientTransformation(lambda params: None, update))
    info = optimizer.step_info()
    assert (info.fused, info.slow_steps) == (True, 2)


@pytest.mark.parametrize("fused", [None, False])
def test_a_rule_cannot_write_to_its_inputs(fused):
    def formula(xp, g, p, m):
        g *= 2
        return g, m

    params, gradient = [np.ones(3)], np.ones(3)
    with pytest.raises(ValueError, match="read-only"):
        oc.Optimizer(params, leafwise(formula), fused=fused).step([gradient])
    assert params[0].tolist() == gradient.tolist() == [1, 1, 1]
