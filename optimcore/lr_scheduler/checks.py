"""Checks of the arguments that are not numbers."""

from typing import Any

from optimcore.arrays.wording import brief


def function(name: str, value: Any) -> Any:
    """Check an argument that is to be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {brief(value)}")
    return value


def choice(name: str, value: str, allowed: tuple[str, ...]) -> str:
    """Check an argument that names one of several ways."""
    if value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {brief(value)}")
    return value
