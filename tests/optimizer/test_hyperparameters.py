"""Hyperparameters: what is accepted, what is refused, and setting them between steps."""

import math

import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import (
    CLASSES,
    assert_close,
    error_naming,
    param,
    refused,
    stateless,
)

BAD_RATES = [-0.5, math.nan, math.inf, "1e-3"]
# The argument, its bad value, and what the error must show of each.
BAD_ADAM_ARGUMENTS = [
    *(("lr", rate, ("lr", str(rate))) for rate in BAD_RATES),
    ("betas", (1.0, 0.999), ("beta", "1.0")),
    ("betas", (0.9, -0.5), ("beta", "-0.5")),
    ("betas", (0.9, math.nan), ("beta", "nan")),
    ("betas", (0.9,), ("beta",)),
    ("eps", -0.5, ("eps", "-0.5")),
    ("weight_decay", -0.5, ("weight_decay", "-0.5")),
]


@pytest.mark.parametrize(("name", "value", "facts"), BAD_ADAM_ARGUMENTS, ids=str)
def test_a_bad_value_is_refused_at_construction(name, value, facts, fused):
    with error_naming(*facts):
        oc.AdamW([param(1)], fused=fused, **{name: value})


@pytest.mark.parametrize(("name", "value", "facts"), BAD_ADAM_ARGUMENTS, ids=str)
def test_a_bad_value_is_refused_on_assignment_to_a_group(name, value, facts, fused):
    w = param(1, grad=(1,))
    opt = oc.AdamW([w], fused=fused)
    opt.step()
    before = opt.param_groups[0][name]
    with refused(opt, w, *facts):
        opt.param_groups[0][name] = value
    assert opt.param_groups[0][name] == before


@pytest.mark.parametrize("rate", BAD_RATES, ids=str)
@pytest.mark.parametrize("kind", CLASSES)
def test_every_class_refuses_a_bad_rate(kind, rate, fused):
    w = param(1)
    with error_naming("lr", str(rate)):
        kind([w], lr=rate, fused=fused)
    opt = kind([w], lr=0.25, fused=fused)
    with refused(opt, w, "lr", str(rate)):
        opt.lr = rate
    assert opt.lr == 0.25


@pytest.mark.parametrize("rate", BAD_RATES, ids=str)
def test_a_function_refuses_a_bad_rate(rate, fused):
    w = param(1)
    with error_naming("learning_rate", str(rate)):
        oc.Optimizer([w], oc.lion, {"learning_rate": rate}, fused=fused)
    opt = oc.Optimizer([w], oc.lion, {"learning_rate": 0.25}, fused=fused)
    with refused(opt, w, str(rate)):
        opt.lr = rate
    assert opt.lr == 0.25


@pytest.mark.parametrize("limit", [0, -0.5, math.nan, "1.0"], ids=str)
@pytest.mark.parametrize("option", ["clip_norm", "clip_value"])
def test_a_bad_clipping_limit_is_refused(option, limit, fused):
    w = param(1)
    with error_naming(option, str(limit)):
        oc.Adam([w], fused=fused, **{option: limit})
    opt = oc.Adam([w], fused=fused, **{option: 1.0})
    with refused(opt, w, option, str(limit)):
        setattr(opt, option, limit)


def test_a_rate_of_zero_moves_the_state_but_not_the_parameter(fused):
    w = param(1, 2, grad=(10, 20))
    opt = oc.AdamW([w], lr=0, fused=fused)
    opt.step()
    np.testing.assert_array_equal(w.data, [1, 2])
    assert_close(opt.state[0]["exp_avg"], [1, 2])


@pytest.mark.parametrize(
    "arguments",
    [
        {"lr": np.float64(0.5)},
        {"lr": np.float32(0.5)},
        {"lr": np.array(0.5)},
        {"lr": lambda step: np.float64(0.5)},
        {"lr": 0.5, "betas": [0.9, 0.999]},
        {"lr": 0.5, "betas": (np.float64(0.9), np.float64(0.999)), "eps": np.float64(1e-8)},
    ],
    ids=["float64", "float32", "0-d array", "schedule of float64", "list", "float64 betas"],
)
def test_numpy_numbers_and_lists_work_and_promote_nothing(arguments, fused):
    w = param(1, 2, grad=(3, -3))
    opt = oc.Adam([w], fused=fused, **arguments)
    opt.step()
    assert_close(w.data, [0.5, 2.5])
    assert w.data.dtype == opt.state[0]["exp_avg"].dtype == np.float32


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("learning_rate", "lr"),
        ("epsilon", "eps"),
        ("beta1", "betas"),
        ("weight_decy", "weight_decay"),
        ("clipnorm", "clip_norm"),
    ],
)
def test_an_unknown_keyword_is_refused_with_the_right_name(wrong, right, fused):
    with pytest.raises(TypeError, match=rf"(?s){wrong}.*\b{right}\b"):
        oc.AdamW([param(1)], fused=fused, **{wrong: 0.1})


def test_an_unknown_hyperparameter_of_a_function_is_refused_with_the_right_name(fused):
    with error_naming("weight_decy", "weight_decay"):
        oc.Optimizer([param(1)], oc.lion, {"learning_rate": 1, "weight_decy": 0.1}, fused=fused)


def test_setting_lr_reaches_every_group_at_the_next_step(fused):
    a, b = param(0, grad=(1,)), param(0, grad=(1,))
    opt = oc.SGD([{"params": [a]}, {"params": [b]}], lr=1.0, fused=fused)
    opt.step()
    assert opt.lr == 1.0
    opt.lr = 0.25
    opt.step()
    assert_close([a.data, b.data], [[-1.25], [-1.25]])
    assert [opt.lr, *(group["lr"] for group in opt.param_groups)] == [0.25] * 3


def test_setting_the_rate_of_a_group_leaves_the_others(fused):
    a, b = param(0, grad=(1,)), param(0, grad=(1,))
    opt = oc.SGD([{"params": [a]}, {"params": [b]}], lr=1.0, fused=fused)
    opt.step()
    opt.param_groups[1]["lr"] *= 0.25
    opt.step()
    assert_close([a.data, b.data], [[-2], [-1.25]])
    assert opt.lr == 1.0


def test_a_decay_that_was_zero_can_be_switched_on(fused):
    w = param(1, grad=(0,))
    opt = oc.SGD([w], lr=1.0, fused=fused)
    opt.step()
    opt.param_groups[0]["weight_decay"] = 0.25
    opt.step()
    assert_close(w.data, [0.75])


def test_an_argument_that_is_not_a_number_can_be_set(fused):
    w = param(0, grad=(1,))
    opt = oc.SGD([w], lr=1.0, fused=fused)
    opt.step()
    opt.param_groups[0]["maximize"] = True
    opt.step()
    assert_close(w.data, [0])


def test_lr_stands_for_the_learning_rate_of_a_function(fused):
    w = param(0, grad=(1,))
    opt = oc.Optimizer([w], oc.sgd, {"learning_rate": 1.0}, fused=fused)
    opt.step()
    assert opt.lr == 1.0
    opt.lr = 0.25
    opt.step()
    assert_close(w.data, [-1.25])


def test_a_ready_transformation_has_no_lr_and_names_the_other_form(fused):
    w = param(1)
    opt = oc.Optimizer([w], oc.sgd(0.1), fused=fused)
    with error_naming("function", "hyperparam"):
        _ = opt.lr
    with refused(opt, w, "function", "hyperparam"):
        opt.lr = 0.5


def test_a_ready_transformation_takes_no_hyperparams(fused):
    with error_naming("function", "hyperparam"):
        oc.Optimizer([param(1)], oc.sgd(0.1), {"learning_rate": 0.5}, fused=fused)


def test_a_function_among_the_hyperparameters_is_not_a_schedule(fused):
    def shaped_descent(learning_rate, shape=None):
        return stateless(lambda g, p: -learning_rate * shape(g))

    w = param(0, grad=(3,))
    hyperparams = {"learning_rate": 1.0, "shape": lambda g: g * g}
    oc.Optimizer([w], shaped_descent, hyperparams, fused=fused).step()
    assert_close(w.data, [-9])


def test_a_mask_is_not_a_schedule(fused):
    params = {"w": param(1, grad=(0,)), "b": param(1, grad=(0,))}
    hyperparams = {
        "learning_rate": 1.0,
        "weight_decay": 0.25,
        "mask": lambda tree: {name: name == "w" for name in tree},
    }
    oc.Optimizer(params, oc.adamw, hyperparams, fused=fused).step()
    assert_close([params["w"].data, params["b"].data], [[0.75], [1]])


def test_a_function_that_would_ignore_assignments_is_refused():
    with pytest.raises(TypeError, match="inject_hyperparams"):
        oc.Optimizer([np.ones(2)], oc.inject_hyperparams(oc.adam), {"learning_rate": 0.1})
