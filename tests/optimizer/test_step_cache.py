"""A disturbance costs one slow step at most, and what was traced before is not traced again."""

import copy
import gc
import weakref
from collections.abc import Callable
from typing import Annotated

import numpy as np
import pytest

import optimcore as oc
from tests.engine.helpers import assert_trees_close
from tests.rules import problem
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each


def ones(dtype=np.float32):
    return [np.ones((3, 4), dtype), np.ones(5, dtype)]


def counts(opt):
    info = opt.step_info()
    return np.array([info.slow_steps, info.traces])


def assign_and_undo(opt, key, value):
    group = opt.param_groups[0]
    before, group[key] = group[key], value
    opt.step(ones())
    group[key] = before


def with_clipping_for_a_step(opt):
    opt.clip_value = 0.5
    opt.step(ones())
    opt.clip_value = None


def refused_step(opt):
    with pytest.raises(ValueError, match="shape"):
        opt.step(ones()[::-1])


# Each with the slow steps and the traces that it may cost, the next usual step included.
DISTURBANCES = {
    "float64 gradients": (lambda opt: opt.step(ones(np.float64)), 1, 1),
    "float16 gradients": (lambda opt: opt.step(ones(np.float16)), 1, 1),
    "integer gradients": (lambda opt: opt.step(ones(np.int8)), 1, 0),
    "byte-swapped gradients": (lambda opt: opt.step(ones(np.dtype("f4").newbyteorder())), 1, 0),
    "a missing gradient": (lambda opt: opt.step([None, ones()[1]]), 0, 0),
    "a transposed gradient": (lambda opt: opt.step([np.ones((4, 3), "f4").T, None]), 0, 0),
    "a refused step": (refused_step, 0, 0),
    "a loss": (lambda opt: opt.step(ones(), value=1.0), 1, 1),
    "a new rate": (lambda opt: assign_and_undo(opt, "lr", 0.5), 0, 0),
    "a new decay": (lambda opt: assign_and_undo(opt, "b1", 0.5), 0, 0),
    "a static argument": (lambda opt: assign_and_undo(opt, "nesterov", True), 2, 1),
    "an option": (with_clipping_for_a_step, 2, 1),
    "a load": (lambda opt: opt.load_state_dict(opt.state_dict()), 1, 0),
    "a copy": (copy.deepcopy, 0, 0),
    "a report": (lambda opt: (opt.explain(), opt.state, repr(opt)), 0, 0),
}


@pytest.mark.parametrize("name", DISTURBANCES)
def test_the_fast_path_comes_back(name):
    disturb, slow_steps, traces = DISTURBANCES[name]
    runs = []
    for fused in (False, True):
        params = ones()
        arguments = {"lr": 0.1, "b1": 0.9, "nesterov": False}
        opt = oc.Optimizer(params, oc.adam, arguments, fused=fused)
        opt.step(ones())
        first = counts(opt)
        disturb(opt)
        opt.step(ones())
        second = counts(opt)
        for _ in range(3):
            opt.step(ones())
        runs.append((params, opt.state))
    assert first.tolist() == [1, 1]
    assert (second - first).tolist() == [slow_steps, traces]
    assert (counts(opt) == second).all()
    assert_trees_close(*runs)


def test_gradients_whose_dtypes_take_turns_stay_on_the_fast_path():
    opt = oc.AdamW(ones(), fused=True)
    for dtype in (np.float32, np.float64, np.float16) * 4:
        opt.step(ones(dtype))
    assert counts(opt).tolist() == [3, 3]


def test_a_flush_stays_on_the_fast_path():
    opt = oc.SGD(ones(), update_every=2, fused=True)
    for _ in range(3):
        opt.step(ones())
    before = counts(opt)
    opt.flush()
    assert (opt.steps, *counts(opt)) == (2, *before)


def test_the_cache_is_bounded_and_keeps_no_old_state_alive():
    opt = oc.Optimizer(ones(), oc.adam, {"lr": 0.1}, fused=True)
    opt.step(ones())
    moment = weakref.ref(opt.state[0].mu[0])
    gc.disable()
    try:
        opt.param_groups[0]["mu_dtype"] = "float64"
        opt.step(ones())
        assert moment() is None
    finally:
        gc.enable()
    for label in "abcdea":
        opt.step(ones(), extra={"label": label})
    assert opt.step_info().traces == 8


def test_a_mask_that_is_edited_and_assigned_again_takes_effect(fused):
    params, mask = ones(), [True, False]
    arguments = {"lr": 1.0, "weight_decay": 0.5, "mask": mask}
    opt = oc.Optimizer(params, oc.adamw, arguments, fused=fused)
    for _ in range(2):
        opt.step(oc.tree.zeros_like(params))
        mask.reverse()
        opt.param_groups[0]["mask"] = mask
    assert [param.max() for param in params] == [0.5, 0.5]


class Constraint:
    """Its name contains "int"."""


@pytest.mark.parametrize(
    ("annotation", "value", "is_traced"),
    [
        (Constraint, 2.0, True),
        ("Constraint | None", 2.0, True),
        (float, 2, True),
        ("float", 2, True),
        (float | None, 2, True),
        (Annotated[float, "int"], 2, True),
        (np.floating, 2, True),
        (Callable[[int], str] | Constraint, 2.0, True),
        (int, 2.0, False),
        ("int | None", 2.0, False),
        (np.integer, 2.0, False),
        ("floating_label", 2, False),
    ],
    ids=str,
)
def test_an_argument_is_traced_by_its_type(annotation, value, is_traced):
    def rule(factor):
        return oc.scale(factor)

    rule.__annotations__["factor"] = annotation
    opt = oc.Optimizer(ones(), rule, {"factor": value}, fused=True)
    opt.step(ones())
    assign_and_undo(opt, "factor", 2 * value)
    assert opt.step_info().traces == (1 if is_traced else 2)


@pytest.mark.parametrize("case", one_of_each(FUNCTIONS + CLASSES), ids=str)
def test_no_built_in_rule_refuses_a_positive_rate(case):
    """That is why a new rate need not build the rule again."""
    opt = problem.make_optimizer(case, problem.parameters("float64", case.shapes))
    for key in {"lr", "learning_rate"} & set(opt.param_groups[0]):
        for rate in (1e-300, 1e38):
            opt._hyperparameters.assign({0: {key: rate}}, 0)  # This way does build it.
            assert opt.lr == rate


def test_a_users_rule_checks_each_new_rate():
    def small_steps(lr):
        if lr > 1:
            raise ValueError("too fast")
        return oc.scale(-lr)

    opt = oc.Optimizer(ones(), small_steps, {"lr": 0.5})
    with pytest.raises(ValueError, match="too fast"):
        opt.lr = 2.0
    assert opt.lr == 0.5


def test_step_info():
    opt = oc.AdamW(ones(), clip_norm=1.0)
    opt.step(ones())
    assert opt.step_info()._asdict() == {
        "fused": True,
        "reason": None,
        "passes": 2,
        "bytes_per_element": round(32 + 8 / 17, 1),
        "library_calls": {},
        "guards": 0,
        "traces": 1,
        "slow_steps": 1,
        "state_bytes": 17 * 8 + 8,  # Two moments, and the last norm.
    }
    eager = oc.AdamW(ones(), fused=False)
    eager.step(ones())
    assert eager.step_info() == (False, "fused=False", 0, 0, {}, 0, 0, 1, 17 * 8)


def test_the_state_of_a_class_is_a_live_view(fused):
    params = dict(zip("ab", ones(), strict=True))
    opt = oc.SGD(params, momentum=0.9, dampening=0.5, fused=fused)
    state = opt.state
    opt.step({"a": None, "b": params["b"].copy()})
    assert [state[key]["step"] for key in ("a", "b", params["b"], 0)] == [0, 1, 1, 0]
    params["b"] = params["b"].astype(np.float64)
    assert state[params["b"]]["momentum_buffer"].dtype == np.float64
    opt.param_groups[0]["momentum"] = 0.0
    assert dict(state) == {"a": {}, "b": {}}
