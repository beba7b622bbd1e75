"""The quadratic model of L-BFGS in compact form, whose Hessian is `B = theta I - V' N V`.

From Byrd, Lu, Nocedal and Zhu, 1995, "A limited memory algorithm for bound constrained
optimization". All but the products with `V` are small, and are computed on the host in float64.
"""

import numpy as np

from optimcore.arrays.namespace import Array, library_of
from optimcore.minimizing.history import History, Small, on_host


class Model:
    """The history, and the products of its rows with each other.

    The products over all variables and over the active ones are needed, and kept, only where
    `_is_lower`. Those over the active ones are summed apart, since a difference would cancel.

    Attributes:
        is_free: Which variables the products count as free, or `None` if there are no bounds.
    """

    def __init__(self, like: Array, capacity: int) -> None:
        self.history, self._xp = History(like, capacity), library_of(like)
        self.is_free: Array = None
        self.clear()

    def clear(self) -> None:
        """Go back to `B = I`."""
        self.history.clear()
        self.theta = 1.0
        self._whole, self._free, self._active = np.zeros((3, 0, 0))
        self._is_lower = np.zeros((0, 0), bool)
        self._curvatures = self._scales = np.zeros(0)

    @property
    def is_empty(self) -> bool:
        """Whether it has no pairs."""
        return not self.history.ages

    def add(self, direction: Array, step: float, old: Array, new: Array, curvature: float) -> int:
        """Take in a step, the gradients at its ends, and `s @ y`. Return the row of `s`."""
        row, s, y = self.history.add()
        s[...] = direction
        if step != 1:
            s *= step
        y[...] = new
        y -= old
        if row == len(self._curvatures):
            self._whole, self._free, self._active, self._is_lower, self._curvatures = (
                np.pad(x, (0, 2))
                for x in (self._whole, self._free, self._active, self._is_lower, self._curvatures)
            )
        # The lower entries pair an `s` with any `s`, or with an older `y`.
        _set(self._is_lower, row, True)
        _set(self._is_lower, row + 1, False)
        self._curvatures[row + 1], self._squared_change = curvature, float(y @ y)
        self.theta = self._squared_change / curvature
        # Pairs differ in size by many orders, which would mislead the pivoting of a solve.
        self._scales = np.repeat(self._curvatures[1::2] ** -0.5, 2)
        self._scales[::2] *= self.theta
        if self.is_free is not None:
            self._add_products(row, s, y)
        return row

    def _add_products(self, row: int, s: Array, y: Array) -> None:
        history, xp = self.history, self._xp
        whole, active = history.dots(s), np.zeros(len(self._curvatures))
        (moved,) = xp.nonzero((s != 0) & ~self.is_free)
        for _, columns in history.columns(moved):
            active += columns @ columns[row]
        _set(self._whole, row, whole)
        _set(self._active, row, active)
        _set(self._free, row, whole - active)
        _set(self._free, row + 1, history.dots(y * self.is_free))

    def complete(self, row: int, before: Small, after: Small) -> None:
        """With no bounds, finish `add` from `V @ gradient` at the step's ends, to save a pass."""
        products = after.copy()
        products[: len(before)] -= before
        products[row : row + 2] = self._curvatures[row + 1], self._squared_change
        _set(self._free, row + 1, products)

    def set_free(self, is_free: Array) -> None:
        """Move the products of the variables that have reached a bound, or left one."""
        if not self.is_empty:
            (changed,) = self._xp.nonzero(is_free != self.is_free)
            signs = 2 * on_host(self._xp.take(is_free, changed)) - 1
            for batch, columns in self.history.columns(changed):
                freed = (columns * signs[batch]) @ columns.T
                self._free += freed
                self._active -= freed
        self.is_free = is_free

    def middle(self) -> Small:
        """Return `N`."""
        return self._solve(self._whole * self._is_lower, np.eye(len(self._scales)))

    def newton_step(self, gradient: Array, dots: Small, pull: Small | None = None) -> Array:
        """Return the step to the model's minimum over the free variables; the rest is meaningless.

        Args:
            gradient: The gradient.
            dots: `V @ gradient`, over the free variables.
            pull: `N @ V @ z`, if the others move by `z`.
        """
        if self.is_empty:
            return -gradient
        dots = dots if pull is None else dots - self._free @ pull
        products = np.where(self._is_lower, self._active, -self._free)
        weights = self._solve(products, dots[:, None])[:, 0] / self.theta
        step = self.history.combination(weights if pull is None else weights - pull)
        step += gradient
        step *= -1 / self.theta
        return step

    def _solve(self, products: Small, right: Small) -> Small:
        scales = self._scales[:, None]
        matrix = (products / self.theta - np.diag(self._curvatures)) * scales * self._scales
        return scales * np.linalg.solve(matrix, scales * right)


def _set(matrix: Small, row: int, values: Small) -> None:
    matrix[row] = matrix[:, row] = values
