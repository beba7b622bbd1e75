"""Hooks and constraints, against what tf-keras itself gave, and when they fail."""

import copy
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import mygrad
import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import keras
from tests.compat.keras_cases import run
from tests.compat.keras_hook_cases import cases, train

RECORDED = json.loads(Path(__file__).with_name("keras_vectors.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


class Variable(oc.Param):
    def __init__(self, data, constraint=None):
        super().__init__(data)
        self.constraint = constraint


OPS = SimpleNamespace(
    abs=np.abs,
    read=lambda var: var.data,
    cast=lambda x, dtype: dtype.type(x),
    assign=lambda var, x: np.copyto(var.data if isinstance(var, Variable) else var, x),
    key=lambda var: ("cpu", var.data.dtype),
    variable=Variable,
    tensor=np.asarray,
)
CASES = cases(keras, OPS)


def everything(opt, variables):
    return [variable.data.copy() for variable in variables] + opt.get_weights()


def doubled(pairs):
    for grad, variable in pairs:
        grad *= 2
        yield grad, variable


@pytest.mark.parametrize("case", CASES)
def test_variables_and_weights_are_those_of_keras(case):
    opt, recorded = CASES[case](), RECORDED[f"hooks/{case}"]
    ours = everything(opt, train(case, opt, OPS))
    for found, expected in zip(ours, recorded["variables"] + recorded["weights"], strict=True):
        np.testing.assert_allclose(found, np.array(expected), rtol=1e-12, atol=1e-15, strict=True)
    assert not opt.step_info().fused
    with pytest.raises(TypeError, match="apply_gradients"):
        opt.step()


@pytest.mark.parametrize("case", ["rate_adam", "functions", "own", "constraint_adam"])
def test_a_run_resumes_bit_for_bit(case, tmp_path):
    first, second = CASES[case](), CASES[case]()
    variables = train(case, first, OPS)
    resumed = [Variable(np.zeros_like(v.data), v.constraint) for v in variables]
    second.build(resumed)
    oc.save(tmp_path / "run", first)
    oc.load(tmp_path / "run", second)
    run(first, variables, {})
    run(second, resumed, {})
    np.testing.assert_equal(everything(second, resumed), everything(first, variables))


@pytest.mark.parametrize(
    "hook",
    [
        "_prepare",
        "_prepare_local",
        "_decayed_lr",
        "_transform_unaggregated_gradients",
        "_aggregate_gradients",
        "gradient_aggregator",
        "_transform_gradients",
        "constraint",
    ],
)
def test_an_error_in_a_hook_changes_nothing(hook):
    opt, variables = keras.Adam(), [Variable(np.ones(2)), Variable(np.ones(2))]
    opt.apply_gradients((np.ones(2), v) for v in variables)
    before = everything(opt, variables)

    def fail(*arguments):
        opt.get_slot(variables[0], "m")[...] = 7
        raise ZeroDivisionError

    setattr(variables[1] if hook == "constraint" else opt, hook, fail)
    with pytest.raises(ZeroDivisionError):
        opt.apply_gradients((np.ones(2), v) for v in variables)
    np.testing.assert_equal(everything(opt, variables), before)


@pytest.mark.parametrize(
    ("transformer", "constraint", "message"),
    [
        (lambda pairs: None, None, "must return pairs"),
        (lambda pairs: [g for g, _ in pairs], None, "must be a pair"),
        (lambda pairs: [(g[:1], v) for g, v in pairs], None, "shape"),
        (lambda pairs: [(g * np.nan, v) for g, v in pairs], None, "NaN"),
        (list, lambda w: None, "constraint of variable"),
        (list, np.sum, "constraint of variable"),
    ],
)
def test_a_bad_result_of_a_hook_is_refused(transformer, constraint, message):
    w = Variable(np.ones(2), constraint)
    opt = keras.Adam(gradient_transformers=[transformer])
    with pytest.raises((TypeError, ValueError), match=message):
        opt.apply_gradients([(np.ones(2), w)])
    np.testing.assert_equal(everything(opt, [w]), [[1, 1], 0, [0, 0], [0, 0]])


def test_a_transformer_may_mend_a_nan():
    w, opt = np.zeros(2), keras.SGD(1.0)
    opt.gradient_transformers.append(lambda pairs: [(np.nan_to_num(g), v) for g, v in pairs])
    opt.apply_gradients([(np.array([np.nan, 1]), w)])
    assert w.tolist() == [0, -1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_functions_and_they_spare_the_callers_gradient(clone):
    w, grad = np.zeros(1), np.ones(1)
    opt = clone(keras.SGD(1.0, gradient_aggregator=doubled, gradient_transformers=[doubled]))
    opt.apply_gradients([(grad, w)])
    assert (w[0], grad[0]) == (-4, 1)


def test_what_a_step_with_hooks_cannot_do_is_refused():
    with pytest.raises(ValueError, match=r"update_every.*gradient_transformers"):
        keras.SGD(gradient_transformers=[doubled], update_every=2)
    with pytest.raises(ValueError, match=r"fused.*constraint"):
        keras.SGD(fused=True).apply_gradients([(np.ones(1), Variable(np.ones(1), np.abs))])
    for keywords in ({"gradient_transformers": doubled}, {"gradient_aggregator": [doubled]}):
        with pytest.raises(TypeError, match="function"):
            keras.SGD(**keywords)


def test_minimize_calls_its_hooks():
    class Scaling(keras.SGD):
        def _transform_loss(self, loss):
            return 2 * loss

        def _get_gradients(self, tape, loss, var_list, grad_loss=None):
            return [(g + 1, v) for g, v in super()._get_gradients(tape, loss, var_list, grad_loss)]

        def _compute_gradients(self, loss, var_list, grad_loss=None, tape=None):
            return doubled(super()._compute_gradients(loss, var_list, grad_loss, tape))

    w = mygrad.tensor([0.0])
    Scaling(1.0).minimize(lambda: w.sum(), [w])
    assert w.data.tolist() == [-6]


def test_transformers_come_after_the_clipping():
    w = np.zeros(1)
    keras.SGD(1.0, clipnorm=0.5, gradient_transformers=[doubled]).apply_gradients([(np.ones(1), w)])
    assert w[0] == -1
