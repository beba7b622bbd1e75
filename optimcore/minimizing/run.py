"""`minimize`: it follows a solver's iterates, and says when and why they end."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from optimcore.arrays.namespace import Array
from optimcore.arrays.wording import brief
from optimcore.minimizing import audit, lbfgsb, stepping
from optimcore.minimizing.bounds import Box
from optimcore.minimizing.differences import Differences
from optimcore.minimizing.objective import Objective
from optimcore.minimizing.options import Options
from optimcore.minimizing.space import FLOAT32_EPS, FLOAT64_EPS, Space
from optimcore.transforms.base import GradientTransformation
from optimcore.tree import Tree

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

# Each end of a run, as its status and message. Programs match SciPy's words, so they are kept.
_FLAT = 0, "CONVERGENCE: NORM OF PROJECTED GRADIENT <= PGTOL"
_SETTLED = 0, "CONVERGENCE: RELATIVE REDUCTION OF F <= FACTR*EPSMCH"
_MAXITER = 1, "STOP: TOTAL NO. OF ITERATIONS REACHED LIMIT"
_MAXFUN = 1, "STOP: TOTAL NO. OF F,G EVALUATIONS EXCEEDS LIMIT"
_HALTED = 99, "`callback` raised `StopIteration`."
_WRONG = 2, "ABNORMAL: the gradient does not match the function; oc.check_grad says where"
_NOT_FINITE = 2, "ABNORMAL: the next step leads to a NaN or an infinity"
_STALLED = (
    2,
    "ABNORMAL: the line search found no lower point. The function may be noisy, not smooth or at "
    "the limit of its precision, or the gradient may be wrong, which oc.check_grad tests",
)

_PATIENCE = 10
"""A transformation need not descend, so `ftol` must hold for this many of its steps in a row."""


def minimize(
    fun: Callable[..., Any],
    x0: Tree,
    args: Any = (),
    method: str | GradientTransformation | None = None,
    jac: Callable[..., Tree] | bool | str | None = None,
    *,
    bounds: Any = None,
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> "OptimizeResult":
    """Minimize a function of an array or a tree of arrays, as `scipy.optimize.minimize` does.

    Args:
        fun: `fun(x, *args)` returns a number. `x` has the structure, shapes, floating dtypes and
            devices of `x0`, and is never outside the bounds.
        x0: The start, which is not changed. A number or a list of numbers is one NumPy array.
        args: More arguments for `fun` and `jac`.
        method: `"L-BFGS-B"`, the default, or a transformation such as `adam(0.1)`, whose steps are
            projected onto the bounds.
        jac: A function like `fun` that returns the gradient; `True` if `fun` returns the value
            and the gradient; or `None`, `"2-point"` or `"3-point"` for finite differences.
        bounds: `Bounds(lower, upper)`. For one array, also SciPy's `Bounds` or `(min, max)` pairs.
        tol: The default of both `ftol` and `gtol`.
        callback: `callback(x)` or `callback(intermediate_result)`, called after each iteration.
            It may raise `StopIteration`.
        options: SciPy's for L-BFGS-B: `ftol`, `gtol`, `maxiter`, `maxfun`, `maxcor`, `maxls` and
            `disp`, and for finite differences `eps`, `finite_diff_rel_step` and `workers`.

    Returns:
        SciPy's `OptimizeResult`. Its `x` and `jac` are like `x0`, and its `history` holds the
        value at the start and after each iteration.
    """
    from scipy.optimize import OptimizeResult  # Importing it takes longer than all of ours.

    rule, scheme = _rule(method), _scheme(jac)
    has_gradient = jac is True or callable(jac)
    space = Space(x0)
    with space.place.activated():
        box, objective = Box(bounds, space), Objective(fun, jac, args, space)
        settings = Options(options, tol, space, is_lbfgsb=rule is None)
        run = _Run(objective, settings, _listener(callback, space), descends=rule is None)
        with settings.mapper() as mapper:
            step = settings.relative_step if scheme else settings.eps
            differences = Differences(objective, box, scheme, step, mapper)
            evaluate = _finite_at_first(
                objective.value_and_grad if has_gradient else differences, space
            )
            x = box.clip(space.start)
            end = run.follow(
                lbfgsb.iterates(evaluate, x, box.lower, box.upper, settings.maxcor, settings.maxls)
                if rule is None
                else stepping.iterates(evaluate, x, box, space, rule)
            )
        last = run.last
        # L-BFGS-B does not reach a limit on a wrong gradient, but a transformation may.
        is_open = end is _STALLED or end[0] == 0 or (end[0] == 1 and rule is not None)
        before, gtol = None if end is _STALLED else run.before, max(settings.gtol, 1e-5)
        if (
            has_gradient
            and is_open
            and (
                audit.is_wrong(objective, box, before, last, gtol)
                or run.factor.is_confirmed(objective, box, x)
            )
        ):
            end = _WRONG
        elif end is _STALLED and _is_rounding_floor(objective.eps, last.largest_slope):
            end = _SETTLED
        result = OptimizeResult(
            message=end[1],
            success=end[0] == 0,
            status=end[0],
            fun=last.value,
            x=space.tree(last.x),
            nit=len(run.values) - 1,
            jac=space.tree(last.grad),
            nfev=objective.nfev,
            njev=objective.njev,
            history=np.array(run.values),
        )
    if rule is None:
        from optimcore.minimizing.inverse_hessian import InverseHessian  # It imports SciPy.

        result.hess_inv = InverseHessian(last.history, space.size)
    if settings.disp:
        print(result.message)
    return result


def scipy_lbfgsb(
    fun: Callable[..., Any],
    x0: Array,
    args: Any = (),
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    **options: Any,
) -> "OptimizeResult":
    """The L-BFGS-B of `minimize`, for `scipy.optimize.minimize(..., method=scipy_lbfgsb)`."""
    if hess is not None or hessp is not None:
        raise ValueError("L-BFGS-B uses no Hessian; leave out hess and hessp")
    if constraints:
        raise ValueError("L-BFGS-B takes bounds, but no constraints")
    return minimize(
        fun, x0, args, None, jac, bounds=bounds, tol=tol, callback=callback, options=options
    )


class _Run:
    """The stopping rules, and what they remember of the iterates."""

    def __init__(
        self, objective: Objective, settings: Options, listener: Any, descends: bool
    ) -> None:
        self._objective, self._settings = objective, settings
        self._listener, self._descends = listener, descends
        self.values: list[float] = []
        self.factor = audit.Factor()
        self.before: Any = None
        self.last: Any = None

    def follow(self, iterates: Iterator[Any]) -> tuple[int, str]:
        """Take iterates until a rule ends the run, and return that end."""
        objective, settings = self._objective, self._settings
        nonfinite, quiet_steps, first_slope = 0, 0, math.inf
        for nit, point in enumerate(iterates):
            self.before, self.last = self.last, point
            self.values.append(point.value)
            if nit:
                self.factor.add(self.before.value, point.value, point.predicted, objective.eps)
            if settings.disp:
                self._show(nit)
            if nit == 0:
                first_slope = point.largest_slope
                if first_slope <= settings.gtol:
                    return _FLAT
            elif self._listener:
                try:
                    self._listener(point, nit)
                except StopIteration:
                    return _HALTED
            if nit >= settings.maxiter:
                return _MAXITER
            if objective.nfev > settings.maxfun:
                return _MAXFUN
            if point.is_flat(settings.gtol):
                return _FLAT
            # A step that a NaN has cut short is small wherever the minimum is.
            is_quiet = nit > 0 and nonfinite == objective.nonfinite and self._has_hardly_changed()
            nonfinite, quiet_steps = objective.nonfinite, quiet_steps + 1 if is_quiet else 0
            # So are the steps of a rate that is too small.
            has_settled = quiet_steps >= _PATIENCE and point.largest_slope < first_slope / 100
            if is_quiet if self._descends else has_settled:
                return _SETTLED
        return _STALLED if self._descends and nonfinite == objective.nonfinite else _NOT_FINITE

    def _has_hardly_changed(self) -> bool:
        old, new = self.values[-2:]
        return abs(old - new) <= self._settings.ftol * max(abs(old), abs(new), 1)

    def _show(self, nit: int) -> None:
        if nit == 0:
            print(f"{'iteration':>9} {'evaluations':>12} {'value':>16} {'projected gradient':>19}")
        value, slope = self.last.value, self.last.largest_slope
        print(f"{nit:9} {self._objective.nfev:12} {value:16.8e} {slope:19.3e}", flush=True)


def _is_rounding_floor(eps: float, slope: float) -> bool:
    """Whether a stalled search has converged as far as a dtype below float64 allows."""
    # 16 bits also stall in a steep valley. Near a minimum, the gain is about the slope's square.
    return eps > FLOAT64_EPS and (eps <= FLOAT32_EPS or slope * slope <= eps)


def _rule(method: Any) -> Any:
    """Return the transformation, or `None` for L-BFGS-B."""
    if method in (None, scipy_lbfgsb) or (isinstance(method, str) and method.upper() == "L-BFGS-B"):
        return None
    if hasattr(method, "init") and hasattr(method, "update"):
        return method
    raise (ValueError if isinstance(method, str) else TypeError)(
        f"method must be 'L-BFGS-B' or a transformation such as oc.adam(0.1), not {brief(method)}"
    )


def _scheme(jac: Any) -> str | None:
    if isinstance(jac, str) and jac in ("2-point", "3-point"):
        return jac
    if isinstance(jac, bool | None) or callable(jac):
        return None
    raise ValueError(
        f"jac must be a function, True, None, '2-point' or '3-point', not {brief(jac)}"
    )


def _listener(callback: Any, space: Space) -> Callable[[Any, int], Any] | None:
    """Return a function of an iterate. As in SciPy, a parameter's name tells the form."""
    from scipy.optimize import OptimizeResult

    if callback is None:
        return None
    if not callable(callback):
        raise TypeError(f"callback must be a function, not {brief(callback)}")
    try:
        names = set(inspect.signature(callback).parameters)
    except ValueError:  # Some built-in functions have no signature.
        names = set()
    if names != {"intermediate_result"}:
        return lambda point, _: callback(space.tree(point.x))
    return lambda point, nit: callback(
        intermediate_result=OptimizeResult(x=space.tree(point.x), fun=point.value, nit=nit)
    )


def _finite_at_first(
    evaluate: Callable[[Array], tuple[float, Array]], space: Space
) -> Callable[[Array], tuple[float, Array]]:
    """A solver can back off from any point but its first."""
    is_first = True

    def checked(x: Array) -> tuple[float, Array]:
        nonlocal is_first
        value, grad = evaluate(x)
        if is_first and not math.isfinite(value):
            raise ValueError(f"fun is {value} at x0; start where it is finite")
        if is_first and not space.is_finite(grad):
            raise ValueError("the gradient at x0 holds a NaN or an infinity")
        is_first = False
        return value, grad

    return checked
