"""Counts, sizes and values at the ends of their ranges."""

import numpy as np
import pytest

import optimcore as oc
from tests.long_runs.helpers import HALVES


@pytest.mark.parametrize("start", [2**24 - 1, 2**31 - 2, 2**40])
def test_counts_stay_exact(start, fused):
    w, asked = np.zeros(3, np.float32), []
    opt = oc.Adam({"w": w}, lr=lambda step: asked.append(step) or 0.1, fused=fused)
    saved = opt.state_dict()
    saved["optimizer"]["steps"] = saved["state"]["w"]["step"] = start
    opt.load_state_dict(saved)
    for _ in range(3):
        opt.step({"w": np.ones(3, np.float32)})
    assert opt.steps == opt.state["w"]["step"] == start + 3
    assert asked[-3:] == [start, start + 1, start + 2]
    # By now there is no bias correction.
    moves = [0.1 * (1 - 0.9**t) / np.sqrt(1 - 0.999**t) for t in (1, 2, 3)]
    np.testing.assert_allclose(w, -sum(moves), rtol=1e-5)


@pytest.mark.huge
def test_every_element_of_a_tensor_of_over_2_to_the_31_is_updated():
    size = 2**31 + 1003
    # Zeros that are never written take no memory, so the decay does most of the moving.
    w, grad = np.ones(size, np.float32), np.zeros(size, np.float32)
    grad[-1], grad[2**31] = 6.0, 8.0
    opt = oc.SGD(w, lr=0.5, weight_decay=1.0, clip_norm=5.0, fused=True)
    opt.step(grad)
    assert (opt.grad_norm, w[-1], w[2**31]) == (10.0, -1.0, -1.5)
    w[-1] = w[2**31] = 0.5
    assert w.min() == w.max() == 0.5


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e20), *((h, 300) for h in HALVES)])
@pytest.mark.parametrize("skip", [False, True])
def test_a_gradient_whose_square_overflows_is_clipped_and_not_skipped(dtype, size, skip, fused):
    w = np.zeros(16, dtype)
    opt = oc.SGD(w, lr=1.0, clip_norm=1.0, skip_nonfinite=skip, fused=fused)
    opt.step(np.full(16, size, dtype))
    np.testing.assert_allclose(w.astype(float), -0.25, rtol=1e-6)
    assert opt.grad_norm == pytest.approx(4 * size)


@pytest.mark.parametrize(
    "options",
    [{"clip_norm": 1.0}, {"clip_value": 1.0}, {"clip_norm": 1.0, "clip_value": 1.0}, {}],
    ids=str,
)
@pytest.mark.parametrize("make", [oc.Adamax, oc.Lion], ids=["maximum", "sign"])
def test_without_the_check_a_nan_shows(make, options, fused):
    w = np.zeros(2, np.float32)
    opt = make(w, loss_scale=4.0, check_finite=False, fused=fused, **options)
    opt.step(np.array([np.nan, 1.0], np.float32))
    assert np.isnan(w).tolist() == [True, "clip_norm" in options]
    assert np.isnan(opt.grad_norm) if "clip_norm" in options else opt.grad_norm is None
    assert (opt.steps, opt.skipped) == (1, False)


def test_moments_decay_past_the_subnormal_numbers_and_leave_the_callers_mode(fused):
    w = np.ones(40, np.float32)
    opt = oc.Adam({"w": w}, betas=(0.4, 0.4), fused=fused)
    opt.step({"w": np.full(40, 1e-15, np.float32)})
    for _ in range(90):
        opt.step({"w": np.zeros(40, np.float32)})
    assert not opt.state["w"]["exp_avg"].any()
    assert (w == 1).all()
    quarter = np.full(40, np.finfo(np.float32).tiny) / 4
    assert quarter.view(np.uint32).tolist() == [2**21] * 40
