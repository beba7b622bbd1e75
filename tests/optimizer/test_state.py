"""Reading the state, and carrying it from one optimizer to another."""

import copy

import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import assert_close, floats, param, random, refused, unchanged

SCHEDULE = oc.cosine_decay_schedule(0.1, 8)
OPTIMIZERS = {
    "AdamW": lambda params, **options: oc.AdamW(params, lr=SCHEDULE, amsgrad=True, **options),
    "NAdam": lambda params, **options: oc.NAdam(params, clip_norm=1.0, **options),
    "SGD": lambda params, **options: oc.SGD(params, 0.1, momentum=0.9, dampening=0.5, **options),
    "function": lambda params, **options: oc.Optimizer(
        params, oc.lamb, {"learning_rate": SCHEDULE}, **options
    ),
    "transformation": lambda params, **options: oc.Optimizer(params, oc.adam(SCHEDULE), **options),
}


def model():
    return {"bias": random(3), "weight": random(2, 3)}


def train(opt, steps):
    """The bias lacks a gradient at even steps, so that the parameters' counts differ."""
    for step in steps:
        bias = random(3, seed=step) if step % 2 else None
        opt.step({"bias": bias, "weight": random(2, 3, seed=step)})
    return opt


def test_the_state_of_a_class_has_the_keys_of_pytorch(fused):
    w = param(1, 2, grad=(10, 20))
    opt = oc.Adam({"encoder": {"w": w}}, fused=fused)
    opt.step()
    for key in ("encoder.w", 0, w):
        state = opt.state[key]
        assert set(state) == {"step", "exp_avg", "exp_avg_sq"}
        assert state["step"] == 1
        assert_close(state["exp_avg"], [1, 2])
        assert_close(state["exp_avg_sq"], [0.1, 0.4])


def test_the_state_of_an_unknown_parameter_is_a_key_error(fused):
    opt = oc.Adam({"weight": param(1)}, fused=fused)
    with pytest.raises(KeyError, match="wieght"):
        opt.state["wieght"]


def test_the_state_of_a_rule_is_its_own_tree(fused):
    params, grads = {"w": floats(1, 2)}, {"w": floats(10, 20)}
    opt = oc.Optimizer(params, oc.scale_by_adam(), clip_norm=100.0, fused=fused)
    opt.step(grads)
    assert opt.state.count == 1
    assert_close(opt.state.mu["w"], [1, 2])
    opt.step(grads)
    assert opt.state.count == 2
    assert_close(opt.state.mu["w"], [1.9, 3.8])


@pytest.mark.parametrize("pause", [0, 1, 4])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_equals_the_uninterrupted_one_bit_for_bit(kind, pause, fused):
    expected = model()
    uninterrupted = train(OPTIMIZERS[kind](expected, fused=fused), range(7))

    params = model()
    saved = train(OPTIMIZERS[kind](params, fused=fused), range(pause)).state_dict()
    resumed = OPTIMIZERS[kind](params, fused=fused)
    resumed.load_state_dict(saved)
    assert resumed.steps == pause
    train(resumed, range(pause, 7))

    np.testing.assert_equal(params, expected)
    np.testing.assert_equal(resumed.state_dict(), uninterrupted.state_dict())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_state_moves_between_eager_and_fused(kind, fused):
    params, expected = model(), model()
    train(OPTIMIZERS[kind](expected, fused=False), range(6))
    saved = train(OPTIMIZERS[kind](params, fused=not fused), range(3)).state_dict()
    resumed = OPTIMIZERS[kind](params, fused=fused)
    resumed.load_state_dict(saved)
    train(resumed, range(3, 6))
    oc.tree.map(assert_close, params, expected)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_loading_rewinds_an_optimizer_that_has_run(kind, fused):
    params = model()
    opt = train(OPTIMIZERS[kind](params, fused=fused), range(2))
    saved, start = opt.state_dict(), copy.deepcopy(params)
    train(opt, range(2, 5))
    expected = copy.deepcopy(params)

    params.update(start)
    opt.load_state_dict(saved)
    train(opt, range(2, 5))
    np.testing.assert_equal(params, expected)


def test_a_state_dict_is_a_copy_both_ways(fused):
    saved = (source := train(oc.Adam(model(), fused=fused), range(2))).state_dict()
    original = copy.deepcopy(saved)
    params = model()
    busy, idle = oc.Adam(model(), fused=fused), oc.Adam(params, fused=fused)
    busy.load_state_dict(saved)
    idle.load_state_dict(saved)

    with unchanged(idle, params):
        train(source, range(2, 4))
        train(busy, range(2, 4))
    np.testing.assert_equal(saved, original)


def test_loading_leaves_the_parameters_alone(fused):
    params = model()
    oc.Adam(params, fused=fused).load_state_dict(
        train(oc.Adam(model(), fused=fused), range(2)).state_dict()
    )
    np.testing.assert_equal(params, model())


def test_numbers_are_loaded_and_schedules_stay_those_of_the_constructor(fused):
    source = oc.Adam(model(), 0.25, eps=0.125, fused=fused)
    constant, scheduled = oc.Adam(model(), fused=fused), oc.Adam(model(), SCHEDULE, fused=fused)
    for opt in (constant, scheduled):
        opt.load_state_dict(source.state_dict())
        assert opt.param_groups[0]["eps"] == 0.125
    assert (constant.lr, scheduled.lr) == (0.25, SCHEDULE(0))


def test_parameters_in_another_order_are_matched_by_name(fused):
    source = oc.Adam([("a", param(0, grad=(10,))), ("b", param(0, grad=(20,)))], fused=fused)
    source.step()
    a, b = param(0), param(0)
    opt = oc.Adam([("b", b), ("a", a)], fused=fused)
    opt.load_state_dict(source.state_dict())
    assert_close([opt.state[a]["exp_avg"], opt.state[b]["exp_avg"]], [[1], [2]])


@pytest.mark.parametrize(
    ("other", "facts"),
    [
        ({"bias": random(3), "weight": random(3, 2)}, ("weight", "(3, 2)", "(2, 3)")),
        ({"bias": random(4), "weight": random(3, 2)}, ("bias", "weight")),
        ({"bias": random(3)}, ("weight",)),
        (model() | {"gain": random(3)}, ("gain",)),
        ({"bias": random(3), "kernel": random(2, 3)}, ("kernel", "weight")),
    ],
    ids=["shape", "two shapes", "missing", "extra", "renamed"],
)
@pytest.mark.parametrize("kind", ["AdamW", "function"])
def test_the_state_of_other_parameters_is_refused_with_the_differences(kind, other, facts, fused):
    source = OPTIMIZERS[kind](copy.deepcopy(other), fused=False)
    source.step(other)
    params = model()
    opt = train(OPTIMIZERS[kind](params, fused=fused), range(2))
    with refused(opt, params, *facts):
        opt.load_state_dict(source.state_dict())


def test_the_state_of_another_rule_is_refused(fused):
    params = model()
    opt = train(oc.Adam(params, fused=fused), range(2))
    with refused(opt, params, "RMSprop", "Adam"):
        opt.load_state_dict(train(oc.RMSprop(model(), fused=False), range(3)).state_dict())


@pytest.mark.parametrize("foreign", [{}, {"epoch": 3}, None], ids=repr)
def test_what_is_not_a_state_dict_is_refused(foreign, fused):
    params = model()
    opt = train(oc.Adam(params, fused=fused), range(2))
    with refused(opt, params, "state"):
        opt.load_state_dict(foreign)
