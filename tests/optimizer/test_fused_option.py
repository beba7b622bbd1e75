"""The option `fused`, the fall back to eager code, and `explain`."""

import inspect
import math
import re
from pathlib import Path

import array_api_strict
import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import assert_close, floats, param, refused, stateless


def through_float(grad, param):
    return -grad / float(grad.sum())


def through_math(grad, param):
    return -grad / math.sqrt(grad.sum() ** 2)


def through_numpy(grad, param):
    return -np.asarray(grad) / 4


UNTRACEABLE = [through_float, through_math, through_numpy]


def names_the_line_of(function, text):
    line = inspect.getsourcelines(function)[1] + 1
    return re.search(rf"{re.escape(Path(__file__).name)}\D{{1,10}}{line}\b", text) is not None


def counting_descent(calls):
    """Plain descent as a function of its rate, which notes each run of its Python code."""

    def descent(learning_rate):
        def move(grad, param):
            calls.append(None)
            return -learning_rate * grad

        return stateless(move)

    return descent


@pytest.mark.parametrize("function", UNTRACEABLE)
def test_by_default_an_untraceable_rule_runs_eagerly_and_warns_once(function):
    w = param(0, 0, grad=(1, 3))
    with pytest.warns(Warning) as warnings:
        opt = oc.Optimizer([w], stateless(function))
        for _ in range(4):
            opt.step()
    assert_close(w.data, [-1, -3])
    (warning,) = warnings
    assert names_the_line_of(function, str(warning.message)), warning.message
    assert not opt.step_info().fused
    assert names_the_line_of(function, opt.step_info().reason)
    assert opt.step_info().reason in opt.explain()


@pytest.mark.parametrize("function", UNTRACEABLE)
def test_true_raises_with_the_line_rather_than_run_eagerly(function):
    w = param(0, 0, grad=(1, 3))
    opt = oc.Optimizer([w], stateless(function), fused=True)
    line = inspect.getsourcelines(function)[1] + 1
    for _ in range(2):
        with refused(opt, w, Path(__file__).name, str(line)):
            opt.step()


@pytest.mark.parametrize("function", UNTRACEABLE)
def test_false_runs_any_rule_without_a_warning(function):
    w = param(0, 0, grad=(1, 3))
    opt = oc.Optimizer([w], stateless(function), fused=False)
    opt.step()
    assert_close(w.data, [-0.25, -0.75])
    assert opt.step_info().reason == "fused=False"


def test_arrays_with_no_back_end_run_eagerly_without_a_warning():
    w = oc.Param(array_api_strict.ones(2), grad=array_api_strict.ones(2))
    opt = oc.SGD([w], lr=0.25)
    opt.step()
    assert float(w.data[0]) == 0.75
    assert not opt.step_info().fused


def test_true_raises_for_arrays_with_no_back_end():
    w = oc.Param(array_api_strict.ones(2), grad=array_api_strict.ones(2))
    with pytest.raises((ValueError, TypeError), match=r"array.api.strict"):
        oc.SGD([w], lr=0.25, fused=True).step()
    assert float(w.data[0]) == 1


def test_false_runs_the_python_of_the_rule_at_each_step():
    calls = []
    opt = oc.Optimizer([param(0, grad=(1,))], counting_descent(calls)(1.0), fused=False)
    opt.step()
    calls.clear()
    opt.step()
    assert len(calls) == 1


@pytest.mark.parametrize("fused", [None, True])
def test_new_rates_and_missing_gradients_are_not_traced_again(fused):
    def descent(learning_rate):
        return stateless(lambda grad, param: -learning_rate * grad)

    a, b = floats(0), floats(0)
    opt = oc.Optimizer([a, b], descent, {"learning_rate": 1.0}, fused=fused)
    opt.step([floats(1), floats(1)])

    opt.lr = 10.0
    opt.step([floats(1), None])
    opt.param_groups[0]["lr"] = 100.0
    opt.step([None, floats(1)])
    opt.lr = lambda step: 1000.0 * step
    opt.step([floats(1), floats(1)])

    assert_close([a, b], [[-3011], [-3101]])
    assert opt.step_info().traces == 1


def test_an_error_in_the_rule_reaches_the_caller_and_changes_nothing(fused):
    def move(grad, param):
        if grad.shape == (2,):
            raise ValueError("no pairs, please")
        return -grad

    params = [param(1, grad=(1,)), param(1, 2, grad=(1, 1))]
    opt = oc.Optimizer(params, stateless(move), fused=fused)
    with refused(opt, params, "no pairs, please"):
        opt.step()


@pytest.mark.parametrize(
    ("clip_norm", "passes", "traffic"),
    [(None, "1 pass", "28 bytes"), (1.0, "2 passes", "32 bytes")],
)
def test_explain_gives_the_back_end_the_passes_and_the_traffic(clip_norm, passes, traffic):
    opt = oc.AdamW([param(1, 2, grad=(1, 1))], clip_norm=clip_norm)
    opt.step()
    explanation = opt.explain()
    assert "numpy" in explanation.lower()
    assert passes in explanation
    assert traffic in explanation


def test_explain_shows_the_kernels_only_on_request():
    opt = oc.Adam([param(1, 2, grad=(1, 1))])
    opt.step()
    assert "llvm.sqrt" in opt.explain(source=True)
    assert "llvm.sqrt" not in opt.explain()


def test_explain_before_the_first_step_takes_no_step(fused):
    w = param(1, 2, grad=(1, 1))
    opt = oc.Adam([w], fused=fused)
    assert opt.explain()
    assert opt.steps == 0
    np.testing.assert_array_equal(w.data, [1, 2])


def test_repr_gives_the_class_the_hyperparameters_and_the_options(fused):
    text = repr(oc.AdamW([param(1)], lr=0.125, weight_decay=0.375, clip_norm=2.5, fused=fused))
    assert text.startswith("AdamW")
    for fact in ("lr=0.125", "weight_decay=0.375", "clip_norm=2.5"):
        assert fact in text


def test_repr_names_the_function_of_a_rule(fused):
    text = repr(oc.Optimizer([param(1)], oc.lion, {"learning_rate": 0.125}, fused=fused))
    assert "lion" in text
    assert "0.125" in text
