"""Gradients by finite differences, with SciPy's steps, from points inside the bounds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from optimcore.arrays.namespace import Array
from optimcore.minimizing.bounds import Box
from optimcore.minimizing.objective import Objective
from optimcore.minimizing.space import FLOAT64_EPS, on_host


@dataclass
class Differences:
    """A function from a vector to the value and the estimated gradient."""

    objective: Objective
    box: Box
    scheme: str | None
    """`"2-point"` or `"3-point"`, whose steps are relative, or `None` for an absolute step."""
    step: Any
    mapper: Callable[..., Any]

    def __call__(self, x: Array) -> tuple[float, Array]:
        """Return the value and the gradient, which is 0 for a variable that its bounds fix."""
        objective, space = self.objective, self.objective.space
        (value,) = objective.values([x])
        objective.njev += 1
        if not math.isfinite(value):
            return value, space.xp.full_like(x, math.nan)
        here = space.rounded(on_host(x))
        targets = [space.rounded(np.clip(here + h, *self.box.host)) for h in self._offsets(here)]
        offsets, slopes = [target - here for target in targets], []
        for target, offset in zip(targets, offsets, strict=True):
            moved, slope = np.flatnonzero(offset), np.zeros_like(here)
            values = objective.values(self._points(x, target, moved), self.mapper)
            slope[moved] = (np.array(values) - value) / offset[moved]
            slopes.append(slope)
        grad = slopes[-1]
        if len(slopes) == 2:  # The slope of the parabola through all three points.
            a, b = offsets
            with np.errstate(all="ignore"):
                grad = np.where((a == b) | (a == 0), grad, (b * slopes[0] - a * grad) / (b - a))
        return value, space.moved(grad)

    def _points(self, x: Array, target: Array, indices: Array) -> Iterator[Array]:
        for i in indices.tolist():
            point = self.objective.space.moved(x)
            point[i] = float(target[i])
            yield point

    def _offsets(self, x: Array) -> list[Array]:
        """Return the steps: to both sides where three points fit, else to a side with room."""
        eps, is_central = self.objective.eps, self.scheme == "3-point"
        sign = np.where(x >= 0, 1.0, -1.0)
        h = usual = eps ** (1 / 3 if is_central else 1 / 2) * sign * np.maximum(1, np.abs(x))
        if self.step is not None:
            h = self.step * sign * np.abs(x) if self.scheme else self.step
        elif not self.scheme and eps == FLOAT64_EPS:
            h = 1e-8
        h = np.where(self.objective.space.rounded(x + h) == x, usual, h)
        below, above = x - self.box.host[0], self.box.host[1] - x
        reach = 2 * h if is_central else h
        to_wider = np.where(above >= below, 1, -1) * np.minimum(abs(reach), np.fmax(below, above))
        reach = np.where((-below <= reach) & (reach <= above), reach, to_wider)
        if not is_central:
            return [reach]
        fits = abs(h) <= np.minimum(below, above)
        return [np.where(fits, -h, reach / 2), np.where(fits, h, reach)]
