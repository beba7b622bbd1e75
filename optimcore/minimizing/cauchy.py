"""The generalized Cauchy point: the model's first minimum along the projected gradient."""

import functools
import math
from typing import NamedTuple

import numpy as np

from optimcore.arrays.namespace import Array
from optimcore.minimizing.feasible import FeasibleSet
from optimcore.minimizing.history import Small
from optimcore.minimizing.model import Model
from optimcore.minimizing.space import on_host

_EPSILON = np.finfo(float).eps


class CauchyPoint(NamedTuple):
    """The point `clip(x - time * gradient)`.

    Attributes:
        time: How far along the path it is.
        stopped: The variables that have reached a bound on the way, or `None`.
        dots: `V @ gradient`, over the variables that still move.
        pull: `N @ V @ z`, where `z` is the move of those that have stopped, or `None`.
    """

    time: float
    stopped: Array
    dots: Small
    pull: Small


def cauchy_point(model: Model, box: FeasibleSet, x: Array, gradient: Array) -> CauchyPoint:
    """Find it, given a gradient that is 0 where a bound holds `x`.

    The path bends where a variable stops. Only the bends up to a horizon are found and sorted, and
    the horizon grows until the minimum lies before it.
    """
    place, path = box.place, _Path(model, gradient)
    horizon, passed, stopped = 0.0, None, []
    while horizon < path.time < math.inf:
        horizon = 2 * path.time
        crosses = box.crosses(x, gradient, horizon)
        (indices,) = place.xp.nonzero(crosses if passed is None else crosses & ~passed)
        if not indices.shape[0]:
            break
        passed, slopes = crosses, on_host(gradient[indices])
        moves = on_host(box.ahead(gradient, indices) - x[indices])
        order = np.argsort(times := -moves / slopes)
        in_order = on_host(indices).astype(np.int64)[order]
        for batch, columns in model.history.columns(place.copy(in_order, indices.dtype)):
            some = order[batch]
            count = path.follow(times[some], slopes[some], moves[some], columns)
            stopped.append(in_order[batch][:count])
            if count < len(some):
                horizon = math.inf
                break
    if not any(map(len, stopped)):
        return CauchyPoint(path.time, None, path.dots, None)
    indices = place.copy(np.sort(np.concatenate(stopped)), place.xp.int64)
    return CauchyPoint(path.time, indices, path.dots, path.middle @ path.moved)


class _Path:
    """The model along the present segment of the path.

    Attributes:
        time: Its minimum, if the segment had no end.
        squares: The squared gradient of the variables that still move.
        dots: `V @ gradient` over them.
        moved: `V @ z` over the others.
    """

    def __init__(self, model: Model, gradient: Array) -> None:
        self.model, self.theta = model, model.theta
        self.squares, self.dots = float(gradient @ gradient), model.history.dots(gradient)
        self.moved = np.zeros(len(self.dots))
        self.least_curvature = _EPSILON * self.theta * self.squares
        curvature = self.theta * self.squares - self.dots @ model.middle_times(self.dots)
        self.time = float(self.squares / max(curvature, self.least_curvature))

    @functools.cached_property
    def middle(self) -> Small:
        """`N`, which a path with no bends does without."""
        return self.model.middle_times(np.eye(len(self.dots)))

    def follow(self, times: Small, slopes: Small, moves: Small, columns: Small) -> int:
        """Pass bends, given in order, until the minimum comes first. Return how many there were."""
        squares = self.squares - np.cumsum(slopes * slopes)
        dots = self.dots[:, None] - np.cumsum(columns * slopes, axis=1)
        moved = self.moved[:, None] + np.cumsum(columns * moves, axis=1)
        pulled = self.middle @ dots
        curvatures = self.theta * squares - (pulled * dots).sum(axis=0)
        descents = squares - (pulled * moved).sum(axis=0)
        minima = np.maximum(descents / np.maximum(curvatures, self.least_curvature), times)
        comes_first = np.append(self.time, minima) < np.append(times, math.inf)
        if count := int(np.argmax(comes_first)):
            last = count - 1
            self.squares, self.dots, self.moved = squares[last], dots[:, last], moved[:, last]
            self.time = float(minima[last])
        return count
