"""The assignment problem at 500 by 500, on easy and hard costs, beside SciPy."""

import functools
import statistics
import time

import numpy as np

import optimcore as oc
from benchmarks.measurement import Measurement
from benchmarks.text import duration


def cost_matrices(size):
    rng = np.random.default_rng(0)
    counts = np.arange(size)
    sources, targets = rng.standard_normal((2, size, 2))
    return {
        "uniform": rng.random((size, size)),
        "all equal": np.ones((size, size)),
        "many ties": rng.integers(0, 10, (size, size)),
        "i * j": np.outer(counts, counts),
        "squared distances": ((sources[:, None] - targets - 1) ** 2).sum(axis=-1),
    }


def timed(solve, rounds):
    """Return the pairs and the median process time: both solvers use one thread."""
    seconds = []
    for _ in range(rounds):
        start = time.process_time()
        pairs = solve()
        seconds.append(time.process_time() - start)
    return pairs, statistics.median(seconds)


def assignment(effort, size=500):
    from scipy.optimize import linear_sum_assignment

    for name, costs in cost_matrices(size).items():
        (pairs, ours), (expected, theirs) = (
            timed(functools.partial(solver, costs), effort.rounds)
            for solver in (oc.assignment.hungarian_algorithm, linear_sum_assignment)
        )
        np.testing.assert_allclose(costs[pairs].sum(), costs[expected].sum(), rtol=1e-12)
        case = f"Assignment, {size} by {size}, {name}"
        yield Measurement(case, f"SciPy {duration(theirs)}", ours, "s", at_most=1)
