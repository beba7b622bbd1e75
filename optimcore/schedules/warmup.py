"""Schedules that warm up, and then need no total number of steps."""

from dataclasses import dataclass

from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar
from optimcore.schedules.phase import progress
from optimcore.schedules.polynomial import linear_schedule
from optimcore.transforms.base import Schedule
from optimcore.transforms.recipes import Recorded, recorded


@recorded
def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> Schedule:
    """Rise in a straight line to a peak, and stay there.

    Args:
        init_value: The first value.
        peak_value: The value from the end of the warm-up on.
        warmup_steps: Its length. With 0 the value is the peak, where optax's is `init_value`.
    """
    return linear_schedule(
        init_value,
        validation.real("peak_value", peak_value),
        validation.non_negative("warmup_steps", warmup_steps),
    )


@dataclass(frozen=True, repr=False)
class Noam(Recorded):
    """What `noam_schedule` returns."""

    scale: float
    warmup_steps: float

    def __call__(self, count: Scalar) -> Scalar:
        t = count + 1.0
        return self.scale * t**-0.5 * progress(t, self.warmup_steps) ** 1.5


@recorded
def noam_schedule(model_size: int, warmup_steps: int = 4000, factor: float = 1.0) -> Schedule:
    """Warm up, then decay: `factor * model_size**-0.5 * min(t**-0.5, t * warmup_steps**-1.5)`.

    `t` is `count + 1`. From Vaswani et al., 2017, "Attention is all you need".

    Args:
        model_size: The width of the model.
        warmup_steps: The `t` at which the value peaks. With 0 there is only the decay.
        factor: Multiplies the whole schedule.
    """
    size = validation.positive("model_size", model_size)
    scale = validation.non_negative("factor", factor) * size**-0.5
    return Noam(scale, validation.non_negative("warmup_steps", warmup_steps))
