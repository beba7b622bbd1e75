"""Run the learning-rate range test."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optimcore.arrays import validation
from optimcore.arrays.cuda import readable
from optimcore.arrays.namespace import is_array
from optimcore.arrays.wording import brief
from optimcore.optimizers import closures
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.rule import LARGEST_FACTOR, is_real
from optimcore.tuning import curve, trial
from optimcore.tuning.rates import Dial


def find_lr(
    opt: Optimizer,
    closure: Callable[..., Any],
    start: float = 1e-7,
    stop: float = 10.0,
    steps: int = 100,
) -> curve.RangeTest:
    """Train at a rate that grows by a constant factor, and suggest one from how the loss falls.

    The test runs from the present weights with a new state, and ends early if the loss diverges.
    Then, or after any error, the optimizer, the parameters, their gradients, the buffers and the
    global random generators of Python, NumPy and PyTorch are as they were. The closure's own
    place in its data is not. With `comm`, all ranks call it and get the same result.

    Args:
        opt: An optimizer with a learning rate. The rates tried are its first group's, in place of
            any schedule. Other groups and overrides keep their ratios to it.
        closure: As for `step`. It should take a new batch at each call, and clear old gradients.
        start: The first rate.
        stop: The last rate.
        steps: The number of updates. Each calls the closure `update_every` times.

    Returns:
        A result with `rates`, `losses`, `suggestion` and `plot()`.
    """
    if not isinstance(opt, Optimizer):
        raise TypeError(
            f"opt must be one of optimcore's optimizers, not {brief(opt)}; for a rule, pass "
            "Optimizer(params, optimcore.adam, {'learning_rate': 1e-3})"
        )
    with opt._lock:
        with opt._broadcast_errors():
            opt._refuse_while_busy("find_lr")
            if not callable(closure):
                raise TypeError(f"closure must be a function, as for step, not {brief(closure)}")
            start, stop = validation.positive("start", start), validation.positive("stop", stop)
            if not start < stop <= LARGEST_FACTOR:
                raise ValueError(
                    f"stop must be above start, {start}, and at most {LARGEST_FACTOR}, not {stop}"
                )
            rates = np.geomspace(float(start), float(stop), validation.whole("steps", steps, 2))
            given = opt._hyperparameters
            # A new `Rule` has a user's factory make other instances, which the run never meets.
            dial = Dial(given, opt._describe(given.rule.source), opt.steps)
            trial.check_restorable(opt._stepper.parameters)

        def train() -> curve.RangeTest:
            losses: list[float] = []
            for rate in rates.tolist():
                dial.turn_to(rate)
                if given.rule.rate in given.rule.seeds:  # Only a first state takes its rate.
                    opt.reset()
                loss, was_applied = _update(opt, closure)
                if math.isfinite(loss):
                    losses.append(loss)
                if not (was_applied and math.isfinite(loss)) or curve.has_diverged(losses):
                    if not losses:
                        raise ValueError(f"the loss is {loss} before any update; check the model")
                    return curve.RangeTest(rates[: len(losses)], np.array(losses), diverged=True)
            return curve.RangeTest(rates, np.array(losses), diverged=False)

        with np.errstate(all="ignore"):  # The test is meant to overflow.
            return trial.on_trial(opt, dial.hyperparameters, train)


def _update(opt: Optimizer, closure: Callable[..., Any]) -> tuple[float, bool]:
    """Return the mean loss of one window, and whether its update was applied."""
    stepper, losses = opt._stepper, []

    def recording(*params: Any) -> Any:
        result = closure(*params)
        if not params:
            losses.append(_number(result))
        elif isinstance(result, tuple | list) and len(result) == 2:  # Or else `step` refuses it.
            losses.append(_number(result[0]))
        return result

    while True:
        scale, window = stepper.loss_scale, stepper.options.update_every
        losses.clear()
        for _ in range(window):
            opt.step(closure=recording)
        loss = sum(losses[:window]) / window  # Any others are a line search's trials.
        if opt._ranks:
            loss = float(opt._ranks.total([loss])[0]) / opt._ranks.size
        # An overflow that lowers a dynamic loss scale says nothing of the rate.
        if not (opt.skipped and stepper.loss_scale < scale and math.isfinite(loss)):
            return loss, not opt.skipped


def _number(loss: Any) -> float:
    value = closures.loss_value(loss)
    if is_array(value) and math.prod(value.shape) == 1:
        value = readable(value[(0,) * value.ndim])
    if not is_real(value):
        raise TypeError(f"the closure must return the loss as one number, not {brief(loss)}")
    return float(value)
