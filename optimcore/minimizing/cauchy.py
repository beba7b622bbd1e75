"""The generalized Cauchy point: the model's first minimum along the projected gradient."""

import math
from typing import NamedTuple

import numpy as np

from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array
from optimcore.minimizing.history import Small, on_host
from optimcore.minimizing.model import Model


class CauchyPoint(NamedTuple):
    """The point `clip(x - time * gradient)`.

    Attributes:
        time: How far along the path it is.
        stopped: The variables that have reached a bound on the way.
        dots: `V @ gradient`, over the variables that still move.
        pull: `N @ V @ z`, where `z` is the move of those that have stopped.
    """

    time: float
    stopped: Array
    dots: Small
    pull: Small


def cauchy_point(model: Model, gradient: Array, to_lower: Array, to_upper: Array) -> CauchyPoint:
    """Find it, given `x` less each bound, and a gradient that is 0 where a bound holds `x`.

    The path bends where a variable stops. Only the bends up to a horizon are found and sorted, and
    the horizon grows until the minimum lies before it.
    """
    place, path = place_of(gradient), _Path(model, gradient)
    xp, horizon, passed = place.xp, 0.0, None
    stopped = [np.zeros(0, np.int64)]
    while horizon < path.time < math.inf:
        horizon = 2 * path.time
        move = horizon * gradient
        crosses = (move > to_lower) | (move < to_upper)
        (indices,) = xp.nonzero(crosses if passed is None else crosses & ~passed)
        passed = crosses
        slopes, down, up = (on_host(xp.take(x, indices)) for x in (gradient, to_lower, to_upper))
        moves = -np.where(slopes > 0, down, up)
        order = np.argsort(times := -moves / slopes)
        in_order = on_host(indices).astype(np.int64)[order]
        for batch, columns in model.history.columns(place.copy(in_order, indices.dtype)):
            some = order[batch]
            count = path.follow(times[some], slopes[some], moves[some], columns)
            stopped.append(in_order[batch][:count])
            if count < len(some):
                horizon = math.inf
                break
    indices = place.copy(np.concatenate(stopped), xp.int64)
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
        self.theta, self.middle = model.theta, model.middle()
        self.squares, self.dots = float(gradient @ gradient), model.history.dots(gradient)
        self.moved = np.zeros_like(self.dots)
        self.least_curvature = np.finfo(float).eps * self.theta * self.squares
        self.time = float(self._minima(self.squares, self.dots, self.moved))

    def _minima(self, squares: Small, dots: Small, moved: Small) -> Small:
        pulled = self.middle @ dots
        curvature = self.theta * squares - (pulled * dots).sum(axis=0)
        return (squares - (pulled * moved).sum(axis=0)) / np.maximum(
            curvature, self.least_curvature
        )

    def follow(self, times: Small, slopes: Small, moves: Small, columns: Small) -> int:
        """Pass bends, given in order, until the minimum comes first. Return how many there were."""
        squares = self.squares - np.cumsum(slopes * slopes)
        dots = self.dots[:, None] - np.cumsum(columns * slopes, axis=1)
        moved = self.moved[:, None] + np.cumsum(columns * moves, axis=1)
        minima = np.maximum(self._minima(squares, dots, moved), times)
        comes_first = np.append(self.time, minima) < np.append(times, math.inf)
        if count := int(np.argmax(comes_first)):
            last = count - 1
            self.squares, self.dots, self.moved = squares[last], dots[:, last], moved[:, last]
            self.time = float(minima[last])
        return count
