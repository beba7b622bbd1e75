"""Mark the state that `state_dtype` may keep in fewer bits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from optimcore.arrays import namespace, validation
from optimcore.arrays.context import setting
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, Scalar
from optimcore.tree.averages import is_integral
from optimcore.tree.core import Tree, map
from optimcore.tree.creation import full_like, zeros_like

LEAST_CODED = 4096
"""Smaller moments, as of biases and norms, take little memory and are worth their precision."""

_marked = ContextVar[dict[int, Array] | None]("marked", default=None)


@contextmanager
def marking() -> Iterator[dict[int, Array]]:
    """Collect, by their ids, the moments that are made in the block."""
    marked: dict[int, Array] = {}
    with setting(_marked, marked):
        yield marked


def can_be_coded(moment: Array) -> bool:
    """Whether `state_dtype` applies to a marked array."""
    return math.prod(moment.shape) >= LEAST_CODED and not namespace.is_complex(moment)


def moments_like(params: Tree, value: Scalar = 0.0) -> Tree:
    """Return the first state of a moving average, which `state_dtype` may keep in fewer bits.

    It has the shapes of `params`, and their dtypes but at least float32. Put it in the state as it
    is: an array computed from it is no longer marked. Use it for what tolerates an error of a few
    percent at each step, and not for copies of weights or for sums that wait to be applied.

    Args:
        params: A tree of arrays.
        value: What every element starts at.
    """
    value = validation.real("value", value)
    marked = _marked.get()

    def moment(param: Array) -> Any:
        is_narrow = namespace.is_16_bit(param) or is_integral(param)
        dtype = "float32" if is_narrow else None
        if marked is not None and namespace.is_array(param) and can_be_coded(param):
            # One element stands for all, since they may never be held in float32.
            place = place_of(param)
            first = place.copy(value, place.xp.float32 if is_narrow else param.dtype)
            made = place.xp.broadcast_to(first, param.shape)
        elif namespace.is_known_zero(value):
            made = zeros_like(param, dtype)
        else:
            made = full_like(param, value, dtype)
        return made if marked is None else marked.setdefault(id(made), made)

    return map(moment, params)
