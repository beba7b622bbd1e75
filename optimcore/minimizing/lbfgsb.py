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
from optimcore.minimizing.feasible import FeasibleSet
from optimcore.minimizing.history import History
from optimcore.minimizing.model import Model
from optimcore.minimizing.more_thuente import Trial, search

Evaluate = Callable[[Array], tuple[float, Array]]

_LONGEST_STEP = 1e10
_SAMPLE = 2**12


class Iterate(NamedTuple):
    """An accepted point.

    Attributes:
        bounded_slope: The largest entry of the projected gradient, if there are bounds.
        predicted: The change of value that the slopes at both ends of the last step imply.
    """

    x: Array
    value: float
    grad: Array
    bounded_slope: float | None
    predicted: float
    history: History

    @property
    def largest_slope(self) -> float:
        """The largest entry of the projected gradient."""
        return _largest(self.grad) if self.bounded_slope is None else self.bounded_slope

    def is_flat(self, gtol: float) -> bool:
        """Whether `largest_slope <= gtol`. Until the end, a few entries show that it is not."""
        is_long = self.bounded_slope is None and self.grad.shape[0] > _SAMPLE
        return not (is_long and _largest(self.grad[:_SAMPLE]) > gtol) and self.largest_slope <= gtol


def _largest(vector: Array) -> float:
    return float(abs(vector).max()) if vector.shape[0] else 0.0


class _Unbounded:
    """Chooses each step where there are no bounds, in two passes over the history."""

    is_boxed = False

    def __init__(self, model: Model, x: Array) -> None:
        self.model, self.xp = model, library_of(x)

    def visit(self, x: Array, grad: Array) -> float | None:
        """Take in an iterate before `aim`, and return its `bounded_slope`."""
        return None

    def aim(self, x: Array, grad: Array) -> tuple[Array, Array, float]:
        """Return the model's minimum if it is at hand, the direction to it, and the slope."""
        self.model.move_to(grad, self.model.history.dots(grad))
        direction = self.model.newton_step(grad)
        return None, direction, float(grad @ direction)

    def inside(self, x: Array) -> Array:
        return x

    def longest_step(self, x: Array, direction: Array, is_first: bool = False) -> float:
        return _LONGEST_STEP


class _Bounded(_Unbounded):
    """Chooses each step by the Cauchy point, and then the minimum over what it leaves free."""

    def __init__(self, model: Model, x: Array, lower: Array, upper: Array) -> None:
        super().__init__(model, x)
        self.box = FeasibleSet(lower, upper)
        self.is_boxed = bool(self.xp.all(self.xp.isfinite(lower) & self.xp.isfinite(upper)))

    def visit(self, x: Array, grad: Array) -> float:
        sizes, self._can_move, self._moving = self.box.slopes(x, grad)
        return float(sizes.max()) if x.shape[0] else 0.0

    def aim(self, x: Array, grad: Array) -> tuple[Array, Array, float]:
        xp, box, is_free = self.xp, self.box, self._can_move
        time, stopped, dots, pull = cauchy_point(self.model, box, x, self._moving)
        if stopped is not None:
            is_free = xp.asarray(is_free, copy=True)  # A failed search aims again from here.
            is_free[stopped] = False
        self.model.move_to(grad, dots, is_free, stopped)
        step = self.model.newton_step(grad, pull)
        target, direction = box.projected(x, step, is_free)
        if stopped is not None:
            target[stopped] = box.ahead(grad, stopped)
            direction[stopped] = target[stopped] - x[stopped]
        if not (slope := float(grad @ direction)) < 0:
            # The projection has turned it uphill, so it stops at the first bound instead.
            start = xp.where(is_free, box.inside(x - time * grad), target)
            rest = (x + step - start) * is_free
            target = box.inside(start + min(box.room_along(start, rest), 1.0) * rest)
            slope = float(grad @ (direction := target - x))
        return target, direction, slope

    def inside(self, x: Array) -> Array:
        return self.box.inside(x)

    def longest_step(self, x: Array, direction: Array, is_first: bool = False) -> float:
        return 1.0 if is_first else min(max(self.box.room_along(x, direction), 1.0), _LONGEST_STEP)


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
    is_first, predicted = True, math.nan
    while True:
        yield Iterate(x, value, grad, region.visit(x, grad), predicted, model.history)
        while not (found := _step(evaluate, region, x, value, grad, is_first, maxls)):
            if model.is_empty:
                return
            model.clear()
        direction, slope, (step, value, new_slope, (x, new_grad)) = found
        is_first, predicted = False, step * (slope + new_slope) / 2
        if new_slope - slope > -epsilon * slope:
            with np.errstate(all="ignore"):
                model.add(direction, step, grad, new_grad, step * (new_slope - slope))
        grad = new_grad
        del found, direction


def _step(
    evaluate: Evaluate,
    region: _Unbounded,
    x: Array,
    value: float,
    grad: Array,
    is_first: bool,
    maxls: int,
) -> tuple[Array, float, Trial] | None:
    """Return a direction, its slope and the trial chosen along it, unless any of them fails."""
    with np.errstate(all="ignore"):
        try:
            target, direction, slope = region.aim(x, grad)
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
