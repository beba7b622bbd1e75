"""Bounds on a vector, and the elementwise work that they bring. Long vectors fuse."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, library_of
from optimcore.fusion.functions import FusedFunction
from optimcore.fusion.trace.tracing import Input

_SHORTEST_TO_FUSE = 2**18
"""Below this length, a run would seldom win back the time of compiling."""


class _Formula:
    """`function(xp, *vectors, *numbers)` gives vectors, of which those at `flags` are boolean."""

    def __init__(self, function: Callable[..., tuple[Array, ...]], *flags: bool) -> None:
        self.function, self.flags = function, flags
        self.fused = FusedFunction(self._over_outputs)

    def _over_outputs(self, arrays: list[Array], *numbers: float) -> list[Array]:
        given = arrays[: -len(self.flags)]
        return [*given, *self.function(library_of(given[0]), *given, *numbers)]

    def __call__(self, box: "FeasibleSet", vectors: list[Array], *numbers: float) -> Any:
        vectors, place, like = [*vectors, box.lower, box.upper], box.place, box.lower
        if like.shape[0] >= _SHORTEST_TO_FUSE and isinstance(like.dtype, np.dtype):
            outputs = [place.empty(like.shape, bool if x else like.dtype) for x in self.flags]
            inputs = [Input(x.shape, x.dtype, place) for x in vectors]
            inputs += [Input(x.shape, x.dtype, place, writable=True) for x in outputs]
            if self.fused([*vectors, *outputs], inputs, numbers):
                return outputs
        return self.function(place.xp, *vectors, *numbers)


def _slopes(xp: Any, x: Array, grad: Array, lower: Array, upper: Array) -> tuple[Array, ...]:
    projected = xp.minimum(xp.maximum(grad, x - upper), x - lower)
    can_move = (projected != 0) | ((x > lower) & (x < upper))
    return abs(projected), can_move, grad * can_move


def _crosses(xp: Any, x: Array, grad: Array, lower: Array, upper: Array, time: float) -> Any:
    moved = x - time * grad
    return ((moved < lower) | (moved > upper),)


def _projected(xp: Any, x: Array, step: Array, moves: Array, lower: Array, upper: Array) -> Any:
    target = xp.minimum(xp.maximum(x + step * moves, lower), upper)
    return target, target - x


_SLOPES = _Formula(_slopes, False, True, False)
_CROSSES = _Formula(_crosses, True)
_PROJECTED = _Formula(_projected, False, False)


class FeasibleSet:
    """The vectors between `lower` and `upper`, which may have infinities."""

    def __init__(self, lower: Array, upper: Array) -> None:
        self.lower, self.upper, self.place = lower, upper, place_of(lower)

    def slopes(self, x: Array, grad: Array) -> tuple[Array, Array, Array]:
        """Return the projected gradient's size, which variables can move, and their gradient."""
        return _SLOPES(self, [x, grad])  # type: ignore[no-any-return]

    def crosses(self, x: Array, grad: Array, time: float) -> Array:
        """Return which variables of `x - time * grad` are outside."""
        return _CROSSES(self, [x, grad], time)[0]

    def projected(self, x: Array, step: Array, moves: Array) -> tuple[Array, Array]:
        """Step where `moves` holds. Return the nearest point inside, and that less `x`."""
        return _PROJECTED(self, [x, step, moves])  # type: ignore[no-any-return]

    def inside(self, x: Array) -> Array:
        """Return the nearest point inside."""
        return self.place.xp.minimum(self.place.xp.maximum(x, self.lower), self.upper)

    def ahead(self, grad: Array, indices: Array) -> Array:
        """Return the bounds that these variables go towards, downhill."""
        return self.place.xp.where(grad[indices] > 0, self.lower[indices], self.upper[indices])

    @np.errstate(all="ignore")
    def room_along(self, x: Array, direction: Array) -> float:
        """Return the longest step that stays inside."""
        xp = self.place.xp
        steps = (xp.where(direction > 0, self.upper, self.lower) - x) / direction
        return float(xp.min(xp.where(direction == 0, math.inf, steps)))
