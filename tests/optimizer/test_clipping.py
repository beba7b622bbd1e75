"""The options `clip_value` and `clip_norm`, and `grad_norm`."""

import math

import numpy as np
import pytest

import optimcore as oc
from tests.optimizer.helpers import assert_close, param


def test_clip_norm_scales_all_gradients_together(fused):
    a, b = param(0, 0, grad=(3, -4)), param(0, grad=(12,))
    opt = oc.SGD([a, b], lr=1.0, clip_norm=6.5, fused=fused)
    opt.step()
    assert_close(a.data, [-1.5, 2])
    assert_close(b.data, [-6])
    assert type(opt.grad_norm) is float
    assert opt.grad_norm == pytest.approx(13)


def test_gradients_within_the_limit_pass_exactly(fused):
    w = param(0, 0, grad=(0.3, -0.4))
    oc.SGD([w], lr=1.0, clip_norm=1.0, clip_value=1.0, fused=fused).step()
    np.testing.assert_array_equal(w.data, -w.grad)


def test_clip_value_limits_each_element(fused):
    w = param(0, 0, 0, grad=(3, -4, 0.5))
    oc.SGD([w], lr=1.0, clip_value=2.0, fused=fused).step()
    assert_close(w.data, [-2, 2, -0.5])


def test_values_are_clipped_before_the_norm_is_taken(fused):
    w = param(0, 0, grad=(3, 400))
    opt = oc.SGD([w], lr=1.0, clip_value=4.0, clip_norm=1.0, fused=fused)
    opt.step()
    assert_close(w.data, [-0.6, -0.8])
    assert opt.grad_norm == pytest.approx(5)


def test_clipping_comes_before_the_rule(fused):
    w = param(10, grad=(100,))
    oc.SGD([w], lr=0.5, weight_decay=1.0, clip_norm=2.0, fused=fused).step()
    assert_close(w.data, [10 - 0.5 * (2 + 10)])


def test_a_ready_transformation_takes_the_options_too(fused):
    w = param(0, 0, grad=(3, 400))
    oc.Optimizer([w], oc.sgd(1.0), clip_value=4.0, clip_norm=1.0, fused=fused).step()
    assert_close(w.data, [-0.6, -0.8])


def test_the_norm_spans_parameters_of_different_dtypes(fused):
    single, double = np.zeros(1, np.float32), np.zeros(1, np.float64)
    opt = oc.SGD([single, double], lr=1.0, clip_norm=1.0, fused=fused)
    opt.step([np.full_like(single, 3), np.full_like(double, 4)])
    assert_close([single, double], [[-0.6], [-0.8]])


def test_grad_norm_is_none_where_no_norm_was_computed(fused):
    w = param(0, grad=(3,))
    assert oc.SGD([w], clip_norm=1.0, fused=fused).grad_norm is None
    opt = oc.SGD([w], clip_value=1.0, fused=fused)
    opt.step()
    assert opt.grad_norm is None


def test_gradients_whose_squares_overflow_are_scaled_to_the_limit(fused):
    w = param(0, 0, grad=(3e20, 4e20))
    opt = oc.SGD([w], lr=1.0, clip_norm=1.0, fused=fused)
    opt.step()
    assert_close(w.data, [-0.6, -0.8])
    assert opt.grad_norm == pytest.approx(5e20)


def test_clipping_does_not_hide_a_nan(fused):
    w = param(0, 0, grad=(math.nan, 1))
    opt = oc.SGD([w], lr=1.0, clip_value=0.5, clip_norm=1.0, check_finite=False, fused=fused)
    opt.step()
    assert math.isnan(opt.grad_norm)
    assert math.isnan(w.data[0])
