"""`overrides`, `lr_scale` and `rates`."""

import numpy as np
import pytest

import optimcore as oc

SHAPES = {"body.bias": (3,), "body.weight": (4, 3), "head.bias": (2,), "head.weight": (3, 2)}
OVERRIDES = {"*.bias": {"weight_decay": 0}, "body.*": {"lr_scale": 0.1}}


def draw(seed):
    rng = np.random.default_rng(seed)
    flat = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
    return {x: {k: flat[f"{x}.{k}"] for k in ("bias", "weight")} for x in ("body", "head")}


def run(opt, seeds):
    for seed in seeds:
        opt.step(draw(seed))


def assert_close(a, b, rtol=1e-11):
    for x, y in zip(oc.tree.leaves(a), oc.tree.leaves(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=rtol, atol=0)


def is_vector(name, array):
    return array.ndim == 1


def ramp(step):
    return step / 4


@pytest.mark.parametrize("fused", [False, True])
def test_they_give_pytorchs_groups_under_a_scheduler_with_one_trace(fused):
    import torch

    params = draw(0)
    tensors = [torch.tensor(x) for x in oc.tree.leaves(params)]
    settings = [(0.01, 0), (0.01, 0.3), (0.1, 0), (0.1, 0.3)]
    peer = torch.optim.AdamW(
        {"params": [x], "lr": lr, "weight_decay": decay}
        for x, (lr, decay) in zip(tensors, settings, strict=True)
    )
    opt = oc.AdamW(params, 0.1, weight_decay=0.3, overrides=OVERRIDES, clip_norm=2, fused=fused)
    ours, theirs = (
        module.ExponentialLR(x, 0.8)
        for module, x in ((oc.lr_scheduler, opt), (torch.optim.lr_scheduler, peer))
    )
    for seed in range(1, 5):
        rates = [group["lr"] for group in peer.param_groups]
        assert opt.rates == pytest.approx(dict(zip(SHAPES, rates, strict=True)))
        for tensor, grad in zip(tensors, oc.tree.leaves(draw(seed)), strict=True):
            tensor.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(tensors, 2)
        peer.step(), theirs.step()
        opt.step(draw(seed)), ours.step()
    assert_close(params, [x.numpy() for x in tensors], rtol=1e-7)
    assert len(opt.param_groups) == 1 and opt.lr == pytest.approx(0.1 * 0.8**4)
    assert set(opt.state["body.bias"]) == {"step", "exp_avg", "exp_avg_sq"}
    assert opt.step_info().traces == fused
