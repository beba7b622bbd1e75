"""`skip_nonfinite` and `loss_scale`."""

import numpy as np
import pytest
import torch

import optimcore as oc
from tests.long_runs.helpers import draws
from tests.optimizer.helpers import floats


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"clip_value": 1.0, "clip_norm": 2.0}], ids=str)
def test_a_skipped_step_leaves_no_trace(bad, options, fused):
    def train(with_bad):
        params = [np.ones(19, np.float32), np.ones(19, np.float16)]
        rate = oc.linear_schedule(0.1, 0.01, 4)
        opt = oc.AdamW(params, rate, skip_nonfinite=True, average_decay=0.5, fused=fused, **options)
        for grad in draws(3):
            if with_bad:
                opt.step([grad, np.append(grad[1:], np.float32(bad))])
                assert opt.skipped is True
                assert not np.isfinite(opt.grad_norm)
            opt.step([grad, grad])
            assert opt.skipped is False
        return params, opt.state_dict()

    np.testing.assert_equal(train(True), train(False))


def test_many_skips_in_a_row_warn_at_the_callers_line(fused):
    opt = oc.SGD(floats(0), skip_nonfinite=True, fused=fused)
    for grad in [np.nan] * 19 + [1] + [np.nan] * 19:
        opt.step(floats(grad))
    with pytest.warns(RuntimeWarning, match="20 updates in a row") as caught:
        opt.step(floats(np.nan))
    assert caught[0].filename == __file__


def test_a_static_scale_is_divided_out_before_clipping(fused):
    w, grad = floats(0, 0), floats(3000, 40_000)
    opt = oc.SGD(w, lr=1.0, loss_scale=1000, clip_value=4.0, clip_norm=2.5, fused=fused)
    opt.step(grad)
    np.testing.assert_allclose([*w, opt.grad_norm], [-1.5, -2, 5], rtol=1e-6)
    assert (opt.loss_scale, grad.tolist()) == (1000.0, [3000, 40_000])
    assert oc.SGD(w).loss_scale == 1.0


def test_a_dynamic_scale_follows_the_grad_scaler_of_pytorch(fused):
    w, twin = np.ones(3), torch.ones(3, dtype=torch.float64, requires_grad=True)
    opt = oc.SGD(w, lr=0.01, momentum=0.5, loss_scale="dynamic", fused=fused)
    peer = torch.optim.SGD([twin], lr=0.01, momentum=0.5, foreach=False)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15)
    scaler.scale(torch.ones(()))  # It makes its scale when first used.
    scales = []
    for call, grad in enumerate(draws(2012, (3,), float)):
        scales.append(opt.loss_scale)
        assert scales[-1] == scaler.get_scale()
        grad = grad * scales[-1] * (np.inf if call in (0, 5, 6, 2009) else 1)
        opt.step(grad)
        twin.grad = torch.tensor(grad)
        scaler.step(peer)
        scaler.update()
    assert np.log2(scales[2005:]).tolist() == [12, 12, 13, 13, 13, 12, 12]
    np.testing.assert_allclose(w, twin.detach(), rtol=1e-11)


def test_a_window_halves_the_scale_once(fused):
    opt = oc.SGD(floats(0), loss_scale="dynamic", update_every=2, fused=fused)
    scales = []
    for _ in range(3):
        opt.step(floats(np.inf))
        scales.append(opt.loss_scale)
    opt.flush()
    assert [*scales, opt.loss_scale] == [2**15, 2**14, 2**14, 2**13]


@pytest.mark.filterwarnings("ignore:.*in a row")
def test_the_scale_outlives_any_number_of_skips(fused):
    w = floats(0)
    opt = oc.SGD(w, lr=1.0, loss_scale="dynamic", fused=fused)
    for _ in range(300):
        opt.step(floats(np.nan))
    opt.step(floats(opt.loss_scale))
    assert w[0] == -1
