"""Bad hyperparameters are refused by name, and unusual good ones work."""

import inspect
import math

import numpy as np
import pytest

import optimcore as oc
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, REFUSALS, SCHEDULES

NUMERIC = (int, float, float | None, oc.ScalarOrSchedule, oc.ScalarOrSchedule | None)
MAY_BE_NEGATIVE = {
    "f_min",
    "r",
    "scale_factor",
    "global_scale",
    "beta2_decay",
    "lower_bound",
    "step_size",
    "value",
    "init_value",
    "peak_value",
    "end_value",
}


def make(call, **overrides):
    leading = [problem.parameters("float32")] if inspect.isclass(call.function(oc)) else []
    return call.make(oc, *leading, **overrides)


def numeric_arguments():
    """Yield each numeric argument of each name, with a call that gives nothing by position."""
    calls = {
        case.call.name: case.call for case in FUNCTIONS + CLASSES + SCHEDULES if not case.call.args
    }
    for call in calls.values():
        for name, parameter in inspect.signature(call.function(oc)).parameters.items():
            if parameter.annotation in NUMERIC:
                yield pytest.param(call, name, id=f"{call.name}-{name}")


@pytest.mark.parametrize(("call", "name"), list(numeric_arguments()))
def test_bad_number_is_refused_by_name(call, name):
    with pytest.raises(TypeError, match=rf"\b{name} must be .*convert it with float"):
        make(call, **{name: "1e-3"})
    with pytest.raises(ValueError, match=rf"\b{name} must be .*nan"):
        make(call, **{name: math.nan})
    if name not in MAY_BE_NEGATIVE and (call.name, name) != ("cosine_decay_schedule", "alpha"):
        with pytest.raises(ValueError, match=rf"\b{name} must be .*-0\.5"):
            make(call, **{name: -0.5})


@pytest.mark.parametrize("refusal", REFUSALS, ids=str)
def test_refusal(refusal):
    with pytest.raises((ValueError, TypeError), match=refusal.message):
        make(refusal.call)


@pytest.mark.parametrize("wrap", [np.float64, np.asarray])
@pytest.mark.parametrize("case", FUNCTIONS, ids=str)
def test_numpy_hyperparameters_promote_nothing(case, wrap):
    floats = {name: wrap(x) for name, x in case.call.kwargs.items() if type(x) is float}
    tx, params = make(case.call, **floats), problem.parameters("float32", case.shapes)
    updates, _ = tx.update(params, tx.init(params), params, **case.keywords(params, params, 0))
    assert problem.layout(updates) == problem.layout(params)


@pytest.mark.parametrize("bad", [math.nan, -0.1])
def test_bad_scheduled_rate_gives_the_step(bad):
    tx = oc.sgd(lambda count: 0.1 if count < 2 else bad)
    with pytest.raises(ValueError, match=r"learning rate .* at step 2"):
        problem.run_functional(tx, 3, "float32")


@pytest.mark.parametrize("tx", [oc.adamw(0.1), oc.scale_by_trust_ratio()])
def test_rule_that_reads_parameters_asks_for_them(tx):
    params = problem.parameters("float32")
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))


def test_mask_of_another_structure_is_refused():
    with pytest.raises(ValueError, match="mask must be a tree of booleans like the parameters"):
        oc.adamw(0.1, mask={"other": True}).init(problem.parameters("float32"))


def test_chain_refuses_the_state_of_another():
    params = problem.parameters("float32")
    with pytest.raises(ValueError, match="3 transformations but got 2 states"):
        oc.adamw(0.1).update(params, oc.adam(0.1).init(params), params)
