"""The quadratic model of L-BFGS in compact form, whose Hessian is `B = theta I - V' N V`.

From Byrd, Lu, Nocedal and Zhu, 1995, "A limited memory algorithm for bound constrained
optimization". All but the products with `V` are small, and are computed on the host in float64.
"""

import numpy as np

from optimcore.arrays.namespace import Array, library_of
from optimcore.minimizing.history import History, Small
from optimcore.minimizing.space import on_host


class Model:
    """The history, and the products of its rows with each other.

    The products over all variables and over the active ones are needed, and kept, only where
    `_is_lower`. Those over the active ones are summed apart, since a difference would cancel.

    Attributes:
        is_free: Which variables the products count as free, or `None` if there are no bounds.
    """

    def __init__(self, like: Array, capacity: int) -> None:
        from scipy.linalg.lapack import dgesv  # NumPy's `solve` spends longer on checks than on it.

        self._dgesv = dgesv
        self.history, self._xp = History(like, capacity), library_of(like)
        self.is_free: Array = None
        self._stopped: Array = None
        self.clear()

    def clear(self) -> None:
        """Go back to `B = I`."""
        self.history.clear()
        self.theta = 1.0
        self._whole, self._free, self._active, self._is_lower = np.zeros((4, 0, 0))
        self._roots = self._dots = np.zeros(0)
        self._new_row: int | None = None

    @property
    def is_empty(self) -> bool:
        """Whether it has no pairs."""
        return not self.history.ages

    def add(self, direction: Array, step: float, old: Array, new: Array, curvature: float) -> None:
        """Take in a step, the gradients at its ends, and `s @ y`. `move_to` must follow."""
        row, s, y = self.history.add()
        s[...] = direction
        if step != 1:
            s *= step
        for part in self.history.parts:
            change = y[part]
            change[...] = new[part]
            change -= old[part]
        if row == len(self._roots):
            self._grow()
        # The lower entries pair an `s` with any `s`, or with an older `y`.
        _set(self._is_lower, row, True)
        _set(self._is_lower, row + 1, False)
        square = float(y @ y)
        self.theta, self._new_row, self._own_products = square / curvature, row, (curvature, square)
        # Pairs differ in size by many orders, which would mislead the pivoting of a solve.
        self._roots[row : row + 2] = np.float64(curvature) ** -0.5
        self._scales = self._roots.copy()
        self._scales[::2] *= self.theta
        self._scaling = self._scales[:, None] * (self._scales / self.theta)
        if self.is_free is not None:
            self._add_products(row, s, y)

    def _grow(self) -> None:
        self._whole, self._free, self._active, is_lower, self._roots = (
            np.pad(x, (0, 2))
            for x in (self._whole, self._free, self._active, self._is_lower, self._roots)
        )
        self._is_lower = is_lower.astype(bool)
        self._scaled_curvatures = np.diag(np.arange(len(self._roots)) % 2.0)

    def _add_products(self, row: int, s: Array, y: Array) -> None:
        whole = free = self.history.dots(s)
        active: Small = 0.0
        if self._stopped is not None:  # No other active variable has moved.
            active = sum(x @ x[row] for _, x in self.history.columns(self._stopped))
            free, self._stopped = whole - active, None
        _set(self._whole, row, whole)
        _set(self._active, row, active)
        _set(self._free, row, free)
        self._own_products = free[row + 1], float(y @ (y * self.is_free))

    def move_to(
        self, gradient: Array, dots: Small, is_free: Array = None, stopped: Array = None
    ) -> None:
        """Take in the next iterate's free variables, and `V @ gradient` over them.

        The newest `y`'s products are the change in those dots, which saves a pass over `V`.
        `stopped` has the indices of those that are not free, but will move to reach their bounds.
        """
        change, freed = dots.copy(), None
        change[: len(self._dots)] -= self._dots
        if is_free is not None and not self.is_empty:
            (changed,) = self._xp.nonzero(is_free != self.is_free)
            for batch, columns in self.history.columns(changed):
                signed = columns * (2 * on_host(is_free[changed[batch]]) - 1)
                change -= signed @ on_host(gradient[changed[batch]])
                freed = signed @ columns.T + (0 if freed is None else freed)
        if (row := self._new_row) is not None:
            change[row : row + 2] = self._own_products
            _set(self._free, row + 1, change)
        if freed is not None:
            self._free += freed
            self._active -= freed
        self.is_free, self._stopped, self._dots, self._new_row = is_free, stopped, dots, None

    def middle_times(self, right: Small) -> Small:
        """Return `N @ right`."""
        return right if self.is_empty else self._solve(self._whole * self._is_lower, right)

    def newton_step(self, gradient: Array, pull: Small = None) -> Array:
        """Return the step to the model's minimum over the free variables; the rest is meaningless.

        `pull` is `N @ V @ z`, if the others move by `z`.
        """
        if self.is_empty:
            return -gradient
        dots = self._dots if pull is None else self._dots - self._free @ pull
        products = np.where(self._is_lower, self._active, -self._free)
        weights = self._solve(products, dots) / self.theta
        step = self.history.combination(weights if pull is None else weights - pull)
        for part in self.history.parts:
            piece = step[part]
            piece += gradient[part]
            piece *= -1 / self.theta
        return step

    def _solve(self, products: Small, right: Small) -> Small:
        """Solve with `products / theta`, less each `s @ y` at its `y`'s place on the diagonal."""
        scales = self._scales if right.ndim == 1 else self._scales[:, None]
        matrix = products * self._scaling - self._scaled_curvatures
        _, _, solution, failure = self._dgesv(matrix, scales * right)
        if failure:
            raise np.linalg.LinAlgError("The model's matrix is singular")
        return scales * solution


def _set(matrix: Small, row: int, values: Small) -> None:
    matrix[row] = matrix[:, row] = values
