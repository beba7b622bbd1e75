"""The line search of the class `LBFGS`, which makes the same trials as PyTorch's.

It has the conditions of `scale_by_zoom_linesearch`, but places every trial by a cubic through two
values and two slopes, as Schmidt's minFunc does.
"""

import math
from collections.abc import Callable

from optimcore.arrays.namespace import on_numbers
from optimcore.transforms.line import Trial

_SLOPE_RTOL = 1e-4
_CURVATURE_RTOL = 0.9
_SHORTEST_MOVE = 1e-9


def strong_wolfe(
    evaluate: Callable[[float], Trial], start: Trial, step: float, reach: float, retries: int
) -> tuple[Trial, list[float]]:
    """Return a trial that satisfies both conditions, or else the best, and the steps tried.

    Args:
        evaluate: Makes the trial at a step.
        start: The trial at 0.
        step: The first step to try.
        reach: The largest move of a coordinate in a step of 1.
        retries: The most trials after the first.
    """

    tried: list[float] = []

    def attempt(step: float) -> Trial:
        tried.append(step)
        trial = evaluate(step)
        is_finite = math.isfinite(trial.value) and math.isfinite(trial.slope)
        return trial if is_finite else trial._replace(value=math.inf)

    def is_too_far(trial: Trial) -> bool:
        return trial.value > start.value + _SLOPE_RTOL * trial.step * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE_RTOL * start.slope

    previous, trial = start, attempt(step)
    while True:
        if len(tried) > retries:
            return (trial if trial.value < start.value else start), tried
        if is_too_far(trial) or (len(tried) > 2 and trial.value >= previous.value):
            break
        if is_flat(trial):
            return trial, tried
        if trial.slope >= 0:
            break
        nearest = trial.step + 0.01 * (trial.step - previous.step)
        step = _cubic_minimum(previous, trial, nearest, 10 * trial.step)
        previous, trial = trial, attempt(step)

    low, high = (previous, trial) if previous.value <= trial.value else (trial, previous)
    was_near_end = False
    while len(tried) <= retries and abs(high.step - low.step) * reach >= _SHORTEST_MOVE:
        step, was_near_end = _step_inside(low, high, was_near_end)
        trial = attempt(step)
        if is_too_far(trial) or trial.value >= low.value:
            low, high = (low, trial) if low.value <= trial.value else (trial, low)
        elif is_flat(trial):
            return trial, tried
        else:
            low, high = trial, low if trial.slope * (high.step - low.step) >= 0 else high
    return low, tried


def _step_inside(a: Trial, b: Trial, was_near_end: bool) -> tuple[float, bool]:
    """Return the next step, and whether it is near an end, which two in a row may not be."""
    if a.step > b.step:
        a, b = b, a
    step = _cubic_minimum(a, b, a.step, b.step)
    margin = 0.1 * (b.step - a.step)
    if min(b.step - step, step - a.step) >= margin:
        return step, False
    if not was_near_end and a.step < step < b.step:
        return step, True
    return (b.step - margin if b.step - step < step - a.step else a.step + margin), False


def _cubic_minimum(a: Trial, b: Trial, lowest: float, highest: float) -> float:
    """Return where the cubic from `a` to the later `b` is least within limits, or their middle."""
    mean_slope = on_numbers("divide", a.value - b.value, a.step - b.step)
    d1 = a.slope + b.slope - 3 * mean_slope
    d2 = on_numbers("sqrt", d1 * d1 - a.slope * b.slope)
    share = on_numbers("divide", b.slope + d2 - d1, b.slope - a.slope + 2 * d2)
    step: float = b.step - (b.step - a.step) * share
    return (lowest + highest) / 2 if math.isnan(step) else min(max(step, lowest), highest)
