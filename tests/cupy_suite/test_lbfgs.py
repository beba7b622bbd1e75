"""What an iteration of L-BFGS asks of the device."""

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import counted, cp


def run(convert, steps, **options):
    x, curvatures = convert(np.ones(60)), convert(np.geomspace(1e-4, 1, 60))
    optimizer = oc.LBFGS(x, max_iter=10, max_eval=99, **options)

    def closure(x):
        grad = curvatures * x
        return grad @ x / 2, grad

    for _ in range(steps - 1):
        optimizer.step(closure)
    before = optimizer.state.n_iter
    with counted() as counts:
        optimizer.step(closure)
    assert optimizer.state.n_iter - before == 10
    return x, counts


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("size", [3, 25])
def test_an_iteration_costs_the_same_whatever_the_history(size, search):
    x, counts = run(cp.asarray, 4, history_size=size, line_search_fn=search)
    expected, _ = run(np.array, 4, history_size=size, line_search_fn=search)
    np.testing.assert_allclose(x.get(), expected, atol=1e-7)
    print(counts)
    assert counts.launches <= 60 * 10
    assert counts.to_host <= 4 * 10
