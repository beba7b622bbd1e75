"""Rules for which it is not enough to take zeros for a missing gradient and discard the result."""

import numpy as np
import pytest

import optimcore as oc
from optimcore import projections

pytestmark = pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])


def run(rule, fused, gradients, start=0.0):
    """Give `a` these gradients, and `b` ones. Return both, and the optimizer."""
    params = {"a": np.full(2, start), "b": np.full(2, start)}
    optimizer = oc.Optimizer(params, rule, fused=fused)
    for g in gradients:
        optimizer.step({"a": None if g is None else np.full(2, float(g)), "b": np.ones(2)})
    return params, optimizer


@pytest.mark.parametrize(
    "rule",
    [
        oc.MultiSteps(oc.sgd(1.0), 2),
        oc.chain(oc.sgd(0.5), oc.apply_every(2)),
        oc.flatten(oc.MultiSteps(oc.sgd(1.0), 2)),
        oc.MultiSteps(oc.flatten(oc.sgd(1.0)), 2),
        oc.masked(oc.MultiSteps(oc.sgd(1.0), 2), {"a": True, "b": False}),
    ],
    ids=repr,
)
@pytest.mark.parametrize("gradients", [[4, None], [None, 4], [4, None, None, None, 0, 0]], ids=str)
def test_a_window_applies_what_it_gathered(rule, gradients, fused):
    np.testing.assert_allclose(run(rule, fused, gradients)[0]["a"], -2)


def test_a_parameter_rests_in_a_window_that_never_saw_it(fused):
    rule = oc.MultiSteps(oc.adamw(0.1, weight_decay=0.5), 2)
    before, after = (run(rule, fused, [4, 4, *rest], 1.0)[0] for rest in ([], [None, None]))
    np.testing.assert_array_equal(after["a"], before["a"])
    assert after["b"][0] < before["b"][0]


def test_flatten_keeps_the_moments_of_a_resting_parameter(fused):
    gradients = [4, None, None, 1]
    flat, plain = (run(tx, fused, gradients)[0] for tx in (oc.flatten(oc.adam(1)), oc.adam(1)))
    np.testing.assert_allclose(oc.tree.leaves(flat), oc.tree.leaves(plain))


@pytest.mark.parametrize(
    ("gradients", "expected"), [([4, None], 0), ([None, 4], -4), ([4, 4, None, 4], -8)]
)
def test_sam_comes_back_from_its_climb(gradients, expected, fused):
    params, _ = run(oc.contrib.sam(oc.sgd(1.0), oc.sgd(0.1)), fused, gradients)
    np.testing.assert_allclose(params["a"], expected, atol=1e-12)


def test_a_projection_that_must_move_a_resting_parameter_is_refused(fused):
    rule = oc.projected(oc.sgd(0.1, 0.5), projections.projection_simplex)
    params, optimizer = run(rule, fused, [2], 0.25)
    before = oc.tree.map(np.copy, params)
    with pytest.raises(ValueError, match="would move one that has no gradient"):
        optimizer.step({"a": None, "b": np.ones(2)})
    np.testing.assert_equal(params, before)
    assert optimizer.steps == 1
    optimizer.step({"a": np.zeros(2), "b": np.ones(2)})
    assert oc.tree.sum(params) == pytest.approx(1)


@pytest.mark.parametrize(
    "projection",
    [
        projections.projection_non_negative,
        lambda p: projections.projection_l2_ball(p, 100.0),
        lambda p: oc.tree.map(projections.projection_simplex, p),
    ],
)
def test_other_projections_leave_a_resting_parameter_alone(projection, fused):
    params, _ = run(oc.projected(oc.adamw(0.1), projection), fused, [None, None], -1.0)
    np.testing.assert_array_equal(params["a"], -1)
    assert params["b"][0] != -1
