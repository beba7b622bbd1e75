"""float16 and bfloat16 parameters."""

import numpy as np
import pytest

import optimcore as oc
from tests.long_runs.helpers import HALVES, draws

pytestmark = pytest.mark.parametrize("dtype", HALVES)


def test_updates_below_the_precision_add_up(dtype, fused):
    w, grad = np.ones(19, dtype), np.ones(19, dtype)
    opt = oc.SGD(w, lr=1e-4, fused=fused)
    for _ in range(1000):
        opt.step(grad)
    np.testing.assert_array_equal(w, np.full(19, 0.9, dtype), strict=True)


@pytest.mark.parametrize("size", [0, 1e-4, 1])
def test_the_run_is_the_float32_run_rounded(size, dtype, fused):
    w, wide = np.ones(19, dtype), np.ones(19, np.float32)
    opt, plain = (oc.AdamW({"w": x}, lr=1e-2, eps=1e-8, fused=fused) for x in (w, wide))
    for grad in draws(30):
        grad = (size * grad).astype(dtype)
        opt.step({"w": grad})
        plain.step({"w": grad.astype(np.float32)})
    np.testing.assert_array_equal(w, wide.astype(dtype))
    for key in ("exp_avg", "exp_avg_sq"):
        np.testing.assert_array_equal(opt.state["w"][key], plain.state["w"][key], strict=True)


@pytest.mark.parametrize("rebind", [False, True], ids=["in place", "rebound"])
@pytest.mark.parametrize("value", [0.0, 2.0**-10, -3.0])
@pytest.mark.parametrize("before", [1e-4, np.nan, np.inf])
def test_a_users_edit_holds(before, value, rebind, dtype, fused):
    w = oc.Param(np.ones(19, dtype), grad=np.full(19, before, np.float32))
    opt = oc.SGD([w], lr=1.0, check_finite=False, fused=fused)
    opt.step()
    w.data = w.data.copy() if rebind else w.data
    w.data[...] = value
    w.grad = np.zeros(19, dtype)
    opt.step()
    assert w.data.astype(float).tolist() == [value] * 19


def test_sums_and_unscaled_gradients_may_leave_the_range_of_16_bits(dtype, fused):
    w = np.zeros(2, dtype)
    opt = oc.SGD(w, lr=2.0**-15, update_every=4, skip_nonfinite=True, fused=fused)
    for _ in range(4):
        opt.step(np.full(2, 2**15, dtype))
    assert w.astype(float).tolist() == [-1, -1]
    oc.SGD(w, lr=2.0**30, loss_scale=2**20, fused=fused).step(np.full(2, 2.0**-10, dtype))
    assert w.astype(float).tolist() == [-2, -2]


@pytest.mark.parametrize("given", [*HALVES, np.float32, np.float64, np.int32])
def test_a_gradient_of_another_dtype_is_not_rounded_to_the_parameters(given, dtype, fused):
    value = {np.float16: 1025, HALVES[1]: 2**20}.get(given, 2**20 + 1)
    w = np.zeros(2, dtype)
    opt = oc.SGD({"w": w}, lr=1e-3, momentum=0.9, fused=fused)
    opt.step({"w": np.full(2, value, given)})
    assert opt.state["w"]["momentum_buffer"].tolist() == [value] * 2
