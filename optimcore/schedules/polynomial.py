"""Constant, linear and polynomial schedules."""

from dataclasses import dataclass

from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar
from optimcore.schedules.phase import progress
from optimcore.transforms import base
from optimcore.transforms.recipes import Recorded, recorded


@dataclass(frozen=True, repr=False)
class Constant(Recorded):
    """What `constant_schedule` returns."""

    value: float

    def __call__(self, count: Scalar) -> Scalar:
        return self.value


@dataclass(frozen=True, repr=False)
class Polynomial(Recorded):
    """What `polynomial_schedule` and `linear_schedule` return."""

    init_value: float
    end_value: float
    power: float
    transition_steps: float
    transition_begin: float

    def __call__(self, count: Scalar) -> Scalar:
        left = 1 - progress(count - self.transition_begin, self.transition_steps)
        return (self.init_value - self.end_value) * left**self.power + self.end_value


@recorded
def constant_schedule(value: float) -> base.Schedule:
    """Give the same `value` at every step."""
    return Constant(validation.real("value", value))


@recorded
def polynomial_schedule(
    init_value: float,
    end_value: float,
    power: float,
    transition_steps: int,
    transition_begin: int = 0,
) -> base.Schedule:
    """Go from one value to another: `(init_value - end_value) * (1 - x)**power + end_value`.

    `x` is `(count - transition_begin) / transition_steps`, held within [0, 1].

    Args:
        init_value: The value until the transition begins.
        end_value: The value once it has ended.
        power: The exponent.
        transition_steps: Its length. With 0 the value jumps to `end_value`, where optax's would
            stay at `init_value`.
        transition_begin: The step at which it begins.
    """
    return Polynomial(
        validation.real("init_value", init_value),
        validation.real("end_value", end_value),
        validation.non_negative("power", power),
        validation.non_negative("transition_steps", transition_steps),
        validation.non_negative("transition_begin", transition_begin),
    )


@recorded
def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> base.Schedule:
    """Go from one value to another in a straight line: `polynomial_schedule` with a power of 1."""
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)
