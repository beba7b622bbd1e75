"""Whether a run ended because its gradient is wrong. Most runs pay no evaluation for this."""

import math
from typing import Any

import numpy as np

from optimcore.minimizing.bounds import Box
from optimcore.minimizing.objective import Objective
from optimcore.minimizing.space import Space, on_host


def is_borne_out(before: Any, last: Any, space: Space) -> bool:
    """Whether the last step changed the value as the gradients at its two ends predict.

    An entry that is 0 at both may be one that the gradient forgot, which no step would show.
    """
    if before is None:
        return False
    xp, step = space.xp, last.x - before.x
    first, second = (float(xp.sum(point.grad * step)) for point in (before, last))
    error = last.value - before.value - (first + second) / 2
    return abs(error) < 0.1 * abs(first) and not xp.any((before.grad == 0) & (last.grad == 0))


def is_wrong(objective: Objective, box: Box, last: Any, gtol: float) -> bool:
    """Whether the gradient misses the slope along one line, by the same amount at three lengths.

    Noise, curvature and kinks also make a difference miss the slope, but not alike at each length.
    """
    space, eps = objective.space, objective.eps
    x, grad = space.rounded(on_host(last.x)), on_host(last.grad)
    lengths = [factor * math.sqrt(eps) for factor in (2, 6, 18)]
    draws = np.random.default_rng(0).uniform(-1, 1, x.size)
    line = np.where(grad == 0, draws, -np.sign(grad) * abs(draws)) * np.maximum(1, abs(x))
    far = x + lengths[-1] * line
    line = np.where(far == np.clip(far, *box.host), line, -line)
    misses = []
    for length in lengths:
        point = space.rounded(np.clip(x + length * line, *box.host))
        value, other = objective.value_and_grad(space.moved(point))
        if not (math.isfinite(value) and space.is_finite(other)) or value == last.value:
            return False
        step = point - x
        first, second = float(grad @ step), float(on_host(other) @ step)
        miss = value - last.value - (first + second) / 2
        harmless = 0.01 * abs(first) + 10 * gtol * float(np.linalg.norm(step))
        if abs(miss) <= abs(second - first) + harmless + 4 * eps * abs(value):
            return False
        misses.append(miss / length)
    return max(misses) - min(misses) < 0.25 * abs(misses[-1])
