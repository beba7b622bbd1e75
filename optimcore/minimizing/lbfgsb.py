"""The iterations of L-BFGS-B, on one flat vector of any library whose arrays can be written.

The subspace step is projected as in Morales and Nocedal, 2011, "Remark on Algorithm 778".
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from optimcore.arrays.namespace import Array, library_of
from optimcore.minimizing.cauchy import cauchy_point
from optimcore.minimizing.history import History
from optimcore.minimizing.model import Model
from optimcore.minimizing.more_thuente import Trial, search

Evaluate = Callable[[Array], tuple[float, Array]]

_LONGEST_STEP = 1e10


class Iterate(NamedTuple):
    """An accepted point. `largest_slope` is the largest entry of its projected gradient."""

    x: Array
    value: float
    grad: Array
    largest_slope: float
    history: History


class _Unbounded:
    """Chooses each step where there are no bounds, in two passes over the history."""

    is_boxed = False

    def __init__(self, model: Model, x: Array) -> None:
        self.model, self.xp, self._dots = model, library_of(x), np.zeros(0)

    def largest_slope(self, x: Array, grad: Array) -> float:
        return max(float(self.xp.max(grad)), -float(self.xp.min(grad))) if x.shape[0] else 0.0

    def aim(self, x: Array, grad: Array, new_row: int | None) -> tuple[Array, Array, float]:
        """Return the model's minimum if it is at hand, the direction to it, and the slope."""
        before, self._dots = self._dots, self.model.history.dots(grad)
        if new_row is not None:
            self.model.complete(new_row, before, self._dots)
        direction = self.model.newton_step(grad, self._dots)
        return None, direction, float(grad @ direction)

    def inside(self, x: Array) -> Array:
        return x

    def longest_step(self, x: Array, direction: Array, is_first: bool = False) -> float:
        return _LONGEST_STEP


class _Bounded(_Unbounded):
    """Chooses each step by the Cauchy point, and then the minimum over what it leaves free."""

    def __init__(self, model: Model, x: Array, lower: Array, upper: Array) -> None:
        super().__init__(model, x)
        self.lower, self.upper = lower, upper
        self.is_boxed = bool(self.xp.all(self.xp.isfinite(lower) & self.xp.isfinite(upper)))

    def largest_slope(self, x: Array, grad: Array) -> float:
        self._room = to_lower, to_upper = x - self.lower, x - self.upper
        projected = self.xp.minimum(self.xp.maximum(grad, to_upper), to_lower)
        self._can_move = (projected != 0) | ((to_lower > 0) & (to_upper < 0))
        return super().largest_slope(x, projected)

    def aim(self, x: Array, grad: Array, new_row: int | None) -> tuple[Array, Array, float]:
        xp, is_free = self.xp, self._can_move & self._can_move
        time, stopped, dots, pull = cauchy_point(self.model, grad * is_free, *self._room)
        is_free[stopped] = False
        self.model.set_free(is_free)
        minimum = self.model.newton_step(grad, dots, pull)
        minimum *= is_free
        minimum += x
        minimum[stopped] = xp.where(grad[stopped] > 0, self.lower[stopped], self.upper[stopped])
        direction = (target := self.inside(minimum)) - x
        if not (slope := float(grad @ direction)) < 0:
            # The projection has turned it uphill, so it stops at the first bound instead.
            start = xp.where(is_free, self.inside(x - time * grad), target)
            share = min(self._room_along(start, minimum - start), 1.0)
            direction = (target := self.inside(start + share * (minimum - start))) - x
            slope = float(grad @ direction)
        return target, direction, slope

    def inside(self, x: Array) -> Array:
        return self.xp.minimum(self.xp.maximum(x, self.lower), self.upper)

    def longest_step(self, x: Array, direction: Array, is_first: bool = False) -> float:
        return 1.0 if is_first else min(max(self._room_along(x, direction), 1.0), _LONGEST_STEP)

    @np.errstate(all="ignore")
    def _room_along(self, x: Array, direction: Array) -> float:
        xp = self.xp
        steps = (xp.where(direction > 0, self.upper, self.lower) - x) / direction
        return float(xp.min(xp.where(direction == 0, math.inf, steps)))


def iterates(
    evaluate: Evaluate, x: Array, lower: Array, upper: Array, maxcor: int, maxls: int
) -> Iterator[Iterate]:
    """Yield `x`, which is within the bounds, and then each iterate, until no lower point is found.

    Args:
        evaluate: Gives the value and the gradient. Neither side may change these arrays later.
        x: The start.
        lower: A vector like `x`, or `None` if there are no bounds.
        upper: Likewise.
        maxcor: The number of pairs to remember.
        maxls: The most trials of one line search.
    """
    model = Model(x, maxcor)
    region = _Unbounded(model, x) if lower is None else _Bounded(model, x, lower, upper)
    epsilon = float(library_of(x).finfo(x.dtype).eps)
    value, grad = evaluate(x)
    new_row, is_first = None, True
    while True:
        yield Iterate(x, value, grad, region.largest_slope(x, grad), model.history)
        while not (found := _step(evaluate, region, x, value, grad, new_row, is_first, maxls)):
            if model.is_empty:
                return
            model.clear()
            new_row = None
        direction, slope, (step, value, new_slope, (x, new_grad)) = found
        new_row, is_first = None, False
        if new_slope - slope > -epsilon * slope:
            with np.errstate(all="ignore"):
                new_row = model.add(direction, step, grad, new_grad, step * (new_slope - slope))
        grad = new_grad
        del found, direction


def _step(
    evaluate: Evaluate,
    region: _Unbounded,
    x: Array,
    value: float,
    grad: Array,
    new_row: int | None,
    is_first: bool,
    maxls: int,
) -> tuple[Array, float, Trial] | None:
    """Return a direction, its slope and the trial chosen along it, unless any of them fails."""
    with np.errstate(all="ignore"):
        try:
            target, direction, slope = region.aim(x, grad, new_row)
        except np.linalg.LinAlgError:
            return None
        if not -math.inf < slope < 0:
            return None
        # With no history the direction is the gradient, whose length says nothing.
        is_blind = region.model.is_empty and not region.is_boxed
        step = float(np.float64(float(direction @ direction)) ** -0.5) if is_blind else 1.0
    longest = functools.partial(region.longest_step, x, direction, is_first)

    def attempt(step: float) -> Trial:
        if step != 1:
            point = region.inside(x + step * direction)
        else:
            point = x + direction if target is None else target
        value, grad = evaluate(point)
        with np.errstate(all="ignore"):
            return Trial(step, value, float(grad @ direction), (point, grad))

    step = min(step, longest()) if step > 1 else step
    chosen = search(attempt, Trial(0.0, value, slope), step, longest, maxls)
    return chosen and (direction, slope, chosen)
