"""Any Python callable of the step count can stand for a number."""

import math

import pytest

import optimcore as oc
from tests.optimizer.helpers import assert_close, param, refused

WITH_RATE = {
    "class": lambda w, rate, fused: oc.SGD([w], lr=rate, fused=fused),
    "function": lambda w, rate, fused: oc.Optimizer(
        [w], oc.sgd, {"learning_rate": rate}, fused=fused
    ),
    "transformation": lambda w, rate, fused: oc.Optimizer([w], oc.sgd(rate), fused=fused),
}


def rates_applied(opt, w, steps):
    """Read the rates off plain descent with a gradient of 1."""
    rates = []
    for _ in range(steps):
        w.data[...] = 0
        opt.step()
        rates.append(-w.data.item())
    return rates


@pytest.mark.parametrize("form", WITH_RATE)
def test_a_schedule_is_plain_python_given_the_count_from_zero(form, fused):
    def schedule(step):
        return [1.0, 0.5][step] if step < 2 else 1 / math.factorial(step + 1)

    w = param(0, grad=(1,))
    opt = WITH_RATE[form](w, schedule, fused)
    assert_close(rates_applied(opt, w, 4), [1, 0.5, 1 / 6, 1 / 24])
    assert opt.steps == 4


def test_lr_reads_the_rate_of_the_next_step(fused):
    opt = oc.SGD([param(0, grad=(1,))], lr=oc.linear_schedule(1.0, 0.0, 4), fused=fused)
    assert opt.lr == 1.0
    opt.step()
    assert opt.lr == 0.75


def test_setting_lr_replaces_a_schedule_and_may_set_one(fused):
    w = param(0, grad=(1,))
    opt = oc.SGD([w], lr=lambda step: 1.0 + step, fused=fused)
    assert_close(rates_applied(opt, w, 2), [1, 2])
    opt.lr = 0.5
    assert_close(rates_applied(opt, w, 2), [0.5, 0.5])
    opt.lr = lambda step: 10.0 * step
    assert_close(rates_applied(opt, w, 2), [40, 50])


def test_each_group_may_have_its_own_schedule(fused):
    a, b = param(0, grad=(1,)), param(0, grad=(1,))
    groups = [{"params": [a]}, {"params": [b], "lr": lambda step: 10.0**step}]
    opt = oc.SGD(groups, lr=lambda step: 1.0 + step, fused=fused)
    opt.step()
    opt.step()
    assert_close([a.data, b.data], [[-3], [-11]])


def test_any_argument_with_a_numeric_default_takes_a_schedule(fused):
    w = param(1, grad=(0,))
    opt = oc.SGD([w], lr=1.0, weight_decay=lambda step: 0.25 * step, fused=fused)
    for _ in range(3):
        opt.step()
    assert_close(w.data, [0.75 * 0.5])


@pytest.mark.parametrize("bad", [math.nan, -0.5], ids=str)
@pytest.mark.parametrize("form", WITH_RATE)
def test_a_bad_scheduled_rate_is_refused_with_its_step(form, bad, fused):
    w = param(0, grad=(1,))
    opt = WITH_RATE[form](w, lambda step: bad if step == 7 else 1.0, fused)
    for _ in range(7):
        opt.step()
    with refused(opt, w, "step 7", str(bad)):
        opt.step()


@pytest.mark.parametrize("form", WITH_RATE)
def test_an_exception_in_a_schedule_changes_nothing(form, fused):
    w = param(0, grad=(1,))
    opt = WITH_RATE[form](w, lambda step: float(["1.0", "oops"][step]), fused)
    opt.step()
    with refused(opt, w, "oops"):
        opt.step()


def test_a_warm_up_of_no_steps_starts_at_the_peak(fused):
    w = param(0, grad=(1,))
    schedule = oc.warmup_cosine_decay_schedule(0.0, 2.0, warmup_steps=0, decay_steps=2)
    assert_close(rates_applied(oc.SGD([w], lr=schedule, fused=fused), w, 3), [2, 1, 0])


@pytest.mark.parametrize(
    "make",
    [lambda: oc.linear_schedule(2.0, 0.5, 0), lambda: oc.cosine_decay_schedule(2.0, 0, alpha=0.25)],
    ids=["linear", "cosine"],
)
def test_a_phase_of_no_steps_gives_its_end_value(make, fused):
    w = param(0, grad=(1,))
    assert_close(rates_applied(oc.SGD([w], lr=make(), fused=fused), w, 2), [0.5, 0.5])
