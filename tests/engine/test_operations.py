"""What users write is fused, with NumPy's numbers and dtypes."""

import numpy as np
import pytest

import optimcore as oc
from tests.engine.formulas import BETWEEN_KERNELS, IN_KERNELS, LINEAR_ALGEBRA
from tests.engine.helpers import assert_fuses_to_eager, leafwise
from tests.engine.integers import assert_integers_are_numpys, fused_on

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


def rule_of(formula):
    return leafwise(lambda xp, g, p, m: (-0.1 * m, 0.5 * m + formula(xp, g, p).astype(m.dtype)))


@DTYPES
@pytest.mark.parametrize("name", IN_KERNELS)
def test_formulas_that_need_no_library_call(name, dtype):
    optimizer = assert_fuses_to_eager(rule_of(IN_KERNELS[name]), dtype=dtype)
    assert not optimizer.step_info().library_calls


@DTYPES
@pytest.mark.parametrize("name", BETWEEN_KERNELS | LINEAR_ALGEBRA)
def test_formulas_that_may_need_library_calls(name, dtype):
    rule = rule_of((BETWEEN_KERNELS | LINEAR_ALGEBRA)[name])
    assert_fuses_to_eager(rule, [(5, 7), (5, 7), (3, 2)], dtype)


@pytest.mark.parametrize("name", ["maximum", "minimum", "max", "min", "sum", "sign", "clip"])
def test_nan_is_never_dropped(name):
    def formula(xp, g, p, m):
        function = getattr(xp, name)
        if name.endswith("imum"):
            return function(g, p), function(p, g)
        result = function(g, -1.0, 1.0) if name == "clip" else function(g)
        return result + m, result + m

    for position in (0, 9, 36):
        gradient = np.ones(37, np.float32)
        gradient[position] = np.nan
        params = [np.zeros(37, np.float32)]
        optimizer = oc.Optimizer(params, leafwise(formula), check_finite=False, fused=True)
        optimizer.step([gradient])
        assert np.isnan(params[0][position])
        assert np.isnan(optimizer.state["m"][0][position])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_wrap_and_shift_as_numpys(dtype):
    assert_integers_are_numpys(dtype)


def test_float32_logarithms_are_within_one_unit_in_the_last_place():
    every_scale = np.arange(1, 0x7F800000, 4099, dtype=np.int32)
    around_one = np.arange(0x3F000000, 0x40000000, 37, dtype=np.int32)
    x = np.concatenate([every_scale, around_one]).view(np.float32)
    exact = np.log(x.astype(np.float64))
    assert np.all(abs(fused_on(np.log, x) - exact) < abs(np.spacing(exact.astype(np.float32))))
    special = np.array([0, -0.0, 1, -1, -1e-45, np.inf, -np.inf, np.nan, -np.nan] * 3, np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(fused_on(np.log, special), np.log(special))


def test_state_slots_may_swap_and_hold_the_inputs():
    def init(params):
        return {"a": params, "b": params, "last": params, "x": 1, "y": 2}

    def update(grads, state, params):
        updates = oc.tree.map(lambda g, a: 0.1 * (g - a) * state["x"], grads, state["last"])
        return updates, {
            "a": state["b"],
            "b": params,
            "last": grads,
            "x": state["y"],
            "y": state["x"],
        }

    assert_fuses_to_eager(oc.GradientTransformation(init, update), steps=5)


def test_tensors_may_depend_on_each_other():
    def update(grads, state, params):
        return [params[1] - params[0], params[0] - params[1] + grads[0]], state

    assert_fuses_to_eager(oc.GradientTransformation(lambda params: (), update), [(9,), (9,)])


def test_a_temporary_may_be_changed_in_place():
    def formula(xp, g, p, m):
        step = alias = g * 0.1
        step -= p
        step *= 0.5
        return alias, m

    assert_fuses_to_eager(leafwise(formula), [(9,), (2, 3)])


@pytest.mark.parametrize("start", [0, 2**24, 2**31, 2**52])
def test_integer_arithmetic_is_exact(start):
    def update(grads, state, params):
        count = state[0] + 1
        return grads, (count, count % 3, -count // 7, count % 2 == 0, count / 2)

    rule = oc.GradientTransformation(lambda params: (start, 0, 0, False, 0.0), update)
    count = start + 4
    state = assert_fuses_to_eager(rule, steps=4).state
    assert state == (count, count % 3, -count // 7, True, count / 2)


def test_integers_beyond_a_register_stay_exact():
    def update(grads, seed, params):
        return grads, seed * 1103515245 % 2**31

    optimizer = oc.Optimizer([np.ones(2)], oc.GradientTransformation(lambda params: 1, update))
    optimizer.step([np.ones(2)])
    with pytest.warns(RuntimeWarning, match="too large"):
        optimizer.step([np.ones(2)])
    assert optimizer.state == 1103515245**2 % 2**31


@pytest.mark.parametrize("divisor", [3.0, 2e-38, 3e38, 0.0])
def test_many_divisions_by_a_scalar_of_any_size(divisor):
    rule = leafwise(lambda xp, g, p, m: (m, g / divisor / xp.sqrt(p) / p))
    gradient = np.linspace(0.7, 1, 21, dtype=np.float32) * np.float32(divisor or 1)
    optimizer = oc.Optimizer([np.ones(21, np.float32)], rule, fused=True)
    optimizer.step([gradient])
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(optimizer.state["m"][0], gradient / divisor, rtol=2e-7)
