"""The line search that shortens a step until the loss falls enough."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import autodiff, validation
from optimcore.arrays.namespace import Scalar
from optimcore.transforms import base, line, numerics
from optimcore.tree import Tree

_NAME = "scale_by_backtracking_linesearch"


class BacktrackingLinesearchInfo(NamedTuple):
    """The last search's number of trials, and by how much its last trial missed the condition.

    The error is infinite if it found nothing.
    """

    num_linesearch_steps: int
    decrease_error: float


@base.marked(evaluates_loss=True)
class ScaleByBacktrackingLinesearchState(NamedTuple):
    """The last step, the loss after it, and the gradient there if it is stored.

    After a search that found nothing, `learning_rate` is the step to try next.
    """

    learning_rate: float
    value: float
    grad: Tree
    info: BacktrackingLinesearchInfo


@base.recorded
def scale_by_backtracking_linesearch(
    max_backtracking_steps: int,
    slope_rtol: float = 1e-4,
    decrease_factor: float = 0.8,
    increase_factor: float = 1.5,
    max_learning_rate: float = 1.0,
    atol: float = 0.0,
    rtol: float = 0.0,
    store_grad: bool = False,
    verbose: bool = False,
) -> base.GradientTransformationExtraArgs:
    """Scale a direction of descent `d` by the first of ever shorter steps `t` that satisfies this.

    ```
    f(p + t * d) <= f(p) + rtol * |f(p)| + slope_rtol * t * <g, d> + atol
    ```

    `update` takes the keywords `value`, `grad`, and `value_fn` or `value_and_grad_fn`; the function
    gets any other keyword that it names. If no trial passes, the last is taken if it lowers the
    loss. Otherwise the step is 0, and the next search starts smaller. From Armijo, 1966,
    "Minimization of functions having Lipschitz continuous first partial derivatives".

    Args:
        max_backtracking_steps: How often a step may be shortened.
        slope_rtol: The share of the slope's promise that a step must keep.
        decrease_factor: What shortens a step.
        increase_factor: The first trial is the previous step times this.
        max_learning_rate: The longest step.
        atol: Absolute slack in the condition.
        rtol: Slack relative to the loss.
        store_grad: Whether to keep the new gradient, for `value_and_grad_from_state`. This needs
            `value_and_grad_fn`, except for JAX's arrays.
        verbose: Whether to print a line when a search fails.
    """
    max_backtracking_steps = validation.whole("max_backtracking_steps", max_backtracking_steps)
    slope_rtol = validation.non_negative("slope_rtol", slope_rtol)
    decrease_factor = validation.fraction("decrease_factor", decrease_factor)
    increase_factor = validation.positive("increase_factor", increase_factor)
    max_learning_rate = validation.positive("max_learning_rate", max_learning_rate)
    atol = validation.non_negative("atol", atol)
    rtol = validation.non_negative("rtol", rtol)

    def init(params: Tree) -> ScaleByBacktrackingLinesearchState:
        grad = numerics.init_zeros(params) if store_grad else None
        info = BacktrackingLinesearchInfo(0, math.inf)
        return ScaleByBacktrackingLinesearchState(1.0, math.inf, grad, info)

    def update(
        updates: Tree,
        state: ScaleByBacktrackingLinesearchState,
        params: Tree = None,
        *,
        value: Scalar = None,
        grad: Tree = None,
        value_fn: Callable[..., Scalar] | None = None,
        value_and_grad_fn: line.ValueAndGradFn | None = None,
        **extra_args: Any,
    ) -> tuple[Tree, ScaleByBacktrackingLinesearchState]:
        base.require_params(params, _NAME)
        line.require_keywords(_NAME, value=value, grad=grad)
        line.refuse_tracers(state.learning_rate, state.info)
        if store_grad:
            value_and_grad_fn = value_and_grad_fn or autodiff.with_gradient(value_fn, params)
        needed = "value_and_grad_fn" if store_grad else "value_fn"
        function: Any = value_and_grad_fn if store_grad else value_fn or value_and_grad_fn
        line.require_keywords(_NAME, **{needed: function})
        gives_grad = function is value_and_grad_fn
        function = line.with_keywords(function, extra_args)

        def evaluate(step: float) -> line.Trial:
            if gives_grad:
                return line.try_step(function, params, updates, step)
            loss = function(base.apply_updates(params, numerics.scaled(step, updates)))
            return line.Trial(step, float(loss), math.nan, None)

        start = line.trial_of(0.0, value, grad, updates)
        has_failed = state.info.num_linesearch_steps and math.isinf(state.info.decrease_error)
        # No factor can grow a step of 0, so start afresh.
        step = (1.0 if has_failed else increase_factor) * (float(state.learning_rate) or 1.0)
        first = step = min(step, max_learning_rate)
        count = 0
        while True:
            trial, count = evaluate(step), count + 1
            promised = start.value + rtol * abs(start.value) + slope_rtol * step * start.slope
            error = line.violation(trial.value - promised)
            if error <= atol or count > max_backtracking_steps:
                break
            step *= decrease_factor
        if verbose and error > atol:
            print(f"{_NAME} failed: slope {start.slope}, step {step}, decrease error {error}")
        if math.isinf(error) or (error > atol and trial.value >= start.value):
            trial, error, step = start, math.inf, line.step_to_retry(start, [first, step])
        kept = tree.cast_like(trial.grad, state.grad) if store_grad else None
        info = BacktrackingLinesearchInfo(count, error)
        state = ScaleByBacktrackingLinesearchState(step, trial.value, kept, info)
        return numerics.scaled(trial.step, updates), state

    return base.GradientTransformationExtraArgs(init, update)
