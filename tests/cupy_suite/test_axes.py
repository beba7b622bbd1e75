"""Broadcasts, reductions along axes and an element's index, on a device."""

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import counted, cp
from tests.engine.strategies import LAYOUTS
from tests.engine.test_axes import check_index, compare


@pytest.mark.parametrize("layouts", [LAYOUTS[:1] * 2, LAYOUTS[1:3]], ids=str)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((70, 300), (0,)),
        ((300, 130), (1,)),
        ((3, 1, 5), (0, 1)),
        ((3, 4, 5), (1, 2)),
        ((0, 3), (0,)),
    ],
)
def test_fused_equals_eager(shape, axes, layouts):
    compare(shape, axes, "sum", False, layouts, xp=cp)


def test_the_index():
    check_index(cp)


@pytest.mark.parametrize(
    "rule",
    [
        oc.Adafactor,
        oc.adafactor(0.1, 4),
        oc.sm3(0.1),
        oc.chain(oc.adaptive_grad_clip(0.1), oc.adamw(0.1)),
    ],
    ids=["Adafactor", "adafactor", "sm3", "adaptive_grad_clip"],
)
def test_launches_do_not_follow_the_number_of_tensors(rule):
    rng, shapes = np.random.default_rng(0), [(6, 5), (5, 9), (8, 8), (40, 7)] * 12
    start, grads = ([rng.normal(size=x).astype("float32") for x in shapes] for _ in "pg")
    make = rule if isinstance(rule, type) else lambda x, **options: oc.Optimizer(x, rule, **options)
    params, on_device = (list(map(cp.asarray, x)) for x in (start, grads))
    opt, eager = make(params, check_finite=False, fused=True), make(start, fused=False)
    for _ in range(3):
        with counted() as counts:
            opt.step(on_device)
        eager.step(grads)
    assert counts.launches <= 25
    assert (counts.to_host, counts.syncs) == (0, 0)
    for ours, theirs in zip(params, start, strict=True):
        np.testing.assert_allclose(ours.get(), theirs, atol=1e-5)
