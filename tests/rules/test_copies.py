"""What a function returns to be kept shares no memory with what the caller goes on to change."""

import numpy as np
import pytest

import optimcore as oc
from optimcore import projections
from tests.rules import problem
from tests.rules.cases import FUNCTIONS


def assert_apart(kept, given):
    for x in oc.tree.leaves(kept):
        assert not any(np.shares_memory(x, y) for y in oc.tree.leaves(given))


@pytest.mark.parametrize("case", FUNCTIONS, ids=str)
def test_no_state_holds_the_parameters_or_the_gradients(case):
    tx, params = case.call.make(oc), problem.parameters("float64", case.shapes)
    state = tx.init(params)
    assert_apart(state, params)
    for step, grads in enumerate(problem.gradients(4, "float64", shapes=case.shapes)):
        extra = case.keywords(params, grads, step)
        _, state = tx.update(grads, state, params, **extra)
        assert_apart(state, [params, grads, extra])


def state_after_update(tx, p):
    return tx.init(p), tx.update(p, tx.init(p), p)[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda p: oc.periodic_update(p, oc.tree.zeros_like(p), 100, 100),
        lambda p: oc.incremental_update(p, p, 1.0),
        lambda p: oc.contrib.schedule_free_eval_params(
            oc.contrib.schedule_free_sgd(b1=1.0).init(p), p
        ),
        oc.LookaheadParams.init_synced,
        lambda p: state_after_update(oc.snapshot("g", lambda g: g), p),
        lambda p: state_after_update(oc.monitor({"g": lambda g: g, "h": oc.identity()}), p),
        lambda p: projections.projection_l1_ball(p, 1e9),
        lambda p: projections.projection_l2_ball(p, 1e9),
        lambda p: projections.projection_box(p, None, None),
    ],
)
def test_a_result_is_a_copy(function):
    params = problem.parameters("float64")
    assert_apart(function(params), params)


def test_the_two_sets_of_lookahead_are_apart():
    assert_apart(*oc.LookaheadParams.init_synced(problem.parameters("float64")))
