"""A gradient of `None` leaves its parameter, and that parameter's own state, as they are."""

import copy

import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import CLASSES, assert_close, floats, param, random, unchanged


@pytest.mark.parametrize("kind", CLASSES)
def test_in_a_class_each_parameter_runs_as_if_it_were_alone(kind, fused):
    present = {"always": range(5), "sometimes": (0, 3), "late": (2, 3, 4), "never": ()}
    params = {name: random(20) for name in present}
    opt = kind(params, lr=0.1, fused=fused)
    for step in range(5):
        grad = random(20, seed=step + 1)
        opt.step({name: grad if step in steps else None for name, steps in present.items()})

    for name, steps in present.items():
        expected = random(20)
        alone = kind([expected], lr=0.1, fused=False)
        for step in steps:
            alone.step([random(20, seed=step + 1)])
        assert_close(params[name], expected, err_msg=name)


def test_neither_decay_nor_momentum_moves_a_parameter_without_a_gradient(fused):
    active, idle = param(1, grad=(1,)), param(1, grad=(1,))
    opt = oc.AdamW([active, idle], lr=0.1, weight_decay=0.5, fused=fused)
    opt.step()
    data, state = idle.data.copy(), copy.deepcopy(dict(opt.state[idle]))
    idle.grad = None
    opt.step()
    np.testing.assert_array_equal(idle.data, data)
    np.testing.assert_equal(dict(opt.state[idle]), state)
    assert (opt.steps, opt.state[active]["step"], opt.state[idle]["step"]) == (2, 2, 1)


def test_a_first_gradient_at_step_1000_moves_as_a_first_step(fused):
    early, late = param(0, grad=(2,)), param(0)
    opt = oc.Adam([early, late], lr=0.125, fused=fused)
    for _ in range(999):
        opt.step()
    late.grad = floats(2)
    opt.step()
    assert_close(late.data, [-0.125])


def test_a_rule_never_sees_none_and_its_shared_state_advances(fused):
    def init(params):
        return {"count": 0, "total": oc.tree.zeros_like(params)}

    def update(grads, state, params=None):
        count = state["count"] + 1
        total = {name: state["total"][name] + grads[name] + 1 for name in ("a", "b")}
        return oc.tree.map(lambda t: count * t, total), {"count": count, "total": total}

    params = {"a": floats(0), "b": floats(0)}
    opt = oc.Optimizer(params, oc.GradientTransformation(init, update), fused=fused)
    opt.step({"a": floats(1), "b": None})
    assert_close([params["a"], params["b"]], [[1 * 2], [0]])
    opt.step({"a": None, "b": floats(4)})
    assert_close([params["a"], params["b"]], [[1 * 2], [2 * 5]])


def test_a_missing_gradient_adds_nothing_to_the_norm(fused):
    a, b = param(0, 0, grad=(3, 4)), param(0, grad=(12,))
    opt = oc.SGD([a, b], clip_norm=1.0, fused=fused)
    opt.step()
    assert opt.grad_norm == pytest.approx(13)
    b.grad = None
    opt.step()
    assert opt.grad_norm == pytest.approx(5)


def test_a_whole_group_may_lack_gradients(fused):
    a, b = param(1), param(1, grad=(1,))
    oc.SGD([{"params": [a]}, {"params": [b]}], lr=0.5, weight_decay=1.0, fused=fused).step()
    assert_close([a.data, b.data], [[1], [0]])


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_step_with_no_gradient_at_all_warns(earlier_steps, fused):
    w = param(1, grad=(1,))
    opt = oc.AdamW([w], fused=fused)
    for _ in range(earlier_steps):
        opt.step()
    opt.zero_grad()
    with unchanged(opt, w), pytest.warns(Warning, match="gradient") as warnings:
        opt.step()
    assert [warning.filename for warning in warnings] == [__file__]


def test_zero_grad_sets_none(fused):
    a, b = param(1, grad=(1,)), param(1, grad=(1,))
    oc.SGD([{"params": [a]}, {"params": [b]}], fused=fused).zero_grad()
    assert a.grad is None
    assert b.grad is None


def test_zero_grad_can_leave_zeros(fused):
    a, b = param(1, 2, grad=(3, 4)), param(1)
    oc.SGD([a, b], fused=fused).zero_grad(set_to_none=False)
    np.testing.assert_array_equal(a.grad, floats(0, 0), strict=True)
    assert b.grad is None
