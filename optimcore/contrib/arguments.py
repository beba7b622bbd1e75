"""Checks of what the rules here are given."""

from collections.abc import Callable
from functools import partial
from typing import Any

from optimcore.arrays import validation
from optimcore.arrays.control import call
from optimcore.arrays.namespace import (
    Scalar,
)
from optimcore.transforms.base import (
    ScalarOrSchedule,
)


def over_time(
    name: str,
    value: ScalarOrSchedule,
    check: Callable[[str, Any], Scalar] = validation.non_negative,
) -> Callable[[Scalar], Scalar]:
    """Return a checked function of the count, for an argument that is a number or a schedule."""
    if callable(value):
        words = name.replace("_", " ")
        return partial(call, partial(validation.scheduled_value, words, check, value))
    constant = check(name, value)
    return lambda count: constant


def require_value(value: Any, rule: str) -> None:
    """Refuse a call of `update` without the loss, for a rule that reads it."""
    if value is None:
        raise ValueError(
            f"{rule} needs the loss: call update(updates, state, params, value=loss), "
            "or step(grads, value=loss)"
        )
    if getattr(value, "ndim", 0):
        raise ValueError(
            f"{rule} needs one number as value, not an array of shape {tuple(value.shape)}; "
            "pass its mean"
        )
