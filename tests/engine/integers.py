"""Integer operations at their corners, for any back end to be checked against NumPy."""

import numpy as np

import optimcore as oc
from tests.engine.helpers import to_host


def fused_on(formula, *operands, xp=np):
    """Return `formula(*operands)` as a kernel computes it."""

    def update(grads, state, params=None):
        return grads, (state[0], formula(*state[0]))

    with np.errstate(all="ignore"):
        state = oc.tree.map(xp.asarray, (operands, oc.tree.zeros_like(formula(*operands))))
    rule = oc.GradientTransformation(lambda params: state, update)
    optimizer = oc.Optimizer([xp.zeros(1)], rule, check_finite=False, fused=True)
    optimizer.step([xp.zeros(1)])
    assert not optimizer.step_info().library_calls
    return oc.tree.map(to_host, optimizer.state[1])


def assert_integers_are_numpys(dtype, xp=np):
    def formula(x, y):
        bits = [x & y, x | y, x ^ y, ~x, x << y, x >> y, (x < 0) ^ (y < 0), x ^ (y < 0), 3 << y]
        constants = [x << 7, x >> 7, x << 64, x >> 64, x << -1, x >> -1, x & -256, 255 & x, x | 5]
        return [*bits, *constants, x + y, x - y, x * y, -x, abs(x), x + 1 > x]

    limits = np.iinfo(dtype)
    corners = [
        0,
        1,
        -1,
        5,
        -77,
        31,
        32,
        33,
        63,
        64,
        65,
        256,
        limits.min,
        limits.max,
        limits.max // 3,
    ]
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.array(corners, dtype)] * 2))
    for actual, expected in zip(fused_on(formula, x, y, xp=xp), formula(x, y), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
