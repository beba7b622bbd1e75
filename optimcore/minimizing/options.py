"""SciPy's options for L-BFGS-B, checked."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from optimcore.arrays import validation
from optimcore.arrays.wording import brief
from optimcore.minimizing.space import FLOAT32_EPS, FLOAT64_EPS, Space, on_host
from optimcore.optimizers.spelling import unknown_argument

_OF_ALL = ["ftol", "gtol", "maxiter", "maxfun", "disp", "iprint"]
_OF_DIFFERENCES = ["eps", "finite_diff_rel_step", "workers"]
_OF_LBFGSB = ["maxcor", "maxls"]


class Options:
    """The settings of one run. An option that is `None` has its default."""

    def __init__(self, options: Any, tol: Any, space: Space, is_lbfgsb: bool) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"options must be a dict, not {brief(options)}")
        known = _OF_ALL + _OF_DIFFERENCES + (_OF_LBFGSB if is_lbfgsb else [])
        for name in options or {}:
            if name not in known:
                owner = "L-BFGS-B" if is_lbfgsb else "minimize with a transformation"
                raise unknown_argument(owner, str(name), known)
        given = {name: value for name, value in (options or {}).items() if value is not None}
        if tol is not None:
            given = dict.fromkeys(("ftol", "gtol"), validation.non_negative("tol", tol)) | given

        def tolerance(name: str, default: float) -> float:
            # A step that gains only a 16-bit epsilon may be far from any minimum.
            default = max(default, min(space.eps, FLOAT32_EPS))
            return float(validation.non_negative(name, given.get(name, default)))

        def limit(name: str) -> float:
            value = given.get(name, 15000)
            return math.inf if value == math.inf else validation.whole(name, value)

        self.ftol, self.gtol = tolerance("ftol", 1e7 * FLOAT64_EPS), tolerance("gtol", 1e-5)
        self.maxiter, self.maxfun = limit("maxiter"), limit("maxfun")
        self.maxcor = validation.whole("maxcor", given.get("maxcor", 10), 1)
        self.maxls = validation.whole("maxls", given.get("maxls", 20), 1)
        disp = given.get("disp", validation.real("iprint", given.get("iprint", -1)) >= 0)
        self.disp = disp > 0 if type(disp) is int else validation.flag("disp", disp)
        self.eps = _step("eps", given.get("eps"), space)
        self.relative_step = _step("finite_diff_rel_step", given.get("finite_diff_rel_step"), space)
        self._workers = given.get("workers", 1)
        if not callable(self._workers) and self._workers != -1:
            self._workers = validation.whole("workers", self._workers, 1)

    @contextlib.contextmanager
    def mapper(self) -> Iterator[Callable[..., Any]]:
        """Give the `map` that `workers` asks for."""
        if callable(self._workers) or self._workers == 1:
            yield self._workers if callable(self._workers) else map
        else:
            import multiprocessing  # Few runs need it.

            with multiprocessing.Pool(None if self._workers == -1 else self._workers) as pool:
                yield pool.map


def _step(name: str, value: Any, space: Space) -> Any:
    if value is None:
        return None
    steps = on_host(value).reshape(-1)
    if steps.size not in (1, space.size) or not np.all(np.isfinite(steps) & (steps != 0)):
        raise ValueError(
            f"{name} must be a finite number other than 0, or one for each variable, "
            f"not {brief(value)}"
        )
    return steps
