"""Schedules made of other schedules."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from optimcore.arrays import validation
from optimcore.arrays.namespace import Scalar, array_namespace
from optimcore.arrays.wording import brief
from optimcore.transforms.base import Schedule
from optimcore.transforms.recipes import Recorded, recorded


@dataclass(frozen=True, repr=False)
class Joined(Recorded):
    """What `join_schedules` returns."""

    first: Schedule
    later: tuple[tuple[Scalar, Schedule], ...]

    def __call__(self, count: Scalar) -> Scalar:
        if type(count) is int:
            for start, schedule in reversed(self.later):
                if count >= start:
                    return schedule(count - start)
            return self.first(count)
        xp = array_namespace(count)
        value = self.first(count)
        for start, schedule in self.later:
            value = xp.where(count < start, value, schedule(xp.maximum(count - start, 0)))
        return value


@recorded
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Follow several schedules in turn. Each counts from 0 at the step where it takes over.

    Args:
        schedules: The schedules.
        boundaries: The steps at which the second and the later ones take over, in order.
    """
    if len(boundaries) != len(schedules) - 1:
        raise ValueError(
            "boundaries must have one entry between each two schedules, "
            f"not {len(boundaries)} for {len(schedules)} schedules"
        )
    _check_callable(schedules)
    starts = [_step(f"boundaries[{index}]", step) for index, step in enumerate(boundaries)]
    if starts != sorted(starts):
        raise ValueError(f"boundaries must be in increasing order, not {list(boundaries)}")
    return Joined(schedules[0], tuple(zip(starts, schedules[1:], strict=True)))


@dataclass(frozen=True, repr=False)
class Composed(Recorded):
    """What `compose_schedules` returns."""

    schedules: tuple[Schedule, ...]
    reduction: str

    def __call__(self, count: Scalar) -> Scalar:
        values = [schedule(count) for schedule in self.schedules]
        if self.reduction == "product":
            return math.prod(values)
        return sum(values) / (len(values) if self.reduction == "mean" else 1)


@recorded
def compose_schedules(schedules: Iterable[Schedule], reduction: str = "product") -> Schedule:
    """Follow several schedules at once, such as a warm-up factor and a decay.

    Args:
        schedules: The schedules, which all get the same count.
        reduction: How their values combine: `"product"`, `"sum"` or `"mean"`.
    """
    if callable(schedules) or not (schedules := tuple(schedules)):
        raise ValueError(
            f"schedules must be a list of one or more schedules, not {brief(schedules)}"
        )
    _check_callable(schedules)
    if reduction not in ("product", "sum", "mean"):
        raise ValueError(f"reduction must be 'product', 'sum' or 'mean', not {brief(reduction)}")
    return Composed(schedules, reduction)


def _check_callable(schedules: Sequence[Schedule]) -> None:
    for index, schedule in enumerate(schedules):
        if not callable(schedule):
            raise TypeError(
                f"schedules[{index}] must be a function of the count, not {brief(schedule)}; "
                "for a constant, use constant_schedule"
            )


def _step(name: str, value: Scalar) -> Scalar:
    """Check a boundary, and keep a whole one an integer: a schedule may index by its count."""
    step = validation.non_negative(name, value)
    return int(step) if type(step) is float and step.is_integer() else step
