"""Schedules: pure functions of a count, which is 0 at the first step.

They take a Python integer, an array of counts, or a count traced by JAX. Each is an object rather
than a closure, so that an optimizer that holds one can be pickled and printed.
"""

from optimcore.schedules.cosine import cosine_decay_schedule, warmup_cosine_decay_schedule
from optimcore.schedules.cycles import (
    cosine_onecycle_schedule,
    linear_onecycle_schedule,
    sgdr_schedule,
)
from optimcore.schedules.exponential import exponential_decay, warmup_exponential_decay_schedule
from optimcore.schedules.joining import compose_schedules, join_schedules
from optimcore.schedules.piecewise import (
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
)
from optimcore.schedules.polynomial import constant_schedule, linear_schedule, polynomial_schedule
from optimcore.schedules.warmup import noam_schedule, warmup_constant_schedule
from optimcore.transforms.base import Schedule
from optimcore.transforms.injection import (
    InjectHyperparamsState,
    InjectStatefulHyperparamsState,
    StatefulSchedule,
    WrappedSchedule,
    inject_hyperparams,
    inject_stateful_hyperparams,
)

__all__ = [
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "Schedule",
    "StatefulSchedule",
    "WrappedSchedule",
    "compose_schedules",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "noam_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
]
