"""A rule's sums cover every parameter group, and its noise differs from one group to the next."""

import numpy as np
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.cases import FUNCTIONS

BOTH_WAYS = pytest.mark.parametrize("fused", [False, True], ids=["eager", "fused"])


def run(case, fused, is_split):
    """Each group has all the keys, so that a mask that was written for the whole tree fits it."""
    params = problem.parameters("float64", case.shapes)

    def arranged(tree):
        return [{key: x if key == own else None for key, x in tree.items()} for own in sorted(tree)]

    given = [{"params": part} for part in arranged(params)] if is_split else params
    optimizer = problem.make_optimizer(case, given, fused=fused)
    for step, grads in enumerate(problem.gradients(case.steps, "float64", shapes=case.shapes)):
        extra = case.keywords(params, grads, step)
        optimizer.step(arranged(grads) if is_split else grads, extra=extra or None)
    return params


@BOTH_WAYS
@pytest.mark.parametrize("case", FUNCTIONS, ids=str)
def test_groups_with_equal_hyperparameters_give_the_numbers_of_one(case, fused):
    problem.assert_close(run(case, fused, True), run(case, False, False), "float64")


def one_step(rule, fused, hyperparams=None, overrides=({}, {}), form=lambda x: [x]):
    """Step two groups from 0, by gradients of 3 and 4."""
    a, b = np.zeros(1), np.zeros(1)
    groups = [{"params": form(x), **own} for x, own in zip((a, b), overrides, strict=True)]
    optimizer = oc.Optimizer(groups, rule, hyperparams, fused=fused)
    optimizer.step([form(np.array([3.0])), form(np.array([4.0]))])
    return [a[0], b[0]]


def rule_of(function):
    return oc.stateless(lambda grads, params: function(grads))


def over(reduction):
    return rule_of(lambda grads: oc.tree.scale(1 / reduction(grads), grads))


@BOTH_WAYS
@pytest.mark.parametrize("form", [lambda x: x, lambda x: [x], lambda x: {"w": x}])
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (oc.clip_by_global_norm(1.0), [0.6, 0.8]),
        (over(oc.global_norm), [0.6, 0.8]),
        (over(lambda g: oc.global_norm(oc.tree.leaves(g))), [0.6, 0.8]),
        (over(oc.tree.sum), [3 / 7, 4 / 7]),
        (over(oc.tree.max), [0.75, 1.0]),
        (over(oc.tree.min), [1.0, 4 / 3]),
        (over(oc.tree.size), [1.5, 2.0]),
        (over(lambda g: oc.tree.vdot(g, g)), [0.12, 0.16]),
        (oc.flatten(oc.clip_by_block_rms(0.5**0.5)), [0.6, 0.8]),
        (oc.per_leaf(oc.clip_by_global_norm(1.0)), [1.0, 1.0]),
        (rule_of(lambda g: oc.tree.map(lambda x: x / oc.global_norm(x), g)), [1.0, 1.0]),
        (rule_of(lambda g: oc.tree.map(oc.projections.projection_l2_ball, g)), [1.0, 1.0]),
    ],
)
def test_only_a_reduction_of_the_whole_tree_spans_groups(rule, expected, form, fused):
    np.testing.assert_allclose(one_step(rule, fused, form=form), expected)


@BOTH_WAYS
def test_a_norm_that_is_taken_again_for_each_leaf_covers_groups_of_any_size(fused):
    rule = rule_of(lambda g: oc.tree.map(lambda x: x / oc.global_norm(g), g))
    params = [np.zeros(1) for _ in range(4)]
    optimizer = oc.Optimizer([{"params": params[:3]}, {"params": params[3:]}], rule, fused=fused)
    optimizer.step([[np.ones(1)] * 3, [np.ones(1)]])
    np.testing.assert_allclose(params, 0.5)


def clipped_sgd(learning_rate: float, halves: bool = False):
    first = over(lambda g: 2 * oc.tree.size(g)) if halves else oc.identity()
    return oc.chain(first, oc.clip_by_global_norm(1.0), oc.sgd(learning_rate))


@BOTH_WAYS
def test_groups_with_other_hyperparameters_share_their_sums(fused):
    moved = one_step(clipped_sgd, fused, {"learning_rate": 1.0}, [{}, {"learning_rate": 0.1}])
    np.testing.assert_allclose(moved, [-0.6, -0.08])
    # Only the second group has the first reduction, so it reaches the norm later.
    moved = one_step(clipped_sgd, fused, {"learning_rate": 1.0}, [{}, {"halves": True}])
    np.testing.assert_allclose(moved, -np.array([3, 2]) / 13**0.5)


@pytest.mark.parametrize("rule", [oc.contrib.prodigy, oc.contrib.dadapt_adamw])
def test_groups_with_other_rates_learn_one_distance(rule):
    a, b = np.ones(3), np.ones(2)
    optimizer = oc.Optimizer([{"params": [a]}, {"params": [b], "learning_rate": 0.1}], rule)
    for _ in range(20):
        optimizer.step([[a.copy()], [b.copy()]])
    first, second = (float(oc.tree.get(state, "estim_lr")) for state in optimizer.state)
    assert first == second > 1e-5


def test_the_runs_of_a_rule_grow_with_the_groups_and_no_faster():
    runs = []
    counted = rule_of(lambda g: runs.append(1) or g)
    for rule in [oc.sgd(1.0), oc.clip_by_global_norm(1.0)]:
        groups = [{"params": [np.zeros(1)]} for _ in range(50)]
        runs.clear()
        oc.Optimizer(groups, oc.chain(counted, rule), fused=False).step([[np.ones(1)]] * 50)
        assert len(runs) == 50


@BOTH_WAYS
def test_what_cannot_span_groups_is_refused(fused):
    with pytest.raises(ValueError, match="inside call"):
        one_step(over(lambda g: oc.call(oc.global_norm, g)), fused)
    with pytest.raises(ValueError, match="one memory_size"):
        one_step(oc.scale_by_lbfgs, fused, overrides=[{}, {"memory_size": 3}])


@BOTH_WAYS
@pytest.mark.parametrize("wrap", [lambda tx: tx, oc.per_leaf])
def test_each_parameter_gets_the_noise_that_it_would_in_one_tree(wrap, fused):
    rule, params = oc.noisy_sgd(1.0, key=5), [np.zeros(50) for _ in range(4)]
    zeros = oc.tree.zeros_like(params)
    expected, _ = rule.update(zeros, rule.init(zeros))
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    oc.Optimizer(groups, wrap(rule), fused=fused).step([zeros[:2], zeros[2:]])
    np.testing.assert_allclose(params, expected)
    assert len({x[0] for x in params}) == 4
