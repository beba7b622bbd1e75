"""Coded moments follow float32, and stochastic rounding loses nothing on average."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import optimcore as oc
from benchmarks import accuracy

SIZE = 2**14


@pytest.mark.parametrize("regime", accuracy.REGIMES)
def test_adams_updates_follow_float32(regime):
    found = accuracy.departures(regime)
    assert 0 < found["int8"][0] <= 0.2
    assert 0 < found["bfloat16"][0] <= 0.06
    assert all(growth <= 3 for _, growth in found.values())


def stepped(start, update, steps, dtype, fused):
    """Return weights that began equal, after `steps` equal updates, in float64."""
    w = np.full(SIZE, start, dtype)
    opt = oc.SGD(w, lr=abs(update), stochastic_rounding=True, fused=fused)
    grad = np.full(SIZE, -np.sign(update), dtype)
    for _ in range(steps):
        opt.step(grad)
    return w.astype(np.float64)


def spacing(x, dtype):
    info = finfo(dtype)
    return 2.0 ** np.floor(np.log2(max(abs(x), float(info.smallest_normal)))) * float(info.eps)


# Kernels flush the subnormal numbers of float32, and so those of bfloat16.
STARTS = [
    *(
        (dtype, x, fused)
        for dtype in (bfloat16, np.float16)
        for x in (1.5, -96.0)
        for fused in (False, True)
    ),
    *((np.float16, x, fused) for x in (0.0, 2.0**-20, -(2.0**-15)) for fused in (False, True)),
    *((bfloat16, x, False) for x in (0.0, -(2.0**-130))),
]


@pytest.mark.parametrize(("dtype", "start", "fused"), STARTS)
def test_rounding_is_unbiased_and_goes_to_a_neighbour(dtype, start, fused):
    ulp = spacing(start, dtype)
    for share in (0.02, 0.5, -0.3, -0.9):
        moved = (stepped(start, share * ulp, 1, dtype, fused) - start) / ulp
        assert set(moved) == {0, np.sign(share)}
        assert moved.mean() == pytest.approx(share, abs=0.002)


@pytest.mark.parametrize(
    ("dtype", "start"), [(bfloat16, 1.5), (np.float16, -1.5), (np.float16, 2.0**-20)]
)
def test_updates_far_below_the_spacing_add_up_in_each_weight(dtype, start):
    ulp = spacing(start, dtype)
    moved = (stepped(start, ulp / 256, 2560, dtype, True) - start) / ulp
    assert moved.mean() == pytest.approx(10, rel=0.01)
    assert abs(moved - 10).max() <= 3
