"""Schedules that follow half a cosine wave."""

import math
from dataclasses import dataclass

from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.schedules.joining import join_schedules
from optimcore.schedules.phase import progress
from optimcore.schedules.polynomial import linear_schedule
from optimcore.transforms import base
from optimcore.transforms.recipes import Recorded, recorded


@dataclass(frozen=True, repr=False)
class CosineDecay(Recorded):
    """What `cosine_decay_schedule` returns."""

    init_value: float
    end_value: float
    decay_steps: float
    exponent: float

    def __call__(self, count: Scalar) -> Scalar:
        angle = math.pi * progress(count, self.decay_steps)
        cosine = math.cos(angle) if type(angle) is float else array_namespace(angle).cos(angle)
        left = (0.5 * (1 + cosine)) ** self.exponent
        return (self.init_value - self.end_value) * left + self.end_value


@recorded
def cosine_decay_schedule(
    init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> base.Schedule:
    """Decay as `init_value * ((1 - alpha) * ((1 + cos(pi * x)) / 2)**exponent + alpha)`.

    `x` is `count / decay_steps`, and at most 1. From Loshchilov and Hutter, 2017, "SGDR: stochastic
    gradient descent with warm restarts".

    Args:
        init_value: The first value.
        decay_steps: The length of the decay. With 0 there is only the last value.
        alpha: The last value, as a share of the first.
        exponent: Above 1, the decay comes earlier.
    """
    init_value = validation.real("init_value", init_value)
    return CosineDecay(
        init_value,
        init_value * validation.real("alpha", alpha),
        validation.non_negative("decay_steps", decay_steps),
        validation.non_negative("exponent", exponent),
    )


@recorded
def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> base.Schedule:
    """Rise in a straight line to a peak, then fall as `cosine_decay_schedule` does.

    The warm-up is from Goyal et al., 2017, "Accurate, large minibatch SGD: training ImageNet in 1
    hour".

    Args:
        init_value: The first value.
        peak_value: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up, which may be 0.
        decay_steps: The length of the whole schedule, warm-up included.
        end_value: The value from then on.
        exponent: Above 1, the decay comes earlier.
    """
    peak_value = validation.real("peak_value", peak_value)
    warmup = validation.non_negative("warmup_steps", warmup_steps)
    total = validation.real(
        "decay_steps",
        decay_steps,
        f"at least warmup_steps ({warmup_steps}), which it includes",
        lambda steps: warmup <= steps < math.inf,
    )
    decay = CosineDecay(
        peak_value,
        validation.real("end_value", end_value),
        total - warmup,
        validation.non_negative("exponent", exponent),
    )
    return join_schedules([linear_schedule(init_value, peak_value, warmup), decay], [warmup])
