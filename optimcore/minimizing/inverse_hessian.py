"""SciPy's `hess_inv`, over the solver's own history."""

import functools
from typing import Any

import numpy as np
from scipy.optimize import LbfgsInvHessProduct
from scipy.sparse.linalg import LinearOperator

from optimcore.minimizing.space import on_host


class InverseHessian(LbfgsInvHessProduct):  # type: ignore[misc]
    """It copies the history to the host only when it is used, which few programs do."""

    def __init__(self, history: Any, size: int) -> None:
        LinearOperator.__init__(self, "float64", (size, size))
        self._history = history

    @functools.cached_property
    def _product(self) -> Any:
        rows = np.array([[on_host(s), on_host(y)] for s, y in self._history.pairs()])
        return LbfgsInvHessProduct(*rows.reshape(-1, 2, self.shape[0]).swapaxes(0, 1))

    def __getattr__(self, name: str) -> Any:
        if name not in ("sk", "yk", "rho", "n_corrs"):
            raise AttributeError(name)
        return getattr(self._product, name)

    def __reduce__(self) -> Any:
        return LbfgsInvHessProduct, (self.sk, self.yk)
