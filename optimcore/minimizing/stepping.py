"""Any transformation as a solver: the steps of `Optimizer`, projected onto the bounds."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from optimcore import tree
from optimcore.arrays.namespace import Array
from optimcore.minimizing.bounds import Box
from optimcore.minimizing.space import Space
from optimcore.optimizers.optimizer import Optimizer
from optimcore.params.param import Param
from optimcore.transforms.base import GradientTransformation


class Iterate(NamedTuple):
    """A point, with the largest entry of its projected gradient.

    `predicted` is the change of value that the slopes at both ends of the last step imply.
    """

    x: Array
    value: float
    grad: Array
    largest_slope: float
    predicted: float = math.nan

    def is_flat(self, gtol: float) -> bool:
        """Whether `largest_slope <= gtol`."""
        return self.largest_slope <= gtol


def iterates(
    evaluate: Callable[[Array], tuple[float, Array]],
    x: Array,
    box: Box,
    space: Space,
    rule: GradientTransformation,
) -> Iterator[Iterate]:
    """Yield the start, then the point after each step, until one is not finite."""
    xp, weights = space.xp, space.moved(x)
    params = tree.map(Param, space.views(weights))
    optimizer = Optimizer([{"params": params}], rule)  # In a group, a key "params" is a plain key.

    def at(x: Array) -> Iterate:
        value, grad = evaluate(x)
        slope = grad
        if box.lower is not None:
            slope = xp.minimum(xp.maximum(grad, x - box.upper), x - box.lower)
        return Iterate(x, value, grad, float(xp.max(xp.abs(slope))))

    last = at(x)

    def visit() -> Iterate:
        """A step begins at the last point, and a line search ends there, so it is kept."""
        nonlocal last
        if not xp.all((x := box.clip(weights)) == last.x):
            last = at(space.moved(x))
        return last

    def closure() -> float:
        """A line search sees the loss of the projected point, which is flat beyond a bound."""
        x, value, grad, *_ = visit()
        if box.lower is not None:
            is_held = ((x == box.lower) & (grad > 0)) | ((x == box.upper) & (grad < 0))
            grad = xp.where(is_held | (x != weights), xp.zeros_like(grad), grad)
        for param, piece in zip(tree.leaves(params), tree.leaves(space.views(grad)), strict=True):
            param.grad = piece
        return value

    before = last
    while math.isfinite(last.value) and space.is_finite(last.grad):
        with np.errstate(all="ignore"):
            predicted = float((before.grad + last.grad) @ (last.x - before.x)) / 2
        yield (before := last._replace(predicted=predicted))
        optimizer.step(closure)
        if not space.is_finite(weights):
            return
        if box.lower is not None:
            weights[...] = box.clip(weights)
        visit()
