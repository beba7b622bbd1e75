"""`add_param_group` and the functions that clip `.grad`, against PyTorch."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import optimcore as oc
from optimcore.fusion.functions import FusedFunction
from optimcore.fusion.trace import tracing
from optimcore.params import gradient_clipping


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    """Start with empty caches, since one that has met many shapes runs eagerly. List the traces."""
    for name in ("_CLIP_NORM", "_CLIP_VALUE"):
        fresh = FusedFunction(getattr(gradient_clipping, name).function)
        monkeypatch.setattr(gradient_clipping, name, fresh)
    made, trace = [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda *args: made.append(1) or trace(*args))
    return made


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


@pytest.mark.parametrize("norm_type", [2.0, 1.0, "inf"])
def test_kernels_clip_as_eager_code_does(norm_type, traces, monkeypatch):
    def outcome(scale, max_norm):
        values = np.random.default_rng(0).normal(size=(6, 8))
        grads = [values.astype(np.float32).T, values.copy()[::2, ::-1], values.astype(np.float16)]
        grads += [np.ones((0, 3)), np.array(2.0, np.float32)]
        grads[1] *= scale
        params = [oc.Param(np.zeros_like(g), g) for g in grads] + [oc.Param(np.ones(2))]
        with np.errstate(all="ignore"):
            return [oc.clip_grad_norm_(params, max_norm, norm_type), *grads]

    cases = [(1, 0.5), (1, 1e9), (1, np.inf), (1e200, 1.0), (np.inf, 1.0), (np.nan, 1.0)]
    with monkeypatch.context() as patch:
        patch.setattr(gradient_clipping._Gradients, "replace", None)
        fused = [outcome(*case) for case in cases]
    assert len(traces) == 1
    monkeypatch.setattr(gradient_clipping, "_CLIP_NORM", lambda *args: False)
    for case, results in zip(cases, fused, strict=True):
        for found, expected in zip(results, outcome(*case), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_clipping_keeps_no_gradient_alive():
    param = oc.Param(np.ones(3), np.ones(3))
    oc.clip_grad_norm_(param, 1.0)
    oc.clip_grad_value_(param, 0.1)
    gradient, param.grad = weakref.ref(param.grad), None
    assert gradient() is None


def test_gradients_that_keep_changing_their_shapes_stop_being_traced(traces):
    for size in range(1, 41):
        assert oc.clip_grad_norm_(oc.Param(np.ones(size), np.ones(size)), 1.0) == size**0.5
    assert len(traces) == 16


def test_threads_clip_their_own_gradients():
    def norms(value):
        params = (oc.Param(np.ones(10_000), np.full(10_000, value)) for _ in range(50))
        return {(oc.clip_grad_norm_(p, value), round(100 * p.grad[0], 5)) for p in params}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(norms, [1.0, 2.0, 3.0])) == [{(100 * x, x)} for x in (1, 2, 3)]
