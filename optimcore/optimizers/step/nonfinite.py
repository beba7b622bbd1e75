"""The check for NaN and infinity: the test within a step, and the error when it fails."""

from typing import Any

import numpy as np

from optimcore.arrays.cuda import readable
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import (
    Array,
    Scalar,
    Symbolic,
    array_namespace,
    astype,
    is_array,
    is_number,
)
from optimcore.arrays.sparse import Rows, dense
from optimcore.optimizers.step import precision
from optimcore.params.checks import is_floating
from optimcore.tree.norms import in_pairs


def all_finite(values: list[Any]) -> Scalar:
    """Whether there is no NaN or infinity among the numbers and floating arrays in `values`."""
    by_place: dict[Any, list[Scalar]] = {}
    for x in values:
        if is_number(x) or (is_array(x) and is_floating(x)):
            xp = array_namespace(x)
            place = None if is_number(x) or isinstance(x, Symbolic) else place_of(x)
            flag = xp.isfinite(x) if is_number(x) else xp.all(xp.isfinite(x))
            by_place.setdefault(place, []).append(flag)
    both = array_namespace().logical_and
    # An eager step reads one value from each device. A fused step joins them itself.
    flags = {place: in_pairs(both, found, True) for place, found in by_place.items()}
    return in_pairs(both, [bool(readable(x)) if place else x for place, x in flags.items()], True)


def first_nonfinite(
    arrays: list[Array], gradients: list[Array], window: list[Array] | None
) -> int | None:
    """Return the position of the first gradient that is not finite in the dtype of its step."""
    for position, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        with np.errstate(all="ignore"):
            gradient = dense(gradient, array) if type(gradient) is Rows else gradient
            terms = [] if gradient is None else [astype(gradient, precision.master_dtype(array))]
            terms += [window[position]] if window and window[position] is not None else []
            if terms and not all_finite([sum(terms[1:], terms[0])]):
                return position
    return None


def error(name: str | None, loss: Any, step: int, drops_window: bool) -> ValueError:
    """Return the error for the gradient of parameter `name`, or else for the loss or the norm."""
    found = "the norm of the gradients overflows"
    if name is not None:
        found = f"the gradient of {name!r} holds a NaN or an infinity"
    elif not all_finite([loss]):
        found = f"value, the loss, is {loss}"
    outcome = "its window of micro-batches was dropped" if drops_window else "nothing was changed"
    return ValueError(
        f"at step {step}, {found}, and {outcome}. Pass skip_nonfinite=True to skip such updates, "
        "or check_finite=False to apply them."
    )
