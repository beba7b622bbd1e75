"""Multiplication of the updates by a constant, a schedule or a learning rate."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from optimcore.arrays import validation
from optimcore.arrays.control import call
from optimcore.arrays.namespace import Scalar
from optimcore.arrays.wording import brief
from optimcore.transforms import base, numerics
from optimcore.tree import Tree


class ScaleByScheduleState(NamedTuple):
    """The number of updates so far."""

    count: Scalar


@base.recorded
def identity() -> base.GradientTransformation:
    """Leave the updates as they are: `u = g`."""
    return base.without_state(lambda updates, params: updates)


@base.recorded
def scale(step_size: float) -> base.GradientTransformation:
    """Multiply by a constant: `u = step_size * g`.

    Updates are added to the parameters, so descent needs `step_size` negative.
    """
    step_size = validation.real("step_size", step_size, each=True)
    return base.without_state(lambda updates, params: numerics.scaled(step_size, updates))


@base.recorded
def scale_by_schedule(step_size_fn: base.Schedule) -> base.GradientTransformation:
    """Multiply by a schedule's value: `u = step_size_fn(t) * g`, with `t` from 0.

    `step_size_fn` may be any pure Python function of the count.
    """
    if not callable(step_size_fn):
        raise TypeError(
            f"step_size_fn must be a function of the count, not {brief(step_size_fn)}; "
            "for a constant, use scale"
        )
    check = partial(validation.real, each=True)
    checked = partial(validation.scheduled_value, "step size", check, step_size_fn)
    return scale_by_count(lambda count: call(checked, count))


@base.recorded
def scale_by_learning_rate(
    learning_rate: base.ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> base.GradientTransformation:
    """Turn a direction of ascent into a step of descent: `u = -learning_rate * g`.

    Args:
        learning_rate: A number or a schedule. `None` changes nothing, not even the sign.
        flip_sign: Whether to negate.
    """
    if learning_rate is None:
        return identity()
    if callable(learning_rate):
        rate_at = partial(validation.scheduled_rate, learning_rate, each=True)
        return scale_by_count(lambda t: -call(rate_at, t) if flip_sign else call(rate_at, t))
    rate = validation.non_negative("learning_rate", learning_rate, each=True)
    if flip_sign and validation.has_axes(rate):  # Negated at each step, as it may be edited.
        return base.without_state(lambda updates, params: numerics.scaled(-rate, updates))
    return scale(-rate if flip_sign else rate)


def scale_by_count(factor_at: Callable[[Scalar], Scalar]) -> base.GradientTransformation:
    """Multiply by `factor_at(t)`. Unlike a schedule, the function is traced with the rule."""
    return _counting(lambda updates, count: numerics.scaled(factor_at(count), updates))


def count_steps() -> base.GradientTransformation:
    """Count the updates, and leave them as they are."""
    return _counting(lambda updates, count: updates)


def _counting(function: Callable[[Tree, Scalar], Tree]) -> base.GradientTransformation:
    def update(updates: Tree, state: ScaleByScheduleState, params: Tree = None) -> tuple[Tree, Any]:
        return function(updates, state.count), ScaleByScheduleState(state.count + 1)

    return base.GradientTransformation(_init_count, update)


def _init_count(params: Tree) -> ScaleByScheduleState:  # Users' pickles name this function.
    return ScaleByScheduleState(0)
