"""What `step` takes besides gradients: a closure, `value` and `extra`."""

import pytest

import optimcore as oc
from tests.optimizer.helpers import assert_close, error_naming, floats, param, refused

CALLS = {
    "first argument": lambda opt, closure: opt.step(closure),
    "keyword": lambda opt, closure: opt.step(closure=closure),
}


def test_without_a_closure_step_returns_nothing_and_counts(fused):
    opt = oc.SGD([param(1, grad=(1,))], fused=fused)
    assert opt.steps == 0
    assert opt.step() is None
    assert opt.steps == 1


@pytest.mark.parametrize("call", CALLS)
def test_for_objects_a_closure_fills_grad_and_returns_the_loss(call, fused):
    w = param(4)
    opt = oc.SGD([w], lr=0.25, fused=fused)
    seen = []

    def closure():
        seen.append(w.data.item())
        w.grad = 2 * w.data
        return w.data.item() ** 2

    assert [CALLS[call](opt, closure) for _ in range(3)] == [16, 4, 1]
    assert seen == [4, 2, 1]


@pytest.mark.parametrize("call", CALLS)
def test_for_plain_arrays_a_closure_returns_the_loss_and_the_gradients(call, fused):
    def closure(params):
        return params["w"].item() ** 2, {"w": 2 * params["w"]}

    w = floats(4)
    opt = oc.SGD({"w": w}, lr=0.25, fused=fused)
    assert [CALLS[call](opt, closure) for _ in range(3)] == [16, 4, 1]
    assert_close(w, [0.5])


def test_for_plain_arrays_a_loss_alone_is_refused(fused):
    params = [floats(4)]
    opt = oc.Adam(params, fused=fused)
    with refused(opt, params, "loss", "grads"):
        opt.step(lambda params: 1.0)


def test_gradients_and_a_closure_together_are_refused(fused):
    params = [floats(4)]
    opt = oc.Adam(params, fused=fused)
    with refused(opt, params, "closure", "grad"):
        opt.step([floats(1)], closure=lambda params: (1.0, [floats(2)]))


def test_an_exception_in_the_closure_changes_nothing(fused):
    def closure():
        raise ValueError("the batch is empty")

    w = param(4, grad=(1,))
    opt = oc.Adam([w], fused=fused)
    opt.step()
    with refused(opt, w, "the batch is empty"):
        opt.step(closure)


def scaled_by_keyword(name):
    def update(grads, state, params=None, **extra):
        return oc.tree.map(lambda g: extra[name] * g, grads), state

    return oc.GradientTransformationExtraArgs(lambda params: (), update)


def test_value_reaches_the_rule_anew_at_each_step(fused):
    w = param(0, grad=(1,))
    opt = oc.Optimizer([w], oc.chain(oc.clip(5.0), scaled_by_keyword("value")), fused=fused)
    for value in (1.0, 10.0, 100.0):
        opt.step(value=value)
    assert_close(w.data, [111])


@pytest.mark.parametrize("make", [float, lambda x: floats(x, x)], ids=["number", "array"])
def test_extra_reaches_the_rule_anew_at_each_step(make, fused):
    w = param(0, 0, grad=(1, 2))
    opt = oc.Optimizer([w], scaled_by_keyword("gain"), fused=fused)
    for gain in (1, 10, 100):
        opt.step(extra={"gain": make(gain)})
    assert_close(w.data, [111, 222])


def test_a_rule_that_asks_for_no_keywords_still_takes_the_loss(fused):
    w = param(1, grad=(1,))
    oc.SGD([w], lr=1.0, fused=fused).step(value=3.0)
    assert_close(w.data, [0])


def test_a_rule_that_is_neither_transformation_nor_function_is_refused(fused):
    with error_naming("rule", "transformation", "adam"):
        oc.Optimizer([param(1)], "adam", fused=fused)
