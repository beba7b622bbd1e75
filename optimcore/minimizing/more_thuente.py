"""The line search of Moré and Thuente, 1994, "Line search algorithms with guaranteed sufficient
decrease", with the constants that L-BFGS-B gives it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE, _NARROWEST = 1e-3, 0.9, 0.1
_LEAST_GROWTH, _MOST_GROWTH, _SHRINK = 1.1, 4.0, 0.66


class Trial(NamedTuple):
    """A point on the line, with whatever the caller wants back if it is chosen."""

    step: float
    value: float
    slope: float
    kept: Any = None

    def tilted(self, slope: float) -> "Trial":
        """Return it on the function less a line of this slope."""
        return Trial(self.step, self.value - self.step * slope, self.slope - slope)


def search(
    attempt: Callable[[float], Trial],
    start: Trial,
    step: float,
    longest: Callable[[], float],
    trials: int,
) -> Trial | None:
    """Return a trial that meets the strong Wolfe conditions, or else the lowest below `start`.

    `longest()` is the greatest step allowed. It is at least 1, and most searches never ask.
    """
    best = other = start
    wanted, is_bracketed, is_tilted = _DECREASE * start.slope, False, True
    width = earlier_width = undefined = math.inf
    for _ in range(trials):
        trial = attempt(step)
        if not (math.isfinite(trial.value) and math.isfinite(trial.slope)):
            undefined, step = step, best.step + (step - best.step) / 4
            continue
        has_decreased = trial.value <= start.value + step * wanted
        if has_decreased and abs(trial.slope) <= -_CURVATURE * start.slope:
            return trial
        # Until a step has gone far enough and decreased, the search is for sufficient decrease.
        is_tilted = is_tilted and not (has_decreased and trial.slope >= 0)
        tilt = wanted if is_tilted and not has_decreased and trial.value <= best.value else 0.0
        low, far, new = (each.tilted(tilt) for each in (best, other, trial))
        step = _next_step(low, far if is_bracketed else None, new)
        if new.value > low.value:
            other, is_bracketed = trial._replace(kept=None), True
        else:
            if new.slope * low.slope < 0:
                other, is_bracketed = best._replace(kept=None), True
            best = trial
        if is_bracketed:
            left, right = sorted((best.step, other.step))
            if right - left <= _NARROWEST * right:
                break
            if right - left >= _SHRINK * earlier_width or not left < step < right:
                step = (left + right) / 2
            # The first bracket counts as narrowed from the whole of the steps allowed.
            earlier_width, width = (width if width < math.inf else longest()), right - left
        else:
            step = min(step, (best.step + undefined) / 2)
            if (step := min(step, longest()) if step > 1 else step) <= best.step:
                break
    return best if best.value < start.value else None


def _next_step(best: Trial, far: Trial | None, new: Trial) -> float:
    """Choose by the paper's four cases. `far` is the bracket's other end, if there is one."""
    gap = new.step - best.step
    if new.value > best.value:
        cubic = _cubic_minimum(best, new)
        chord = _ratio(best.value - new.value, gap)
        quadratic = best.step + _ratio(best.slope, chord + best.slope) * gap / 2
        is_nearer = abs(cubic - best.step) <= abs(quadratic - best.step)
        return cubic if is_nearer else (cubic + quadratic) / 2

    def distance(step: float) -> float:
        return abs(step - new.step)

    secant = new.step - _ratio(new.slope, new.slope - best.slope) * gap
    if new.slope * best.slope < 0:
        return max(secant, _cubic_minimum(new, best), key=distance)
    limit = far.step if far else new.step + _MOST_GROWTH * gap
    if abs(new.slope) >= abs(best.slope):
        return _cubic_minimum(new, far) if far else limit
    cubic = _cubic_minimum(new, best)
    cubic = cubic if (cubic - new.step) * gap > 0 else limit
    if far:
        return min(secant, cubic, new.step + _SHRINK * (limit - new.step), key=distance)
    least = new.step + _LEAST_GROWTH * gap if best.step else new.step
    return min(max(secant, cubic, least), limit)


def _cubic_minimum(a: Trial, b: Trial) -> float:
    """Return where the cubic through two trials has its minimum, or NaN if it has none."""
    theta = 3 * _ratio(a.value - b.value, b.step - a.step) + a.slope + b.slope
    scale = max(abs(theta), abs(a.slope), abs(b.slope)) or 1.0
    square = (theta / scale) * (theta / scale) - (a.slope / scale) * (b.slope / scale)
    gamma = math.copysign(scale * math.sqrt(square), b.step - a.step) if square > 0 else math.nan
    share = _ratio(gamma - a.slope + theta, gamma - a.slope + gamma + b.slope)
    return a.step + share * (b.step - a.step)


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
