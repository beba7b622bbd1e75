"""Multiplication of the updates by a constant, a schedule or a learning rate."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays import validation
from optimcore.arrays.control import call
from optimcore.arrays.namespace import Scalar
from optimcore.transforms.base import (
    EmptyState,
    GradientTransformation,
    ScalarOrSchedule,
    Schedule,
    init_empty_state,
)
from optimcore.transforms.numerics import times
from optimcore.transforms.recipes import recorded
from optimcore.tree import Tree


class ScaleByScheduleState(NamedTuple):
    """The number of updates so far."""

    count: Scalar


@recorded
def identity() -> GradientTransformation:
    """Leave the updates as they are: `u = g`."""

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        return updates, state

    return GradientTransformation(init_empty_state, update)


@recorded
def scale(step_size: float) -> GradientTransformation:
    """Multiply by a constant: `u = step_size * g`.

    Args:
        step_size: The factor. Updates are added to the parameters, so descent needs it negative.
    """
    step_size = validation.real("step_size", step_size)

    def update(updates: Tree, state: EmptyState, params: Tree = None) -> tuple[Tree, EmptyState]:
        return tree.map(lambda g: times(step_size, g), updates), state

    return GradientTransformation(init_empty_state, update)


@recorded
def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply by a schedule's value: `u = step_size_fn(t) * g`, with `t` from 0.

    Args:
        step_size_fn: Any pure Python function of the count.
    """
    if not callable(step_size_fn):
        raise TypeError(
            f"step_size_fn must be a function of the count, not {step_size_fn!r}; "
            "for a constant, use scale"
        )
    checked = partial(validation.scheduled_value, "step size", validation.real, step_size_fn)
    return scale_by_count(lambda count: call(checked, count))


@recorded
def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Turn a direction of ascent into a step of descent: `u = -learning_rate * g`.

    Args:
        learning_rate: A number or a schedule. `None` changes nothing, not even the sign.
        flip_sign: Whether to negate.
    """
    if learning_rate is None:
        return identity()
    if callable(learning_rate):
        rate_at = partial(validation.scheduled_rate, learning_rate)
        return scale_by_count(lambda t: -call(rate_at, t) if flip_sign else call(rate_at, t))
    rate = validation.non_negative("learning_rate", learning_rate)
    return scale(-rate if flip_sign else rate)


def scale_by_count(factor_at: Callable[[Scalar], Scalar]) -> GradientTransformation:
    """Multiply by `factor_at(t)`. Unlike a schedule, the function is traced with the rule."""

    def update(
        updates: Tree, state: ScaleByScheduleState, params: Tree = None
    ) -> tuple[Tree, ScaleByScheduleState]:
        factor = factor_at(state.count)
        return tree.map(lambda g: times(factor, g), updates), ScaleByScheduleState(state.count + 1)

    return GradientTransformation(_init_count, update)


def count_steps() -> GradientTransformation:
    """Count the updates, and leave them as they are."""

    def update(
        updates: Tree, state: ScaleByScheduleState, params: Tree = None
    ) -> tuple[Tree, ScaleByScheduleState]:
        return updates, ScaleByScheduleState(state.count + 1)

    return GradientTransformation(_init_count, update)


def _init_count(params: Tree) -> ScaleByScheduleState:
    return ScaleByScheduleState(0)
