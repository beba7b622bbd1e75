"""Checks of hyperparameters. Each returns its value, as a Python number where it has one.

With `each=True` a check also takes an array, and holds each element to the number's condition. The
array comes back itself, so that an edit in place takes effect. `times` applies it to a parameter.
"""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from optimcore.arrays import namespace
from optimcore.arrays.control import call
from optimcore.arrays.namespace import Scalar, Symbolic, dtype_name, is_array, is_number
from optimcore.arrays.wording import brief


def real(
    name: str,
    value: Any,
    expected: str = "a finite number",
    holds: Callable[[Any], Any] = lambda x: abs(x) < math.inf,
    each: bool = False,
) -> Scalar:
    """Return `value` as a float that satisfies `holds`. A tracer has no value yet, and passes."""
    if type(value) is float:
        number = value
    elif each and has_axes(value):
        return _elements(name, value, expected, holds)
    elif isinstance(value, Symbolic):
        return value
    elif is_array(value) and value.ndim == 0 and _is_real(value):
        try:
            number = float(value)
        except TypeError:  # Traced by JAX.
            return value
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = as_float(name, value)
    else:
        advice = "; convert it with float()" if isinstance(value, str) else ""
        raise TypeError(
            f"{name} must be {expected}, not {type(value).__name__} {brief(value)}{advice}"
        )
    if not holds(number):
        raise ValueError(f"{name} must be {expected}, not {brief(value)}")
    return number


def has_axes(value: Any) -> bool:
    """Whether `value` is an array, traced or not, with more to it than one number."""
    return is_array(value) and value.ndim > 0


def _elements(name: str, array: Any, expected: str, holds: Callable[[Any], Any]) -> Any:
    is_plain = type(array) is np.ndarray or not issubclass(type(array), np.ndarray)
    if not is_plain or dtype_name(array.dtype) not in ("float32", "float64"):
        raise TypeError(
            f"{name} must be {expected}, or a plain float32 or float64 array of such numbers, not "
            f"{type(array).__name__} of dtype {dtype_name(array.dtype)}"
        )
    if is_known_to_fail(holds(array)):
        raise ValueError(f"each element of {name} must be {expected}, but it is {brief(array)}")
    return array


def as_float(name: str, value: Any) -> float:
    """Convert a real number, unless it is an integer or a fraction that no float can hold."""
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float, whose limit is about 1.8e308") from None


def _is_real(array: Any) -> bool:
    return not dtype_name(array.dtype).startswith(("bool", "complex", "str", "bytes", "object"))


def non_negative(name: str, value: Any, each: bool = False) -> Scalar:
    """Check a rate, an epsilon or a decay of weights."""
    if type(value) is float and 0 <= value < math.inf:  # Rules are rebuilt at each assignment.
        return value
    return real(
        name, value, "a finite number, 0 or more", lambda x: (x >= 0) & (x < math.inf), each
    )


def positive(name: str, value: Any) -> Scalar:
    """Check a limit. Infinity stands for no limit."""
    return real(name, value, "a number above 0", lambda x: x > 0)


def decay_rate(name: str, value: Any, each: bool = False) -> Scalar:
    """Check the decay of a moving average whose bias is corrected."""
    if type(value) is float and 0 <= value < 1:
        return value
    return real(name, value, "a number in [0, 1)", lambda x: (x >= 0) & (x < 1), each)


def decay_rates(name: str, value: Any, length: int = 2, each: bool = False) -> tuple[Scalar, ...]:
    """Check a tuple or list of decays, such as Adam's `betas`."""
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be a tuple of {length} numbers, not {brief(value)}")
    if len(value) != length:
        raise ValueError(f"{name} must be a tuple of {length} numbers, not {brief(value)}")
    if all(type(rate) is float and 0 <= rate < 1 for rate in value):
        return tuple(value)
    return tuple(decay_rate(f"{name}[{index}]", rate, each) for index, rate in enumerate(value))


def fraction(name: str, value: Any, each: bool = False) -> Scalar:
    """Check a share, which may be all or nothing."""
    return real(name, value, "a number in [0, 1]", lambda x: (x >= 0) & (x <= 1), each)


def whole(name: str, value: Any, minimum: int = 0, maximum: float = math.inf) -> int:
    """Check a count. `1e4` is one."""
    expected = f"a whole number, {minimum} or more"
    count = int(real(name, value, expected, lambda x: x >= minimum and x.is_integer()))
    if count > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {brief(value)}")
    return count


def flag(name: str, value: Any) -> bool:
    """Check a switch, which may also be 0 or 1. Any text would read as true, even "False"."""
    is_scalar = isinstance(value, numbers.Real) or (is_array(value) and value.ndim == 0)
    if not is_scalar or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {brief(value)}")
    return bool(value)


def scheduled_rate(
    schedule: Callable[[Scalar], Scalar], count: Scalar, each: bool = False
) -> Scalar:
    """Return the learning rate that `schedule` gives at step `count`."""
    rate = schedule(count)
    if type(rate) is float and 0 <= rate < math.inf:
        return rate
    return non_negative(f"the learning rate that the schedule gave at step {count}", rate, each)


def scheduled_value(
    name: str,
    check: Callable[[str, Any], Scalar],
    schedule: Callable[[Scalar], Scalar],
    count: Scalar,
) -> Scalar:
    """Return what `schedule` gives for the argument `name` at step `count`, passed by `check`."""
    return check(f"the {name} that the schedule gave at step {count}", schedule(count))


def over_time(
    name: str, value: Any, check: Callable[[str, Any], Scalar] = non_negative
) -> Callable[[Scalar], Scalar]:
    """Return a checked function of the count, for an argument that is a number or a schedule."""
    if callable(value):
        words = name.replace("_", " ")
        return partial(call, partial(scheduled_value, words, check, value))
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


def is_known_to_fail(holds: Any) -> bool:
    """Whether a condition is false somewhere. In a fused step this is a guard."""
    try:
        return not (holds if is_number(holds) else namespace.array_namespace(holds).all(holds))
    except TypeError:  # JAX's tracers have no value yet.
        return False
