"""`add_param_group` and the functions that clip `.grad`, against PyTorch."""

import numpy as np
import pytest
import torch

import optimcore as oc


def twins(seed=0):
    values = [np.random.default_rng(seed).normal(size=(2, *shape)) for shape in [(3, 4), (5,), ()]]
    ours = [oc.Param(np.array(data), np.array(grad)) for data, grad in values]
    theirs = [torch.tensor(data, requires_grad=True) for data, _ in values]
    for param, (_, grad) in zip(theirs, values, strict=True):
        param.grad = torch.tensor(grad)
    return ours, theirs


@pytest.mark.parametrize("fused", [True, False])
def test_an_added_group_starts_fresh_while_the_others_go_on(fused):
    ours, theirs = twins()
    optimizers = oc.Adam(ours[:2], lr=0.1, fused=fused), torch.optim.Adam(theirs[:2], lr=0.1)
    for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
        optimizer.step()
        optimizer.add_param_group({"params": params[2:], "lr": 0.3, "weight_decay": 0.1})
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.2
        optimizer.step()
    for param, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(param.data, expected.detach(), rtol=1e-12)
    assert [state["step"] for state in optimizers[0].state.values()] == [3, 3, 2]


@pytest.mark.parametrize(
    "group",
    [
        lambda params: {"params": params[:1]},
        lambda params: {"params": params[2:], "lr": -1.0},
        lambda params: {"params": [oc.Param(np.ones(2, int))]},
        lambda params: params[2:],
    ],
)
def test_a_refused_group_changes_nothing(group):
    params, _ = twins()
    optimizer = oc.Adam(params[:2])
    with pytest.raises((ValueError, TypeError)):
        optimizer.add_param_group(group(params))
    optimizer.step()
    assert (len(optimizer.param_groups), list(optimizer.state)) == (1, ["0", "1"])


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
@pytest.mark.parametrize("norm_type", [2.0, 1.0, 3.5, "inf"])
def test_clip_grad_norm(norm_type, max_norm):
    ours, theirs = twins()
    buffer = ours[0].grad
    norm = oc.clip_grad_norm_(iter(ours), max_norm, norm_type)
    assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type).item())
    assert ours[0].grad is buffer
    for param, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(param.grad, expected.grad, rtol=1e-12)


def test_clip_grad_value():
    ours, theirs = twins()
    oc.clip_grad_value_(ours, 0.3)
    torch.nn.utils.clip_grad_value_(theirs, 0.3)
    for param, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(param.grad, expected.grad)


@pytest.mark.parametrize("clip", [oc.clip_grad_norm_, oc.clip_grad_value_])
def test_shared_and_read_only_gradients_are_rebound(clip):
    shared, data = np.full(4, 3.0), np.full(4, 3.0)
    params = [oc.Param(np.ones(4), shared), oc.Param(np.ones(4), shared), oc.Param(data, data)]
    params += [oc.Param(np.ones(4), np.broadcast_to(3.0, 4)), oc.Param(np.ones(4))]
    clip(params, 1.0)
    expected = 0.25 if clip is oc.clip_grad_norm_ else 1.0
    np.testing.assert_allclose([param.grad for param in params[:4]], expected, rtol=1e-6)
    assert shared.tolist() == data.tolist() == [3.0] * 4
    assert params[4].grad is None


def test_a_norm_that_is_not_finite_can_be_an_error():
    param = oc.Param(np.ones(2), np.array([np.inf, 1.0]))
    with pytest.raises(ValueError, match="inf"):
        oc.clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
    assert param.grad.tolist() == [np.inf, 1.0]
