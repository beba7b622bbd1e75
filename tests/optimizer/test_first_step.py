"""A run starts from the weights as they are at its first step."""

import copy

import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import floats
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each

SCHEDULE_FREE = oc.contrib.schedule_free_adamw(1e-3)


@pytest.mark.parametrize("case", one_of_each(FUNCTIONS + CLASSES), ids=str)
def test_weights_may_be_loaded_after_the_constructor(case):
    def train(start):
        params = oc.tree.map(start, problem.parameters("float64", case.shapes))
        opt = problem.make_optimizer(case, params, fused=False, average_decay=0.5)
        for name, loaded in problem.parameters("float64", case.shapes).items():
            params[name][...] = loaded
        for step, grads in enumerate(problem.gradients(2, "float64", shapes=case.shapes)):
            opt.step(grads, extra=case.keywords(params, grads, step))
        return params, opt.state_dict()["state"]

    np.testing.assert_equal(train(np.zeros_like), train(np.copy))


def reloaded(opt):
    opt.load_state_dict(opt.state_dict())


BEFOREHAND = {
    "nothing": lambda opt: None,
    "a report": lambda opt: (opt.explain(), opt.state),
    "a load": reloaded,
    "a skipped step": lambda opt: [opt.step(floats(np.nan)) for _ in range(2)],
    "a micro-batch": lambda opt: opt.step(floats(0)),
}


@pytest.mark.parametrize("name", BEFOREHAND)
def test_whatever_came_before_the_first_update(fused, name):
    w = floats(0)
    opt = oc.Optimizer(w, SCHEDULE_FREE, update_every=2, skip_nonfinite=True, fused=fused)
    BEFOREHAND[name](opt)
    w, opt = copy.deepcopy((w, opt)) if name == "a load" else (w, opt)
    w[:] = 5
    for _ in range(4):
        opt.step(floats(0))
    assert (opt.steps, w[0]) == (2, 5)


def test_a_group_that_is_added_later_starts_at_its_own_first_step(fused):
    first, second = floats(1), floats(0)
    opt = oc.Optimizer(first, oc.contrib.schedule_free_adamw, {"lr": 0.1}, fused=fused)
    for _ in range(3):
        opt.step(floats(1))
    opt.add_param_group({"params": second})
    second[:] = 5
    reference = floats(1)
    alone = oc.Optimizer(reference, oc.contrib.schedule_free_adamw, {"lr": 0.1}, fused=fused)
    opt.step([floats(1), floats(0)])
    for _ in range(4):
        alone.step(floats(1))
    assert (first[0], second[0]) == (reference[0], 5)


def test_a_users_rule_may_take_anything_from_the_weights(fused):
    def init(params):
        kept = oc.tree.zeros_like(params)
        kept[...] = params != 0
        return {"kept": kept, "size": float(abs(params).max())}

    def update(grads, state, params=None):
        return -state["size"] * state["kept"] * grads, state

    w = floats(0, 0)
    opt = oc.Optimizer(w, oc.GradientTransformation(init, update), fused=fused)
    w[:] = 2, 0
    opt.step(floats(1, 1))
    assert w.tolist() == [0, 0]


@pytest.mark.parametrize("key", ["exp_avg", "sum"])
def test_state_that_was_written_before_the_first_step_stays(fused, key):
    w = floats(0)
    opt = oc.Adam(w, fused=fused) if key == "exp_avg" else oc.Adagrad(w, fused=fused)
    opt.state[0][key][...] = 10
    w[:] = 5
    opt.step(floats(0))
    assert opt.state[0][key][0] == pytest.approx(9 if key == "exp_avg" else 10)


def test_the_state_shows_weights_that_were_loaded_before_the_first_step():
    w = np.zeros(2)
    opt = oc.Optimizer(w, oc.contrib.schedule_free_adamw(1e-3))
    w[:] = 5
    np.testing.assert_allclose(oc.contrib.schedule_free_eval_params(opt.state, w), 5)
