"""The user's function and gradient, as one counted function of the vector."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from optimcore.arrays.memory import to_numpy
from optimcore.arrays.namespace import Array, holds_reals, is_array
from optimcore.arrays.wording import brief
from optimcore.minimizing.space import Space, precision
from optimcore.tree import Tree


class Objective:
    """`fun` and `jac`. Each call gets arrays of its own, and what it returns is copied."""

    def __init__(self, fun: Callable[..., Any], jac: Any, args: Any, space: Space) -> None:
        if not callable(fun):
            raise TypeError(f"fun must be a function, not {brief(fun)}")
        args = args if isinstance(args, tuple) else (args,)
        self._fun = functools.partial(_call, fun, args)  # Unlike a closure, it can be pickled.
        self._jac = functools.partial(_call, jac, args) if callable(jac) else None
        self._returns_both = jac is True
        self.space = space
        self.nfev = self.njev = 0
        self.nonfinite = 0
        """How many of the values were a NaN or an infinity."""
        self.eps = space.eps
        """The precision of the point or of the values, whichever is coarser."""

    def values(self, points: Iterable[Array], mapper: Callable[..., Any] = map) -> list[float]:
        """Return the value at each point."""
        results = mapper(self._fun, map(self.space.tree, points))
        return [self._number(self._pair(x)[0] if self._returns_both else x) for x in results]

    def value_and_grad(self, x: Array) -> tuple[float, Array]:
        """Return the value and the user's gradient."""
        result = self._fun(self.space.tree(x))
        result, grad = (result, None) if self._jac else self._pair(result)
        value = self._number(result)
        self.njev += 1
        if self._jac and math.isfinite(value):
            grad = self._jac(self.space.tree(x))
        elif self._jac or (grad is None and not math.isfinite(value)):
            return value, self.space.xp.full_like(x, math.nan)
        return value, self.space.vector(grad, "the gradient")

    def _pair(self, result: Any) -> Any:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"with jac=True, fun must return (value, gradient), not {brief(result)}"
            )
        return result

    def _number(self, result: Any) -> float:
        self.nfev += 1
        if not isinstance(result, float):
            if isinstance(result, tuple) and len(result) == 2:
                raise TypeError("fun returned a pair; if it is (value, gradient), pass jac=True")
            array = to_numpy(result) if is_array(result) else np.asarray(result)
            if array.size != 1 or not holds_reals(array):
                raise ValueError(f"fun must return one real number, not {brief(result)}")
            self.eps, result = max(self.eps, precision(array.dtype)), array.item()
        self.nonfinite += not math.isfinite(result)
        return float(result)


def _call(function: Callable[..., Any], args: tuple[Any, ...], point: Tree) -> Any:
    return function(point, *args)
