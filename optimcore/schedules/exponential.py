"""Schedules that decay by a constant factor."""

from dataclasses import dataclass

import numpy as np

from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace, is_known_zero
from optimcore.schedules.joining import join_schedules
from optimcore.schedules.polynomial import Constant, linear_schedule
from optimcore.transforms import base
from optimcore.transforms.recipes import Recorded, recorded


@dataclass(frozen=True, repr=False)
class Exponential(Recorded):
    """What `exponential_decay` returns."""

    init_value: float
    transition_steps: float
    decay_rate: float
    transition_begin: float = 0.0
    staircase: bool = False
    end_value: float | None = None

    def __call__(self, count: Scalar) -> Scalar:
        xp = array_namespace(count)
        periods = xp.maximum((count - self.transition_begin) / self.transition_steps, 0.0)
        if self.staircase:
            periods = xp.floor(periods)
        # A growth overflows in the end, which `end_value` takes back, and which must leave 0 at 0.
        rate = 1.0 if is_known_zero(self.init_value) else self.decay_rate
        with np.errstate(over="ignore"):
            value = self.init_value * xp.pow(rate, periods)
        if self.end_value is None:
            return value
        floored, capped = xp.maximum(value, self.end_value), xp.minimum(value, self.end_value)
        return xp.where(self.decay_rate < 1, floored, capped)


@recorded
def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> base.Schedule:
    """Decay as `init_value * decay_rate**x`.

    `x` is `(count - transition_begin) / transition_steps`, and at least 0. As in optax, a
    `transition_steps` or a `decay_rate` of 0 turns the decay off.

    Args:
        init_value: The value until the decay begins.
        transition_steps: The number of steps in which the value changes by `decay_rate`.
        decay_rate: The factor. Above 1, the value grows.
        transition_begin: The step at which the decay begins.
        staircase: Whether to round `x` down, so that the value falls in jumps.
        end_value: The value at which the decay, or the growth, stops.
    """
    decay = Exponential(
        validation.real("init_value", init_value),
        validation.non_negative("transition_steps", transition_steps),
        validation.non_negative("decay_rate", decay_rate),
        validation.non_negative("transition_begin", transition_begin),
        staircase,
        None if end_value is None else validation.real("end_value", end_value),
    )
    is_off = is_known_zero(decay.transition_steps) or is_known_zero(decay.decay_rate)
    return Constant(decay.init_value) if is_off else decay


@recorded
def warmup_exponential_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> base.Schedule:
    """Rise in a straight line to a peak, then fall as `exponential_decay` does.

    Arguments not listed below are those of `exponential_decay`.

    Args:
        init_value: The first value.
        peak_value: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up, which may be 0.
        transition_begin: The number of steps at the peak before the decay begins.
    """
    peak_value = validation.real("peak_value", peak_value)
    warmup = validation.non_negative("warmup_steps", warmup_steps)
    decay = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return join_schedules([linear_schedule(init_value, peak_value, warmup), decay], [warmup])
