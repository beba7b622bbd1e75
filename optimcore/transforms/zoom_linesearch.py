"""The line search that brackets a step with the strong Wolfe conditions, and zooms in on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import autodiff, validation
from optimcore.arrays.namespace import Scalar
from optimcore.arrays.wording import brief
from optimcore.transforms import base, line, numerics
from optimcore.tree import Tree

_NAME = "scale_by_zoom_linesearch"


class ZoomLinesearchInfo(NamedTuple):
    """The last search's number of trials, and by how much its last trial missed each condition.

    The first error is infinite if it found nothing.
    """

    num_linesearch_steps: int
    decrease_error: float
    curvature_error: float


@base.marked(evaluates_loss=True)
class ScaleByZoomLinesearchState(NamedTuple):
    """The last step, and the loss and the gradient after it.

    After a search that found nothing, `learning_rate` is the step to try next.
    """

    learning_rate: float
    value: float
    grad: Tree
    info: ZoomLinesearchInfo


@base.recorded
def scale_by_zoom_linesearch(
    max_linesearch_steps: int,
    max_learning_rate: float | None = None,
    tol: float = 0.0,
    increase_factor: float = 2.0,
    slope_rtol: float = 1e-4,
    curv_rtol: float = 0.9,
    approx_dec_rtol: float | None = 1e-6,
    stepsize_precision: float = 1e-5,
    initial_guess_strategy: str = "keep",
    verbose: bool = False,
) -> base.GradientTransformationExtraArgs:
    """Scale a direction of descent `d` by a step `t` that satisfies the strong Wolfe conditions.

    ```
    f(p + t * d) <= f(p) + slope_rtol * t * <g, d> + tol
    |<grad f(p + t * d), d>| <= curv_rtol * |<g, d>| + tol
    ```

    `update` takes the keywords `value`, `grad` and `value_and_grad_fn`, or for JAX's arrays
    `value_fn`; the function gets any other keyword that it names.

    If no trial passes both, the best that passes the first is taken, or
    else the last, if it lowers the loss. Otherwise the step is 0, and the next search starts
    smaller. From Nocedal and Wright, 2006, "Numerical optimization", algorithms 3.5 and 3.6.

    Args:
        max_linesearch_steps: The most trials in one search.
        max_learning_rate: The longest step.
        tol: Slack in both conditions.
        increase_factor: What lengthens the step until a good one is bracketed.
        slope_rtol: The share of the slope's promise that a step must keep.
        curv_rtol: The share of the slope that may remain.
        approx_dec_rtol: Where the loss rises by less than this share, which may be rounding, the
            slopes may vouch for the first condition (Hager and Zhang, 2005). `None` forbids that.
        stepsize_precision: The width of a bracket at which the first condition is enough.
        initial_guess_strategy: `"keep"` starts from the previous step, and `"one"` from 1.
        verbose: Whether to print a line when a search fails.
    """
    if initial_guess_strategy not in ("keep", "one"):
        raise ValueError(
            f"initial_guess_strategy must be 'keep' or 'one', not {brief(initial_guess_strategy)}"
        )
    longest = math.inf if max_learning_rate is None else max_learning_rate
    if approx_dec_rtol is not None:
        approx_dec_rtol = validation.non_negative("approx_dec_rtol", approx_dec_rtol)
    zoom = _Zoom(
        validation.whole("max_linesearch_steps", max_linesearch_steps, minimum=1),
        validation.positive("max_learning_rate", longest),
        validation.non_negative("tol", tol),
        validation.positive("increase_factor", increase_factor),
        validation.non_negative("slope_rtol", slope_rtol),
        validation.non_negative("curv_rtol", curv_rtol),
        approx_dec_rtol,
        validation.non_negative("stepsize_precision", stepsize_precision),
    )

    def init(params: Tree) -> ScaleByZoomLinesearchState:
        info = ZoomLinesearchInfo(0, math.inf, math.inf)
        return ScaleByZoomLinesearchState(1.0, math.inf, numerics.init_zeros(params), info)

    def update(
        updates: Tree,
        state: ScaleByZoomLinesearchState,
        params: Tree = None,
        *,
        value: Scalar = None,
        grad: Tree = None,
        value_fn: Callable[..., Scalar] | None = None,
        value_and_grad_fn: Any = None,
        **extra_args: Any,
    ) -> tuple[Tree, ScaleByZoomLinesearchState]:
        base.require_params(params, _NAME)
        value_and_grad_fn = value_and_grad_fn or autodiff.with_gradient(value_fn, params)
        line.refuse_tracers(state.learning_rate, state.info)
        line.require_keywords(_NAME, value=value, grad=grad, value_and_grad_fn=value_and_grad_fn)
        function, tried = line.with_keywords(value_and_grad_fn, extra_args), []

        def evaluate(step: float) -> line.Trial:
            tried.append(step)
            return line.try_step(function, params, updates, step)

        start = line.trial_of(0.0, value, grad, updates)
        keeps = initial_guess_strategy == "keep" or math.isinf(state.info.decrease_error)
        # No factor can grow a step of 0, so start afresh.
        found, info = zoom.search(
            evaluate, start, (float(state.learning_rate) or 1.0) if keeps else 1.0
        )
        step = found.step
        if found is start:
            step, info = line.step_to_retry(start, tried), info._replace(decrease_error=math.inf)
        if verbose and max(info.decrease_error, info.curvature_error) > zoom.tol:
            print(f"{_NAME} failed: slope {start.slope}, step {found.step}, {info}")
        grad = tree.cast_like(found.grad, state.grad)
        state = ScaleByZoomLinesearchState(step, found.value, grad, info)
        return numerics.scaled(found.step, updates), state

    return base.GradientTransformationExtraArgs(init, update)


class _Bracket(NamedTuple):
    """The better end of an interval that holds a good step, its other end, and a former end."""

    low: line.Trial
    high: line.Trial
    former: line.Trial

    def narrowed(self, trial: line.Trial, too_far: bool) -> "_Bracket":
        low, high, _ = self
        if too_far or trial.value >= low.value:
            return _Bracket(low, trial, high)
        if trial.slope * (high.step - low.step) >= 0:
            return _Bracket(trial, low, high)
        return _Bracket(trial, high, low)

    def next_step(self) -> float:
        """Return the minimum of a cubic or a parabola, if it is well inside, or else the middle."""
        left, right = sorted((self.low.step, self.high.step))
        for minimum, margin in ((self._cubic_minimum, 0.2), (self._parabola_minimum, 0.1)):
            try:
                step = self.low.step + minimum()
            except (ArithmeticError, ValueError):  # The curve has no minimum.
                continue
            if left + margin * (right - left) < step < right - margin * (right - left):
                return step
        return (left + right) / 2

    def _bend(self, trial: line.Trial) -> float:
        """Return the square's coefficient in the parabola that leaves `low` and meets `trial`."""
        distance = trial.step - self.low.step
        return (trial.value - self.low.value - self.low.slope * distance) / distance**2

    def _parabola_minimum(self) -> float:
        return -self.low.slope / (2 * self._bend(self.high))

    def _cubic_minimum(self) -> float:
        low, high, former = self
        cube = (self._bend(high) - self._bend(former)) / (high.step - former.step)
        square = self._bend(high) - cube * (high.step - low.step)
        return (math.sqrt(square**2 - 3 * cube * low.slope) - square) / (3 * cube)


@dataclass(frozen=True)
class _Zoom:
    max_trials: int
    longest: float
    tol: float
    increase_factor: float
    slope_rtol: float
    curv_rtol: float
    approx_dec_rtol: float | None
    precision: float

    def search(
        self, evaluate: Callable[[float], line.Trial], start: line.Trial, guess: float
    ) -> tuple[line.Trial, ZoomLinesearchInfo]:
        previous = safe = start
        bracket = None
        for count in range(1, self.max_trials + 1):
            trial = evaluate(min(guess, self.longest) if bracket is None else bracket.next_step())
            decrease_error = self._decrease_error(start, trial)
            curvature_error = line.violation(abs(trial.slope) - self.curv_rtol * abs(start.slope))
            info = ZoomLinesearchInfo(count, decrease_error, curvature_error)
            if max(decrease_error, curvature_error) <= self.tol:
                return trial, info
            if decrease_error <= self.tol and (bracket is None or trial.value < safe.value):
                safe = trial
            if bracket is not None:
                if abs(bracket.high.step - bracket.low.step) <= self.precision and safe.step > 0:
                    break
                bracket = bracket.narrowed(trial, too_far=decrease_error > 0)
            elif decrease_error > 0 or (count > 1 and trial.value >= previous.value):
                bracket = _Bracket(previous, trial, previous)
            elif trial.slope >= 0:
                bracket = _Bracket(trial, previous, trial)
            elif guess >= self.longest:
                return trial, info
            else:
                previous, guess = trial, self.increase_factor * trial.step
        is_lower = trial.value < start.value and math.isfinite(decrease_error)
        return (trial if safe.step == 0 and is_lower else safe), info

    def _decrease_error(self, start: line.Trial, trial: line.Trial) -> float:
        rise = trial.value - start.value
        error = line.violation(rise - self.slope_rtol * trial.step * start.slope)
        if self.approx_dec_rtol is None:
            return error
        if math.isnan(trial.slope):
            return math.inf
        by_slopes = line.violation(trial.slope - (2 * self.slope_rtol - 1) * start.slope)
        by_values = line.violation(rise - self.approx_dec_rtol * abs(start.value))
        return min(error, max(by_slopes, by_values))
