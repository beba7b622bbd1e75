"""Whether a run ended because its gradient is wrong. Most runs pay no evaluation for this."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from optimcore.arrays.namespace import Array
from optimcore.minimizing.bounds import Box
from optimcore.minimizing.objective import Objective
from optimcore.minimizing.space import on_host


class Factor:
    """Finds a gradient that is a multiple of the true one, and so is right at the minimum.

    The last steps suggest the factor, as does a kink or a flat minimum. So it must also hold on
    short stretches at the start, where the gradient is large.
    """

    def __init__(self) -> None:
        self._ratios = collections.deque[float](maxlen=5)

    def add(self, old: float, new: float, predicted: float, eps: float) -> None:
        """Take in a step's two values and its predicted change, unless rounding blurs them."""
        if abs(new - old) > 100 * eps * abs(old):
            self._ratios.append(predicted / (new - old))

    def is_confirmed(self, objective: Objective, box: Box, start: Array) -> bool:
        """Whether the steps suggest a factor other than 1, and the start shows the same."""
        factor = statistics.median(self._ratios or [1.0])
        if not abs(factor - 1) > 0.05:
            return False
        value, grad = objective.value_and_grad(start)
        if not (math.isfinite(value) and objective.space.is_finite(grad) and (grad != 0).any()):
            return False
        # Noise swamps a prediction, so it gives ratios near 0, but none near another.
        near = min(abs(factor - 1) / 2, abs(factor) / 5)
        return all(
            each is not None and abs(each.predicted / each.change - factor) < near
            for each in _stretches(objective, box, start, value, grad, -on_host(grad))
        )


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
    misses = []
    for each in _stretches(objective, box, last.x, last.value, last.grad, line):
        if each is None:
            return False
        miss = each.change - each.predicted
        if abs(miss) <= 0.01 * abs(each.predicted) + 10 * gtol * each.length + each.rounding:
            return False
        misses.append(miss / each.share)
    return bool(max(misses) - min(misses) < 0.5 * abs(misses[0]))


class _Stretch(NamedTuple):
    """The change of value on a piece of a line, and what the gradients at its ends predict."""

    change: float
    predicted: float
    rounding: float
    length: float
    share: float


def _stretches(
    objective: Objective, box: Box, x: Array, value: float, grad: Array, line: Array
) -> Iterator[_Stretch | None]:
    """Yield four short ones from `x`, at an evaluation each. `None` is one that shows nothing."""
    space, eps = objective.space, objective.eps
    origin = x = space.rounded(on_host(x))
    grad = on_host(grad)
    ends = [factor * math.sqrt(eps) for factor in (0, 0.5, 1.5, 3, 5)]
    line = line / np.max(abs(line) / np.maximum(1, abs(x)))
    far = x + ends[-1] * line
    line = np.where(far == np.clip(far, *box.host), line, -line)
    for start, end in itertools.pairwise(ends):
        point = space.rounded(np.clip(origin + end * line, *box.host))
        new_value, new_grad = objective.value_and_grad(space.moved(point))
        if not (math.isfinite(new_value) and space.is_finite(new_grad)) or new_value == value:
            yield None
            return
        step, new_grad = point - x, on_host(new_grad)
        predicted, length = float((grad + new_grad) @ step) / 2, float(np.linalg.norm(step))
        yield _Stretch(new_value - value, predicted, 2 * eps * abs(value), length, end - start)
        x, value, grad = point, new_value, new_grad
