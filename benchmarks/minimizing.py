"""What `minimize` spends on itself, beside SciPy's L-BFGS-B, once the history is full."""

import statistics
import time
import tracemalloc

import numpy as np
import scipy.optimize

import optimcore as oc
from benchmarks.measurement import Measurement
from benchmarks.text import duration

HISTORY = 10


class Quadratic:
    """Curvatures from 1 to 10,000. The bounds hold a third of the variables at the minimum."""

    def __init__(self, size: int, bounded: bool):
        rng = np.random.default_rng(0)
        self.curvatures, self.centre = 10 ** rng.uniform(0, 4, size), rng.normal(size=size)
        self.bounds = scipy.optimize.Bounds(-1.0, 1.0) if bounded else None
        self.seconds = 0.0

    def __call__(self, x):
        start = time.perf_counter()
        offset = x - self.centre
        gradient = self.curvatures * offset
        value = (offset * gradient).sum() / 2  # BLAS would leave its threads spinning.
        self.seconds += time.perf_counter() - start
        return value, gradient


def own_seconds(minimize, problem: Quadratic, iterations: int) -> float:
    """The median time of an iteration, less that inside the function."""
    clock = []

    def callback(intermediate_result):
        clock.append(time.perf_counter() - problem.seconds)

    options = {"maxcor": HISTORY, "maxiter": HISTORY + iterations, "ftol": 0, "gtol": 0}
    settings = {"method": "L-BFGS-B", "jac": True, "bounds": problem.bounds, "options": options}
    result = minimize(problem, np.zeros_like(problem.centre), callback=callback, **settings)
    if result.nit != options["maxiter"]:
        raise ValueError(f"The solver stopped early: {result.message}")
    return float(np.median(np.diff(clock[HISTORY - 1 :])))


def peak_bytes(minimize, problem: Quadratic) -> int:
    tracemalloc.start()
    try:
        own_seconds(minimize, problem, 2)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def own_time(effort):
    solvers = oc.minimize, scipy.optimize.minimize
    for size, iterations, rounds, target in (1000, 40, effort.rounds, 0.7), (10**6, 15, 1, 4):
        for bounded in False, True:
            problem = Quadratic(size, bounded)
            case = f"minimize, {size:,} variables, {'with' if bounded else 'no'} bounds"
            times = [
                [own_seconds(minimize, problem, iterations) for minimize in solvers]
                for _ in range(rounds)
            ]
            own, other = map(statistics.median, zip(*times, strict=True))
            detail = f"{duration(own)} an iteration; SciPy {duration(other)}"
            yield Measurement(case, detail, other / own, "x faster", at_least=target)
            if size > 1000:
                own = peak_bytes(oc.minimize, problem)
                # Bounds add to SciPy's peak, in Python objects that take half a minute to trace.
                other = peak_bytes(scipy.optimize.minimize, Quadratic(size, bounded=False))
                detail = f"{own / 1e6:.0f} MB at the peak; SciPy, no bounds, {other / 1e6:.0f} MB"
                yield Measurement(case, detail, own / other, "x the memory", at_most=1)
