"""Every rule resumes bit for bit in a fresh optimizer, under names that stay the same."""

import os

import numpy as np
import pytest

import optimcore as oc
from tests.checkpoints.helpers import ALL_OPTIONS, BAD_CALL, bits, everything, model
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS

CALLS = 10


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def take(case, optimizer, params, call, grads):
    size = np.nan if call == BAD_CALL and optimizer.loss_scale > 1 else optimizer.loss_scale
    for name, param in params.items():
        param.grad = None if grads[name] is None else np.asarray(grads[name] * size)
    data = {name: param.data * 1 for name, param in params.items()}
    filled = {name: 0 * data[name] if grad is None else grad for name, grad in grads.items()}
    optimizer.step(extra=case.extra and case.extra(data, filled, call))


def assert_resumes(case, path, pauses, **options):
    """The second run is saved, and replaced by a fresh one with other weights, at each pause."""

    def fresh(seed):
        params = model(seed, shapes=case.shapes)
        return problem.make_optimizer(case, params, **options), params

    straight, resumed = fresh(0), fresh(0)
    for call, grads in enumerate(problem.gradients(CALLS, "float32", case.missing, case.shapes)):
        if call in pauses:
            oc.save(path, resumed[0])
            resumed = fresh(99)
            oc.load(path, resumed[0])
        take(case, *straight, call, grads)
        take(case, *resumed, call, grads)
    assert straight[0].steps >= 4
    assert everything(*resumed) == everything(*straight)


@pytest.mark.parametrize("case", FUNCTIONS + CLASSES, ids=str)
def test_eager_with_all_options(case, path):
    """Before the first step, just after a skip, and in the middle of a window."""
    options = ALL_OPTIONS | ({"update_every": 1} if case.call.name == "SparseAdam" else {})
    assert_resumes(case, path, (0, BAD_CALL + 1, 7), fused=False, **options)


@pytest.mark.parametrize(
    "case", {case.call.name: case for case in FUNCTIONS + CLASSES}.values(), ids=str
)
def test_fused(case, path):
    assert_resumes(case, path, (5,), fused=True)


SEARCHES = {
    "LBFGS": lambda p: oc.LBFGS(p, lr=0.01, max_iter=2, history_size=3),
    "strong_wolfe": lambda p: oc.LBFGS(
        p, max_iter=2, history_size=3, line_search_fn="strong_wolfe"
    ),
    "lbfgs": lambda p: oc.Optimizer(p, oc.lbfgs(memory_size=3)),
    "backtracking": lambda p: oc.Optimizer(
        p, oc.chain(oc.sgd(1.0), oc.scale_by_backtracking_linesearch(10))
    ),
}


@pytest.mark.parametrize("pause", [0, 1, 4])
@pytest.mark.parametrize("search", SEARCHES)
def test_searches(search, pause, path):
    def closure(params):
        loss = sum(float(np.sum((x - 1) ** 4)) for x in oc.tree.leaves(params))
        return loss, oc.tree.map(lambda x: np.asarray(4 * (x - 1) ** 3), params)

    first, second = (problem.random_tree(seed, "float64") for seed in (0, 1))
    straight, resumed = SEARCHES[search](first), SEARCHES[search](second)
    for _ in range(pause):
        straight.step(closure)
    oc.save(path, straight)
    oc.load(path, resumed)
    for _ in range(3):
        assert resumed.step(closure) == straight.step(closure)
    assert bits([second, resumed.state_dict()]) == bits([first, straight.state_dict()])
