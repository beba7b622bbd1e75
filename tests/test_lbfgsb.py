"""The iterations of L-BFGS-B follow SciPy's, point by point."""

import itertools

import numpy as np
import pytest
import torch
from scipy import optimize

from optimcore.minimizing import feasible, lbfgsb


def rosenbrock(x):
    x = np.asarray(x)
    return optimize.rosen(x), optimize.rosen_der(x)


def bounds_of(kind, size):
    rng = np.random.default_rng(1)
    lower, upper = rng.uniform(-2, 0.5, size), rng.uniform(0.6, 2, size)
    if kind == "some":
        lower[::2], upper[::3] = -np.inf, np.inf
        lower[1] = upper[1] = 0.5
    return (None, None) if kind == "none" else (lower, upper)


@pytest.mark.parametrize("library", [np.asarray, torch.asarray], ids=["NumPy", "PyTorch"])
@pytest.mark.parametrize("maxcor", [1, 5, 40])
@pytest.mark.parametrize("kind", ["none", "some", "box"])
def test_the_iterates_are_scipy_s(kind, maxcor, library):
    lower, upper = bounds_of(kind, 30)
    start = np.random.default_rng(0).normal(size=30)
    start = start if lower is None else start.clip(lower, upper)
    expected = [start]
    optimize.minimize(
        rosenbrock,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=None if lower is None else optimize.Bounds(lower, upper),
        callback=lambda x: expected.append(x.copy()),
        options={"maxcor": maxcor, "maxiter": 22},
    )

    def evaluate(x):
        value, grad = rosenbrock(x)
        return float(value), library(grad)

    given = (x if x is None else library(x) for x in (start, lower, upper))
    found = itertools.islice(lbfgsb.iterates(evaluate, *given, maxcor, 20), len(expected))
    np.testing.assert_allclose([np.asarray(each.x) for each in found], expected, atol=1e-6)


@pytest.mark.parametrize("shortest_to_fuse", [1, 10**9], ids=["fused", "eager"])
def test_many_variables_reach_their_bounds_in_one_iteration(shortest_to_fuse, monkeypatch):
    monkeypatch.setattr(feasible, "_SHORTEST_TO_FUSE", shortest_to_fuse)
    rng = np.random.default_rng(0)
    scales, centre = rng.uniform(1, 100, 50_000), rng.normal(size=50_000)

    def evaluate(x):
        return float(scales @ (x - centre) ** 2) / 2, scales * (x - centre)

    bound = np.full_like(centre, 0.5)
    run = lbfgsb.iterates(evaluate, np.zeros_like(centre), -bound, bound, 10, 20)
    last = next(each for each in run if each.largest_slope < 1e-3)
    np.testing.assert_allclose(last.x, centre.clip(-0.5, 0.5), atol=1e-3)
