"""What an iteration of L-BFGS asks of the device."""

import numpy as np
import pytest

import optimcore as oc
from tests.cupy_suite.device import counted, cp

CLOSURE_LAUNCHES = 3


def run(convert, last_iterations, **options):
    x, curvatures = convert(np.ones(60)), convert(np.geomspace(1e-4, 1, 60))
    optimizer = oc.LBFGS(x, max_iter=10, max_eval=99, **options)

    def closure(x):
        grad = curvatures * x
        return grad @ x / 2, grad

    for _ in range(3):
        optimizer.step(closure)
    optimizer.param_groups[0]["max_iter"] = last_iterations
    before = optimizer.state
    with counted() as counts:
        optimizer.step(closure)
    assert optimizer.state.n_iter - before.n_iter == last_iterations
    # A search's further trials read their loss, once each.
    counts.to_host -= optimizer.state.func_evals - before.func_evals - last_iterations
    return x, counts


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("size", [3, 25])
def test_an_iteration_costs_the_same_whatever_the_history(size, search):
    options = {"history_size": size, "line_search_fn": search}
    (_, shorter), (x, longer) = (run(cp.asarray, count, **options) for count in (5, 10))
    np.testing.assert_allclose(x.get(), run(np.array, 10, **options)[0], atol=1e-7)
    assert (longer.launches - shorter.launches) / 5 - CLOSURE_LAUNCHES <= 60
    assert (longer.to_host - shorter.to_host) / 5 <= 4
