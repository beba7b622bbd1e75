"""Schedules: pure functions of a count, which is 0 at the first step.

They take a Python integer, an array of counts, or a count traced by JAX. Each is an object rather
than a closure, so that an optimizer that holds one can be pickled and printed.
"""

from optimcore.schedules.cosine import cosine_decay_schedule, warmup_cosine_decay_schedule
from optimcore.schedules.joining import join_schedules
from optimcore.schedules.polynomial import constant_schedule, linear_schedule, polynomial_schedule

__all__ = [
    "constant_schedule",
    "cosine_decay_schedule",
    "join_schedules",
    "linear_schedule",
    "polynomial_schedule",
    "warmup_cosine_decay_schedule",
]
