"""Whether a run ended because its gradient is wrong. Most runs pay no evaluation for this."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from optimcore.arrays.namespace import Array
from optimcore.minimizing.bounds import Box
from optimcore.minimizing.objective import Objective
from optimcore.minimizing.space import on_host


def is_wrong(objective: Objective, box: Box, before: Any, last: Any, gtol: float) -> bool:
    """Whether the gradient is clearly wrong at `last`. The step from `before` may vouch for it."""
    lines = _doubtful_lines(objective, before, last, gtol)
    return any(_misses(objective, box, last, line, gtol) for line in lines)


def _doubtful_lines(objective: Objective, before: Any, last: Any, gtol: float) -> Iterator[Array]:
    xp = objective.space.xp
    if before is not None:
        step = last.x - before.x
        first, second = (float(point.grad @ step) for point in (before, last))
        miss = last.value - before.value - (first + second) / 2
        if abs(miss) + objective.eps * abs(last.value) < 0.1 * abs(first):
            # An entry that stays 0 may be one that the gradient forgot, which no step would show.
            if not xp.any((before.grad == 0) & (last.grad == 0)):
                return
        elif xp.any(step != 0):
            yield on_host(step)
    elif last.largest_slope > gtol:
        yield -on_host(last.grad)
    grad = on_host(last.grad)
    draws = np.random.default_rng(0).uniform(0.5, 1, grad.size)
    yield np.where(grad > 0, -draws, draws) * np.maximum(1, abs(on_host(last.x)))


def _misses(objective: Objective, box: Box, last: Any, line: Array, gtol: float) -> bool:
    """Whether the gradient misses the slope by the same amount on four stretches of a line.

    Noise, curvature and kinks also make a difference miss the slope, but not alike on each.
    """
    space, eps = objective.space, objective.eps
    origin = x = space.rounded(on_host(last.x))
    value, grad = last.value, on_host(last.grad)
    ends = [factor * math.sqrt(eps) for factor in (0, 0.5, 1.5, 3, 5)]
    line = line / np.max(abs(line) / np.maximum(1, abs(x)))
    far = x + ends[-1] * line
    line = np.where(far == np.clip(far, *box.host), line, -line)
    misses = []
    for start, end in itertools.pairwise(ends):
        point = space.rounded(np.clip(origin + end * line, *box.host))
        new_value, new_grad = objective.value_and_grad(space.moved(point))
        if not (math.isfinite(new_value) and space.is_finite(new_grad)) or new_value == value:
            return False
        step, new_grad = point - x, on_host(new_grad)
        predicted = float((grad + new_grad) @ step) / 2
        miss = new_value - value - predicted
        harmless = 0.01 * abs(predicted) + 10 * gtol * float(np.linalg.norm(step))
        if abs(miss) <= harmless + 2 * eps * abs(value):
            return False
        misses.append(miss / (end - start))
        x, value, grad = point, new_value, new_grad
    return bool(max(misses) - min(misses) < 0.5 * abs(misses[0]))
